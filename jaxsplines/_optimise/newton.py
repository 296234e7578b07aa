"""Newton's method with step halving, for every series of a tile at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_MOST_TRIALS = 100


class Trial(NamedTuple):
    """An objective at one point for each series. The series are on the last axis."""

    value: Array
    step: Array
    decrement: Array
    """How much the objective would fall, were it quadratic."""
    details: Any = None


def descend(
    evaluate: Callable[[Array], Trial],
    start: Array,
    *,
    waiting: Array,
    tolerance: Array | float,
    rounding: Array | float,
) -> tuple[Array, Trial]:
    """Step until the decrement is below `tolerance`. Returns the point, and the trial there.

    A series that has converged stands still, so neighbours never change its result.

    Args:
        waiting: `(series,)`; the others stay at `start`.
        rounding: A rise of the objective that is too small to halve the step for.
    """

    def advance(state: tuple) -> tuple:
        count, waiting, point, best, _ = state
        moved = jnp.where(waiting, point + best.step, point)
        trial = evaluate(moved)
        accepted = (count == 0) | (trial.value <= best.value + rounding)
        halved = Trial(best.value, best.step / 2, best.decrement / 2)
        best = jax.tree.map(
            lambda a, b: jnp.where(accepted, a, b), trial._replace(details=None), halved
        )
        waiting &= (best.decrement > tolerance) & (count < _MOST_TRIALS)
        return count + 1, waiting, jnp.where(accepted, moved, point), best, trial.details

    evaluate = jax.jit(evaluate)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start))
    state = (0, waiting, start, zeros._replace(details=None), zeros.details)
    _, _, point, best, details = lax.while_loop(lambda s: (s[0] == 0) | s[1].any(), advance, state)
    return point, best._replace(details=details)


def without_derivative(function: Callable[[], Any]) -> Any:
    """The function's result as a constant, so that JAX does not differentiate its loops."""
    converted, inputs = jax.closure_convert(function)
    return converted(*lax.stop_gradient(inputs))
