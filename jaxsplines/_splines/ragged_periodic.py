"""The periodic basis of a batch whose series differ in their number of knots."""

import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.series_map import map_series
from jaxsplines._data.pytrees import pytree
from jaxsplines._solve.ragged_periodic import RaggedCycle
from jaxsplines._splines.bsplines import PeriodicBasis
from jaxsplines._splines.spline import Spline


@pytree
class RaggedPeriodicBasis(PeriodicBasis):
    """A `PeriodicBasis` in which a knot on the right end is spare, and its column zero."""

    @property
    def _space(self) -> RaggedCycle:
        return RaggedCycle(self.degree, self.n_knots + 1, ends="periodic")

    def _spline(self, coefficients: Array) -> Spline:
        failed, dtype = jnp.isnan(coefficients[..., :1]), coefficients.dtype
        arrays = jnp.where(failed, 0, coefficients), self._breaks(dtype)[0]
        rank = coefficients.ndim - 1
        converted = map_series(self._space.spline_coefficients, *arrays, rank=rank, dtype=dtype)
        return super()._spline(jnp.where(failed, jnp.nan, converted))

    def _own_coefficients(self, coefficients: Array) -> Array:
        breaks, _ = self._breaks(coefficients.dtype)
        return self._space.unwrap(coefficients, breaks)[..., : self.size]

    def _bspline_entries(self, x: Array, derivative: int) -> tuple[Array, Array]:
        return self._space.local_values(self._breaks(x.dtype)[0], x, derivative)
