"""The basis whose functions are B-splines, as in de Boor (1978), A Practical Guide to Splines."""

from jaxsplines._backend.settings import own_settings
from jaxsplines._bspline.placement import KnotPlacement
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import ArrayInput, whole_number
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._splines.basis import Basis


@own_settings
@pytree
class BSplineBasis(Basis):
    """Piecewise polynomials, as B-splines.

    Beyond the domain the end pieces continue, or in a penalised fit their tangents do.

    Args:
        knots: The count of interior knots, or their positions, `(..., K)`. Repeating a
            position lowers the continuity there.
        degree: From 0, a step function, to 15.
        continuity: The highest derivative that is continuous at the knots: -1 gives
            disconnected pieces and 0 joins them. By default `degree - 1`.
        domain: `(lower, upper)` or an array `(..., 2)`. By default, the range of x.
        placement: Where a count of knots goes: at `"quantile"`s of x, or `"uniform"`ly.

    Example:
        >>> basis = BSplineBasis([0.5], degree=1, domain=(0, 1))
        >>> basis([0.25, 1.0]).tolist()
        [[0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]
    """

    continuity: int = static()

    def __init__(
        self,
        knots: int | ArrayInput,
        degree: int = 3,
        *,
        continuity: int | None = None,
        domain: ArrayInput | None = None,
        placement: KnotPlacement = "quantile",
    ) -> None:
        super().__init__(knots, degree, domain, placement)
        smoothest = self.degree - 1
        continuity = smoothest if continuity is None else continuity
        vars(self).update(continuity=whole_number(continuity, "continuity", -1, smoothest))

    @property
    def space(self) -> Space:
        multiplicity = self.degree - self.continuity
        return Space(self.degree, self.n_knots + 1, multiplicity, linear_tails=self.linear_tails)
