"""Sort the points of each series."""

import jax.numpy as jnp
from jax import Array, lax


def sort_rows(values: Array) -> Array:
    """Sort `(..., n)` values that hold no NaN, at no cost if they are in order."""
    in_order = (values[..., 1:] >= values[..., :-1]).all()
    return lax.cond(in_order, lambda: values, lambda: jnp.sort(values, axis=-1))
