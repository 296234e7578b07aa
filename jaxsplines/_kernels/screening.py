"""Decide which points are present, and which series cannot be fitted at all."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._kernels.arithmetic import divide_or_zero, greater, lesser, reduce_together
from jaxsplines._kernels.placement import data_range
from jaxsplines._kernels.status import Status, flag, has

# A curve's slope is around 10 std(y) per range of x, and fits promise 1e-4 std(y).
_LARGEST_ROUNDING = 1e-5


class Points(NamedTuple):
    """The data of a tile, each `(series, n)`, where series may share a leaf."""

    x: Array
    y: Array
    weights: Array
    """May also have one column, for equal weights."""

    @property
    def series(self) -> int:
        return max(len(array) for array in self)

    @property
    def present(self) -> Array:
        """Where a point counts. Comparisons with NaN are false."""
        return (self.weights > 0) & ~jnp.isnan(self.x) & ~jnp.isnan(self.y)

    def made_safe(self, level: Array, failed: Array, breaks: Array) -> "Points":
        """Finite data, with `level` taken off y, and no weight on what does not count."""
        used = self.present & ~failed[:, None]
        # x keeps its own shape, so that a shared grid stays shared.
        placed = jnp.isfinite(self.x)
        if len(self.x) == len(used):
            placed &= used
        return Points(
            jnp.where(placed, self.x, lax.stop_gradient(breaks[:, :1])),
            jnp.where(used, self.y - level[:, None], 0),
            jnp.where(used, self.weights, 0),
        )


def equal_weights(like: Array) -> Array:
    """Weights of 1. The barrier keeps XLA from folding sums of a million of them, slowly."""
    return lax.optimization_barrier(jnp.ones((1,) * like.ndim, like.dtype))


class Screening(NamedTuple):
    """What one pass over the points tells about each series; every field is `(series,)`."""

    n_points: Array
    total_weight: Array
    level: Array
    """The weighted mean of y."""
    status: Array

    @property
    def failed(self) -> Array:
        return has(self.status, Status.FAILED)


def screen(points: Points, series: int = 1) -> Screening:
    """Count the points of at least this many series, and flag faults that rule out any fit."""
    x, y, weights = points = lax.stop_gradient(points)
    present = points.present
    count, total_weight, total, lowest, highest, least_weight = reduce_together(
        (present.astype(jnp.int32), lax.add, 0),
        (jnp.where(present, weights, 0), lax.add, 0),
        (jnp.where(present, weights * y, 0), lax.add, 0),
        (jnp.where(present, x, jnp.inf), lesser, jnp.inf),
        (jnp.where(present, x, -jnp.inf), greater, -jnp.inf),
        (jnp.where((weights < 0) & ~jnp.isnan(x) & ~jnp.isnan(y), weights, 0), lesser, 0),
    )
    negative = least_weight < 0
    infinite = ~jnp.isfinite(total) | (lowest == -jnp.inf) | (highest == jnp.inf)
    status = (
        flag((count == 0) & ~negative, Status.NO_DATA)
        | flag(lowest == highest, Status.CONSTANT_X)
        | flag(negative, Status.NEGATIVE_WEIGHT)
        | flag(infinite, Status.INFINITE_VALUE)
    )
    level = divide_or_zero(jnp.where(infinite, 0, total), total_weight)
    fields = count, total_weight, level, status
    return Screening(*(jnp.broadcast_to(a, max(series, points.series)) for a in fields))


def flag_coarse_x(x: Array, weights: Array, origin: Array, domain: Array) -> Array:
    """Flag x whose rounding to float32, when it was `x + origin`, shows in the fit."""
    ends = data_range(x, weights)
    extent = jnp.minimum(ends[:, 1] - ends[:, 0], domain[:, 1] - domain[:, 0])
    largest = jnp.maximum(jnp.abs(ends), jnp.abs(ends + origin[:, None])).max(axis=1)
    spacing = jnp.spacing(largest.astype(jnp.float32)).astype(x.dtype)
    suspect = (spacing / 2 > _LARGEST_ROUNDING * extent) & (extent > 0)

    def was_rounded() -> Array:
        # Values on a much coarser grid than float32's, such as years, are exact.
        steps = x / (8 * spacing[:, None])
        return suspect & ((steps % 1 > 0) & (weights > 0)).any(axis=1)

    return flag(lax.cond(suspect.any(), was_rounded, lambda: suspect), Status.COARSE_X)


def flag_crowded_x(x: Array) -> Array:
    """Flag sorted x that comes in bursts too tight, for their distance, to be float32.

    A curve with a knot at each x can follow a burst, so the range of x is no guide.
    """
    x = lax.stop_gradient(x)
    gaps, spacing = jnp.diff(x), jnp.abs(x[:, 1:]) * jnp.finfo(jnp.float32).eps
    count = (gaps > 0).sum(axis=1, keepdims=True)
    crowded = (gaps > 0) & (spacing / 4 > _LARGEST_ROUNDING * count * gaps)

    def was_rounded() -> Array:
        last_bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 7
        return suspect & (last_bits > 0).any(axis=1)

    suspect = 4 * crowded.sum(axis=1) > count[:, 0]
    return flag(lax.cond(suspect.any(), was_rounded, lambda: suspect), Status.COARSE_X)
