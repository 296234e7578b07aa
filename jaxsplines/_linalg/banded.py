"""Factor, solve with and partly invert symmetric band matrices, one for each series.

A band has shape `(size, width + 1, series)`, with `band[j, k]` holding entry `(j, j + k)`. Vectors
are `(size, series)`. With the series last, each step of a sequential algorithm is one vector
operation. Nothing here calls LAPACK: batched calls are slower at these sizes, and two of them in
one program can deadlock on a machine with few cores.

References:
    Golub and Van Loan (2013), Matrix Computations, for the banded `L D L'` factorisation.
    Cline, Moler, Stewart and Wilkinson (1979), An estimate for the condition number of a matrix.
    Takahashi, Fagan and Chin (1973), Formation of a sparse bus impedance matrix and its application
    to short circuit study, for the entries of the inverse.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    add_rows,
    divide_or_zero,
    largest_row,
    lookup_rows,
    pad_axis,
)
from jaxsplines._backend.loops import Row, recurrence
from jaxsplines._backend.tuning import on_cpu

# A pivot below this share of its diagonal entry is float64 rounding error, and counts as zero.
_LEAST_RELATIVE_PIVOT = 2.0**-52


class Factor(NamedTuple):
    """The factorisation `A = L D L'`, with `L` unit lower triangular and `D` diagonal."""

    pivots: Array
    """The diagonal of `D`, `(size, series)`."""
    multipliers: Array
    """`(size, width, series)`; `multipliers[j, k]` is `L[j + k + 1, j]`."""
    condition: Array
    """An estimate of A's condition number once scaled to a unit diagonal, `(series,)`."""


def band_width(columns: np.ndarray) -> int:
    """Count the off-diagonals of a sum of blocks, each of which couples one row of `columns`."""
    return int(np.ptp(columns, axis=1).max(initial=0))


def add_up_vector(blocks: Array, columns: np.ndarray, size: int) -> Array:
    """Sum `(k, blocks, series)` pieces into a vector, at `columns` of shape `(blocks, k)`."""
    return _add_up(blocks, columns.T, size)


def add_up_band(blocks: Array, columns: np.ndarray, size: int, width: int) -> Array:
    """Sum symmetric `(k, k, blocks, series)` pieces into a band."""
    row, column = np.broadcast_arrays(columns.T[:, None], columns.T[None])
    slots = np.where(column >= row, row * (width + 1) + column - row, -1)
    return _add_up(blocks, slots, size * (width + 1)).reshape(size, width + 1, -1)


def _add_up(pieces: Array, slots: np.ndarray, size: int) -> Array:
    """Sum `(..., series)` pieces into `(size, series)`, leaving out those whose slot is negative.

    On a GPU each slot fetches its few pieces, since a scatter would need atomic additions.
    """
    if not slots.size:
        return jnp.zeros((size, pieces.shape[-1]), pieces.dtype)
    pieces = jnp.broadcast_to(pieces, (*slots.shape, pieces.shape[-1])).reshape(slots.size, -1)
    slots = slots.ravel()
    if on_cpu():
        return jax.ops.segment_sum(pieces, slots, size)
    order = np.argsort(slots, kind="stable").astype(np.int32)
    bounds = np.searchsorted(slots[order], np.arange(size + 1))
    places = bounds[:-1] + np.arange(np.diff(bounds).max(initial=1))[:, None]
    fetched = lookup_rows(pieces, order.take(places, mode="clip"))
    return add_rows(jnp.where((places < bounds[1:])[..., None], fetched, 0))


def blocks_of(band: Array, columns: np.ndarray) -> Array:
    """Read the `(k, k, blocks, series)` entries that couple each row of `(blocks, k)` columns."""
    row, column = columns.T[:, None], columns.T[None]
    return band[np.minimum(row, column), np.abs(row - column)]


def widen(band: Array, width: int) -> Array:
    """Pad a band with zeros, so that it stores at least `width` off-diagonals."""
    return pad_axis(band, 0, max(0, width + 1 - band.shape[1]), axis=1)


def add(first: Array, second: Array) -> Array:
    """Add two bands, whose widths may differ."""
    width = max(first.shape[1], second.shape[1]) - 1
    return widen(first, width) + widen(second, width)


@jax.jit
def multiply(band: Array, vector: Array) -> Array:
    """Compute `A @ vector`."""
    product = band[:, 0] * vector
    for k in range(1, min(band.shape[:2])):
        product += pad_axis(band[:-k, k] * vector[k:], 0, k)
        product += pad_axis(band[:-k, k] * vector[:-k], k, 0)
    return product


@jax.jit
def factorise(band: Array) -> Factor:
    """Factor a positive semidefinite band. If it is singular, `condition` says so."""
    band = widen(band, 1)
    width = band.shape[1] - 1
    diagonal = lax.stop_gradient(band[:, 0])
    floor = jnp.where(diagonal > 0, _LEAST_RELATIVE_PIVOT * diagonal, 1)

    # A row of the result is that of `D L'`, the reciprocal of its pivot, and the condition
    # estimator's probe `L^-1 (±sqrt(diagonal))`, with the signs that make it grow.
    def eliminate(row: Row, above: Sequence[Row]) -> Row:
        *entries, least, root = row
        carried = jnp.zeros_like(root)
        for distance, (*earlier, reciprocal, probe) in enumerate(above, 1):
            ratio = earlier[distance] * reciprocal
            carried -= ratio * probe
            for k, entry in enumerate(earlier[distance:]):
                entries[k] -= ratio * entry
        reciprocal = divide_or_zero(1, jnp.where(entries[0] > least, entries[0], 0))
        return [*entries, reciprocal, lax.stop_gradient(carried + jnp.copysign(root, carried))]

    inputs = band, floor[:, None], jnp.sqrt(floor / _LEAST_RELATIVE_PIVOT)[:, None]
    rows = recurrence(eliminate, inputs, columns=width + 3, depth=width)
    pivots = jnp.where(rows[:, 0] > floor, rows[:, 0], floor)
    return Factor(pivots, rows[:, 1:-2] * rows[:, -2:-1], largest_row(rows[:, -1] ** 2 / pivots))


@jax.jit
def solve(factor: Factor, vector: Array, upper: Array | None = None) -> Array:
    """Solve `A x = vector`. For a nonsymmetric `A = L D U`, `upper` has the multipliers of `U'`."""
    lower, width = factor.multipliers, factor.multipliers.shape[1]

    def substitute(row: Row, known: Sequence[Row]) -> Row:
        value, *multipliers = row
        return [value - add_rows(m * x for m, (x,) in zip(multipliers, known, strict=True))]

    sweep = functools.partial(recurrence, substitute, columns=1, depth=width)
    by_row = [pad_axis(lower[:, k : k + 1], k + 1, -k - 1) for k in range(width)]
    halfway = sweep([vector[:, None], *by_row]) / factor.pivots[:, None]
    return sweep([halfway, lower if upper is None else upper], reverse=True)[:, 0]


@jax.jit
def inverse_band(factor: Factor) -> Array:
    """Compute the entries of `Z = A^-1` within A's band, from `Z = D^-1 L^-1 + (I - L') Z`."""
    width = factor.multipliers.shape[1]

    def step(row: Row, below: Sequence[Row]) -> Row:
        reciprocal, *multipliers = row
        beside = [
            -add_rows(m * below[min(i, k)][abs(i - k)] for i, m in enumerate(multipliers))
            for k in range(width)
        ]
        return [reciprocal - add_rows(map(jnp.multiply, multipliers, beside)), *beside]

    inputs = 1 / factor.pivots[:, None], factor.multipliers
    return recurrence(step, inputs, columns=width + 1, depth=width, reverse=True)


@jax.jit
def trace_of_product(first: Array, second: Array) -> Array:
    """Compute `trace(A @ B)` for each series, where one of the two is zero outside its band."""
    shared = min(first.shape[1], second.shape[1])
    products = (first[:, :shared] * second[:, :shared]).sum(axis=0)
    return 2 * products.sum(axis=0) - products[0]
