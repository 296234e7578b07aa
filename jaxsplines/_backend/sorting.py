"""Sort the points of each series."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup


def sort_rows(values: Array) -> Array:
    """Sort `(..., n)` values that hold no NaN, at little cost if they are in order."""
    in_order = (values[..., 1:] >= values[..., :-1]).all()
    return lax.cond(in_order, lambda same: same, _sort_as_integers, values)


@jax.custom_jvp
def _sort_as_integers(values: Array) -> Array:
    """XLA's CPU backend sorts integers four times as fast as floats."""
    ordered = lax.sort(_as_integers(values), is_stable=False)
    return lax.bitcast_convert_type(_order_negatives(ordered), values.dtype)


@_sort_as_integers.defjvp
def _sort_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.jvp(jnp.sort, primals, tangents)


def sorting_order(values: Array) -> Array:
    """The stable `argsort` of float64 `(series, n)` values that hold no NaN; for kernels."""
    # Adding zero would not do to turn -0 into 0, since XLA simplifies that away.
    values = jnp.where(values == 0, 0, lax.stop_gradient(values))
    index = lax.broadcasted_iota(jnp.int32, values.shape, 1)

    def in_order(values: Array) -> Array:
        return (values[:, 1:] >= values[:, :-1]).all()

    def exactly() -> Array:
        return lax.sort((_as_integers(values), index), num_keys=2, is_stable=False)[1]

    def packed() -> Array:
        # Sorting one array is far faster than two, so the index replaces the last few digits.
        mask = 2 ** values.shape[1].bit_length() - 1
        keys = lax.sort(_as_integers(values) & ~mask | index, is_stable=False)
        order = (keys & mask).astype(jnp.int32)
        return lax.cond(in_order(lookup(values, order)), lambda: order, exactly)

    return lax.cond(in_order(values), lambda: index, packed)


def _as_integers(values: Array) -> Array:
    """Integers in the same order as the floats."""
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    return _order_negatives(lax.bitcast_convert_type(values, integer))


def _order_negatives(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
