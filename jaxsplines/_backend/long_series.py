"""Work through long series a segment at a time, so that scratch memory stays in the cache."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.tuning import Tuned

T = TypeVar("T")

_MOST_POINTS = Tuned(cpu=2**16, accelerator=2**24)


def sum_over_segments(function: Callable[..., T], *arrays: Array, padding: float = 0) -> T:
    """Apply `function` to consecutive segments of the points, and add up its results.

    The arrays are `(series, n)`, or `(series, 1)` for one value that holds at every point. The last
    segment is filled up with `padding`, which must add nothing to the sums.
    """
    length = max(array.shape[1] for array in arrays)
    count = -(-length // _MOST_POINTS())
    if count <= 1:
        return function(*arrays)

    # A segment is one row, since XLA would copy the points to lay out an axis of one series.
    def in_rows(array: Array) -> Array:
        if array.shape[1] == 1:
            return jnp.broadcast_to(array.T, (count, len(array)))
        array = jnp.pad(array, ((0, 0), (0, -length % count)), constant_values=padding)
        return array.reshape(len(array), count, -1).swapaxes(0, 1).reshape(count, -1)

    def of_rows(rows: list[Array]) -> T:
        return function(*(row.reshape(len(a), -1) for row, a in zip(rows, arrays, strict=True)))

    def add_segment(total: T, rows: list[Array]) -> tuple[T, None]:
        return jax.tree.map(jnp.add, total, jax.checkpoint(of_rows)(rows)), None

    stacked = [in_rows(array) for array in arrays]
    shapes = jax.eval_shape(of_rows, [array[0] for array in stacked])
    return lax.scan(add_segment, jax.tree.map(jnp.zeros_like, shapes), stacked)[0]
