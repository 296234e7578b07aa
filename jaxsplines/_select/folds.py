"""Split the points of a tile into cross-validation folds, and assemble all folds in one pass.

The normal equations are sums over points, so those of a training set are the total minus the
held-out fold's. The solver then treats each fold of each series as a problem of its own, or *lane*:
the last axis of Gram matrices and unknowns has the index `fold * series + s` for series s.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, lookup, lookup_rows
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.sorting import sorting_order
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._solve.design import SpanDesign

# Adding the folds one by one lets XLA fuse the sum, but the program grows with their number.
_MOST_FOLDS_TO_UNROLL = 20


def deal(points: Points, folds: int, lots: Array | None = None) -> Array:
    """Assign the present points to folds in rotation, along x or in the order of their `lots`.

    Neither the order in which points are listed nor the absent ones have any say. Points are
    ranked by x, then y, then weight, and the i-th of those that are present draws the i-th lot.
    """
    x, y, weights = lax.stop_gradient(points)
    x, present = jnp.where(jnp.isnan(x), jnp.inf, x), points.present
    index = lax.broadcasted_iota(jnp.int32, present.shape, 1)

    def in_turn(present: Array) -> Array:
        return jnp.cumsum(present, axis=1, dtype=jnp.int32) - 1

    def turns_in(order: Array) -> Array:
        rows, turns = jnp.arange(len(index))[:, None], in_turn(lookup(present, order))
        return jnp.zeros_like(index).at[rows, order].set(turns, mode="promise_in_bounds")

    def with_ties() -> Array:
        keys = jnp.broadcast_arrays(jnp.where(present, x, jnp.inf), y, weights, index)
        ordered, *_, order = lax.sort(keys, num_keys=3)
        # In the order of y, one fold could get the lowest of every group of replicates.
        # NumPy keeps this generator's stream the same in every release.
        shuffle = np.random.RandomState(0).random_sample(x.shape[1])
        keys = jnp.broadcast_arrays(ordered, shuffle[None], order)
        return turns_in(lax.sort(keys, num_keys=2)[2])

    def after_sorting() -> Array:
        order = sorting_order(x)
        return lax.cond(_rises(lookup(x, order)), lambda: turns_in(order), with_ties)

    turns = lax.cond(_rises(x), lambda: in_turn(present), after_sorting)
    if lots is not None:
        drawn = lookup(lots, jnp.maximum(turns, 0))
        turns = turns_in(sorting_order(jnp.where(present, drawn, jnp.inf)))
    return turns % folds


def _rises(x: Array) -> Array:
    """Whether every row is in order with no ties, but for any padding of infinity at its end."""
    return ((x[:, 1:] > x[:, :-1]) | (x[:, 1:] == jnp.inf)).all()


def sum_by_fold(values: Array, fold: Array, folds: int) -> Array:
    """Sum `(series, n)` values to `(series, folds)`."""
    slots = fold + folds * jnp.arange(len(fold), dtype=jnp.int32)[:, None]
    sums = jax.ops.segment_sum(
        values.ravel(), slots.ravel(), len(fold) * folds, mode="promise_in_bounds"
    )
    return sums.reshape(-1, folds)


def for_each_fold(array: Array, folds: int, series: int) -> Array:
    """Repeat a last axis of series, or of one that they share, to a lane for each fold."""
    lanes = jnp.broadcast_to(array[..., None, :], (*array.shape[:-1], folds, series))
    return lanes.reshape(*array.shape[:-1], folds * series)


def without_each(by_fold: Array, axis: int) -> tuple[Array, Array]:
    """Return, for each fold along `axis`, the sum over the other folds; and the sum over all."""
    parts = jnp.moveaxis(by_fold, axis, 0)
    total = add_rows(parts) if len(parts) <= _MOST_FOLDS_TO_UNROLL else parts.sum(axis=0)
    total = materialise(total)
    return jnp.expand_dims(total, axis) - by_fold, total


def members(fold: Array, present: Array, folds: int, largest: int) -> tuple[Array, Array]:
    """List one series' points by fold, as `(folds, largest)` indices and a mask of those in use."""
    belongs = (fold[None] == jnp.arange(folds)[:, None]) & present[None]
    index = jnp.argsort(~belongs, axis=1)[:, :largest]
    return index, lookup(belongs, index)


class FoldDesign:
    """A design matrix in which each point belongs to the lane of its own fold."""

    def __init__(self, space: Space, breaks: Array, x: Array, fold: Array, folds: int) -> None:
        self.space, self.series, self.folds = space, len(fold), folds
        whole = SpanDesign(space, breaks, x)
        self.local = materialise(whole.local_values())
        self.first = whole.span * space.multiplicity
        self.lane = fold * len(fold) + jnp.arange(len(fold), dtype=jnp.int32)[:, None]

    def values(self, unknowns: Array) -> Array:
        """Evaluate each point in the spline of its own fold, given `(size, lanes)` unknowns."""
        table, lanes = materialise(unknowns[self.space.unknown_of].ravel()), unknowns.shape[1]
        return add_rows(
            local * lookup_rows(table, (self.first + k) * lanes + self.lane)
            for k, local in enumerate(self.local)
        )

    def project(self, values: Array) -> Array:
        return self.normal_equations(values, values)[1]

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        """Compute the band `B'WB` and the vector `B'v` of each lane, from `(series, n)` arrays."""
        space, order = self.space, self.space.degree + 1
        # Each point adds one contiguous window to the rows of `[B'WB, B'v]`, in a single scatter.
        row, column = np.indices((order, order + 1)).reshape(2, 1, 1, -1)

        def spread(index: np.ndarray) -> Array:
            return add_rows(
                jnp.where(index == k, b[..., None], 0) for k, b in enumerate(self.local)
            )

        partner = weights[..., None] * spread(row + column)
        addends = spread(row) * jnp.where(column == order, values[..., None], partner)
        starts = (self.lane * space.bspline_count + self.first) * (order + 1)
        sums = lax.scatter_add(
            jnp.zeros(self.folds * self.series * space.bspline_count * (order + 1), values.dtype),
            starts.reshape(-1, 1),
            addends.reshape(starts.size, -1),
            lax.ScatterDimensionNumbers((1,), (), (0,)),
            mode="promise_in_bounds",
        )
        sums = materialise(sums.reshape(self.folds * self.series, -1).T)
        sums = sums.reshape(space.bspline_count, order + 1, -1)
        if space.ends == "natural":
            sums = sums[1:-1]
        return sums[:, :order], sums[:, order]
