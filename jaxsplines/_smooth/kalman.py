"""The information filter of an integrated Wiener process, whose state is `(f, f')`.

The cubic smoothing spline is that process' posterior mean when its `noise` is `1 / lam`.
The filter starts from no information, and its variances are sums of positive terms only,
so it holds from interpolation to a straight line. A tie is a step of length zero.

Arrays have the sorted points on their first axis and the series on their last.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, pad_axis
from jaxsplines._backend.tuning import Tuned
from jaxsplines._solve.criteria import Evidence

# Longer series are cut into about sqrt(n) blocks, which are filtered side by side.
_MOST_STEPS = Tuned(cpu=2048, accelerator=32)
_RESCALE = 2.0**400


class Steps(NamedTuple):
    """For each point, the distance from the one before it, its weight and its y."""

    gap: Array
    weight: Array
    y: Array


class Information(NamedTuple):
    """What earlier points cost, as a function of the state at some x:

    `level f**2 - 2 cross f f' + slope f'**2 - 2 (level_pull f + slope_pull f') + constant`.
    """

    level: Array
    cross: Array
    slope: Array
    determinant: Array
    """`level * slope - cross**2`, which would cancel if it were not carried along."""
    level_pull: Array
    slope_pull: Array

    def observed(self, weight: Array, y: Array) -> "Information":
        """With one more point, at this x."""
        return self._replace(
            level=self.level + weight,
            determinant=self.determinant + weight * self.slope,
            level_pull=self.level_pull + weight * y,
        )

    def joined(self, later: "Information") -> "Information":
        """With the information of the later points, for which x runs backwards."""
        mixed = self.level * later.slope + self.slope * later.level + 2 * self.cross * later.cross
        return Information(
            self.level + later.level,
            self.cross - later.cross,
            self.slope + later.slope,
            self.determinant + later.determinant + mixed,
            self.level_pull + later.level_pull,
            self.slope_pull - later.slope_pull,
        )

    def scaled_state(self) -> tuple[Array, Array]:
        """The cheapest f and f', times the determinant."""
        return (
            self.slope * self.level_pull + self.cross * self.slope_pull,
            self.cross * self.level_pull + self.level * self.slope_pull,
        )

    def advanced(self, gap: Array, noise: Array) -> tuple["Information", Array, Array]:
        """Further along by `gap`; also the factor that it shrank by, and the constant's fall."""
        level, cross, slope, determinant, level_pull, slope_pull = self
        spread = noise * gap
        half, third = gap / 2, gap * gap / 3
        volume = spread * spread * third / 4
        shrink = 1 + spread * (level * third + cross * gap + slope) + determinant * volume
        rate, leak = 1 / shrink, determinant * spread
        value, rise = self.scaled_state()
        moved = Information(
            rate * (level + leak),
            rate * (cross + gap * level + leak * half),
            rate * (slope + gap * (2 * cross + gap * level) + leak * third),
            rate * determinant,
            rate * (level_pull + spread * (value + half * rise)),
            rate * (slope_pull - gap * level_pull - spread * (half * value + third / 2 * rise)),
        )
        fall = spread * (third * level_pull**2 + slope_pull * (slope_pull - gap * level_pull))
        return moved, shrink, rate * (fall + volume * (level_pull * value + slope_pull * rise))


def evidence(steps: Steps, noise: Array) -> Evidence:
    """From one pass that stores nothing."""
    if len(steps.gap) > _MOST_STEPS():
        (last, constant, log_shrink), _ = _across_blocks(_in_blocks(steps), noise)
    else:

        def step(state: tuple, point: Steps) -> tuple[tuple, None]:
            information, constant, product, rescalings = state
            information, shrink, fall = information.advanced(point.gap, noise)
            # A running product spares a logarithm at every point.
            large = product > _RESCALE
            product = product * jnp.where(large, 1 / _RESCALE, 1) * shrink
            constant += point.weight * point.y**2 - fall
            information = information.observed(point.weight, point.y)
            return (information, constant, product, rescalings + large), None

        zeros = _lanes(steps, noise)
        start = (Information(*[zeros] * 6), zeros, zeros + 1, zeros)
        (last, constant, product, rescalings), _ = _scan(step, start, steps)
        log_shrink = jnp.log(product) + rescalings * math.log(_RESCALE)
    value, rise = last.scaled_state()
    explained = divide_or_zero(last.level_pull * value + last.slope_pull * rise, last.determinant)
    log_last = jnp.log(jnp.where(last.determinant > 0, last.determinant, 1))
    return Evidence(constant - explained, log_shrink + log_last)


def from_both_sides(steps: Steps, noise: Array) -> tuple[Information, Information]:
    """At each point, the information of the points before it, and of those after it."""
    backwards = steps._replace(gap=pad_axis(steps.gap, -1, 1))
    both = Steps(*(jnp.stack([a, b[::-1]], axis=1) for a, b in zip(steps, backwards, strict=True)))
    sides = _from_one_side(both, noise[None])
    return Information(*(a[:, 0] for a in sides)), Information(*(a[::-1, 1] for a in sides))


def _from_one_side(steps: Steps, noise: Array) -> Information:
    def sweep(start: Information, steps: Steps, noise: Array) -> Information:
        def step(information: Information, point: Steps) -> tuple[Information, Information]:
            information = information.advanced(point.gap, noise)[0]
            return information.observed(point.weight, point.y), information

        return _scan(step, start, steps)[1]

    count = len(steps.gap)
    if count <= _MOST_STEPS():
        return sweep(Information(*[_lanes(steps, noise)] * 6), steps, noise)
    blocks = _in_blocks(steps)
    swept = sweep(_across_blocks(blocks, noise)[1], blocks, noise[None])
    return Information(*(a.swapaxes(0, 1).reshape(-1, *a.shape[2:])[:count] for a in swept))


def _scan(step: Callable[[Any, Any], Any], start: Any, items: Any) -> Any:
    """In a gradient, repeating a step costs less than storing what it computed."""
    return lax.scan(jax.checkpoint(step, prevent_cse=False), start, items)


def _lanes(steps: Steps, noise: Array) -> Array:
    return jnp.zeros(jnp.broadcast_shapes(noise.shape, *(a.shape[1:] for a in steps)), noise.dtype)


def _in_blocks(steps: Steps) -> Steps:
    """`(length, blocks, ...)`, padded with steps that change nothing."""
    length = math.isqrt(len(steps.gap))
    padded = (pad_axis(a, 0, -len(a) % length) for a in steps)
    return Steps(*(a.reshape(-1, length, *a.shape[1:]).swapaxes(0, 1) for a in padded))


class _Block(NamedTuple):
    """A stretch of points, given the state s that precedes it. Matrices lead each array."""

    motion: Array
    """`(2, 3)`: the mean of its last state, as a function of `(s, 1)`."""
    variance: tuple[Array, Array, Array]
    """That state's variance of f, covariance, and variance of f'."""
    determinant: Array
    cost: Array
    """`(3, 3)`: what its points cost, as a quadratic form in `(s, 1)`."""
    log_shrink: Array


def _summarise(blocks: Steps, noise: Array) -> _Block:
    """Kalman's filter in its covariance form, which a known start allows."""

    def step(block: _Block, point: Steps) -> tuple[_Block, None]:
        (gap, weight, y), (level, cross, slope) = point, block.variance
        spread, third = noise * gap, gap * gap / 3
        determinant = block.determinant + spread * (
            level + gap * cross + third * (slope + spread / 4)
        )
        level += gap * (2 * cross + gap * slope) + spread * third
        cross += gap * (slope + spread / 2)
        shrink = 1 + weight * level
        variance = (
            level / shrink,
            cross / shrink,
            (slope + spread + weight * determinant) / shrink,
        )

        target = pad_axis(y[None], 2, 0)
        miss = block.motion[0] + gap[None] * block.motion[1] - target
        motion = [
            target + miss / shrink[None],
            block.motion[1] - (weight * variance[1])[None] * miss,
        ]
        cost = block.cost + (weight / shrink)[None, None] * miss[:, None] * miss[None]
        log_shrink = block.log_shrink + jnp.log(shrink)
        return _Block(jnp.stack(motion), variance, determinant / shrink, cost, log_shrink), None

    zeros = _lanes(blocks, noise)
    motion = jnp.eye(2, 3).reshape(2, 3, *[1] * zeros.ndim) + zeros[None, None]
    start = _Block(motion, (zeros,) * 3, zeros, jnp.zeros((3, 3, *zeros.shape)), zeros)
    return _scan(step, start, blocks)[0]


def _across_blocks(blocks: Steps, noise: Array) -> tuple[Any, Information]:
    """The filter's last information, constant and log shrinkage; and what enters each block."""

    def step(state: tuple, block: _Block) -> tuple[tuple, Information]:
        entering, constant, log_shrink = state
        leaving, shrink, rise = _through(entering, block)
        return (leaving, constant + rise, log_shrink + block.log_shrink + jnp.log(shrink)), entering

    summary = _summarise(blocks, noise[None])
    summary = jax.tree.map(lambda a: jnp.moveaxis(a, -1 - noise.ndim, 0), summary)
    zeros = jnp.zeros_like(summary.determinant[0])
    return _scan(step, (Information(*[zeros] * 6), zeros, zeros), summary)


def _through(entering: Information, block: _Block) -> tuple[Information, Array, Array]:
    """`Information.advanced` for a whole block. Adjugates stand in for inverses, since the
    information may be singular, and a long block forgets its start."""
    cost, (level, cross, slope) = block.cost, block.variance
    own = jnp.maximum(cost[0, 0] * cost[1, 1] - cost[0, 1] ** 2, 0)
    start = entering.joined(
        Information(cost[0, 0], cost[0, 1], cost[1, 1], own, -cost[0, 2], cost[1, 2])
    )
    pull, state = jnp.stack(start[4:]), jnp.stack(start.scaled_state())
    motion, offset = block.motion[:, :2], block.motion[:, 2]
    back = _matrix(motion[1, 1], -motion[0, 1], -motion[1, 0], motion[0, 0]).swapaxes(0, 1)
    variance, adjugate = _matrix(level, cross, cross, slope), _matrix(slope, -cross, -cross, level)
    retained = jnp.exp(-block.log_shrink)

    precision = _matrix(start.level, -start.cross, -start.cross, start.slope)
    carried = jnp.stack([_apply(back, _apply(precision, row)) for row in back])
    shrink = retained**2 + start.determinant * block.determinant
    shrink += add_rows(add_rows(carried * variance))
    matrix = (carried + start.determinant[None, None] * adjugate) / shrink[None, None]
    pulled = _apply(back, pull)
    inherited = (retained[None] * pulled + _apply(adjugate, _apply(motion, state))) / shrink[None]
    leaving_pull = inherited + _apply(matrix, offset)
    fall = block.determinant * add_rows(pull * state) + add_rows(pulled * _apply(variance, pulled))
    rise = cost[2, 2] + add_rows(offset * (leaving_pull + inherited)) - fall / shrink
    entries = matrix[0, 0], -matrix[0, 1], matrix[1, 1], start.determinant / shrink
    return Information(*entries, *leaving_pull), shrink, rise


def _matrix(*entries: Array) -> Array:
    return jnp.stack(entries).reshape(2, 2, *entries[0].shape)


def _apply(matrix: Array, vector: Array) -> Array:
    return matrix[:, 0] * vector[:1] + matrix[:, 1] * vector[1:]
