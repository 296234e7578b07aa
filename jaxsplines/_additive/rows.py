"""Evaluate an additive model, or one of its terms, at the rows of a table.

Coefficients are the intercept and then each term's B-spline coefficients. Columns are `(..., m)`
offsets on their bases' axes.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._additive.terms import bspline_values, by_term
from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import with_rank
from jaxsplines._linalg import dense
from jaxsplines._splines.basis import Basis


@functools.partial(jax.jit, static_argnums=2)
def term_alone(bases: Sequence[Basis], coefficients: Array, index: int) -> Array:
    """The coefficients of one term, after an intercept of zero."""
    intercept, *parts = by_term(bases, coefficients)
    return jnp.concatenate([jnp.zeros_like(intercept), parts[index]], axis=-1)


def _at_rows(
    kernel: Callable[[Array, Array], Array],
    bases: Sequence[Basis],
    columns: Sequence[Array],
    matrix: Array,
) -> Array:
    """Map `kernel(B-spline design, matrix)`, for a `(..., k, coefficients)` matrix."""

    def on_tile(bases: Sequence[Basis], columns: Sequence[Array], matrix: Array) -> Array:
        values = kernel(dense.side_by_side(list(map(bspline_values, bases, columns))), matrix)
        undefined = functools.reduce(jnp.logical_or, [~jnp.isfinite(x) for x in columns])
        return jnp.where(undefined, jnp.nan, values)

    rank = max(matrix.ndim - 2, *(x.ndim - 1 for x in columns))
    bases, columns = jax.tree.map(lambda a: with_rank(a, rank), (bases, columns))
    length, (count, size) = max(x.shape[-1] for x in columns), matrix.shape[-2:]
    shared = all(a.size == a.shape[-1] for a in jax.tree.leaves((bases, columns)))
    # A tile that shares its design takes many series, since it forms that anew.
    footprint = length * count // 32 if shared else length * size
    operands, dtype = (bases, columns, with_rank(matrix, rank + 1)), jnp.result_type(*columns)
    return map_series(on_tile, *operands, rank=rank, dtype=dtype, footprint=footprint)


@jax.jit
def values(
    bases: Sequence[Basis], columns: Sequence[Array], coefficients: Array, failed: Array
) -> Array:
    """The sum of the intercept and the terms; NaN where a value is missing."""

    def kernel(design: Array, matrix: Array) -> Array:
        return dense.multiply(design, matrix[:, 0].T).T

    link = _at_rows(kernel, bases, columns, coefficients[..., None, :])
    return jnp.where(with_rank(failed[..., None], link.ndim - 1), jnp.nan, link)


@jax.jit
def variance(bases: Sequence[Basis], columns: Sequence[Array], spread: Array) -> Array:
    """The variance of `values`, over sigma**2."""

    def kernel(design: Array, spread: Array) -> Array:
        return (einsum("snb,skb->skn", design, spread) ** 2).sum(axis=1)

    return _at_rows(kernel, bases, columns, spread)


@jax.jit
def design(bases: Sequence[Basis], columns: Sequence[Array]) -> Array:
    """R's model matrix."""
    of_term = functools.partial(
        Basis.design_at, derivative=0, intercept=False, dense=True, scalar=False
    )
    return dense.side_by_side(list(map(of_term, bases, columns)))


@jax.jit
def own_coefficients(bases: Sequence[Basis], coefficients: Array) -> Array:
    """What multiplies the columns of `design`."""
    intercept, *parts = by_term(bases, coefficients)
    constants, others = zip(
        *(b.split_intercept(c) for b, c in zip(bases, parts, strict=True)), strict=True
    )
    return jnp.concatenate([intercept + sum(constants), *others], axis=-1)


@jax.jit
def covariance(bases: Sequence[Basis], spread: Array, sigma: Array) -> Array:
    """The covariance of `own_coefficients`."""
    own = jax.vmap(own_coefficients, (None, -2), -2)(bases, spread)
    undefined = jnp.isnan(sigma)[..., None, None]
    own *= jnp.where(undefined, 0, sigma[..., None, None])
    return jnp.where(undefined, jnp.nan, einsum("...ki,...kj->...ij", own, own))
