"""The penalised normal equations, `(B'WB + lam S + P) c = B'Wy`, and how they are solved.

S is a roughness penalty. P is the *bridge*, a faint penalty that settles what neither the data nor
S determine. `Equations` holds both in the storage of one linear solver, and factors them together
with a Gram matrix `B'WB`. The result is an `Inverse`.

Everything here is for a tile of series. Vectors are `(size, series)`. A *state* is
`(parts, size, series)`: first the unknowns c, and last the part of them on which S acts. Keeping
that part by itself is what lets lam be as large as infinity.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._solve.lam import Lam
from jaxsplines._solve.loss import Quadratic
from jaxsplines._solve.penalty import StrengthRange

# The largest variance inflation factor falls short of the condition number by about this factor.
CONDITION_PER_INFLATION = 10


class Prior(NamedTuple):
    """All that is added to a Gram matrix, or taken out of it."""

    strength: Array
    """`(penalties, series)`: each lam, in its penalty's own unit."""
    bridge: Array | None = None
    """`(terms, series)`: the weight of each term's bridge, or None for no bridge."""
    held: Array | None = None
    """`(size, series)`: the `held` of an earlier `Inverse`, or None to choose them anew."""


class Inverse(Protocol):
    """Factored equations. Each kind is a pytree, so that loops can carry it."""

    @property
    def dimension(self) -> Array:
        """`(series,)`: the number of unknowns that are solved for."""

    @property
    def held(self) -> Array | None:
        """`(size, series)`: the others, which are aliased or are bound by a constraint."""

    @property
    def status(self) -> Array:
        """The flags of the search that chose `held`."""

    def corrected(self, state: Array, residual: Array) -> Array:
        """The state plus the step that cancels this residual of the equations."""

    def trace(self, matrix: Array) -> Array:
        """The trace of this inverse times a matrix in the Gram matrix's storage."""

    def edf(self, gram: Array) -> Array:
        """The trace of the hat matrix."""


class FreeInverse(Inverse, Protocol):
    """An `Inverse` that no constraint restricts, from which rank and lam are judged."""

    @property
    def log_determinant(self) -> Array:
        """`log|B'WB + lam S| - rank(S) log(lam)`, up to a constant."""

    def explained(self, score: Array) -> Array:
        """`score' inverse score`: how far the objective falls from zero to its minimum."""

    def conditions(self, gram: Array) -> tuple[Array, Array]:
        """By how much a solve magnifies the rounding of the whole matrix, and that of `gram`.

        Neither depends on the scale of any column.
        """


class Equations(abc.ABC):
    """The penalties and the bridge of a model, with a linear solver."""

    idle: Array
    """`(size, series)`: the unknowns that have no basis function, and stay at zero."""
    terms: int
    log_unit: Array
    """`(penalties, series)`: `log(lam / strength)`."""
    ranks: Array
    """`(penalties, series)`."""
    parts: int
    """The length of a state."""
    solves: int
    """How many solves leave only the rounding of the Gram matrix."""
    constrained: bool = False
    holds_unknowns: bool = False
    """Whether its inverses have a mask of `held` unknowns."""
    moves_with_knots: bool
    """Whether the meaning of a state changes with the knots."""

    @abc.abstractmethod
    def multiply(self, matrix: Array, unknowns: Array) -> Array:
        """The product of a Gram matrix or a bridge with a vector."""

    @abc.abstractmethod
    def add(self, first: Array, second: Array) -> Array:
        """The sum of two such matrices."""

    @abc.abstractmethod
    def inflated(self, gram: Array, share: float) -> Array:
        """The Gram matrix with this share added to its diagonal."""

    @abc.abstractmethod
    def diagonal(self, gram: Array) -> Array:
        """`(size, series)`."""

    @abc.abstractmethod
    def scales(self, gram: Array) -> Array:
        """`(terms, series)`: the largest diagonal entry of each term, with no gradient."""

    @abc.abstractmethod
    def bridge(self, weights: Array) -> Array:
        """P, for the `bridge` of a `Prior`."""

    @abc.abstractmethod
    def pull(self, strength: Array, state: Array) -> Array:
        """`lam S c`."""

    @abc.abstractmethod
    def penalty_roots(self) -> list[Array]:
        """For each penalty, the `(size, squares, series)` R for which S is `R R'`."""

    @abc.abstractmethod
    def strength_range(self, gram: Array, known_scale: bool) -> StrengthRange:
        """Over which strengths each penalty matters, as `(penalties, series)` arrays."""

    @abc.abstractmethod
    def invert(self, gram: Array, prior: Prior) -> FreeInverse:
        """Factor the equations, whatever constraint the model has."""

    def has_crowded_knots(self) -> Array:
        """`(series,)`: where the penalty between near ties of knots could round the rest away."""
        return jnp.zeros(1, bool)

    def strength_for(self, lam: Lam | None) -> Array:
        """The `(penalties, series)` strengths of `(series, penalties)` lams."""
        return jnp.zeros_like(self.log_unit) if lam is None else lam.strength(self.log_unit.T).T

    def identity(self) -> Array:
        """`(size, size, series)`: each unknown by itself, or zeros if it is idle."""
        return jnp.eye(len(self.idle))[..., None] * ~self.idle[None]

    def directions(self) -> tuple[Array, Array]:
        """`(size, size, series)` unknowns that span the rest, and which of them cost no penalty.

        Rounding leaves a penalty's rows no exact null space, which a vast lam would show.
        """
        return self.identity(), jnp.zeros_like(self.idle)

    def constrained_inverse(self, quadratic: Quadratic, prior: Prior) -> Inverse:
        """The inverse that gives the minimum of a quadratic about zero, under any constraint."""
        return self.invert(quadratic.gram, prior)

    def newton_step(self, near: Quadratic, prior: Prior, state: Array) -> tuple[Array, Inverse]:
        """The step from `state` to the minimum of the quadratic `near` it, and its inverse."""
        inverse = self.invert(near.gram, prior)
        residual = near.score - self.pull(prior.strength, state)
        return inverse.corrected(jnp.zeros_like(state), residual), inverse

    def zero_state(self, like: Array) -> Array:
        """The state of unknowns that are zero, and shaped like a vector."""
        return jnp.zeros((self.parts, *like.shape), like.dtype)

    def solve(self, inverse: Inverse, strength: Array, matrix: Array, load: Array) -> Array:
        """The state for which `(matrix + lam S) c = load`, with no pass over the points."""
        start = self.zero_state(load)
        if self.solves == 1:
            return inverse.corrected(start, load)

        def score(_: Array, unknowns: Array) -> Array:
            return load - self.multiply(matrix, unknowns)

        return self.refine(inverse, strength, start, score, self.solves)[0]

    def refine(
        self,
        inverse: Inverse,
        strength: Array,
        state: Array,
        score: Callable[[Array, Array], Array],
        steps: int,
    ) -> tuple[Array, Array]:
        """Iterative refinement: solve again and again for what the equations still miss.

        The result is as accurate as the residual, however the inverse was rounded. See Bjorck
        (1996), Numerical Methods for Least Squares Problems.

        Args:
            score: Maps the number of the step and the unknowns to `B'W r`.

        Returns:
            The state, and the last change in the unknowns.
        """

        def step(index: Array, previous: tuple[Array, Array]) -> tuple[Array, Array]:
            state = previous[0]
            refined = inverse.corrected(state, score(index, state[0]) - self.pull(strength, state))
            return refined, refined[0] - state[0]

        return lax.fori_loop(0, steps, step, (state, state[0]))
