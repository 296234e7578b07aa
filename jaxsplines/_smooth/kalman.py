"""The cubic smoothing spline in O(n), as the posterior mean of an integrated Wiener process.

The state is `(f, f')`. Over a gap h it is multiplied by `[[1, h], [0, 1]]` and gains the covariance
`noise * [[h**3 / 3, h**2 / 2], [h**2 / 2, h]]`, where `noise = 1 / lam`. Each point observes f with
variance `1 / weight`, and a tie is a step of length zero.

Kalman's filter runs in its information form. It starts from no information, and its variances are
sums of positive terms only, so it stays accurate from interpolation to a straight line. Arrays have
the sorted points on their first axis and the series on their last.

References:
    Wecker and Ansley (1983), The signal extraction approach to nonlinear regression and spline
    smoothing.
    Särkkä and García-Fernández (2021), Temporal parallelization of Bayesian smoothers, for
    filtering blocks of points side by side.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, pad_axis
from jaxsplines._backend.loops import scan
from jaxsplines._data.arrays import PyTree
from jaxsplines._solve.criteria import Evidence

T = TypeVar("T")

# Longer series are cut into about sqrt(n) blocks, which are filtered side by side.
_MOST_STEPS = 2048
# A running product is scaled down beyond this, well before it could overflow float64.
_RESCALE_ABOVE = 2.0**400
_ROUNDING = 2.0**-48


class Steps(NamedTuple):
    """For each point, the distance from the one before it, its weight and its y."""

    gap: Array
    weight: Array
    y: Array


class Information(NamedTuple):
    """The least penalised misfit of the earlier points, given the state at some x:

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
        """Add the observation of one point at this x: the filter's update step."""
        return self._replace(
            level=self.level + weight,
            determinant=self.determinant + weight * self.slope,
            level_pull=self.level_pull + weight * y,
        )

    def joined(self, later: "Information") -> "Information":
        """Add the information of the later points, for which x runs backwards."""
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
        """Return the f and f' that minimise the misfit, each multiplied by the determinant."""
        return (
            self.slope * self.level_pull + self.cross * self.slope_pull,
            self.cross * self.level_pull + self.level * self.slope_pull,
        )

    def advanced(self, gap: Array, noise: Array) -> tuple["Information", Array, Array]:
        """Move the state forward by `gap`: the filter's prediction step.

        Returns:
            The new information, the factor by which its determinant shrank, and the amount by which
            the misfit's constant fell.
        """
        level, cross, slope, determinant, level_pull, slope_pull = self
        diffusion = noise * gap
        half, third = gap / 2, gap * gap / 3
        noise_det = diffusion * diffusion * third / 4
        shrink = 1 + diffusion * (level * third + cross * gap + slope) + determinant * noise_det
        rate, leak = 1 / shrink, determinant * diffusion
        value, rise = self.scaled_state()
        moved = Information(
            rate * (level + leak),
            rate * (cross + gap * level + leak * half),
            rate * (slope + gap * (2 * cross + gap * level) + leak * third),
            rate * determinant,
            rate * (level_pull + diffusion * (value + half * rise)),
            rate * (slope_pull - gap * level_pull - diffusion * (half * value + third / 2 * rise)),
        )
        fall = diffusion * (third * level_pull**2 + slope_pull * (slope_pull - gap * level_pull))
        return moved, shrink, rate * (fall + noise_det * (level_pull * value + slope_pull * rise))


def evidence(steps: Steps, noise: Array) -> Evidence:
    """Compute the misfit and the log determinant, in one forward pass that stores nothing."""
    if len(steps.gap) > _MOST_STEPS:
        (last, constant, log_shrink), _ = _across_blocks(_in_blocks(steps), noise)
    else:

        def step(state: tuple, point: Steps) -> tuple[tuple, None]:
            information, constant, product, rescalings = state
            information, shrink, fall = information.advanced(point.gap, noise)
            # A running product spares a logarithm at every point.
            large = product > _RESCALE_ABOVE
            product = product * jnp.where(large, 1 / _RESCALE_ABOVE, 1) * shrink
            constant += point.weight * point.y**2 - fall
            information = information.observed(point.weight, point.y)
            return (information, constant, product, rescalings + large), None

        zeros = _zeros_per_series(steps, noise)
        start = (Information(*[zeros] * 6), zeros, zeros + 1, zeros)
        (last, constant, product, rescalings), _ = _scan(step, start, steps)
        log_shrink = jnp.log(product) + rescalings * math.log(_RESCALE_ABOVE)
    value, rise = last.scaled_state()
    explained = divide_or_zero(last.level_pull * value + last.slope_pull * rise, last.determinant)
    log_last = jnp.log(jnp.where(last.determinant > 0, last.determinant, 1))
    return Evidence(constant - explained, log_shrink + log_last)


def residuals(steps: Steps, noise: Array) -> tuple[Array, Information]:
    """Return y less the curve, and the information of all points.

    A residual is a share of what the other points miss by, so it keeps its digits at a heavy point.
    """
    before, after = from_both_sides(steps, noise)
    others = before.joined(after)
    every, predicted = others.observed(steps.weight, steps.y), others.scaled_state()[0]
    miss = steps.y * others.determinant - predicted
    miss = jnp.where(jnp.abs(miss) > _ROUNDING * jnp.abs(predicted), miss, 0)
    return divide_or_zero(miss, every.determinant), every


def from_both_sides(steps: Steps, noise: Array) -> tuple[Information, Information]:
    """Return, at each point, the information of the points before it and of those after it."""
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
    if count <= _MOST_STEPS:
        return sweep(Information(*[_zeros_per_series(steps, noise)] * 6), steps, noise)
    blocks = _in_blocks(steps)
    swept = sweep(_across_blocks(blocks, noise)[1], blocks, noise[None])
    return Information(*(a.swapaxes(0, 1).reshape(-1, *a.shape[2:])[:count] for a in swept))


def _scan(step: Callable[..., tuple[T, PyTree]], start: T, items: PyTree) -> tuple[T, PyTree]:
    """Scan with checkpoints: in a gradient, repeating a step costs less than storing it."""
    return scan(jax.checkpoint(step, prevent_cse=False), start, items)


def _zeros_per_series(steps: Steps, noise: Array) -> Array:
    return jnp.zeros(jnp.broadcast_shapes(noise.shape, *(a.shape[1:] for a in steps)), noise.dtype)


def _in_blocks(steps: Steps) -> Steps:
    """Reshape the points to `(length, blocks, ...)`, padded with steps that change nothing."""
    length = math.isqrt(len(steps.gap))
    padded = (pad_axis(a, 0, -len(a) % length) for a in steps)
    return Steps(*(a.reshape(-1, length, *a.shape[1:]).swapaxes(0, 1) for a in padded))


class _Block(NamedTuple):
    """A block of points, conditioned on the state s before it. Matrix axes come first."""

    transition: Array
    """The mean of the block's last state, as a `(2, 3)` matrix that multiplies `(s, 1)`."""
    variance: tuple[Array, Array, Array]
    """That state's variance of f, covariance of f and f', and variance of f'."""
    determinant: Array
    cost: Array
    """The misfit of the block's points, as a `(3, 3)` quadratic form in `(s, 1)`."""
    log_shrink: Array


def _summarise(blocks: Steps, noise: Array) -> _Block:
    """Filter every block at once. Given s, the start is known, so the covariance form serves."""

    def step(block: _Block, point: Steps) -> tuple[_Block, None]:
        (gap, weight, y), (level, cross, slope) = point, block.variance
        diffusion, third = noise * gap, gap * gap / 3
        determinant = block.determinant + diffusion * (
            level + gap * cross + third * (slope + diffusion / 4)
        )
        level += gap * (2 * cross + gap * slope) + diffusion * third
        cross += gap * (slope + diffusion / 2)
        shrink = 1 + weight * level
        variance = (
            level / shrink,
            cross / shrink,
            (slope + diffusion + weight * determinant) / shrink,
        )

        target = pad_axis(y[None], 2, 0)
        innovation = block.transition[0] + gap[None] * block.transition[1] - target
        transition = [
            target + innovation / shrink[None],
            block.transition[1] - (weight * variance[1])[None] * innovation,
        ]
        cost = block.cost + (weight / shrink)[None, None] * innovation[:, None] * innovation[None]
        log_shrink = block.log_shrink + jnp.log(shrink)
        return _Block(jnp.stack(transition), variance, determinant / shrink, cost, log_shrink), None

    zeros = _zeros_per_series(blocks, noise)
    transition = jnp.eye(2, 3).reshape(2, 3, *[1] * zeros.ndim) + zeros[None, None]
    start = _Block(transition, (zeros,) * 3, zeros, jnp.zeros((3, 3, *zeros.shape)), zeros)
    return _scan(step, start, blocks)[0]


def _across_blocks(
    blocks: Steps, noise: Array
) -> tuple[tuple[Information, Array, Array], Information]:
    """Run the filter from block to block.

    Returns:
        The last information, constant and log shrinkage; and the information entering each block.
    """

    def step(state: tuple, block: _Block) -> tuple[tuple, Information]:
        entering, constant, log_shrink = state
        leaving, shrink, rise = _advance_over_block(entering, block)
        return (leaving, constant + rise, log_shrink + block.log_shrink + jnp.log(shrink)), entering

    summary = _summarise(blocks, noise[None])
    summary = jax.tree.map(lambda a: jnp.moveaxis(a, -1 - noise.ndim, 0), summary)
    zeros = jnp.zeros_like(summary.determinant[0])
    return _scan(step, (Information(*[zeros] * 6), zeros, zeros), summary)


def _advance_over_block(entering: Information, block: _Block) -> tuple[Information, Array, Array]:
    """Advance over a block; return the information, its shrink factor and the constant's rise.

    Adjugates stand in for inverses, since the information may be singular, and so is the transition
    of a block long enough to forget its start.
    """
    cost, (level, cross, slope) = block.cost, block.variance
    own = jnp.maximum(cost[0, 0] * cost[1, 1] - cost[0, 1] ** 2, 0)
    start = entering.joined(
        Information(cost[0, 0], cost[0, 1], cost[1, 1], own, -cost[0, 2], cost[1, 2])
    )
    pull, state = jnp.stack(start[4:]), jnp.stack(start.scaled_state())
    # The block's last state has the mean `A s + offset`.
    A, offset = block.transition[:, :2], block.transition[:, 2]
    back = _matrix(A[1, 1], -A[0, 1], -A[1, 0], A[0, 0]).swapaxes(0, 1)
    variance, adjugate = _matrix(level, cross, cross, slope), _matrix(slope, -cross, -cross, level)
    retained = jnp.exp(-block.log_shrink)

    precision = _matrix(start.level, -start.cross, -start.cross, start.slope)
    carried = jnp.stack([_apply(back, _apply(precision, row)) for row in back])
    shrink = retained**2 + start.determinant * block.determinant
    shrink += add_rows(add_rows(carried * variance))
    matrix = (carried + start.determinant[None, None] * adjugate) / shrink[None, None]
    pulled = _apply(back, pull)
    inherited = (retained[None] * pulled + _apply(adjugate, _apply(A, state))) / shrink[None]
    leaving_pull = inherited + _apply(matrix, offset)
    fall = block.determinant * add_rows(pull * state) + add_rows(pulled * _apply(variance, pulled))
    rise = cost[2, 2] + add_rows(offset * (leaving_pull + inherited)) - fall / shrink
    entries = matrix[0, 0], -matrix[0, 1], matrix[1, 1], start.determinant / shrink
    return Information(*entries, *leaving_pull), shrink, rise


def _matrix(*entries: Array) -> Array:
    return jnp.stack(entries).reshape(2, 2, *entries[0].shape)


def _apply(matrix: Array, vector: Array) -> Array:
    return matrix[:, 0] * vector[:1] + matrix[:, 1] * vector[1:]
