"""Search along `log(lam)`, for every series of a tile at once.

Each series' course depends on its own values alone, so neighbours never change a result.
Neither search is differentiable: callers differentiate the condition that it solves.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, pad_axis

# A criterion is a sum of logistic curves in log(lam), each about 4 wide.
_GRID_STEP = 1.5
_MOST_GRID_POINTS = 48
# Shares of the degrees of freedom: where a minimum is suspect, and where the grid ends.
_ROUGH, _INTERPOLATING = 0.75, 0.99
# By how much rough fits must beat a smoother minimum: a third of the error variance.
_DECISIVE = math.log(3)
_ROUNDING = 1e-9
_TOLERANCE = 1e-4
_MOST_STEPS = 60
_BISECTIONS = 7
_GOLDEN = (3 - math.sqrt(5)) / 2


class Score(NamedTuple):
    """A criterion at one `log(lam)` for each series."""

    value: Array
    """On the scale of the logarithm of an error variance."""
    complexity: Array
    """Falls with `log(lam)` at a rate from 0, for the stiffest fit, to 1, for interpolation."""


class Minimum(NamedTuple):
    """Where a search ended."""

    position: Array
    interior: Array
    """Whether the slope is zero there."""
    at_upper: Array
    interpolates: Array
    """Whether the criterion fell all the way to interpolation."""


class _Trial(NamedTuple):
    at: Array
    value: Array


def minimise(score: Callable[[Array], Score], lower: Array, upper: Array) -> Minimum:
    """The global minimum between `(series,)` bounds, short of interpolation if there is one.

    Near interpolation a criterion rests on a few residuals, and is often low by chance.
    A minimum there counts only if the criterion is decisively lower on the way to it.
    """
    step = jnp.maximum(_GRID_STEP, (upper - lower) / (_MOST_GRID_POINTS - 1))
    values, smooth_count, count = _tabulate(score, lower, upper, step)
    index = jnp.arange(len(values), dtype=count.dtype)[:, None]
    inner = (index > 0) & (index < count[None] - 1)
    before, after = pad_axis(values, 1, -1), pad_axis(values, -1, 1)
    # Where the criterion is flat, the stiffest fit wins.
    values = jnp.where(index == 0, values - _ROUNDING, values)
    dips = ((index == 0) | (values <= before)) & ((index == count[None] - 1) | (values <= after))
    gain = divide_or_zero((before - after) ** 2, 8 * (before + after - 2 * values))
    depths = jnp.where(dips & (index < count[None]), values - jnp.where(inner, gain, 0), jnp.inf)
    smooth_depths = jnp.where(index < smooth_count[None], depths, jnp.inf)

    def value_at(k: Array) -> Array:
        return jnp.where(index == k[None], values, 0).sum(axis=0)

    trusted = smooth_depths.min(axis=0) < value_at(smooth_count - 1) + _DECISIVE
    best = jnp.where(trusted[None], smooth_depths, depths).argmin(axis=0).astype(count.dtype)
    interior = (best > 0) & (best < count - 1)
    trials = (_Trial(upper - k * step, value_at(k)) for k in (best + 1, best, best - 1))
    position = _refine(lambda at: score(at).value, *trials, waiting=interior)
    return Minimum(position, interior, best == 0, ~interior & (best >= smooth_count))


def _tabulate(
    score: Callable[[Array], Score], lower: Array, upper: Array, step: Array
) -> tuple[Array, Array, Array]:
    """Values from `upper` downwards, how many of them are of smooth fits, and how many in all."""

    def descend(state: tuple) -> tuple:
        going, k, values, previous, smooth_count, count = state
        at = upper - k * step
        value, complexity = (jnp.broadcast_to(a, going.shape) for a in score(at))
        share = jnp.where(k == 0, 0, (complexity - previous) / step)
        going &= jnp.isfinite(value) | (k == 0)
        values = lax.dynamic_update_index_in_dim(values, jnp.where(going, value, 0), k, 0)
        smooth_count += going & (share < _ROUGH) & (smooth_count == k)
        count += going
        going &= (share < _INTERPOLATING) & (at > lower) & (k + 1 < _MOST_GRID_POINTS)
        return going, k + 1, values, complexity, smooth_count, count

    score = jax.jit(score)
    zeros = jnp.zeros_like(jax.eval_shape(score, upper).value)
    none = zeros.astype(jnp.int32)
    table = jnp.zeros((_MOST_GRID_POINTS, len(zeros)), zeros.dtype)
    start = (none == 0, jnp.int32(0), table, zeros, none, none)
    _, _, values, _, smooth_count, count = lax.while_loop(lambda s: s[0].any(), descend, start)
    return values, smooth_count, count


def _either(condition: Array, first: _Trial, second: _Trial) -> _Trial:
    return _Trial(*(jnp.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def _to_vertex(centre: _Trial, second: _Trial, third: _Trial) -> Array:
    """The step from `centre` to the vertex of the parabola through three trials."""
    near, far = second.at - centre.at, third.at - centre.at
    rise, far_rise = second.value - centre.value, third.value - centre.value
    return divide_or_zero(rise * far**2 - far_rise * near**2, 2 * (rise * far - far_rise * near))


def _refine(
    function: Callable[[Array], Array], left: _Trial, best: _Trial, right: _Trial, *, waiting: Array
) -> Array:
    """Brent's method, and a last parabola through its bracket, which squares the tolerance."""

    def advance(state: tuple) -> tuple:
        waiting, k, left, right, best, second, third, last, older = state
        room = jnp.where(2 * best.at < left.at + right.at, right.at, left.at) - best.at
        move = _to_vertex(best, second, third)
        inside = (best.at + move > left.at) & (best.at + move < right.at)
        parabolic = inside & (2 * jnp.abs(move) < jnp.abs(older))
        move = jnp.where(parabolic, move, _GOLDEN * room)
        cramped = jnp.minimum(best.at + move - left.at, right.at - best.at - move) < _TOLERANCE
        move = jnp.where(
            cramped | (jnp.abs(move) < _TOLERANCE), jnp.copysign(_TOLERANCE, room), move
        )
        at = jnp.where(waiting, best.at + move, best.at)
        trial = _Trial(at, function(at))

        better = waiting & (trial.value < best.value)
        bound, on_left = _either(better, best, trial), better == (move > 0)
        left = _either(waiting & on_left, bound, left)
        right = _either(waiting & ~on_left, bound, right)
        runner_up = better | (trial.value < second.value)
        third = _either(runner_up, second, _either(trial.value < third.value, trial, third))
        second, best = _either(runner_up, bound, second), _either(better, trial, best)
        wide = jnp.maximum(best.at - left.at, right.at - best.at) > 3 * _TOLERANCE
        older = jnp.where(parabolic, last, room)
        waiting &= wide & (k < _MOST_STEPS)
        return waiting, k + 1, left, right, best, second, third, move, older

    width = right.at - left.at
    start = (waiting, 0, left, right, best, left, right, width, width)
    _, _, left, right, best, *_ = lax.while_loop(lambda s: s[0].any(), advance, start)
    return jnp.where(waiting, best.at + _to_vertex(best, left, right), best.at)


def find_root(
    function: Callable[[Array], Array], lower: Array, upper: Array
) -> tuple[Array, Array, Array]:
    """Where a falling function crosses zero, by bisection and then the Illinois method.

    Returns:
        The root, and the function's values at `lower` and `upper`.
    """

    def advance(state: tuple) -> tuple:
        waiting, k, kept, latest, at_ends = state
        secant = divide_or_zero(latest.value, latest.value - kept.value)
        at = latest.at + jnp.where(k < 2 + _BISECTIONS, 0.5, secant) * (kept.at - latest.at)
        # The first two steps try the ends, so that the function is compiled once.
        at = jnp.where(k == 0, lower, jnp.where(k == 1, upper, at))
        trial = _Trial(at, function(at))
        at_ends = jnp.where(jnp.arange(2)[:, None] == k, trial.value[None], at_ends)
        crossed = (k == 1) | ((trial.value > 0) != (latest.value > 0))
        faded = kept._replace(value=jnp.where(k < 2 + _BISECTIONS, 1, 0.5) * kept.value)
        moving = (jnp.abs(at - latest.at) > _ROUNDING) & (at_ends[0] > 0) & (at_ends[1] < 0)
        kept, latest = _either(crossed, latest, faded), _either(waiting, trial, latest)
        return waiting & ((k == 0) | moving) & (k < _MOST_STEPS), k + 1, kept, latest, at_ends

    function = jax.jit(function)
    zeros = jnp.zeros_like(jax.eval_shape(function, upper))
    start = (zeros == 0, 0, _Trial(zeros, zeros), _Trial(zeros, zeros), jnp.stack([zeros, zeros]))
    *_, latest, at_ends = lax.while_loop(lambda s: s[0].any(), advance, start)
    return latest.at, at_ends[0], at_ends[1]
