"""Small array operations that keep gradients finite, or that XLA compiles better than `jnp`'s."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsplines._backend.tuning import on_cpu

T = TypeVar("T")

# At default precision, NVIDIA GPUs contract float32 with 10 mantissa bits.
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
take = functools.partial(jnp.take_along_axis, mode="promise_in_bounds", wrap_negative_indices=False)


@jax.jit
def divide_or_zero(numerator: ArrayLike, denominator: Array) -> Array:
    """Divide, giving 0 where the denominator is 0. The gradient is finite there too."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


@jax.jit
def safe_sqrt(value: Array) -> Array:
    """Take the square root, giving 0 at and below 0. The gradient is finite there too."""
    return jnp.where(value > 0, jnp.sqrt(jnp.where(value > 0, value, 1)), 0)


@jax.jit
def typical_log(values: Array) -> Array:
    """Approximate the mean logarithm of the positive values along the first axis; no gradient.

    Unlike the mean of the values themselves, it is not dominated by a single huge value.
    """
    mantissa, exponent = jnp.frexp(lax.stop_gradient(jnp.where(values > 0, values, 1)))
    logs = (exponent + 2 * (mantissa - 1)).sum(axis=0) * math.log(2)
    return logs / jnp.maximum((values > 0).sum(axis=0), 1)


def clamp(x: Array, lower: Array, upper: Array) -> Array:
    """Clip like `jnp.clip`, but with gradient 1 at the bounds rather than one half."""
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


def add_rows(rows: Iterable[Array]) -> Array:
    """Add up a few arrays, or an array's rows. Unlike `sum`, this fuses with its neighbours."""
    return functools.reduce(jnp.add, rows)


def pad_axis(array: Array, before: int, after: int, axis: int = 0) -> Array:
    """Pad one axis with zeros; a negative amount trims it."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (before, after, 0)
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def ends_of(array: Array) -> Array:
    """Take the first and the last entry along the last axis, which has at least two."""
    return array[..., :: array.shape[-1] - 1]


def lookup(table: Array, index: Array) -> Array:
    """Gather `table[..., index]` series by series, for indices that are known to be in range."""
    return take(table, index, axis=-1)


def lookup_each(tables: Sequence[Array], index: Array) -> list[Array]:
    """`lookup` in several tables of one length.

    A GPU fetches one row of them all, so that XLA has no reason to store the index.
    """
    if on_cpu():
        return [lookup(table, index) for table in tables]
    rows = lax.optimization_barrier(jnp.stack(jnp.broadcast_arrays(*tables), axis=-1))
    return list(jnp.unstack(take(rows, index[..., None], axis=-2), axis=-1))


def lookup_rows(table: Array, index: ArrayLike) -> Array:
    """Gather `table[index]`, for indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def along_series(array: Array, like: Array) -> Array:
    """Append axes of length 1 to an array with one entry a series, until it has those of `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


def for_each_series(series: int, tree: T) -> T:
    """Give every leaf one row for each series of a tile, where they shared one."""
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (series, *a.shape[1:])), tree)


def where_rows(condition: Array, chosen: T, other: T) -> T:
    """Apply `jnp.where` to two pytrees, with `condition` along the leading axes of each leaf."""
    return jax.tree.map(lambda a, b: jnp.where(along_series(condition, a), a, b), chosen, other)


def bisect(is_before: Callable[[Array], Array], left: Array, right: Array, steps: int) -> Array:
    """Find where `is_before` turns false in each bracket, or return `right` if it never does."""

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = bracket
        middle = (left + right) / 2
        before = is_before(middle)
        return jnp.where(before, middle, left), jnp.where(before, right, middle)

    return lax.fori_loop(0, steps, halve, (left, right))[1]


def lesser(a: Array, b: Array) -> Array:
    """Take the minimum in one instruction. Unlike `jnp.minimum`, it does not handle NaN."""
    return lax.select(b < a, b, a)


def greater(a: Array, b: Array) -> Array:
    """Take the maximum in one instruction. Unlike `jnp.maximum`, it does not handle NaN."""
    return lax.select(b > a, b, a)


def largest_row(array: Array) -> Array:
    """Take the maximum over the first axis, with no gradient.

    XLA's CPU backend hands `jnp.max`, and what feeds it, to a library that is slow in float64.
    """

    def larger(a: Array, b: Array) -> Array:
        return lax.select((b > a) | jnp.isnan(b), b, a)

    return lax.reduce(lax.stop_gradient(array), jnp.array(-jnp.inf, array.dtype), larger, (0,))


def reduce_together(*jobs: tuple[Array, Callable[[Array, Array], Array], float]) -> list[Array]:
    """Reduce the last axis of each `(values, operation, identity)` in a single pass."""
    values, operations, identities = zip(*jobs, strict=True)
    starts = [jnp.array(i, v.dtype) for i, v in zip(identities, values, strict=True)]

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return [f(a, b) for f, a, b in zip(operations, left, right, strict=True)]

    return lax.reduce(list(values), starts, combine, (values[0].ndim - 1,))
