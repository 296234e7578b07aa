"""The equations of one spline under a shape constraint.

An active-set search decides which inequalities bind. With those held as equalities the equations
are linear again, so refinement, reweighting and derivatives work as they do without a constraint.

The inequalities tie neighbouring unknowns, so the penalty's null space cannot be split off. The
factor holds a capped strength instead, and the method of multipliers makes up the rest; see
Nocedal and Wright (2006), Numerical Optimization.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, safe_sqrt
from jaxsplines._bspline.space import Space
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import banded
from jaxsplines._optimise.active_set import BandedQuadratic, Face, optimal_face
from jaxsplines._solve.banded_equations import BandedEquations
from jaxsplines._solve.cones import Cone
from jaxsplines._solve.equations import Prior
from jaxsplines._solve.loss import Quadratic
from jaxsplines._solve.penalty import Penalty

# The largest ratio of the penalty's scale to the Gram matrix's that leaves the data some digits.
_STIFFEST = 1e11
# Each step of the method of multipliers must cut the error by about this factor.
_LEAST_GAIN = 100.0


class ConeInverse(NamedTuple):
    """The inverse on one face of the cone."""

    cone: Cone
    face: Face
    share: Array | None
    """`(series,)`: how much of the strength the factor holds, or None without a penalty."""
    averaging: Array | None
    """`(size, series)`: for a centred penalty, the weights of the level that it leaves free."""
    dimension: Array
    status: Array

    @property
    def held(self) -> Array:
        return self.face.bound

    def corrected(self, state: Array, residual: Array) -> Array:
        change = self.cone.unknowns(self.face.solve(self.cone.load(residual)))
        unknowns = state[0] + change
        if self.share is None:
            return unknowns[None]
        # The penalty's force grows towards its full size, at which this part equals the unknowns.
        share = self.share[None]
        penalised = (1 - share) * (state[1] + share * change) + share * unknowns
        if self.averaging is not None:
            penalised -= (self.averaging * penalised).sum(axis=0, keepdims=True)
        return jnp.stack([unknowns, penalised])

    def trace(self, matrix: Array) -> Array:
        return self.face.trace(self.cone.band(banded.widen(matrix, 1)))

    def edf(self, gram: Array) -> Array:
        edf = self.trace(gram)
        if self.share is None:
            return edf
        # Beyond the cap, what the edf has above a whole number falls as one over the strength.
        return edf - (1 - self.share) * (edf - jnp.round(edf))


class ConeEquations(BandedEquations):
    """`BandedEquations` whose solution must lie in a cone."""

    constrained = holds_unknowns = True

    def __init__(self, space: Space, breaks: Array, penalty: Penalty | None, cone: Cone) -> None:
        super().__init__(space, breaks, penalty)
        self.cone, self.moves_with_knots = cone, True
        self.solves = 1 if penalty is None else 5

    def directions(self) -> tuple[Array, Array]:
        """The edges of the cone, whose multiples are to be positive."""
        # The edges that no inequality bounds are the constant, or the lines.
        unbounded = ~self.cone.applies & ~self.idle
        nullity = 0 if self.penalty is None else len(self.penalty.null)
        costless = unbounded & (unbounded.sum(axis=0, keepdims=True) <= nullity)
        return self.cone.edges() * ~self.idle[None], costless

    def falls_short(self, gram: Array, strength: Array) -> Array:
        """Where the strength that the factor can hold is too far below the one asked for.

        A few knots that are much closer than the rest make it so.
        """
        if self.penalty is None:
            return jnp.zeros(1, bool)
        most = self._most_strength(self.penalty, self.completed(gram, Prior(strength)))
        softest = most * jnp.exp(self.penalty.log_softest)
        return (strength[0] > most) & (softest < _LEAST_GAIN * gram[:, 0].sum(axis=0))

    def _most_strength(self, penalty: Penalty, matrix: Array) -> Array:
        scale = lax.stop_gradient(penalty.band()[:, 0].mean(axis=0)) / self.scales(matrix)[0]
        return _STIFFEST / jnp.where(scale > 0, scale, 1)

    def constrained_inverse(self, quadratic: Quadratic, prior: Prior) -> ConeInverse:
        cone, penalty = self.cone, self.penalty
        matrix = self.completed(quadratic.gram, prior)
        share = averaging = discount = None
        if penalty is not None:
            stiffness, asked = penalty.band(), prior.strength[0]
            most = self._most_strength(penalty, matrix)
            strength = jnp.where(asked > most, most, asked)
            share = most / jnp.where(asked > most, asked, most)
            matrix = banded.add(matrix, strength[None, None] * stiffness)
            if penalty.centred:
                pull = penalty.multiply(penalty.null[0])
                averaging = divide_or_zero(pull, pull.sum(axis=0, keepdims=True))
                discount = cone.load(averaging * safe_sqrt(strength * pull.sum(axis=0))[None])
        problem = BandedQuadratic(cone.band(matrix), discount, cone.side, cone.mix)
        if prior.held is None:
            face, found = optimal_face(problem, cone.load(quadratic.score), cone.applies)
        else:
            face, found = Face.of(problem, prior.held), jnp.array(True)
        dimension = self.dimension - face.bound.sum(axis=0, dtype=jnp.int32)
        status = flag(~found, Status.NOT_CONVERGED)
        status |= flag(self.falls_short(quadratic.gram, prior.strength), Status.ILL_CONDITIONED)
        return ConeInverse(cone, face, share, averaging, dimension, status)

    def newton_step(self, near: Quadratic, prior: Prior, state: Array) -> tuple[Array, ConeInverse]:
        # The new face need not hold the old state, but every face holds zero.
        load = near.score + banded.multiply(near.gram, state[0])
        inverse = self.constrained_inverse(near._replace(score=load), prior)
        return self.solve(inverse, prior.strength, near.gram, load) - state, inverse
