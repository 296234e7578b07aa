"""Any `Model` as a `Smoother`, so that its lams can be chosen.

For least squares the evidence at any lam follows from the normal equations alone. Other families
reweight to the optimum, and use Laplace's approximation there.
"""

import copy
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._data.status import Status, has
from jaxsplines._optimise.newton import without_derivative
from jaxsplines._solve.criteria import LEAST_RELATIVE_MISFIT, Evidence, Smoother
from jaxsplines._solve.design import leave_one_out_factors, leverages
from jaxsplines._solve.equations import FreeInverse, Prior
from jaxsplines._solve.loss import Quadratic
from jaxsplines._solve.model import Inputs, Model
from jaxsplines._solve.problem import Problem
from jaxsplines._solve.rank import factor_with_bridge
from jaxsplines._solve.reweighting import DERIVATIVE_STEPS, TOLERANCE, Reweighting, TrialFit, damped
from jaxsplines._solve.row_problem import RowProblem
from jaxsplines._solve.stiff import lightest_share

Result = TypeVar("Result")

# Rank is judged at most this far above the faintest strength, lest the data round away.
_LOG_RANK_RANGE = 27.0
# A search first fits this many strengths roughly, each from the last, and starts between them.
_ANCHORS = 8
_ANCHOR_TOLERANCE, _SEARCH_TOLERANCE = 0.1, 1e-8


def _row_evidence(problem: RowProblem) -> tuple[Evidence, Array, Array]:
    """The evidence, the penalty and the edf of stiff series."""
    fit = problem.solve()
    deviance, penalty = problem.deviance_and_penalty(fit)
    return Evidence(deviance + penalty, problem.log_determinant(fit)), penalty, problem.edf(fit)


class ModelSmoother(Smoother):
    """The penalties that are not `chosen` keep the lams of the inputs."""

    def __init__(self, model: Model, chosen: Sequence[int], inputs: Inputs) -> None:
        problem = Problem(model, inputs)
        self.loss, self.equations, self.first = problem.loss, problem.equations, problem.first
        self.chosen, self.failed = np.array(chosen), problem.failed
        self.known_scale = model.family.known_scale
        self.has_several_terms = self.equations.terms > 1
        self.n_points = self.capacity = problem.screening.n_points.astype(float)
        self.stiff = problem.stiff
        # The light points of a stiff series set how small a misfit or a strength still matters.
        light = self.stiff.choose(lightest_share(self.loss.weights), jnp.ones(1))
        self.least_misfit = LEAST_RELATIVE_MISFIT * light * lax.stop_gradient(self.first.deviance)
        self.range = self.equations.strength_range(self.first.gram, self.known_scale)
        self.upper = self.range.upper[self.chosen]
        self.lower = self.range.lower[self.chosen] + jnp.log(light)[None]
        self.log_unit = self.equations.log_unit[self.chosen]
        self.given = problem.strength + jnp.zeros_like(self.range.lower)

        # One judgement of rank serves every strength, which keeps the criterion smooth.
        moderate = self._strengths(jnp.exp(jnp.minimum(self.upper, self.lower + _LOG_RANK_RANGE)))
        arrays = lax.stop_gradient((self.first.gram, moderate))
        factored = factor_with_bridge(self.equations, *arrays, self.failed)
        self.prior = factored.prior
        penalised = jnp.where(moderate > 0, self.equations.ranks, 0).sum(axis=0)
        held = (
            0 if self.prior.held is None else (self.prior.held & ~self.equations.idle).sum(axis=0)
        )
        unpenalised = (~self.equations.idle).sum(axis=0) - penalised
        self.nullity = self.stiff.choose(unpenalised, unpenalised - held)

        quadratic = model.family.is_quadratic
        self.reweighting = None if quadratic else Reweighting(self.loss, self.equations)
        self.anchors: Array | None = None

    def evidence(self, strength: Array) -> Evidence:
        if self.reweighting is not None:
            return self.evidence_and_slopes(strength)[0]
        inverse = self.equations.invert(self.first.gram, self._prior(strength))
        misfit = self.first.deviance - inverse.explained(self.first.score)
        evidence = Evidence(misfit, inverse.log_determinant)
        return self._repaired(evidence, lambda problem: _row_evidence(problem)[0], strength)

    def evidence_and_slopes(self, strength: Array) -> tuple[Evidence, Evidence]:
        """The slopes are those at fixed working weights, which is what defines the edf."""
        prior, gram = self._prior(strength), self.first.gram
        if self.reweighting is None:
            state, inverse = self._first_solution(prior)
            misfit = self.first.deviance - inverse.explained(self.first.score)
            penalty = (self.equations.pull(prior.strength, state) * state[-1]).sum(axis=0)
        else:
            near, penalty, inverse = self._at_optimum(self.reweighting, prior)  # type: ignore[assignment]
            misfit, gram = near.deviance + penalty, near.gram
        parts = Evidence(misfit, inverse.log_determinant), penalty, inverse.edf(gram)
        evidence, penalty, edf = self._repaired(parts, _row_evidence, strength)
        return evidence, Evidence(penalty, self.nullity - edf)

    def leave_one_out(self, strength: Array) -> Array:
        state, inverse = self._first_solution(self._prior(strength))
        design, y, weights = self.loss.design, self.loss.y, self.loss.weights
        factors, _ = leave_one_out_factors(leverages(design, inverse.trace, weights))
        errors = self._repaired(
            factors * (y - design.values(state[0])),
            lambda problem: problem.left_out_residuals(problem.solve()),
            strength,
        )
        return (weights * errors**2).sum(axis=1)

    def for_search(self) -> "ModelSmoother":
        reweighting = self.reweighting
        if reweighting is None or self.has_several_terms:
            return self

        def soften(
            previous: tuple[Array, Array], index: Array
        ) -> tuple[tuple[Array, Array], Array]:
            state, failed = previous
            strength = jnp.exp(self.upper + (self.lower - self.upper) * index / (_ANCHORS - 1))
            tolerance = jnp.where(index == 0, TOLERANCE, _ANCHOR_TOLERANCE)
            state, last = reweighting.iterate(self._prior(strength), state, ~failed, tolerance)
            # What the stiffest curve separates, every curve does.
            failed |= (index == 0) & has(reweighting.diagnose(last), Status.SEPARATED)
            return (state, failed), state

        start = (self._first_solution(self._prior(jnp.exp(self.upper)))[0], self.failed)
        quick = copy.copy(self)
        (_, failed), quick.anchors = lax.scan(soften, start, jnp.arange(_ANCHORS))
        quick.failed = self.stiff.choose(self.failed, failed)
        return quick

    def approximation(self, strength: Array) -> tuple[Smoother, Array]:
        """The working least-squares problem, in which a separated direction has no weight left."""
        if self.reweighting is None:
            return super().approximation(strength)
        prior = self._prior(strength)
        state, last = self.reweighting.iterate(prior, self._first_solution(prior)[0], ~self.failed)
        deviance, score, gram = last.details.near
        load = score + self.equations.multiply(gram, state[0])
        working = copy.copy(self)
        working.reweighting = None
        deviance += (state[0] * (load + score)).sum(axis=0)
        working.first = Quadratic(deviance, load, damped(self.equations, gram))
        return working, self.stiff.choose(self.failed, self.reweighting.diagnose(last) != 0)

    def _repaired(
        self, results: Result, redo: Callable[[RowProblem], Result], strength: Array
    ) -> Result:
        return self.stiff.repaired(results, redo, self._strengths(strength))

    def _strengths(self, chosen: Array) -> Array:
        return self.range.capped(self.given.at[self.chosen].set(chosen))

    def _prior(self, strength: Array) -> Prior:
        return self.prior._replace(strength=self._strengths(strength))

    def _first_solution(self, prior: Prior) -> tuple[Array, FreeInverse]:
        inverse, score = self.equations.invert(self.first.gram, prior), self.first.score
        return inverse.corrected(self.equations.zero_state(score), score), inverse

    def _at_optimum(self, reweighting: Reweighting, prior: Prior) -> TrialFit:
        """The objective at its optimum. For series that have none, it has no derivative."""
        if self.anchors is not None:
            place = (self.upper - jnp.log(prior.strength)) / (self.upper - self.lower)
            distances = jnp.clip(place, 0, 1) * (_ANCHORS - 1) - np.arange(_ANCHORS)[:, None]
            shares = jnp.maximum(1 - jnp.abs(distances), 0)
            start = (shares[:, None, None] * self.anchors).sum(axis=0)
            return reweighting.iterate(prior, start, ~self.failed, _SEARCH_TOLERANCE)[1].details

        def search() -> tuple[Array, TrialFit, Array]:
            state, last = reweighting.iterate(prior, self._first_solution(prior)[0], ~self.failed)
            return state, last.details, reweighting.diagnose(last) == 0

        state, details, settled = without_derivative(search)
        refined, _ = self.equations.refine(
            details.inverse,
            prior.strength,
            state,
            lambda _, unknowns: self.loss.score(unknowns),
            DERIVATIVE_STEPS,
        )
        strength = jnp.where(settled[None], prior.strength, lax.stop_gradient(prior.strength))
        state = jnp.where(settled[None, None], refined, state)
        return reweighting.trial(prior._replace(strength=strength), state).details
