"""Small array operations with the guarantees that every kernel needs."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

# At default precision, NVIDIA GPUs contract float32 with 10 mantissa bits.
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def divide_or_zero(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is 0; its gradient is finite too."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def clamp(x: Array, lower: Array, upper: Array) -> Array:
    """`jnp.clip`, but with gradient 1 at the bounds rather than one half."""
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


def pad_axis(array: Array, before: int, after: int, axis: int = 0) -> Array:
    """Pad one axis with zeros."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (before, after, 0)
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def lookup(table: Array, index: Array) -> Array:
    """`table[..., index]` series by series, for indices that are known to be in range."""
    return jnp.take_along_axis(
        table, index, axis=-1, mode="promise_in_bounds", wrap_negative_indices=False
    )
