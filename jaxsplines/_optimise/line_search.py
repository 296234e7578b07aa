"""Minimise a smoothing criterion, or solve an equation, in the one variable `log(lam)`.

All series of a tile are searched at once, but each one's steps depend on its own values alone, so
its neighbours never change its result. Neither search is differentiable: callers differentiate the
condition that it solves.

References:
    Brent (1973), Algorithms for Minimization without Derivatives.
    Dowell and Jarratt (1971), A modified regula falsi method for computing the root of an equation,
    for the Illinois method.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, pad_axis, where_rows

# A criterion is a sum of logistic curves in log(lam), each about 4 wide.
_GRID_STEP = 1.5
_MOST_GRID_POINTS = 48
# Shares of the degrees of freedom. Past the first a fit is *rough*; at the second the grid ends.
_ROUGH, _INTERPOLATING = 0.75, 0.99
# By how much rough fits must beat a smoother minimum: a third of the error variance.
_DECISIVE = math.log(3)
_ROUNDING = 1e-9
# The precision of a minimum in log(lam), before the last parabolic step.
_TOLERANCE = 1e-4
_MOST_STEPS = 60
_BISECTIONS = 7
_GOLDEN_SECTION = (3 - math.sqrt(5)) / 2


class Score(NamedTuple):
    """A criterion at one `log(lam)` for each series."""

    value: Array
    """The criterion, on the scale of the logarithm of an error variance."""
    complexity: Array
    """A quantity whose slope in `log(lam)` is 0 for the stiffest fit and -1 at interpolation."""


class Minimum(NamedTuple):
    """The result of `minimise`. Each field is `(series,)`."""

    position: Array
    interior: Array
    """Whether the minimum lies strictly between the bounds, so that the slope is zero there."""
    at_upper: Array
    interpolates: Array
    """Whether the criterion fell all the way to interpolation."""


class _Trial(NamedTuple):
    at: Array
    value: Array


def minimise(score: Callable[[Array], Score], lower: Array, upper: Array) -> Minimum:
    """Find the global minimum between `(series,)` bounds: on a grid, then by Brent's method.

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
    below_before = (index == 0) | (values <= before)
    is_minimum = below_before & ((index == count[None] - 1) | (values <= after))
    # Local minima are compared by the vertex of the parabola through each and its neighbours.
    gain = divide_or_zero((before - after) ** 2, 8 * (before + after - 2 * values))
    is_minimum &= index < count[None]
    depths = jnp.where(is_minimum, values - jnp.where(inner, gain, 0), jnp.inf)
    smooth_depths = jnp.where(index < smooth_count[None], depths, jnp.inf)

    def value_at(k: Array) -> Array:
        return jnp.where(index == k[None], values, 0).sum(axis=0)

    trusted = smooth_depths.min(axis=0) < value_at(smooth_count - 1) + _DECISIVE
    best = jnp.where(trusted[None], smooth_depths, depths).argmin(axis=0).astype(count.dtype)
    interior = (best > 0) & (best < count - 1)
    trials = (_Trial(upper - k * step, value_at(k)) for k in (best + 1, best, best - 1))
    position = _brent(lambda at: score(at).value, *trials, active=interior)
    return Minimum(position, interior, best == 0, ~interior & (best >= smooth_count))


def _tabulate(
    score: Callable[[Array], Score], lower: Array, upper: Array, step: Array
) -> tuple[Array, Array, Array]:
    """Evaluate the criterion on a grid, from `upper` down to `lower` or to interpolation.

    Returns:
        The `(grid points, series)` values, how many of them precede the first rough fit, and how
        many there are in all.
    """

    def descend(state: tuple) -> tuple:
        active, k, values, previous, smooth_count, count = state
        at = upper - k * step
        value, complexity = (jnp.broadcast_to(a, active.shape) for a in score(at))
        share = jnp.where(k == 0, 0, (complexity - previous) / step)
        active &= jnp.isfinite(value) | (k == 0)
        values = lax.dynamic_update_index_in_dim(values, jnp.where(active, value, 0), k, 0)
        smooth_count += active & (share < _ROUGH) & (smooth_count == k)
        count += active
        active &= (share < _INTERPOLATING) & (at > lower) & (k + 1 < _MOST_GRID_POINTS)
        return active, k + 1, values, complexity, smooth_count, count

    score = jax.jit(score)
    zeros = jnp.zeros_like(jax.eval_shape(score, upper).value)
    none = zeros.astype(jnp.int32)
    table = jnp.zeros((_MOST_GRID_POINTS, len(zeros)), zeros.dtype)
    start = (none == 0, jnp.int32(0), table, zeros, none, none)
    _, _, values, _, smooth_count, count = lax.while_loop(lambda s: s[0].any(), descend, start)
    return values, smooth_count, count


def _to_vertex(centre: _Trial, second: _Trial, third: _Trial) -> Array:
    """Compute the step from `centre` to the vertex of the parabola through three trials."""
    near, far = second.at - centre.at, third.at - centre.at
    rise, far_rise = second.value - centre.value, third.value - centre.value
    return divide_or_zero(rise * far**2 - far_rise * near**2, 2 * (rise * far - far_rise * near))


def _brent(
    function: Callable[[Array], Array], left: _Trial, best: _Trial, right: _Trial, *, active: Array
) -> Array:
    """Shrink a bracket by Brent's method. A last parabola through it squares the tolerance."""

    def advance(state: tuple) -> tuple:
        active, k, left, right, best, second, third, last, older = state
        room = jnp.where(2 * best.at < left.at + right.at, right.at, left.at) - best.at
        move = _to_vertex(best, second, third)
        inside = (best.at + move > left.at) & (best.at + move < right.at)
        parabolic = inside & (2 * jnp.abs(move) < jnp.abs(older))
        move = jnp.where(parabolic, move, _GOLDEN_SECTION * room)
        near_bound = jnp.minimum(best.at + move - left.at, right.at - best.at - move) < _TOLERANCE
        too_close = near_bound | (jnp.abs(move) < _TOLERANCE)
        move = jnp.where(too_close, jnp.copysign(_TOLERANCE, room), move)
        at = jnp.where(active, best.at + move, best.at)
        trial = _Trial(at, function(at))

        better = active & (trial.value < best.value)
        bound, on_left = where_rows(better, best, trial), better == (move > 0)
        left = where_rows(active & on_left, bound, left)
        right = where_rows(active & ~on_left, bound, right)
        runner_up = better | (trial.value < second.value)
        third = where_rows(runner_up, second, where_rows(trial.value < third.value, trial, third))
        second, best = where_rows(runner_up, bound, second), where_rows(better, trial, best)
        wide = jnp.maximum(best.at - left.at, right.at - best.at) > 3 * _TOLERANCE
        older = jnp.where(parabolic, last, room)
        active &= wide & (k < _MOST_STEPS)
        return active, k + 1, left, right, best, second, third, move, older

    width = right.at - left.at
    start = (active, 0, left, right, best, left, right, width, width)
    _, _, left, right, best, *_ = lax.while_loop(lambda s: s[0].any(), advance, start)
    return jnp.where(active, best.at + _to_vertex(best, left, right), best.at)


def find_root(
    function: Callable[[Array], Array], lower: Array, upper: Array
) -> tuple[Array, Array, Array]:
    """Find where a falling function crosses zero, by bisection and then the Illinois method.

    Returns:
        The root, and the function's values at `lower` and `upper`.
    """

    def advance(state: tuple) -> tuple:
        active, k, kept, latest, at_ends = state
        secant = divide_or_zero(latest.value, latest.value - kept.value)
        at = latest.at + jnp.where(k < 2 + _BISECTIONS, 0.5, secant) * (kept.at - latest.at)
        # The first two steps try the ends, so that the function is compiled once.
        at = jnp.where(k == 0, lower, jnp.where(k == 1, upper, at))
        trial = _Trial(at, function(at))
        at_ends = jnp.where(jnp.arange(2)[:, None] == k, trial.value[None], at_ends)
        crossed = (k == 1) | ((trial.value > 0) != (latest.value > 0))
        # Halving the value at an end that is kept stops regula falsi from stalling on one side.
        damped = kept._replace(value=jnp.where(k < 2 + _BISECTIONS, 1, 0.5) * kept.value)
        moving = (jnp.abs(at - latest.at) > _ROUNDING) & (at_ends[0] > 0) & (at_ends[1] < 0)
        kept, latest = where_rows(crossed, latest, damped), where_rows(active, trial, latest)
        return active & ((k == 0) | moving) & (k < _MOST_STEPS), k + 1, kept, latest, at_ends

    function = jax.jit(function)
    zeros = jnp.zeros_like(jax.eval_shape(function, upper))
    start = (zeros == 0, 0, _Trial(zeros, zeros), _Trial(zeros, zeros), jnp.stack([zeros, zeros]))
    *_, latest, at_ends = lax.while_loop(lambda s: s[0].any(), advance, start)
    return latest.at, at_ends[0], at_ends[1]
