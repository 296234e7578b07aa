"""The evidence of many series on one grid, from one eigendecomposition.

In the eigenvectors of the hat matrix, the misfit at any lam is a weighted sum of squares.
So two matrix products tabulate it for every series, and the search interpolates the table.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import einsum, lookup
from jaxsplines._solve.criteria import Evidence

# The evidence has no pole within pi of a real log(lam), so these interpolate it to 1e-9.
_STEP, _STENCIL, _NODES = 0.25, 12, 208
_HEADROOM = _STEP * _STENCIL / 2
# The width in log(lam) that a table can serve, with room for a search to overshoot.
REACH = _STEP * _NODES - 3 * _HEADROOM


class Table(NamedTuple):
    """The evidence at evenly spaced `log(strength)`, from `top` downwards."""

    top: Array
    misfit: Array
    """`(series, nodes)`."""
    log_determinant: Array
    """`(1, nodes)`."""

    def evidence(self, strength: Array) -> Evidence:
        position = (self.top - jnp.log(strength)) / _STEP
        first = jnp.clip(position.astype(jnp.int32) - (_STENCIL // 2 - 1), 0, _NODES - _STENCIL)

        def interpolate(table: Array) -> Array:
            # Lagrange's formula, as a running sum that needs no division by a distance.
            values, total, product = table.reshape(1, -1), 0 * position, 1 + 0 * position
            start = first + _NODES * jnp.arange(len(table), dtype=jnp.int32)
            for k in range(_STENCIL):
                weight = (-1) ** (_STENCIL - 1 - k) * math.comb(_STENCIL - 1, k)
                distance = position - first - k
                total = total * distance + weight * lookup(values, start[None] + k)[0] * product
                product *= distance
            return total / math.factorial(_STENCIL - 1)

        return Evidence(interpolate(self.misfit), interpolate(self.log_determinant))


class Spectrum(NamedTuple):
    """The penalised directions of a smoother. The first axis has length 1 when it is used."""

    projection: Array
    """`(grids, n, directions)`: from y to orthonormal coordinates."""
    halving: Array
    """`(grids, directions)`: the strength at which each is shrunk by half."""

    @classmethod
    def of(cls, hat: Array, root_weights: Array, strength: Array, nullity: int) -> "Spectrum":
        """From the symmetric `(grids, n, n)` hat matrix at a strength.

        It resolves strengths up to 16 digits away from that one, on either side.
        """
        kept, vectors = lax.map(jnp.linalg.eigh, hat)
        kept, vectors = jnp.maximum(kept[:, :-nullity], 0), vectors[..., :-nullity]
        return cls(root_weights[..., None] * vectors, strength[:, None] * kept / (1 - kept))

    def tabulate(self, y: Array, upper: Array) -> Table:
        """For `(series, n)` y, and log strengths within `REACH` below `upper`."""
        top = upper + _HEADROOM
        odds = self.halving.T * jnp.exp(_STEP * jnp.arange(_NODES) - top)[None]
        squares = einsum("sn,nk->sk", y, self.projection[0]) ** 2
        misfit = einsum("sk,kj->sj", squares, 1 / (1 + odds))
        return Table(top, misfit, jnp.log1p(odds).sum(axis=0, keepdims=True))
