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

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, largest_row, pad_axis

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


def _shift_window(window: Array) -> Array:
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
    # Each row carries two more columns. One is the condition estimator's probe
    # `L^-1 (±sqrt(diagonal))`, with the signs that make it grow. The other is the pivot's floor.
    def eliminate(j: Array, rows: Array) -> Array:
        window = lax.dynamic_slice_in_dim(rows, j, width + 1)
        entries, carried = window[width, : width + 1], jnp.zeros_like(window[0, 0])
        for distance in range(1, width + 1):
            above = window[width - distance]
            ratio = _multiplier(above[distance], above[0], above[-1])
            carried -= ratio * above[-2]
            entries -= ratio[None] * pad_axis(above[distance : width + 1], 0, distance)
        probe = carried + jnp.copysign(window[width, -2], carried)
        row = jnp.concatenate([entries, lax.stop_gradient(probe)[None], window[width, -1:]])
        return lax.dynamic_update_slice_in_dim(rows, row[None], j + width, 0)

    extras = jnp.stack([jnp.sqrt(floor / _LEAST_RELATIVE_PIVOT), floor], axis=1)
    rows = pad_axis(jnp.concatenate([band, extras], axis=1), width, 0)
    rows = lax.fori_loop(0, size, eliminate, rows)[width:]
    pivots = jnp.where(rows[:, 0] > floor, rows[:, 0], floor)
    multipliers = _multiplier(rows[:, 1:-2], rows[:, :1], floor[:, None])
    return Factor(pivots, multipliers, largest_row(rows[:, -2] ** 2 / pivots))


def _multiplier(entry: Array, pivot: Array, floor: Array) -> Array:
    """Divide an entry by its pivot, or give 0 if the pivot counts as zero."""
    return entry * jnp.where(pivot > floor, 1 / jnp.where(pivot > floor, pivot, 1), 0)


@jax.jit
def solve(factor: Factor, vector: Array, upper: Array | None = None) -> Array:
    """Solve `A x = vector`. For a nonsymmetric `A = L D U`, `upper` has the multipliers of `U'`."""

    def forward(carried: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        multipliers, value = row
        value = value - carried[0]
        return _shift_window(carried) + multipliers * value[None], value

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
    """Compute the entries of `Z = A^-1` within A's band, from `Z = D^-1 L^-1 + (I - L') Z`."""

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
    """Compute `trace(A @ B)` for each series, where one of the two is zero outside its band."""
    shared = min(first.shape[1], second.shape[1])
    products = (first[:, :shared] * second[:, :shared]).sum(axis=0)
    return 2 * products.sum(axis=0) - products[0]
