"""A design that is stored as a dense matrix, as that of an additive model is."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.tuning import Tuned
from jaxsplines._linalg import dense

# The elements of weighted designs that are formed at once. A CPU takes one series at a time.
_WEIGHTED_ELEMENTS = Tuned(cpu=0, accelerator=2**26)


class DenseDesign:
    """B as `(series, n, size)`. Its Gram matrices are `(series, size, size)`.

    Args:
        weights_are_shared: Whether the series' weights differ only where some lack a y.
    """

    def __init__(self, matrix: Array, weights_are_shared: bool) -> None:
        self.matrix, self.weights_are_shared = matrix, weights_are_shared

    def values(self, unknowns: Array) -> Array:
        return dense.multiply(self.matrix, unknowns).T

    def project(self, values: Array) -> Array:
        if len(self.matrix) == 1:  # XLA would copy the design in order to transpose it.
            return einsum("sn,ni->si", values, self.matrix[0]).T
        return dense.multiply(self.matrix.mT, values.T)

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        if not self.weights_are_shared or len(self.matrix) > 1 or len(weights) == 1:
            return self._gram(weights), self.project(values)
        gram = lax.cond(
            (weights == weights[:1]).all(),
            lambda: jnp.repeat(self._gram(weights[:1]), len(weights), axis=0),
            lambda: self._gram(weights),
        )
        return gram, self.project(values)

    def _gram(self, weights: Array) -> Array:
        @jax.checkpoint
        def of_series(index: Array) -> Array:
            matrix, weight = (a[index % len(a)] for a in (self.matrix, weights))
            return einsum("ni,nj->ij", matrix * weight[:, None], matrix)

        series = jnp.arange(max(len(self.matrix), len(weights)))
        together = _WEIGHTED_ELEMENTS() // self.matrix[0].size
        return lax.map(of_series, series, batch_size=together or None)
