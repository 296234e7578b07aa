"""The variance of a fitted curve, from the band of an inverse and never from a dense matrix.

A precision matrix is kept as its Cholesky `root`, `(series, size, width + 1)`. Rounding the
root to float32 costs half as many digits as rounding the matrix or its inverse would.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import add_rows, lookup
from jaxsplines._bspline.evaluation import extrapolated_values
from jaxsplines._bspline.space import Space
from jaxsplines._bspline.tails import Tails
from jaxsplines._linalg import banded


def root_of(factor: banded.Factor) -> Array:
    """The upper Cholesky factor, in band storage with the series first."""
    scale = jnp.sqrt(factor.pivots)[:, None]
    return jnp.moveaxis(jnp.concatenate([scale, scale * factor.multipliers], axis=1), -1, 0)


def factor_of(root: Array) -> banded.Factor:
    """The inverse of `root_of`; the condition is not kept."""
    rows = jnp.moveaxis(root, 0, -1)
    return banded.Factor(rows[:, 0] ** 2, rows[:, 1:] / rows[:, :1], jnp.ones(len(root)))


@functools.singledispatch
def variance_at(
    space: Space, tails: Tails, derivative: int, root: Array, breaks: Array, x: Array
) -> Array:
    """`b(x)' A^-1 b(x)` at `(series, m)` points, where b holds a derivative of the basis."""
    knot_vector = space.knot_vector(breaks)
    known = ~jnp.isnan(x)
    columns, values = extrapolated_values(
        knot_vector, space.degree, tails, jnp.where(known, x, 0), derivative
    )
    span = columns[0] // space.multiplicity
    blocks = _span_covariances(space, factor_of(root), breaks)
    terms = [values[i] * add_rows(lookup(row, span[None]) * values) for i, row in enumerate(blocks)]
    return jnp.where(known, add_rows(jnp.stack(terms)), jnp.nan)


def coefficient_covariance(space: Space, root: Array, breaks: Array) -> Array:
    """`A^-1` for the B-spline coefficients, `(series, bspline_count, bspline_count)`."""
    factor = factor_of(root)

    def expand(matrix: Array) -> Array:
        return jax.vmap(space.bspline_coefficients, (0, None), 1)(matrix, breaks)

    identity = jnp.eye(space.size)[..., None] * ~space.idle(breaks)[None]
    inverse = jax.vmap(banded.solve, (None, 0))(factor, identity)
    return jnp.moveaxis(expand(expand(inverse)), -1, 0)


def _span_covariances(space: Space, factor: banded.Factor, breaks: Array) -> Array:
    """`(k, k, series, spans)`: the covariance of the B-spline coefficients of each span."""
    blocks = banded.blocks_of(banded.inverse_band(factor), space.columns)
    for _ in range(2):
        blocks = space.with_end_conditions(blocks, breaks).swapaxes(0, 1)
    return blocks.mT
