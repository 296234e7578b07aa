"""Symmetric band matrices, one per series, with the series in the vector lanes.

A band has shape `(size, width + 1, series)`, with `band[j, k]` holding entry `(j, j + k)`.
Vectors are `(size, series)`. Nothing here calls LAPACK: batched calls are slower at these
sizes, and two of them in one program can deadlock on a machine with few cores.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, largest_row, pad_axis

_LEAST_RELATIVE_PIVOT = 2.0**-52


class Factor(NamedTuple):
    """`A = L D L'`, with `L` unit lower triangular."""

    pivots: Array
    """The diagonal of `D`, `(size, series)`."""
    multipliers: Array
    """`(size, width, series)`; `multipliers[j, k]` is `L[j + k + 1, j]`."""
    condition: Array
    """An estimate of A's condition number once scaled to a unit diagonal, `(series,)`."""


def band_width(columns: np.ndarray) -> int:
    """The width of a matrix whose blocks each couple one row of `columns`."""
    return int(np.ptp(columns, axis=1).max(initial=0))


def add_up_vector(blocks: Array, columns: np.ndarray, size: int) -> Array:
    """Sum `(k, blocks, series)` pieces into a vector, at `columns` of shape `(blocks, k)`."""
    total = jnp.zeros((size, blocks.shape[-1]), blocks.dtype)
    return total.at[columns.T].add(blocks, mode="promise_in_bounds")


def add_up_band(blocks: Array, columns: np.ndarray, size: int, width: int) -> Array:
    """Sum symmetric `(k, k, blocks, series)` pieces into a band."""
    row, column = np.broadcast_arrays(columns.T[:, None], columns.T[None])
    # The lower triangle goes to one spare slot.
    slot = np.where(column >= row, row * (width + 1) + column - row, size * (width + 1))
    total = jnp.zeros((size * (width + 1) + 1, blocks.shape[-1]), blocks.dtype)
    total = total.at[slot].add(blocks, mode="promise_in_bounds")
    return total[:-1].reshape(size, width + 1, -1)


def widen(band: Array, width: int) -> Array:
    """The same matrix, stored with at least `width` off-diagonals."""
    return pad_axis(band, 0, max(0, width + 1 - band.shape[1]), axis=1)


def add(first: Array, second: Array) -> Array:
    """The sum of two bands of any widths."""
    width = max(first.shape[1], second.shape[1]) - 1
    return widen(first, width) + widen(second, width)


@jax.jit
def multiply(band: Array, vector: Array) -> Array:
    """`A @ vector`."""
    product = band[:, 0] * vector
    for k in range(1, min(band.shape[:2])):
        product += pad_axis(band[:-k, k] * vector[k:], 0, k)
        product += pad_axis(band[:-k, k] * vector[:-k], k, 0)
    return product


def _advance(window: Array) -> Array:
    """Drop the first row of a sliding window and append a row of zeros."""
    return pad_axis(window[1:], 0, 1)


@jax.jit
def factorise(band: Array) -> Factor:
    """Factor a positive semidefinite band. If it is singular, `condition` says so."""
    band = widen(band, 1)
    size, width = len(band), band.shape[1] - 1
    diagonal = lax.stop_gradient(band[:, 0])
    floor = jnp.where(diagonal > 0, _LEAST_RELATIVE_PIVOT * diagonal, 1)

    # Each row is updated in place from those above it, which takes XLA the fewest passes.
    # Two columns ride along: LINPACK's probe `L^-1 (±sqrt(diagonal))`, with the signs that
    # make it grow, and the floor under which a pivot counts as zero.
    def eliminate(j: Array, rows: Array) -> Array:
        window = lax.dynamic_slice_in_dim(rows, j, width + 1)
        entries, pushed = window[width, : width + 1], jnp.zeros_like(window[0, 0])
        for distance in range(1, width + 1):
            above = window[width - distance]
            ratio = _ratio(above[distance], above[0], above[-1])
            pushed -= ratio * above[-2]
            entries -= ratio[None] * pad_axis(above[distance : width + 1], 0, distance)
        probe = pushed + jnp.copysign(window[width, -2], pushed)
        row = jnp.concatenate([entries, lax.stop_gradient(probe)[None], window[width, -1:]])
        return lax.dynamic_update_slice_in_dim(rows, row[None], j + width, 0)

    extras = jnp.stack([jnp.sqrt(floor / _LEAST_RELATIVE_PIVOT), floor], axis=1)
    rows = pad_axis(jnp.concatenate([band, extras], axis=1), width, 0)
    rows = lax.fori_loop(0, size, eliminate, rows)[width:]
    pivots = jnp.where(rows[:, 0] > floor, rows[:, 0], floor)
    multipliers = _ratio(rows[:, 1:-2], rows[:, :1], floor[:, None])
    return Factor(pivots, multipliers, largest_row(rows[:, -2] ** 2 / pivots))


def _ratio(entry: Array, pivot: Array, floor: Array) -> Array:
    return entry * jnp.where(pivot > floor, 1 / jnp.where(pivot > floor, pivot, 1), 0)


@jax.jit
def solve(factor: Factor, vector: Array, upper: Array | None = None) -> Array:
    """`A^-1 @ vector`. If A is `L D U` and not symmetric, `upper` holds the multipliers of U'."""

    def forward(pushed: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        multipliers, value = row
        value = value - pushed[0]
        return _advance(pushed) + multipliers * value[None], value

    def backward(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        multipliers, value = row
        value = value - add_rows(multipliers * later)
        return jnp.concatenate([value[None], later[:-1]]), value

    series = max(vector.shape[-1], factor.pivots.shape[-1])
    start = jnp.zeros((factor.multipliers.shape[1], series), vector.dtype)
    _, halfway = lax.scan(forward, start, (factor.multipliers, vector))
    rows = (factor.multipliers if upper is None else upper, halfway / factor.pivots)
    return lax.scan(backward, start, rows, reverse=True)[1]


@jax.jit
def inverse_band(factor: Factor) -> Array:
    """The entries of `A^-1` that lie within A's band, by Takahashi's recursion."""

    def step(block: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        pivot, multipliers = row
        beside = -add_rows(multipliers[:, None] * block)
        diagonal = 1 / pivot - add_rows(multipliers * beside)
        entries = jnp.concatenate([diagonal[None], beside])
        below = jnp.concatenate([beside[:-1, None], block[:-1, :-1]], axis=1)
        return jnp.concatenate([entries[None, :-1], below]), entries

    _, width, series = factor.multipliers.shape
    start = jnp.zeros((width, width, series), factor.pivots.dtype)
    return lax.scan(step, start, (factor.pivots, factor.multipliers), reverse=True)[1]


@jax.jit
def trace_of_product(first: Array, second: Array) -> Array:
    """`trace(A @ B)` for each series, where one of the two is zero outside its band."""
    shared = min(first.shape[1], second.shape[1])
    products = (first[:, :shared] * second[:, :shared]).sum(axis=0)
    return 2 * products.sum(axis=0) - products[0]
