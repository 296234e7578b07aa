"""Turn the points of a tile into interpolation nodes: present, ascending and distinct."""

from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup, pad_axis
from jaxsplines._backend.sorting import is_ascending, sorting_order
from jaxsplines._data.status import Status, flag

Boundary: TypeAlias = Literal["not-a-knot", "natural", "clamped", "periodic"]


class Nodes(NamedTuple):
    """Finite `(series, n)` x and y, in which the last node repeats to fill the row."""

    x: Array
    y: Array
    length: Array
    """The number of nodes, `(series, 1)`. It is at least 2: a series that failed has stand-ins."""
    status: Array

    def at(self, index: Array) -> Array:
        """Look up x at `(series, k)` indices, which may run past either end."""
        return lookup(self.x, jnp.clip(index, 0, self.x.shape[1] - 1))


class Tolerance(NamedTuple):
    """By what shares of y's range and of its size two y at one x may differ."""

    of_range: float
    of_size: float


def as_nodes(x: Array, y: Array, *, shared: bool, tolerance: Tolerance) -> Nodes:
    """Drop absent points, sort the rest, and merge those that repeat.

    Args:
        x: `(series, n)`, or one row for all series.
        y: `(series, n)`.
        shared: Promises that y holds no NaN, so that one row of x stays one row.
    """
    series, length = max(len(x), len(y)), x.shape[1]
    y = jnp.broadcast_to(y, (series, length))
    x = x if shared else jnp.broadcast_to(x, y.shape)
    gaps = x[:, 1:] - x[:, :-1]
    already_nodes = ((gaps > 0) & (gaps < jnp.inf)).all() & jnp.isfinite(y.sum())
    count = jnp.full((len(x), 1), length, jnp.int32)
    as_given = Nodes(x, y, count, jnp.zeros(series, jnp.int32))
    return lax.cond(
        already_nodes, lambda: as_given, lambda: _sorted_and_merged(x, y, shared, tolerance)
    )


def differ(first: Array, second: Array, y: Array, tolerance: Tolerance) -> Array:
    """Mark where `(series, k)` values are further apart than the rounding of y explains."""
    lowest, highest = y.min(axis=1, keepdims=True), y.max(axis=1, keepdims=True)
    size = jnp.maximum(highest, -lowest)
    return (
        jnp.abs(first - second) > tolerance.of_range * (highest - lowest) + tolerance.of_size * size
    )


def _sorted_and_merged(x: Array, y: Array, shared: bool, tolerance: Tolerance) -> Nodes:
    present = ~jnp.isnan(x) if shared else ~jnp.isnan(x) & ~jnp.isnan(y)
    infinite = (present & (jnp.isinf(x) | jnp.isinf(y))).any(axis=1)
    x, y = _compress(present & jnp.isfinite(x), x, jnp.where(jnp.isfinite(y), y, 0))

    def sort() -> tuple[Array, Array]:
        order = sorting_order(x)
        return lookup(x, order), lookup(y, order)

    x, y = lax.cond(is_ascending(x), lambda: (x, y), sort)
    repeated = (x[:, 1:] == x[:, :-1]) & (x[:, 1:] < jnp.inf)
    present_y = jnp.where(x < jnp.inf, y, y[:, :1])
    tied = (repeated & differ(y[:, 1:], y[:, :-1], present_y, tolerance)).any(axis=1)
    x, y = _compress(~pad_axis(repeated, 1, 0, axis=1) & (x < jnp.inf), x, y)

    count = (x < jnp.inf).sum(axis=1, keepdims=True, dtype=jnp.int32)
    status = flag(count[:, 0] == 0, Status.NO_DATA) | flag(count[:, 0] == 1, Status.CONSTANT_X)
    status = jnp.where(status == 0, flag(tied, Status.TIED_X), status)
    status = jnp.where(infinite, jnp.int32(Status.INFINITE_VALUE), status)
    index = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    x = jnp.where(count < 2, jnp.minimum(index, 1), x)
    count = jnp.maximum(count, 2)
    x, y = (jnp.where(index < count, a, lookup(a, count - 1)) for a in (x, y))
    return Nodes(x, y, count, status)


def _compress(kept: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Move the kept points to the front. The others get an infinite x and a zero y."""
    x, y = jnp.where(kept, x, jnp.inf), jnp.where(kept, y, 0)

    def close_gaps() -> tuple[Array, Array]:
        before = jnp.cumsum(kept, axis=1, dtype=jnp.int32)
        row, index = jnp.indices(kept.shape, jnp.int32, sparse=True)
        target = jnp.where(kept, before - 1, before[:, -1:] + index - before)
        source = jnp.zeros_like(target).at[row, target].set(index, mode="promise_in_bounds")
        return lookup(x, source), lookup(y, source)

    return lax.cond((kept[:, 1:] & ~kept[:, :-1]).any(), close_gaps, lambda: (x, y))
