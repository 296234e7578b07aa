"""Choose the strengths of several penalties at once.

A global line search along each `log(strength)` in turn finds the right valley, on a
least-squares problem that takes no pass over the points. Newton's method finds its floor.
Positions are `(chosen terms, series)`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._linalg import dense
from jaxsplines._optimise.line_search import Score, minimise
from jaxsplines._optimise.newton import Trial, descend

_SWEEPS = 2
_LONGEST_STEP = 2.0
# In units of deviance.
_TOLERANCE = 1e-10
_ROUNDING = 1e-9
_AT_BOUND = 1e-9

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

    def evaluate(position: Array) -> Trial:
        value, slopes, curvature = expansion(objective, position)
        at_lower, at_upper = at_bounds(position, lower, upper)
        held = (at_lower & (slopes > 0)) | (at_upper & (slopes < 0))
        # Negative curvature counts as positive, so that the step leads downhill.
        root = dense.eliminate(_without(curvature, held), rule=dense.sizeable_pivot).root
        step = -dense.multiply(dense.gram_of(root), slopes)
        step = jnp.where((at_lower & (step < 0)) | (at_upper & (step > 0)), 0, step)
        room = jnp.minimum(jnp.where(step > 0, upper - position, position - lower), _LONGEST_STEP)
        share = jnp.where(jnp.abs(step) > jnp.maximum(room, 0), room / jnp.abs(step), 1).min(axis=0)
        return Trial(value, share[None] * step, -(step * slopes).sum(axis=0))

    return descend(evaluate, start, waiting=waiting, tolerance=_TOLERANCE, rounding=_ROUNDING)[0]


def at_bounds(position: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Which positions are at their lower bound, and which at their upper one."""
    return position < lower + _AT_BOUND, position > upper - _AT_BOUND


def gradient(objective: Objective, position: Array) -> tuple[Array, Array]:
    """Each series' value and slopes."""
    value, pull_back = jax.vjp(objective, position)
    return value, pull_back(jnp.ones_like(value))[0]


def expansion(objective: Objective, position: Array) -> tuple[Array, Array, Array]:
    """Each series' value, slopes, and `(series, terms, terms)` second derivatives."""

    def along(direction: Array) -> tuple[tuple[Array, Array], Array]:
        direction = jnp.broadcast_to(direction[:, None], position.shape)
        found, changes = jax.jvp(functools.partial(gradient, objective), (position,), (direction,))
        return found, changes[1]

    (value, slopes), curvature = jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(position)))
    return value, slopes, curvature.T


def sensitivity(objective: Objective, position: Array, interior: Array) -> Array:
    """`(series, terms, terms)`: how a minimum moves for a change in the slopes there."""
    return -dense.invert(_without(expansion(objective, position)[2], ~interior)).matrix


def _without(curvature: Array, held: Array) -> Array:
    return jnp.where(held.T[:, None] | held.T[..., None], 0, curvature)
