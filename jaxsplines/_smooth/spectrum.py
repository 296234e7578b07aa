"""The evidence of many series on one grid, from one eigendecomposition.

Let z be the coordinates of y in the eigenvectors of the hat matrix, and h the strength at which
each is shrunk by half. At a strength s, the misfit is `sum(z**2 / (1 + h / s))` and the log
determinant is `sum(log(1 + h / s))`. So two matrix products tabulate the evidence for every series,
and the search for lam interpolates the table.

This is the basis of Demmler and Reinsch (1975), Oscillation matrices with spline smoothing.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import einsum, lookup
from jaxsplines._solve.criteria import Evidence

# The evidence has no pole within pi of a real log(lam), so a polynomial through 12 nodes
# that are 0.25 apart interpolates it to 1e-9.
_STEP, _STENCIL, _NODES = 0.25, 12, 208
_HEADROOM = _STEP * _STENCIL / 2
# The width in log(lam) that a table can serve, with room for a search to overshoot.
REACH = _STEP * _NODES - 3 * _HEADROOM


class Table(NamedTuple):
    """The evidence at evenly spaced `log(strength)`, from `top` downwards."""

    top: Array
    misfit: Array
    """The misfit of each series, `(series, nodes)`."""
    log_determinant: Array
    """The log determinant, `(1, nodes)`, which does not depend on y."""

    def evidence(self, strength: Array) -> Evidence:
        """Interpolate the table at one strength for each series."""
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
    """The eigenvectors that a smoother penalises. `tabulate` needs `grids` to be 1."""

    projection: Array
    """The `(grids, n, directions)` matrix that maps y to its orthonormal coordinates."""
    halving: Array
    """The strength at which each direction is shrunk by half, `(grids, directions)`."""

    @classmethod
    def of(cls, hat: Array, root_weights: Array, strength: Array, nullity: int) -> "Spectrum":
        """Decompose the symmetric `(grids, n, n)` hat matrix at some strength.

        It resolves strengths up to 16 digits away from that one, on either side.
        """
        eigenvalues, vectors = lax.map(jnp.linalg.eigh, hat)
        eigenvalues, vectors = jnp.maximum(eigenvalues[:, :-nullity], 0), vectors[..., :-nullity]
        projection = root_weights[..., None] * vectors
        halving = strength[:, None] * eigenvalues / (1 - eigenvalues)
        return cls(projection, halving)

    def tabulate(self, y: Array, upper: Array) -> Table:
        """Tabulate the evidence of `(series, n)` y, for log strengths to `REACH` below `upper`."""
        top = upper + _HEADROOM
        odds = self.halving.T * jnp.exp(_STEP * jnp.arange(_NODES) - top)[None]
        squares = einsum("sn,nk->sk", y, self.projection[0]) ** 2
        misfit = einsum("sk,kj->sj", squares, 1 / (1 + odds))
        return Table(top, misfit, jnp.log1p(odds).sum(axis=0, keepdims=True))
