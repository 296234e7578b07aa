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
from jaxsplines._backend.sorting import is_ascending, sorting_order
from jaxsplines._bspline.space import Space
from jaxsplines._solve.design import SpanDesign

# Adding the folds one by one lets XLA fuse the sum, but the program grows with their number.
_MOST_FOLDS_TO_UNROLL = 20


def deal(keys: Array, present: Array, folds: int) -> Array:
    """Assign the present points to folds in rotation, in the order of their `(series, n)` keys."""

    def in_turn(present: Array) -> Array:
        return (jnp.cumsum(present, axis=1, dtype=jnp.int32) - 1) % folds

    def after_sorting() -> Array:
        order = sorting_order(keys)
        dealt = in_turn(lookup(present, order))
        rows = jnp.arange(len(dealt), dtype=jnp.int32)[:, None]
        return jnp.zeros_like(dealt).at[rows, order].set(dealt, mode="promise_in_bounds")

    keys = jnp.where(jnp.isnan(keys), jnp.inf, lax.stop_gradient(keys))
    return lax.cond(is_ascending(keys), lambda: in_turn(present), after_sorting)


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
