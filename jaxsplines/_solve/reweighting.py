"""Minimise deviance plus penalty by iteratively reweighted least squares.

This is Newton's method: each step solves the penalised least-squares problem that matches the loss
at the last one, and is halved until the objective falls. A constraint's cone is convex, so a halved
step stays inside it. See Wood (2017), Generalized Additive Models: An Introduction with R.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._data.status import Status, flag
from jaxsplines._optimise.newton import Trial, descend
from jaxsplines._solve.equations import Equations, Inverse, Prior
from jaxsplines._solve.loss import Loss, Quadratic

# Decrements are in units of deviance, at the mean weight.
TOLERANCE = 1e-10
# At the optimum these steps have no length, but each makes another order of derivatives exact.
DERIVATIVE_STEPS = 3
_STALLED = 1e-3
# Once the deviance has stalled, only a diverging curve still moves this much in a step.
_DRIFT = 3e-3
_LONGEST_FIRST_STEP = 10.0
_RELATIVE_ROUNDING = 1e-14
# Separation drives some weights to 0. This share of the diagonal keeps their pivots above rounding.
_DAMPING = 1e-14


class TrialFit(NamedTuple):
    """What a trial found besides its step."""

    near: Quadratic
    penalty: Array
    inverse: Inverse


def damped(equations: Equations, gram: Array) -> Array:
    """The Gram matrix at working weights, made safe to factor."""
    return equations.inflated(gram, _DAMPING)


class Reweighting:
    """The iteration for a tile of series. Its loops have no usable derivative."""

    def __init__(self, loss: Loss, equations: Equations) -> None:
        self.loss, self.equations = loss, equations
        weights, least = loss.weights, loss.family.least_loss(loss.y)
        self.rounding = _RELATIVE_ROUNDING * (weights * (jnp.abs(least) + 1)).sum(axis=1)
        self.mean_weight = divide_or_zero(weights.sum(axis=1), (weights > 0).sum(axis=1))

    def trial(self, prior: Prior, state: Array) -> Trial[TrialFit]:
        """The objective at a state, and Newton's step from it."""
        equations, near = self.equations, self.loss.near(state[0])
        safe = near._replace(gram=damped(equations, near.gram))
        step, inverse = equations.newton_step(safe, prior, state)
        pull = equations.pull(prior.strength, state)
        penalty = (pull * state[-1]).sum(axis=0)
        decrement = (step[0] * near.score - step[-1] * pull).sum(axis=0)
        # Where the variance has all but vanished, a step could take fifty halvings.
        reach = _LONGEST_FIRST_STEP + jnp.abs(state[0]).sum(axis=0)
        step *= (reach / jnp.maximum(jnp.abs(step[0]).mean(axis=0), reach))[None, None]
        return Trial(near.deviance + penalty, step, decrement, TrialFit(near, penalty, inverse))

    def iterate(
        self,
        prior: Prior,
        start: Array,
        waiting: Array,
        tolerance: Array | float = TOLERANCE,
        *,
        last_step: bool = False,
    ) -> tuple[Array, Trial[TrialFit]]:
        """The optimum of the series that are `waiting`, and the trial there. See `descend`."""
        return descend(
            lambda state: self.trial(prior, state),
            start,
            waiting=waiting,
            tolerance=tolerance * self.mean_weight,
            rounding=self.rounding,
            last_step=last_step,
        )

    def diagnose(self, last: Trial[TrialFit]) -> Array:
        """The flags of an iteration that ended on this trial."""
        drift = jnp.abs(self.loss.design.values(last.step[0]))
        drifting = ((drift > _DRIFT) & (self.loss.weights > 0)).any(axis=1)
        separated = drifting & (last.decrement < _STALLED * self.mean_weight)
        unsettled = ~separated & ~(last.decrement <= TOLERANCE * self.mean_weight)
        return flag(separated, Status.SEPARATED) | flag(unsettled, Status.NOT_CONVERGED)
