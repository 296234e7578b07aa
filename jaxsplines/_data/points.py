"""Decide which points are present, and which series cannot be fitted at all."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, greater, lesser, reduce_together
from jaxsplines._data.arrays import AnyArray, is_traced
from jaxsplines._data.status import Status, flag, has

# A point is light if it has less than this share of its series' largest weight.
LIGHT = 1e-5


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

    @property
    def spread(self) -> Array:
        """The standard deviation of y, whatever the weights."""
        present = self.present
        count = jnp.maximum(present.sum(axis=1), 1)
        mean = jnp.where(present, self.y, 0).sum(axis=1) / count
        return jnp.sqrt((jnp.where(present, self.y - mean[:, None], 0) ** 2).sum(axis=1) / count)

    def counted(self, level: Array, failed: Array) -> tuple[Array, Array, Array]:
        """Return the mask of the points that count, y less its `level`, and the weights.

        The last two are zero elsewhere, which keeps NaN out of sums and their gradients.
        """
        used = self.present & ~failed[:, None]
        return used, jnp.where(used, self.y - level[:, None], 0), jnp.where(used, self.weights, 0)

    def finite_x(self, used: Array, breaks: Array) -> Array:
        """Return x, with the first break as a stand-in. A shared grid stays shared."""
        placed = jnp.isfinite(self.x)
        if len(self.x) == len(used):
            placed &= used
        return jnp.where(placed, self.x, lax.stop_gradient(breaks[:, :1]))

    def made_safe(self, level: Array, failed: Array, breaks: Array) -> "Points":
        """Return finite points, as `counted` and `finite_x` make them."""
        used, y, weights = self.counted(level, failed)
        return Points(self.finite_x(used, breaks), y, weights)


class Data(NamedTuple):
    """A fit's samples: `(..., n)` arrays of one dtype and rank, with x on the basis' axis."""

    x: Array
    y: Array
    """For a quadratic family, the offset has been taken off."""
    weights: Array | None
    offset: Array | None = None

    @property
    def rank(self) -> int:
        """The number of batch axes."""
        return self.y.ndim - 1

    @property
    def points(self) -> Points:
        weights = equal_weights(self.y) if self.weights is None else self.weights
        return Points(self.x, self.y, weights)


def equal_weights(like: Array) -> Array:
    """Weights of 1. The barrier keeps XLA from folding sums of a million of them, slowly."""
    return lax.optimization_barrier(jnp.ones((1,) * like.ndim, like.dtype))


def may_have_light_points(weights: AnyArray | None) -> bool | None:
    """Whether some positive weight of a batch is light; None if the host cannot tell."""
    if weights is None:
        return False
    if is_traced(weights) or not getattr(weights, "is_fully_addressable", True):
        return None
    weights = np.asarray(weights)
    if weights.dtype == bool or not weights.size:
        return False
    least, most = weights.min(), weights.max()
    if not least > 0:
        positive = weights[weights > 0]
        least, most = (positive.min(), positive.max()) if positive.size else (1, 1)
    return bool(least < LIGHT * float(most))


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
