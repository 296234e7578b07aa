"""Newton's method with step halving, for every series of a tile at once."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

_MOST_TRIALS = 100


class Trial(NamedTuple, Generic[T]):
    """An objective at one point for each series. The series are on the last axis."""

    value: Array
    step: Array
    decrement: Array
    """How much the step would lower the objective, were that quadratic."""
    details: T
    """Whatever else the caller wants to know of the last trial."""


def descend(
    evaluate: Callable[[Array], Trial[T]],
    start: Array,
    *,
    waiting: Array,
    tolerance: Array | float,
    rounding: Array | float,
    last_step: bool = False,
) -> tuple[Array, Trial[T]]:
    """Step until the decrement is below `tolerance`. Return the point, and the trial there.

    A series that has converged stands still, so neighbours never change its result.

    Args:
        waiting: `(series,)`; the others stay at `start`.
        rounding: A rise of the objective that is too small to halve the step for.
        last_step: Whether to take the step that met the tolerance too, which squares the error.
    """

    def advance(state: tuple) -> tuple:
        count, waiting, point, previous, _ = state
        moved = jnp.where(waiting, point + previous.step, point)
        trial = evaluate(moved)
        accepted = (count == 0) | (trial.value <= previous.value + rounding)
        halved = Trial(previous.value, previous.step / 2, previous.decrement / 2, None)
        best = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), Trial(*trial[:3], None), halved)
        unsettled = best.decrement > tolerance
        if last_step:
            unsettled |= (count == 0) | (previous.decrement > tolerance)
        waiting &= unsettled & (count < _MOST_TRIALS)
        return count + 1, waiting, jnp.where(accepted, moved, point), best, trial.details

    # The first trial runs inside the loop too, so that `evaluate` is compiled once.
    evaluate = jax.jit(evaluate)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start))
    state = (0, waiting, start, zeros._replace(details=None), zeros.details)
    _, _, point, best, details = lax.while_loop(lambda s: (s[0] == 0) | s[1].any(), advance, state)
    return point, best._replace(details=details)


def without_derivative(function: Callable[[], T]) -> T:
    """Return the function's result as a constant, so that JAX does not differentiate its loops."""
    converted, inputs = jax.closure_convert(function)
    return converted(*lax.stop_gradient(inputs))
