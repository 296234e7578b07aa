"""Split the points of a tile into folds, and assemble all folds in one pass.

Gram matrices and unknowns have a lane for each fold of each series, fold by fold.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, lookup
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.sorting import sorting_order
from jaxsplines._bspline.space import Space
from jaxsplines._solve.design import Design, pin_idle

_MOST_FOLDS_TO_UNROLL = 20
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def deal(keys: Array, present: Array, folds: int) -> Array:
    """Deal the present points out to the folds in turn, in the order of their keys."""

    def in_turn(present: Array) -> Array:
        return (jnp.cumsum(present, axis=1, dtype=jnp.int32) - 1) % folds

    def after_sorting() -> Array:
        order = sorting_order(keys)
        dealt = in_turn(lookup(present, order))
        rows = jnp.arange(len(dealt), dtype=jnp.int32)[:, None]
        return jnp.zeros_like(dealt).at[rows, order].set(dealt, mode="promise_in_bounds")

    keys = jnp.where(jnp.isnan(keys), jnp.inf, lax.stop_gradient(keys))
    return lax.cond((keys[:, 1:] >= keys[:, :-1]).all(), lambda: in_turn(present), after_sorting)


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
    """For each fold the sum over the others, and the sum over all."""
    parts = jnp.moveaxis(by_fold, axis, 0)
    total = add_rows(parts) if len(parts) <= _MOST_FOLDS_TO_UNROLL else parts.sum(axis=0)
    total = materialise(total)
    return jnp.expand_dims(total, axis) - by_fold, total


def members(fold: Array, present: Array, folds: int, largest: int) -> tuple[Array, Array]:
    """`(folds, largest)` indices of one series' points by fold, and a mask of those in use."""
    belongs = (fold[None] == jnp.arange(folds)[:, None]) & present[None]
    index = jnp.argsort(~belongs, axis=1)[:, :largest]
    return index, lookup(belongs, index)


class FoldDesign:
    """A design matrix in which each point belongs to the lane of its own fold."""

    def __init__(self, space: Space, breaks: Array, x: Array, fold: Array, folds: int) -> None:
        self.space, self.series, self.folds, self.breaks = space, len(fold), folds, breaks
        whole = Design(space, breaks, x)
        terms = whole.terms()
        rows = (map(jnp.multiply, whole.at_points(row.mT), terms) for row in whole.extraction)
        self.local = materialise([functools.reduce(jnp.add, row) for row in rows])
        self.first = whole.span * space.multiplicity
        self.lane = fold * len(fold) + jnp.arange(len(fold), dtype=jnp.int32)[:, None]

    def values(self, unknowns: Array) -> Array:
        """Each point's value in the spline of its own fold."""
        table, lanes = materialise(unknowns[self.space.unknown_of].ravel()), unknowns.shape[1]
        products = (
            local * table.at[(self.first + k) * lanes + self.lane].get(**_IN_BOUNDS)
            for k, local in enumerate(self.local)
        )
        return functools.reduce(jnp.add, products)

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        """`B'WB` and `B' v`. Each point adds one contiguous window to the rows of `[B'WB, B'v]`."""
        space, order = self.space, self.space.degree + 1
        row, column = np.indices((order, order + 1)).reshape(2, 1, 1, -1)

        def spread(index: np.ndarray) -> Array:
            picked = (jnp.where(index == k, b[..., None], 0) for k, b in enumerate(self.local))
            return functools.reduce(jnp.add, picked)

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
        breaks = for_each_fold(self.breaks.T, self.folds, self.series).T
        return pin_idle(space, breaks, sums[:, :order]), sums[:, order]
