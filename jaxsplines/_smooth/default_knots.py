"""The knots of a constrained smoother that was given no basis.

They depend on each series' own points alone, so padding a series never changes its curve.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline import placement
from jaxsplines._data.arrays import AnyArray, array_module, is_traced, with_rank
from jaxsplines._data.pytrees import replace
from jaxsplines._data.status import Status, flag, has
from jaxsplines._fit.task import Task
from jaxsplines._smooth.grid import arrange
from jaxsplines._solve.cones import SHAPES, Constraint
from jaxsplines._solve.lam import Lam

# There is a knot at every point up to 100 of them, and ever fewer for each point beyond.
_KNOTS_PER_FOURTH_ROOT = 32
_MOST_KNOTS = 256
# To interpolate, each gap gets two more knots, at this share of it from its ends. A monotone
# curve can then pass through any monotone points. A convex one has to turn close to each.
_INSET, _CONVEX_INSET = 1 / 3, 1 / 8


class DefaultKnots(NamedTuple):
    """A task with its knots, of which each series uses a count and parks the rest."""

    task: Task
    counts: Array | None
    """None if all series use every knot."""
    interpolating: AnyArray
    """Which series have knots enough to pass through their points."""


def with_default_knots(task: Task, constraint: Constraint, lam: Lam | None) -> DefaultKnots:
    """Add knots to a task whose basis is a `NaturalBasis` without any."""
    x, _, weights = task.data.points
    rank, length, ragged = task.data.rank, x.shape[-1], True
    # The number of knots is a shape, so only a lam that is known can decide it.
    known = np.nan if lam is None or is_traced(lam.mantissa) else lam.mantissa
    interpolating = with_rank(np.asarray(np.asarray(known) == 0), rank - 1)
    sizes = _count_usable(x, weights)
    if not is_traced(sizes):
        length, ragged = int(np.max(sizes)), bool(np.ptp(np.asarray(sizes)))
    slots, inset = int(_thinned(np.asarray(length))), None
    if interpolating.any():
        slots, ragged = max(3 * length - 4, 0), True
        inset = _CONVEX_INSET if SHAPES[constraint].order == 2 else _INSET
    knots, counts = _place(slots, inset, x, weights, interpolating)
    basis = replace(task.basis, knot_offsets=knots, n_knots=slots)
    return DefaultKnots(replace(task, basis=basis), counts if ragged else None, interpolating)


@jax.jit
def flags_at_zero_lam(status: Array, lam: Array, interpolating: Array) -> Array:
    """Knots to spare are no fault of the data, but a lam of 0 with too few misses its aim."""
    short = (with_rank(lam, status.ndim - 1) == 0) & ~interpolating & ~has(status, Status.FAILED)
    status &= ~flag(interpolating, Status.RANK_DEFICIENT)
    return status | flag(short, Status.NOT_CONVERGED)


@jax.jit
def _count_usable(x: Array, weights: Array) -> Array:
    return placement.usable(x, weights).sum(axis=-1, dtype=jnp.int32)


def _thinned(points: AnyArray) -> AnyArray:
    module = array_module(points)
    thinned = module.round(_KNOTS_PER_FOURTH_ROOT * points.astype(float) ** 0.25).astype(np.int32)
    return module.clip(module.minimum(points - 2, thinned), 0, _MOST_KNOTS)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _place(
    slots: int, inset: float | None, x: Array, weights: Array, interpolating: Array
) -> tuple[Array, Array]:
    def kernel(x: Array, weights: Array, interpolating: Array) -> tuple[Array, Array]:
        domain, counts = placement.data_range(x, weights), _thinned(_count_usable(x, weights))
        knots = placement.quantile_knots(jnp.maximum(counts, 1)[:, None], x, weights, domain, slots)
        if inset is not None:
            grid, points = arrange(x, weights)
            shares = np.array([0, inset, 1 - inset])[None, None]
            dense = points[:, :-1, None] + jnp.diff(points)[..., None] * shares
            dense = dense.reshape(len(points), -1)[:, 1 : 1 + slots]
            knots = jnp.where(interpolating[:, None], dense, knots)
            counts = jnp.where(interpolating, jnp.maximum(3 * grid.distinct - 4, 0), counts)
        return jnp.where(jnp.arange(slots)[None] < counts[:, None], knots, domain[:, 1:]), counts

    return map_series(kernel, x, weights, interpolating, rank=x.ndim - 1, dtype=x.dtype)
