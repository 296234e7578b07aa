"""Sequential loops, whose steps are elementwise over the series of a tile.

An accelerator launches a kernel for each step and passes its state through memory. So there several
steps are unrolled, and the state is separate vectors, which XLA can then keep in registers.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.tuning import Tuned, on_cpu

T = TypeVar("T")
Row = Sequence[Array]
"""A few `(series,)` vectors."""

# Compiling takes longer than in proportion to this.
_STEPS_PER_KERNEL = Tuned(cpu=1, accelerator=10)


def scan(
    step: Callable[[T, Any], tuple[T, Any]], start: T, items: Any, *, reverse: bool = False
) -> tuple[T, Any]:
    """`lax.scan`, unrolled as far as suits the device."""
    length = len(jax.tree.leaves(items)[0])
    passes = max(-(-length // _STEPS_PER_KERNEL()), 1)
    return lax.scan(step, start, items, reverse=reverse, unroll=max(length // passes, 1))


def recurrence(
    step: Callable[[Row, Sequence[Row]], Row],
    inputs: Sequence[Array],
    *,
    columns: int,
    depth: int,
    reverse: bool = False,
) -> Array:
    """Compute rows one after another, each from its inputs and from the rows before it.

    Args:
        step: Maps a row of the inputs and the `depth` latest results, nearest first, to the next
            result. Results before the first are zero.
        inputs: `(rows, k, series)` arrays, whose k columns `step` receives in one sequence.
        columns: The length of a result.

    Returns:
        `(rows, columns, series)`.
    """
    zero = jnp.zeros_like(sum(array[0, 0] for array in inputs))

    def next_row(rows: Sequence[Array], latest: Sequence[Row]) -> Row:
        entries = [entry for row in rows for entry in row]
        return [jnp.broadcast_to(entry, zero.shape) for entry in step(entries, latest)]

    def in_registers(latest: list[Row], rows: Sequence[Array]) -> tuple[list[Row], Array]:
        row = next_row(rows, latest)
        return [row, *latest[:-1]], jnp.stack(row)

    def in_one_array(latest: Array, rows: Sequence[Array]) -> tuple[Array, Array]:
        row = jnp.stack(next_row(rows, [list(row) for row in latest]))
        return jnp.concatenate([row[None], latest[:-1]]), row

    start: list[Row] = [[zero] * columns] * depth
    if not on_cpu():
        return scan(in_registers, start, inputs, reverse=reverse)[1]
    if columns == 1:
        # Substitution is transposed in gradients, which would be slow in place.
        return scan(in_one_array, jnp.array(start), inputs, reverse=reverse)[1]

    # A CPU makes a pass for each array that a step writes, so there the results are the state.
    def in_place(results: Array, item: tuple[Array, Sequence[Array]]) -> tuple[Array, None]:
        index, rows = item
        window = lax.dynamic_slice_in_dim(
            results, index + reverse, depth, allow_negative_indices=False
        )
        row = jnp.stack(next_row(rows, [list(row) for row in window][:: 1 if reverse else -1]))
        return lax.dynamic_update_index_in_dim(
            results, row, index + depth * (not reverse), 0, allow_negative_indices=False
        ), None

    count = len(inputs[0])
    results = jnp.broadcast_to(zero, (count + depth, columns, *zero.shape))
    results = lax.scan(in_place, results, (jnp.arange(count), inputs), reverse=reverse)[0]
    return results[:count] if reverse else results[depth:]
