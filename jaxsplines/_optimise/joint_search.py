"""Minimise a smoothing criterion over several `log(lam)`s at once, between bounds.

A global line search along each in turn finds the right valley, and Newton's method finds its floor.
Positions are `(terms, series)`.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._linalg import dense
from jaxsplines._optimise.line_search import Score, minimise
from jaxsplines._optimise.newton import Trial, descend

_SWEEPS = 2
_LONGEST_STEP = 2.0
# The least fall of the objective that is worth a step, and its rounding, in units of deviance.
_TOLERANCE = 1e-10
_ROUNDING = 1e-9
_AT_BOUND = 1e-9

T = TypeVar("T")
Objective = Callable[[Array], Array]


def sweep(score: Callable[[Array], Score], start: Array, lower: Array, upper: Array) -> Array:
    """Move each position in turn to the best place between its bounds."""

    def search(step: Array, position: Array) -> Array:
        j = step % len(start)
        best = minimise(lambda at: score(position.at[j].set(at)), lower[j], upper[j])
        return position.at[j].set(jnp.maximum(best.position, lower[j]))

    return lax.fori_loop(0, 1 if len(start) == 1 else _SWEEPS * len(start), search, start)


def polish(objective: Objective, start: Array, lower: Array, upper: Array, waiting: Array) -> Array:
    """The nearest minimum between the bounds, for the series that are `waiting`."""

    def evaluate(position: Array) -> Trial[None]:
        slopes, curvature, value = jacobian(functools.partial(gradient, objective), position)
        at_lower, at_upper = at_bounds(position, lower, upper)
        held = (at_lower & (slopes > 0)) | (at_upper & (slopes < 0))
        # Negative curvature counts as positive, so that the step leads downhill.
        root = dense.eliminate(dense.without(curvature, held), rule=dense.sizeable_pivot).root
        step = -dense.multiply(dense.gram_of(root), slopes)
        step = jnp.where((at_lower & (step < 0)) | (at_upper & (step > 0)), 0, step)
        room = jnp.minimum(jnp.where(step > 0, upper - position, position - lower), _LONGEST_STEP)
        share = jnp.where(jnp.abs(step) > jnp.maximum(room, 0), room / jnp.abs(step), 1).min(axis=0)
        return Trial(value, share[None] * step, -(step * slopes).sum(axis=0), None)

    return descend(evaluate, start, waiting=waiting, tolerance=_TOLERANCE, rounding=_ROUNDING)[0]


def at_bounds(position: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Which positions are at their lower bound, and which at their upper one."""
    return position < lower + _AT_BOUND, position > upper - _AT_BOUND


def gradient(objective: Objective, position: Array) -> tuple[Array, Array]:
    """Each series' slopes, and its value."""
    value, pull_back = jax.vjp(objective, position)
    return pull_back(jnp.ones_like(value))[0], value


def jacobian(
    function: Callable[[Array], tuple[Array, T]], position: Array
) -> tuple[Array, Array, T]:
    """Differentiate a function that returns an array shaped like `position`, and something else.

    Returns:
        That array, its `(series, terms, terms)` derivatives, and the other result.
    """

    def along(direction: Array) -> tuple[Array, Array, T]:
        direction = jnp.broadcast_to(direction[:, None], position.shape)
        return jax.jvp(function, (position,), (direction,), has_aux=True)

    value, changes, other = jax.vmap(along, out_axes=(None, 0, None))(jnp.eye(len(position)))
    return value, changes.T, other
