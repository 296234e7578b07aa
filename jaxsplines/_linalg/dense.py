"""Factor and invert small dense symmetric matrices, `(series, size, size)`, without LAPACK.

An unknown whose pivot vanishes is determined by the earlier ones. It is left out, as R's `lm` does
with aliased columns, so that a singular matrix gives a finite answer.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, einsum, pad_axis
from jaxsplines._backend.tangents import no_change

_LEAST_RELATIVE_PIVOT = 1e-15


class Elimination(NamedTuple):
    """`A = L D L'`. An unknown that earlier ones determine is left out, with a pivot of 0."""

    pivots: Array
    """The diagonal of `D`."""
    operations: Array
    """`L^-1`."""

    @property
    def root(self) -> Array:
        """The R for which `R'R` is the inverse, or would be with positive pivots."""
        sizes = jnp.where(self.pivots == 0, 1, jnp.abs(self.pivots))
        return jnp.where(self.pivots == 0, 0, lax.rsqrt(sizes))[..., None] * self.operations


class Inverse(NamedTuple):
    """An inverse, with zeros for the unknowns that were left out."""

    matrix: Array
    log_determinant: Array
    """Of the matrix that was inverted."""
    kept: Array
    """`(series, size)`: the unknowns that were not left out."""


def diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, axis1=1, axis2=2)


def multiply(matrix: Array, vector: Array) -> Array:
    """The product with `(size, series)`."""
    if len(matrix) == 1:
        return einsum("ij,js->is", matrix[0], vector)
    return (matrix * vector.T[:, None]).sum(axis=2).T


def side_by_side(parts: Sequence[Array], first: float = 1) -> Array:
    """Join `(..., k)` arrays along the last axis, after one column that holds `first`."""
    leading = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
    parts = [jnp.broadcast_to(part, (*leading, part.shape[-1])) for part in parts]
    return jnp.concatenate([jnp.full((*leading, 1), first, parts[0].dtype), *parts], axis=-1)


def block_diagonal(parts: Sequence[Array], corner: float) -> Array:
    """Join `(series, rows, columns)` matrices corner to corner, after the one entry `corner`."""
    height, start, padded = 1 + sum(part.shape[1] for part in parts), 1, []
    for part in parts:
        padded.append(pad_axis(part, start, height - start - part.shape[1], axis=1))
        start += part.shape[1]
    return side_by_side(padded, 0).at[:, 0, 0].set(corner)


def without(matrix: Array, held: Array) -> Array:
    """Put zeros in the rows and columns that a `(size, series)` mask marks."""
    return jnp.where(held.T[:, None] | held.T[..., None], 0, matrix)


def positive_pivot(pivot: Array, floor: Array) -> Array:
    return jnp.where(pivot > floor, pivot, 0)


def sizeable_pivot(pivot: Array, floor: Array) -> Array:
    return jnp.where(jnp.abs(pivot) > floor, pivot, 0)


def relative_floors(matrix: Array, tolerance: float = _LEAST_RELATIVE_PIVOT) -> Array:
    return tolerance * jnp.abs(lax.stop_gradient(diagonal(matrix)))


def eliminate(
    matrix: Array,
    floors: Array | None = None,
    rule: Callable[[Array, Array], Array] = positive_pivot,
) -> Elimination:
    """Gaussian elimination, in which each pivot becomes `rule(pivot, floor)`.

    Args:
        floors: `(series, size)`; by default, the rounding of the diagonal.
    """
    index = jnp.arange(matrix.shape[-1])[None]
    least = relative_floors(matrix) if floors is None else floors

    # Each column, once cleared, makes room for that column of L^-1.
    def clear_column(j: Array, rows: Array) -> Array:
        row = rows[:, j]
        pivot = rule(row[:, j], least[:, j])
        ratios = jnp.where(index > j, row, 0) * divide_or_zero(1, pivot)[:, None]
        rows = jnp.where((index > j)[..., None] & (index == j)[:, None], 0, rows)
        return rows - ratios[..., None] * jnp.where(index == j, 1, row)[:, None]

    rows = lax.fori_loop(0, index.size, clear_column, matrix)
    operations = jnp.tril(rows, -1) + jnp.eye(index.size, dtype=matrix.dtype)[None]
    return Elimination(rule(diagonal(rows), least), operations)


def solve_definite(matrix: Array, vector: Array, floors: Array) -> Array:
    """For one series: `matrix^-1 @ vector`, with zeros where pivots are not above their floors."""
    (root,) = eliminate(matrix[None], floors[None]).root
    return (root * (root * vector[None]).sum(axis=1, keepdims=True)).sum(axis=0)


def gram_of(root: Array) -> Array:
    """`R'R`."""
    return einsum("ski,skj->sij", root, root)


@jax.custom_jvp
def invert(matrix: Array, floors: Array | None = None) -> Inverse:
    """Invert by `eliminate`. The derivatives of every order are matrix products."""
    elimination = eliminate(matrix, floors)
    kept = elimination.pivots > 0
    logs = jnp.log(jnp.where(kept, elimination.pivots, 1))
    return Inverse(gram_of(elimination.root), logs.sum(axis=1), kept)


@invert.defjvp
def _invert_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Inverse, Inverse]:
    inverse, change = invert(*primals), tangents[0]
    product = einsum("sij,sjk->sik", inverse.matrix, change)
    return inverse, Inverse(
        -einsum("sij,sjk->sik", product, inverse.matrix),
        (inverse.matrix * change).sum(axis=(1, 2)),
        no_change(inverse.kept),
    )
