"""Minimise deviance plus penalty by iteratively reweighted least squares, for any design."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._data.status import Status, flag
from jaxsplines._optimise.line_search import Score
from jaxsplines._optimise.newton import Trial, descend, without_derivative
from jaxsplines._solve.criteria import Evidence, Smoother
from jaxsplines._solve.families import Family

# Decrements are in units of deviance, at the mean weight.
TOLERANCE = 1e-10
_STALLED = 1e-3
# Once the deviance has stalled, only a diverging curve still moves this much in a step.
_DRIFT = 3e-3
_LONGEST_FIRST_STEP = 10.0
_RELATIVE_ROUNDING = 1e-14
# Each one makes another order of derivatives exact.
_FINAL_STEPS = 3
# Under a weaker penalty, neighbouring coefficients of the link would differ by hundreds.
_LEAST_STIFFNESS = 1e-4


class Model(abc.ABC):
    """A design B and a penalty S, for a tile. Their arrays have the series on the last axis.

    A `state` is `(parts, size, series)`: first the unknowns, and last the part of them on which
    the penalty acts. Values at the points are `(series, n)`.
    """

    @abc.abstractmethod
    def values(self, unknowns: Array) -> Array:
        """`B c`."""

    @abc.abstractmethod
    def project(self, values: Array) -> Array:
        """`B' v`."""

    @abc.abstractmethod
    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        """`B'WB` and `B' v`."""

    @abc.abstractmethod
    def pull(self, strength: Array, penalised: Array) -> Array:
        """`lam S c`."""

    @abc.abstractmethod
    def invert(self, gram: Array, strength: Array) -> Any:
        """The inverse of `B'WB + lam S`, with the `log_determinant` that `Evidence` defines."""

    @abc.abstractmethod
    def solve(self, inverse: Any, vector: Array) -> Array:
        """The product with an inverse, as a state."""

    @abc.abstractmethod
    def edf(self, gram: Array, inverse: Any) -> Array:
        """The trace of the hat matrix."""


class Expansion(NamedTuple):
    """The objective near one state."""

    deviance: Array
    penalty: Array
    gram: Array
    inverse: Any


class Reweighting:
    """Fits of a family. y and the offset are finite, and absent points have no weight."""

    def __init__(
        self, model: Model, family: Family, y: Array, weights: Array, offset: Array
    ) -> None:
        self.model, self.family = model, family
        self.y, self.weights, self.offset = y, weights, offset
        conjugates = weights * family.conjugate(y)
        self.constant = conjugates.sum(axis=1)
        self.rounding = _RELATIVE_ROUNDING * (jnp.abs(conjugates) + weights).sum(axis=1)
        self.mean_weight = divide_or_zero(weights.sum(axis=1), (weights > 0).sum(axis=1))

        guess = family.first_guess(y, weights)
        _, mean, variance = family.moments(guess)
        response = variance * (guess - offset) + y - mean
        first = model.normal_equations(weights * variance, weights * response)
        self.first_gram, self.first_projected = lax.stop_gradient(first)

    def link(self, unknowns: Array) -> Array:
        """At the points. It is 0 at absent ones, where it might overflow."""
        return jnp.where(self.weights > 0, self.model.values(unknowns) + self.offset, 0)

    def score(self, unknowns: Array) -> Array:
        """Minus half the gradient of the deviance."""
        mean = self.family.moments(self.link(unknowns)).mean
        return self.model.project(self.weights * (self.y - mean))

    def start(self, strength: Array) -> Array:
        """The state that comes closest to y's own link."""
        return self.model.solve(self.model.invert(self.first_gram, strength), self.first_projected)

    def trial(self, strength: Array, state: Array) -> Trial:
        """The objective and Newton's step. The details are an `Expansion`."""
        model, weights, link = self.model, self.weights, self.link(state[0])
        cumulant, mean, variance = self.family.moments(link)
        deviance = 2 * ((weights * (cumulant - self.y * link)).sum(axis=1) + self.constant)
        gram, score = model.normal_equations(weights * variance, weights * (self.y - mean))
        pull, inverse = model.pull(strength, state[-1]), model.invert(gram, strength)
        penalty = (pull * state[-1]).sum(axis=0)
        step = model.solve(inverse, score - pull)
        decrement = (step[0] * score - step[-1] * pull).sum(axis=0)
        # Where the variance has all but vanished, a step could take fifty halvings.
        reach = _LONGEST_FIRST_STEP + jnp.abs(state[0]).sum(axis=0)
        step *= (reach / jnp.maximum(jnp.abs(step[0]).sum(axis=0) / len(score), reach))[None, None]
        expansion = Expansion(deviance, penalty, gram, inverse)
        return Trial(deviance + penalty, step, decrement, expansion)

    def iterate(
        self,
        strength: Array,
        start: Array,
        tolerance: Array | float = TOLERANCE,
        waiting: Array | bool = True,
    ) -> tuple[Array, Trial]:
        """The optimum and the trial there, with no usable derivative."""
        return descend(
            lambda state: self.trial(strength, state),
            start,
            waiting=jnp.broadcast_to(waiting, start.shape[-1:]),
            tolerance=tolerance * self.mean_weight,
            rounding=self.rounding,
        )

    def diagnose(self, last: Trial) -> Array:
        """The flags of an iteration that ended on this trial."""
        drift = jnp.abs(self.model.values(last.step[0]))
        drifting = ((drift > _DRIFT) & (self.weights > 0)).any(axis=1)
        separated = drifting & (last.decrement < _STALLED * self.mean_weight)
        unsettled = ~separated & ~(last.decrement <= TOLERANCE * self.mean_weight)
        return flag(separated, Status.SEPARATED) | flag(unsettled, Status.NOT_CONVERGED)

    def solve(self, strength: Array, start: Array | None = None) -> tuple[Array, Array]:
        """The optimum and its flags. It is differentiated implicitly, unless it is flagged."""

        def search() -> tuple[Array, Any, Array]:
            state, last = self.iterate(strength, self.start(strength) if start is None else start)
            return state, last.details.inverse, self.diagnose(last)

        state, inverse, status = without_derivative(search)

        def refine(_: Array, state: Array) -> Array:
            residual = self.score(state[0]) - self.model.pull(strength, state[-1])
            return state + self.model.solve(inverse, jnp.where(status == 0, residual, 0))

        return lax.fori_loop(0, _FINAL_STEPS, refine, state), status

    def expand(self, strength: Array, start: Array | None = None) -> Expansion:
        """The objective at its optimum; a constant for series that have none."""
        state, status = self.solve(strength, start)
        held = jnp.where(status == 0, strength, lax.stop_gradient(strength))
        return self.trial(held, state).details


class ModelSmoother(Smoother):
    """A smoother that can expand its objective about the optimum, for any strength."""

    model: Model
    known_scale: bool

    @abc.abstractmethod
    def expand(self, strength: Array) -> Expansion: ...

    def evidence(self, strength: Array) -> Evidence:
        return self._with_slopes(strength)[0]

    def leave_one_out(self, strength: Array) -> Array:
        raise NotImplementedError

    def score(self, criterion: str, strength: Array) -> Score:
        """With a known scale, Laplace's approximation to REML, or UBRE; both for one point."""
        if not self.known_scale:
            return super().score(criterion, strength)
        evidence, slopes = self._with_slopes(strength)
        if criterion == "reml":
            total = evidence.misfit + evidence.log_determinant
        else:
            total = evidence.misfit - slopes.misfit - 2 * slopes.log_determinant
        complexity = divide_or_zero(evidence.log_determinant, self.capacity - self.nullity)
        return Score(divide_or_zero(total, self.freedom), complexity)

    def _with_slopes(self, strength: Array) -> tuple[Evidence, Evidence]:
        """The slopes are those at fixed working weights, which is what defines the edf."""
        deviance, penalty, gram, inverse = self.expand(strength)
        return (
            Evidence(deviance + penalty, inverse.log_determinant),
            Evidence(penalty, self.nullity - self.model.edf(gram, inverse)),
        )


def lower_bound(lower: Array, upper: Array, stiffness: Array) -> Array:
    """Raise a search's least `log(strength)` to what a known scale leaves plausible."""
    stiffest = lax.stop_gradient(stiffness[:, 0].max(axis=0))
    least = jnp.log(_LEAST_STIFFNESS / jnp.where(stiffest > 0, stiffest, 1))
    return jnp.maximum(lower, jnp.minimum(least, (lower + upper) / 2))
