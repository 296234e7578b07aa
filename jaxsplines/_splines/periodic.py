"""The periodic basis, also for a batch whose series differ in their number of knots."""

from numbers import Integral

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.settings import own_settings
from jaxsplines._bspline.placement import KnotPlacement
from jaxsplines._bspline.space import Space, alternating
from jaxsplines._data.arrays import AnyArray, ArrayInput, is_traced, with_rank
from jaxsplines._data.axis import Axis
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.status import Status
from jaxsplines._data.times import has_duration, is_duration
from jaxsplines._solve.ragged_periodic import RaggedPeriodicSpace, spans_in_use
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.knots import knots_in_period
from jaxsplines._splines.spline import Spline


@own_settings
@pytree
class PeriodicBasis(Basis):
    """B-splines wrapped around one period, as smooth there as at any knot.

    The ends of the domain count as one knot, so there are `K + 1` functions.

    Args:
        knots: The count of interior knots, or their positions, `(..., K)`, in any period.
            A knot on an end adds nothing, and neither does one that another period repeats.
        degree: From 0 to 15.
        domain: One period, `(lower, upper)`. x may lie anywhere. For times it may be
            `(start, duration)`, or with a count of knots a duration alone.
        placement: Where a count of knots goes: `"uniform"`ly, or at `"quantile"`s of x's phase.

    Example:
        >>> hours = PeriodicBasis(5, domain=(0, 24))
        >>> bool((hours(3.0) == hours(27.0)).all())
        True
        >>> PeriodicBasis([6, 12, 24, 30, 42], domain=(0, 24)).knots.tolist()
        [6.0, 12.0, 18.0]
    """

    ragged: bool = static()
    """Whether knots may be parked on the right end. They are spare, and their columns zero."""

    def __init__(
        self,
        knots: int | ArrayInput,
        degree: int = 3,
        *,
        domain: ArrayInput,
        placement: KnotPlacement = "uniform",
    ) -> None:
        if domain is None:
            raise ValueError(
                "A periodic basis needs its period: pass domain=(start, start + period)."
            )
        vars(self).update(ragged=False)
        super().__init__(knots, degree, (0, domain) if is_duration(domain) else domain, placement)
        if has_duration(domain) and isinstance(knots, Integral):
            vars(self).update(axis=self.known_axis.as_cycle())

    def _settled(self, knots: AnyArray, domain: AnyArray, axis: Axis) -> AnyArray:
        knots = knots_in_period(knots, domain)
        vars(self).update(ragged=is_traced(knots) or bool((knots == domain[..., 1:]).any()))
        return knots

    @property
    def space(self) -> Space:
        if self.ragged:
            return self._ragged_space
        return Space(self.degree, self.n_knots + 1, ends="periodic")

    def breaks(self, dtype: DTypeLike) -> tuple[Array, Array]:
        breaks, status = super().breaks(dtype)
        return breaks, status & ~Status.KNOT_OUTSIDE.value if self.ragged else status

    def from_bsplines(self, coefficients: Array) -> Spline:
        if not self.ragged:
            return super().from_bsplines(coefficients)
        failed, dtype = jnp.isnan(coefficients[..., :1]), coefficients.dtype
        arrays = jnp.where(failed, 0, coefficients), self.breaks(dtype)[0]
        kernel, rank = self._ragged_space.spline_coefficients, coefficients.ndim - 1
        converted = map_series(kernel, *arrays, rank=rank, dtype=dtype)
        return super().from_bsplines(jnp.where(failed, jnp.nan, converted))

    def own_coefficients(self, coefficients: Array) -> Array:
        if not self.ragged:
            return super().own_coefficients(coefficients)
        breaks, _ = self.breaks(coefficients.dtype)
        used = with_rank(np.arange(self.size), breaks.ndim - 1) < spans_in_use(breaks)
        return jnp.where(used, self._ragged_space.unwrap(coefficients, breaks)[..., : self.size], 0)

    def split_intercept(self, coefficients: Array) -> tuple[Array, Array]:
        constant = coefficients[..., :1]
        return constant, self.own_coefficients(coefficients - constant)[..., 1:]

    def bspline_entries(self, x: Array, derivative: int) -> tuple[Array, Array]:
        if not self.ragged:
            return super().bspline_entries(x, derivative)
        return self._ragged_space.local_values(self.breaks(x.dtype)[0], x, derivative)

    @property
    def solved_size(self) -> int:
        return self.size if self.ragged else super().solved_size

    def solved_entries(self, x: Array) -> tuple[Array, Array]:
        columns, values = super().solved_entries(x)
        if self.ragged:
            columns = alternating(columns, spans_in_use(self.breaks(x.dtype)[0])[None])
        return columns, values

    @property
    def _ragged_space(self) -> RaggedPeriodicSpace:
        return RaggedPeriodicSpace(self.degree, self.n_knots + 1, ends="periodic")
