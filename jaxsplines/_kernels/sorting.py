"""Sort the points of each series."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def sort_rows(values: Array) -> Array:
    """Sort `(..., n)` values that hold no NaN, at little cost if they are in order."""
    in_order = (values[..., 1:] >= values[..., :-1]).all()
    return lax.cond(in_order, lambda same: same, _sort_as_integers, values)


@jax.custom_jvp
def _sort_as_integers(values: Array) -> Array:
    """XLA's CPU backend sorts integers four times as fast as floats."""
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")

    def order_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    keys = order_negatives(lax.bitcast_convert_type(values, integer))
    ordered = lax.sort(keys, is_stable=False)
    return lax.bitcast_convert_type(order_negatives(ordered), values.dtype)


@_sort_as_integers.defjvp
def _sort_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.jvp(jnp.sort, primals, tangents)
