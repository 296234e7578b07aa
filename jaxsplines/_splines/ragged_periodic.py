"""The periodic basis of a batch whose series differ in their number of knots."""

import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.series_map import map_series
from jaxsplines._data.pytrees import pytree
from jaxsplines._solve.ragged_periodic import RaggedPeriodicSpace
from jaxsplines._splines.bsplines import PeriodicBasis
from jaxsplines._splines.spline import Spline


@pytree
class RaggedPeriodicBasis(PeriodicBasis):
    """A `PeriodicBasis` in which a knot on the right end is spare, and its column zero."""

    @property
    def space(self) -> RaggedPeriodicSpace:
        return RaggedPeriodicSpace(self.degree, self.n_knots + 1, ends="periodic")

    def from_bsplines(self, coefficients: Array) -> Spline:
        failed, dtype = jnp.isnan(coefficients[..., :1]), coefficients.dtype
        arrays = jnp.where(failed, 0, coefficients), self.breaks(dtype)[0]
        rank = coefficients.ndim - 1
        converted = map_series(self.space.spline_coefficients, *arrays, rank=rank, dtype=dtype)
        return super().from_bsplines(jnp.where(failed, jnp.nan, converted))

    def own_coefficients(self, coefficients: Array) -> Array:
        breaks, _ = self.breaks(coefficients.dtype)
        return self.space.unwrap(coefficients, breaks)[..., : self.size]

    def bspline_entries(self, x: Array, derivative: int) -> tuple[Array, Array]:
        return self.space.local_values(self.breaks(x.dtype)[0], x, derivative)
