"""Counts and proportions in one spline space, with a penalty of any strength."""

import copy
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._data.status import Status, has
from jaxsplines._linalg import banded
from jaxsplines._solve.design import make_design
from jaxsplines._solve.families import Family
from jaxsplines._solve.penalised import Inverse, NormalEquations, PenalisedSolution
from jaxsplines._solve.penalties import Penalty
from jaxsplines._solve.reweighting import (
    TOLERANCE,
    Expansion,
    Model,
    ModelSmoother,
    Reweighting,
    lower_bound,
)

# A search first fits this many strengths roughly, each from the last, and starts between them.
_ANCHORS = 8
_ANCHOR_TOLERANCE = 0.1
_SEARCH_TOLERANCE = 1e-8


class SplineModel(Model):
    """A banded design. Its states hold the unknowns, and their part outside the null space."""

    def __init__(
        self, space: Space, breaks: Array, x: Array, series: int, penalty: Penalty
    ) -> None:
        self.design, self.penalty = make_design(space, breaks, x, series), penalty
        self.equations = functools.partial(NormalEquations, space, breaks, penalty=penalty)
        self.idle = space.idle(breaks)

    def values(self, unknowns: Array) -> Array:
        return self.design.values(unknowns)

    def project(self, values: Array) -> Array:
        return self.design.project(values)

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        gram, projected = self.design.normal_equations(weights, values)
        return jnp.where(self.idle[:, None], 0, gram), projected

    def pull(self, strength: Array, penalised: Array) -> Array:
        return strength[None] * self.penalty.multiply(penalised)

    def invert(self, gram: Array, strength: Array) -> Inverse:
        equations = self.equations(gram)
        # The strength is capped once, so that the objective does not change with the weights.
        equations.most = strength
        inverse = equations.invert(strength)
        log_strength = jnp.log(jnp.where(strength > 0, strength, 1))
        return inverse._replace(
            log_determinant=inverse.log_determinant - equations.rank * log_strength
        )

    def solve(self, inverse: Inverse, vector: Array) -> Array:
        return jnp.stack(inverse.parts(vector))

    def edf(self, gram: Array, inverse: Inverse) -> Array:
        return banded.trace_of_product(inverse.band(), gram)


class FamilySmoother(ModelSmoother):
    """Deviance plus lam times a penalty."""

    known_scale = True

    def __init__(
        self,
        family: Family,
        space: Space,
        points: Points,
        offset: Array,
        breaks: Array,
        penalty: Penalty,
    ) -> None:
        self.breaks, series = breaks, max(points.series, len(offset), len(breaks))
        self.screening = family.screen(points, series)
        self.failed = self.screening.failed
        x, y, weights = points.made_safe(jnp.zeros(series), self.failed, breaks)
        model = self.model = SplineModel(space, breaks, x, series, penalty)
        offset = jnp.where(jnp.isfinite(offset), offset, 0)
        self.reweighting = Reweighting(model, family, y, weights, offset)
        self.first = model.equations(self.reweighting.first_gram)

        self.n_points = self.capacity = self.screening.n_points.astype(y.dtype)
        self.nullity, self.log_unit = self.first.nullity, penalty.log_unit
        self.upper = self.first.upper
        self.lower = lower_bound(self.first.lower, self.upper, penalty.band())
        self.anchors: Array | None = None

    def solve(self, strength: Array) -> PenalisedSolution:
        """The fit. Its rank is judged at the first weights, since separation drives some to 0."""
        strength, reweighting = self.capped(strength), self.reweighting
        state, status = reweighting.solve(strength)
        _, rank, of_design = self.first.solve(strength, reweighting.first_projected)
        _, _, gram, inverse = reweighting.trial(strength, state).details
        edf = jnp.where(strength == 0, jnp.round(rank), self.model.edf(gram, inverse))
        return PenalisedSolution(state[0], edf, status | of_design)

    def capped(self, strength: Array) -> Array:
        """At most the strength that is as good as infinite."""
        return jnp.where(strength > self.first.most, self.first.most, strength)

    def expand(self, strength: Array) -> Expansion:
        strength = self.capped(strength)
        if self.anchors is None:
            return self.reweighting.expand(strength)
        place = (self.upper - jnp.log(strength)) / (self.upper - self.lower) * (_ANCHORS - 1)
        distances = jnp.clip(place, 0, _ANCHORS - 1)[None] - np.arange(_ANCHORS)[:, None]
        shares = jnp.maximum(1 - jnp.abs(distances), 0)
        start = (shares[:, None, None] * self.anchors).sum(axis=0)
        return self.reweighting.iterate(strength, start, _SEARCH_TOLERANCE, ~self.failed)[1].details

    def for_search(self) -> "FamilySmoother":
        reweighting = self.reweighting

        def soften(previous: tuple[Array, Array], index: Array) -> tuple[tuple, Array]:
            state, hopeless = previous
            strength = jnp.exp(self.upper + (self.lower - self.upper) * index / (_ANCHORS - 1))
            tolerance = jnp.where(index == 0, TOLERANCE, _ANCHOR_TOLERANCE)
            state, last = reweighting.iterate(strength, state, tolerance, ~hopeless)
            # What the stiffest curve separates, every curve does.
            hopeless |= (index == 0) & has(reweighting.diagnose(last), Status.SEPARATED)
            return (state, hopeless), state

        start = (reweighting.start(jnp.exp(self.upper)), self.failed)
        quick = copy.copy(self)
        (_, quick.failed), quick.anchors = lax.scan(soften, start, jnp.arange(_ANCHORS))
        return quick
