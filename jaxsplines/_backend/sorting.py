"""Sort the points of each series, skipping the work if they are already in order.

XLA's CPU backend sorts integers four times as fast as floats, so floats are sorted by their bits.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup, pad_axis


def is_ascending(values: Array) -> Array:
    """Return whether every row of `(..., n)` values is in order, as a scalar."""
    return (values[..., 1:] >= values[..., :-1]).all()


def sort_rows(values: Array) -> Array:
    """Sort `(..., n)` values that hold no NaN."""
    return lax.cond(is_ascending(values), lambda same: same, _sort_as_integers, values)


@jax.custom_jvp
def _sort_as_integers(values: Array) -> Array:
    ordered = lax.sort(_as_integers(values), is_stable=False)
    return lax.bitcast_convert_type(_flip_negatives(ordered), values.dtype)


@_sort_as_integers.defjvp
def _sort_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.jvp(jnp.sort, primals, tangents)


def sorting_order(values: Array) -> Array:
    """Compute the stable `argsort` of float64 `(series, n)` values that hold no NaN."""
    # Adding zero would not do to turn -0 into 0, since XLA simplifies that away.
    values = jnp.where(values == 0, 0, lax.stop_gradient(values))
    index = lax.broadcasted_iota(jnp.int32, values.shape, 1)

    def by_value_and_index() -> Array:
        return lax.sort((_as_integers(values), index), num_keys=2, is_stable=False)[1]

    def by_packed_keys() -> Array:
        # Sorting one array is far faster than two, so the index replaces the last few digits.
        mask = 2 ** values.shape[1].bit_length() - 1
        keys = lax.sort(_as_integers(values) & ~mask | index, is_stable=False)
        order = (keys & mask).astype(jnp.int32)
        # Values that differ only in those digits may have come out in the wrong order.
        return lax.cond(is_ascending(lookup(values, order)), lambda: order, by_value_and_index)

    return lax.cond(is_ascending(values), lambda: index, by_packed_keys)


def first_of_each(values: Array, is_new: Array, fill: float) -> Array:
    """Keep the first of each run of ascending `(series, n)` values, and pad with a larger `fill`.

    Args:
        is_new: `(series, n - 1)`: whether a run starts at each place after the first.
    """
    slot = jnp.cumsum(pad_axis(is_new, 1, 0, axis=1), axis=1, dtype=jnp.int32)
    rows = jnp.arange(len(values), dtype=jnp.int32)[:, None]
    return jnp.full_like(values, fill).at[rows, slot].min(values, mode="promise_in_bounds")


def _as_integers(values: Array) -> Array:
    """Map floats to integers of the same width that compare in the same order."""
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    return _flip_negatives(lax.bitcast_convert_type(values, integer))


def _flip_negatives(bits: Array) -> Array:
    """Reverse the order of negative floats' bit patterns. This is its own inverse."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
