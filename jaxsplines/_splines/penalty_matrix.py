"""A roughness penalty as a dense matrix on a basis' own coefficients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._bspline.space import Space
from jaxsplines._solve.roughness import Knots, Roughness


def penalty_matrix(
    roughness: Roughness, space: Space, knots: Knots, own_coefficients: Callable[[Array], Array]
) -> Array:
    """In a kernel: the `(series, size, size)` matrix, in the units of the caller's x."""

    def own(unknowns: Array) -> Array:
        return own_coefficients(space.bspline_coefficients(unknowns, knots.breaks).T)

    shape = (space.size, space.size, len(knots.breaks))
    to_own = jax.vmap(own, out_axes=1)(jnp.broadcast_to(jnp.eye(space.size)[..., None], shape))
    penalty = roughness.on(space, knots)
    matrix = penalty.matrix_of(jnp.moveaxis(_inverted(to_own), 0, -1))
    return (matrix + matrix.mT) / 2 * jnp.exp(-penalty.log_unit)[:, None, None]


def _inverted(matrix: Array) -> Array:
    """Invert a `(series, unknown, coefficient)` change of basis."""
    # An unknown without support has no function, and is paired with a coefficient that has none.
    unused_rows, unused_columns = ((matrix == 0).all(axis=axis) for axis in (2, 1))
    order_of_rows, order_of_columns = (jnp.cumsum(a, axis=1) for a in (unused_rows, unused_columns))
    pairs = unused_rows[..., None] & unused_columns[:, None]
    matrix += pairs & (order_of_rows[..., None] == order_of_columns[:, None])
    scale = jnp.abs(matrix).max(axis=1, keepdims=True)
    return lax.map(jnp.linalg.inv, matrix / scale) / scale.mT
