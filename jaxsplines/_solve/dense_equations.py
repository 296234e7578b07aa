"""The equations of an intercept and several terms, whose matrices are `(series, size, size)`.

Each unknown is either penalised or not, which keeps a vast lam from reaching the latter. Terms can
repeat each other in ways that no bridge settles. As in R, the later of two aliased unknowns is
then held at zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import pad_axis
from jaxsplines._linalg import dense
from jaxsplines._solve.equations import CONDITION_PER_INFLATION, Equations, Prior
from jaxsplines._solve.penalty import Penalty, StrengthRange, stack_rows
from jaxsplines._solve.rank import SINGULAR_CONDITION


class TermMatrices(NamedTuple):
    """What one term of k unknowns adds to the equations."""

    stiffness: Array
    """`(series, k, k)`: its penalty, or zeros."""
    bending: Array
    """`(series, k, k)`: its bridge."""
    idle: Array
    """`(k, series)`."""
    penalty: Penalty | None
    units: Array
    """`(k, size, series)`: the part of each unknown on which the penalty acts."""


class DenseInverse(NamedTuple):
    """An explicit inverse, with zeros for the unknowns that are held."""

    matrix: Array
    inverted: Array
    """The matrix of which it is the inverse."""
    log_determinant: Array
    held: Array
    aliased: Array
    """`(series,)`: whether any unknown is held although it is not idle."""

    @property
    def dimension(self) -> Array:
        return (~self.held).sum(axis=0, dtype=jnp.int32)

    @property
    def status(self) -> Array:
        return jnp.int32(0)

    def corrected(self, state: Array, residual: Array) -> Array:
        return state + dense.multiply(self.matrix, residual)[None]

    def explained(self, score: Array) -> Array:
        # This form is stationary in the unknowns, so their rounding counts only squared.
        unknowns = dense.multiply(self.matrix, score)
        return (unknowns * (2 * score - dense.multiply(self.inverted, unknowns))).sum(axis=0)

    def trace(self, matrix: Array) -> Array:
        return (self.matrix * matrix).sum(axis=(1, 2))

    def edf(self, gram: Array) -> Array:
        return self.trace(gram)

    def conditions(self, gram: Array) -> tuple[Array, Array]:
        whole, of_gram = (
            (dense.diagonal(self.matrix) * dense.diagonal(matrix)).max(axis=1)
            for matrix in (self.inverted, gram)
        )
        return jnp.where(self.aliased, jnp.inf, whole), CONDITION_PER_INFLATION * of_gram


class DenseEquations(Equations):
    """The intercept is the first unknown, and the terms follow."""

    # An explicit inverse leaves a residual that one more solve removes.
    parts, solves, moves_with_knots = 1, 2, False
    holds_unknowns = True

    def __init__(self, terms: Sequence[TermMatrices]) -> None:
        self.terms, self.units = len(terms), [term.units for term in terms]
        self.stiffness = dense.block_diagonal([term.stiffness for term in terms], corner=0)
        self.bending = dense.block_diagonal([term.bending for term in terms], corner=0)
        series = max(term.idle.shape[1] for term in terms)
        idle = [jnp.broadcast_to(term.idle, (len(term.idle), series)) for term in terms]
        self.idle = pad_axis(jnp.concatenate(idle), 1, 0)
        self.sizes = [1, *map(len, idle)]
        self.penalties = {j: t.penalty for j, t in enumerate(terms) if t.penalty is not None}
        self.log_unit = stack_rows([penalty.log_unit for penalty in self.penalties.values()])
        self.ranks = stack_rows(
            [1 + (~idle[j]).sum(axis=0) - penalty.nullity for j, penalty in self.penalties.items()]
        )

    def by_term(self, vector: Array) -> list[Array]:
        """Split a vector, leaving out the intercept."""
        return jnp.split(vector, np.cumsum(self.sizes)[:-1])[1:]

    def sum_by_term(self, vector: Array) -> Array:
        """`(terms, series)`."""
        return jnp.stack([part.sum(axis=0) for part in self.by_term(vector)])

    def term_strengths(self, strength: Array) -> Array:
        """`(terms, series)` strengths, with zeros for the terms that have no penalty."""
        zeros = jnp.zeros((self.terms, strength.shape[1]))
        return zeros.at[np.array([*self.penalties], int)].set(strength)

    def multiply(self, matrix: Array, unknowns: Array) -> Array:
        return dense.multiply(matrix, unknowns)

    def add(self, first: Array, second: Array) -> Array:
        return first + second

    def inflated(self, gram: Array, share: float) -> Array:
        return gram * (1 + share * np.eye(len(self.idle))[None])

    def diagonal(self, gram: Array) -> Array:
        return dense.diagonal(gram).T

    def scales(self, gram: Array) -> Array:
        diagonals = self.by_term(lax.stop_gradient(self.diagonal(gram)))
        return jnp.stack([diagonal.max(axis=0) for diagonal in diagonals])

    def bridge(self, weights: Array) -> Array:
        return self._per_unknown(weights).T[..., None] * self.bending

    def pull(self, strength: Array, state: Array) -> Array:
        strength = self._per_unknown(self.term_strengths(strength))
        return strength * dense.multiply(self.stiffness, state[-1])

    def penalty_roots(self) -> list[Array]:
        starts = np.cumsum(self.sizes)
        return [
            pad_axis(penalty.root_of(self.units[j]), starts[j], starts[-1] - starts[j + 1])
            for j, penalty in self.penalties.items()
        ]

    def strength_range(self, gram: Array, known_scale: bool) -> StrengthRange:
        penalised = dense.diagonal(self.stiffness) > 0
        diagonals = self.by_term(jnp.where(penalised, dense.diagonal(gram), 0).T)
        return StrengthRange.stack(
            [p.strength_range(diagonals[j], known_scale) for j, p in self.penalties.items()]
        )

    def matrix(self, gram: Array, prior: Prior) -> tuple[Array, Array]:
        """`B'WB + lam S + P`, and the floors under which a pivot shows an aliased unknown."""
        strength = self._per_unknown(self.term_strengths(prior.strength))
        matrix = gram + strength.T[..., None] * self.stiffness
        if prior.bridge is not None:
            matrix += self.bridge(prior.bridge)
        floors = dense.relative_floors(gram, 1 / SINGULAR_CONDITION)
        return matrix, jnp.maximum(floors, dense.relative_floors(matrix))

    def invert(self, gram: Array, prior: Prior) -> DenseInverse:
        matrix, floors = self.matrix(gram, prior)
        if prior.held is not None:
            matrix = dense.without(matrix, prior.held)
            floors = dense.relative_floors(matrix)
        inverse, log_determinant, kept = dense.invert(matrix, floors)
        log_strength = jnp.log(jnp.where(prior.strength > 0, prior.strength, 1))
        log_determinant -= (self.ranks * log_strength).sum(axis=0)
        aliased = (~kept.T & ~self.idle).any(axis=0)
        return DenseInverse(inverse, matrix, log_determinant, ~kept.T, aliased)

    def _per_unknown(self, values: Array) -> Array:
        """Repeat `(terms, series)` values for each term's unknowns, after 0 for the intercept."""
        return pad_axis(values, 1, 0)[np.repeat(np.arange(self.terms + 1), self.sizes)]
