"""Small dense symmetric systems, without LAPACK. Batches go through `jax.vmap`."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._kernels.arithmetic import divide_or_zero


def solve_definite(matrix: Array, vector: Array, least_pivots: Array) -> Array:
    """`matrix^-1 @ vector`, with zeros for the unknowns whose pivots are not above the least."""
    rows, index = jnp.concatenate([matrix, vector[:, None]], axis=1), jnp.arange(len(matrix))

    def eliminate(j: Array, rows: Array) -> Array:
        pivot = rows[j, j]
        row = divide_or_zero(rows[j], jnp.where(pivot > least_pivots[j], pivot, 0))[None]
        return jnp.where(index[:, None] == j, row, rows - rows[:, j][:, None] * row)

    return lax.fori_loop(0, len(matrix), eliminate, rows)[:, -1]


def inverse_root(matrix: Array, least_pivots: Array) -> Array:
    """R with `R.T @ R = matrix^-1`, once pivots are raised to the positive `least_pivots`."""
    size, index = len(matrix), jnp.arange(len(matrix))[:, None]

    def eliminate(j: Array, rows: Array) -> Array:
        scale = lax.rsqrt(jnp.maximum(rows[j, j], least_pivots[j]))
        row, column = scale * rows[j][None], scale * rows[:, j][:, None]
        return jnp.where(index == j, row, rows - jnp.where(index > j, column * row, 0))

    rows = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(0, size, eliminate, rows)[:, size:]
