"""The truncated power basis: easy to read, and too ill-conditioned to compute in."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import ends_of
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.settings import own_settings
from jaxsplines._bspline.placement import KnotPlacement
from jaxsplines._bspline.powers import power_coefficients, repeats
from jaxsplines._bspline.space import Space
from jaxsplines._bspline.tails import extrapolate
from jaxsplines._data.arrays import ArrayInput
from jaxsplines._data.pytrees import pytree
from jaxsplines._solve.roughness import Knots
from jaxsplines._splines.basis import Basis


@own_settings
@pytree
class TruncatedPowerBasis(Basis):
    """`1, x, ..., x**degree`, then `max(x - knot, 0)**degree` for each knot.

    It spans the same space as `BSplineBasis`. Fits are computed and evaluated through
    B-splines; only `coefficients` and the design matrix are in these terms, with x in the
    caller's units. Each repeat of a knot has the next lower power. No column is local.

    Args:
        knots: The count of interior knots, or their positions, `(..., K)`.
        degree: From 0 to 15.
        domain: `(lower, upper)` or an array `(..., 2)`. By default, the range of x.
        placement: Where a count of knots goes: at `"quantile"`s of x, or `"uniform"`ly.

    Example:
        >>> TruncatedPowerBasis([1], degree=2, domain=(0, 4))(3.0).tolist()
        [1.0, 3.0, 9.0, 4.0]
    """

    def __init__(
        self,
        knots: ArrayInput,
        degree: int = 3,
        *,
        domain: ArrayInput | None = None,
        placement: KnotPlacement = "quantile",
    ) -> None:
        super().__init__(knots, degree, domain, placement)

    @property
    def space(self) -> Space:
        return Space(self.degree, self.n_knots + 1, linear_tails=self.linear_tails)

    @property
    def _ignores_domain(self) -> bool:
        return True

    def _entries(self, x: Array, derivative: int, intercept: bool) -> tuple[Array, Array]:
        domain = ends_of(self.breaks(x.dtype)[0])[None]
        at_ends = functools.partial(self._powers, domain)
        values = extrapolate(self._powers, at_ends, domain, self.tails, x[None], derivative)
        return lax.broadcasted_iota(jnp.int32, values.shape, 0) - (not intercept), values

    def _powers(self, x: Array, derivative: int) -> Array:
        """A derivative of each function at `(1, ..., m)` points, along the first axis."""

        def monomial(base: Array, power: int) -> Array:
            return math.perm(power, derivative) * base ** max(power - derivative, 0)

        knots = self.breaks(x.dtype)[0][..., 1:-1]
        powers = self.degree - repeats(knots)[0]
        knots, powers = (jnp.moveaxis(a, -1, 0)[..., None] for a in (knots, powers))
        past = x - knots
        truncated = jnp.zeros_like(past)
        for power in range(self.degree + 1):
            truncated += jnp.where((past >= 0) & (powers == power), monomial(past, power), 0)
        absolute = jnp.broadcast_to(self.known_axis.absolute(x[0]), past.shape[1:])
        plain = jnp.stack([monomial(absolute, power) for power in range(self.degree + 1)])
        return jnp.concatenate([plain, truncated])

    def own_coefficients(self, coefficients: Array) -> Array:
        kernel, dtype = functools.partial(power_coefficients, self.space), coefficients.dtype
        knots, rank = self.layout(dtype), coefficients.ndim - 1
        return map_series(kernel, *knots, coefficients, rank=rank, dtype=dtype)

    def split_intercept(self, coefficients: Array) -> tuple[Array, Array]:
        own = self.own_coefficients(coefficients)
        return own[..., :1], own[..., 1:]

    def layout(self, dtype: DTypeLike) -> Knots:
        origin = lax.stop_gradient(jnp.asarray(self.known_axis.origin))
        return super().layout(dtype)._replace(origin=origin)
