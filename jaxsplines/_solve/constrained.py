"""Normal equations under a shape constraint, with or without a penalty.

The search only decides which inequalities bind. The solution on that face is a smooth
function of the data, and derivatives come from it alone.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, largest_row, safe_sqrt
from jaxsplines._bspline.space import Space
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import banded
from jaxsplines._solve.active_set import Face, Quadratic, optimal_face
from jaxsplines._solve.bridge import bridge_penalty
from jaxsplines._solve.cones import Cone
from jaxsplines._solve.penalties import Penalty

# Ratios of a penalty's scale to the Gram matrix's.
_BRIDGE_STRENGTH = 1e-12
_STIFFEST = 1e11
# Beyond this, the bridge may decide some direction.
_SINGULAR_CONDITION = 1e10
_REFINEMENTS = 4
# A last refinement this large, relative to the unknowns, shows that they lack digits.
_LARGEST_CORRECTION = 1e-5


class Stiffness(NamedTuple):
    """A penalty and its weight."""

    penalty: Penalty
    strength: Array
    centred: bool
    """Whether the penalty's rows act on the unknowns less whichever constant suits them best."""


class ConstrainedSolution(NamedTuple):
    """The solution of each series' equations."""

    unknowns: Array
    """`(size, series)`."""
    face: Face
    status: Array


class ConstrainedEquations:
    """A Gram band and a penalty, on a cone. A faint bridge settles what neither determines."""

    def __init__(
        self, space: Space, breaks: Array, cone: Cone, stiffness: Stiffness | None, gram: Array
    ) -> None:
        self.cone, self.gram, self.stiffness = cone, gram, stiffness
        self.live = ~space.idle(breaks)
        weight = largest_row(gram[:, 0])
        weight = self.weight = jnp.where(weight > 0, weight, 1)
        self.bridge = _BRIDGE_STRENGTH * weight[None, None] * bridge_penalty(space, breaks)
        self.prior, self.discount = self.bridge, None
        if stiffness is None:
            return

        # A factor cannot hold a stiffer penalty than this; refinement makes up the rest.
        band = stiffness.penalty.band()
        scale = lax.stop_gradient(band[:, 0].sum(axis=0) / (weight * space.size))
        most = _STIFFEST / jnp.where(scale > 0, scale, 1)
        capped = stiffness.strength > most
        self.strength = jnp.where(capped, most, stiffness.strength)
        self.shortfall = 1 - most / jnp.where(capped, stiffness.strength, most)
        self.prior = banded.add(self.bridge, self.strength[None, None] * band)
        if stiffness.centred:
            pull = stiffness.penalty.multiply(stiffness.penalty.null[0])
            self.averaging = divide_or_zero(pull, pull.sum(axis=0, keepdims=True))
            self.discount = self.averaging * safe_sqrt(self.strength * pull.sum(axis=0))[None]

    def solve(self, projected: Array) -> ConstrainedSolution:
        """The minimum over the cone, for `projected = B'Wy`."""
        quadratic = self._quadratic(projected)
        bound, converged = optimal_face(quadratic, self.cone)
        face = Face(quadratic, self.cone, bound)
        steps = 1 if self.stiffness is None else _REFINEMENTS

        # As in the method of multipliers, `carried` adds the force that the cap leaves out.
        def refine(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            unknowns, carried, _ = state
            # The last step leaves the bridge out, which squares the bias that it causes.
            matrix = banded.add(self.gram, jnp.where(index < steps - 1, self.bridge, 0))
            residual = projected - banded.multiply(matrix, unknowns)
            if self.stiffness is not None:
                residual -= self.bending(unknowns + carried)
            change = self.cone.unknowns(face.solve(self.cone.load(residual)))
            if self.stiffness is not None:
                carried = self.shortfall[None] * (carried + unknowns + change)
            return unknowns + change, carried, change

        unknowns = self.cone.unknowns(face.coordinates)
        start = (unknowns, jnp.zeros_like(unknowns), unknowns)
        unknowns, _, change = lax.fori_loop(0, steps, refine, start)
        scale = largest_row(abs(unknowns) + abs(projected) / self.weight[None])
        doubtful = largest_row(abs(change)) > _LARGEST_CORRECTION * scale
        status = flag(~converged, Status.NOT_CONVERGED) | flag(doubtful, Status.ILL_CONDITIONED)
        return ConstrainedSolution(unknowns, face, status)

    def face(self, bound: Array) -> Face:
        """The equations, factored on a known face."""
        return Face(self._quadratic(jnp.zeros(bound.shape)), self.cone, bound)

    def leverages(self, face: Face, gram: Array) -> Array:
        """Their sum over the points that make up `gram`, which is linear in it."""
        return face.trace(self.cone.band(jnp.where(self.live[:, None], gram, 0)))

    def edf(self, face: Face) -> Array:
        """The trace of the hat matrix on a face."""
        edf = self.leverages(face, self.gram)
        if self.stiffness is None:
            return jnp.round(edf)
        # Beyond the cap, what it has above a whole number falls as one over the strength.
        return edf - self.shortfall * (edf - jnp.round(edf))

    def rank(self, face: Face, condition: Array) -> tuple[Array, Array]:
        """With no penalty: how many directions of a face the data determine, and whether they
        leave any of the whole space undetermined."""
        free = (self.live & ~face.bound).sum(axis=0, dtype=jnp.int32)
        singular = ~(condition < _SINGULAR_CONDITION)

        def count() -> tuple[Array, Array]:
            inverse = banded.inverse_band(banded.factorise(banded.add(self.gram, self.bridge)))
            deficient = banded.trace_of_product(inverse, self.bridge) > 0.5
            return self.edf(face).astype(jnp.int32), deficient

        return lax.cond(singular.any(), count, lambda: (free, free < 0))

    def _quadratic(self, projected: Array) -> Quadratic:
        band = self.cone.band(banded.add(self.gram, self.prior))
        discount = None if self.discount is None else self.cone.load(self.discount)
        return Quadratic(band, self.cone.load(projected), discount)

    def bending(self, unknowns: Array) -> Array:
        """The penalty's gradient, from its rows, which cancel far less than its band."""
        assert self.stiffness is not None
        if self.stiffness.centred:
            unknowns -= (self.averaging * unknowns).sum(axis=0, keepdims=True) * self.live
        return self.strength[None] * self.stiffness.penalty.multiply(unknowns)
