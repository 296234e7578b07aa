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
    """B as `(series, n, size)`. Its Gram matrices are `(series, size, size)`."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def values(self, unknowns: Array) -> Array:
        return dense.multiply(self.matrix, unknowns).T

    def project(self, values: Array) -> Array:
        if len(self.matrix) == 1:  # XLA would copy the design in order to transpose it.
            return einsum("sn,ni->si", values, self.matrix[0]).T
        return dense.multiply(self.matrix.mT, values.T)

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        def gram(matrix: Array, weights: Array) -> Array:
            return einsum("ni,nj->ij", matrix * weights[:, None], matrix)

        @jax.checkpoint
        def of_series(index: Array) -> Array:
            return gram(*(a[index % len(a)] for a in (self.matrix, weights)))

        series = max(len(self.matrix), len(weights))
        if series == 1:  # A loop would need its own copy of the design.
            return gram(self.matrix[0], weights[0])[None], self.project(values)
        together = _WEIGHTED_ELEMENTS() // self.matrix[0].size or None
        return lax.map(of_series, jnp.arange(series), batch_size=together), self.project(values)
