"""The columns that each term adds to an additive model's dense design."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, einsum, pad_axis
from jaxsplines._bspline.space import Space
from jaxsplines._linalg import banded
from jaxsplines._solve.bridge import bridge_penalty
from jaxsplines._solve.penalties import Penalty


class Block(NamedTuple):
    """One term: its space without the constants, so `size - 1` unknowns.

    Each unknown is either penalised or not, which keeps a vast lam from reaching the latter.
    """

    columns: Array
    """`(series, n, size - 1)`."""
    to_bsplines: Array
    """`(series, bspline_count, size - 1)`: the B-spline coefficients of each column."""
    stiffness: Array
    """`(series, size - 1, size - 1)`: the penalty."""
    bending: Array
    """The same for the penalty that bridges gaps."""
    space: Space
    breaks: Array
    penalty: Penalty | None


def make_block(
    space: Space, breaks: Array, bsplines: Array, penalty: Penalty | None, counted: Array | None
) -> Block:
    """A term's block, from the `(series, n, bspline_count)` values of its B-splines.

    Args:
        counted: `(series, n)`: the term averages zero over the rows where this is 1. Without
            it the term is a factor: zero at its first level, and with no order to bridge along.
    """
    used = ~space.idle(breaks)
    first = used & (jnp.cumsum(used, axis=0) == 1)
    free = (used if penalty is None else penalty.free) & ~first
    units = jnp.eye(space.size)[1:, :, None] * free[None]
    directions, stiffness = units, jnp.zeros((1, space.size - 1, space.size - 1))
    if penalty is not None:
        # The unknowns that the penalty pins make room for its null space, but for the constant.
        pinned = used & ~free
        for count, null in enumerate(penalty.null[1:], 2):
            here = pinned & (jnp.cumsum(pinned, axis=0) == count)
            directions += here[1:, None] * null[None]
        stiffness = _stiffness(penalty, units, used, (penalty.free & first).any(axis=0))
    bends = jax.vmap(banded.multiply, (None, 0))(bridge_penalty(space, breaks), directions)
    bending = _products(directions, bends) * (counted is not None)

    to_bsplines = jax.vmap(space.bspline_coefficients, (0, None))(directions, breaks).T
    if counted is not None:
        totals = (counted[..., None] * bsplines).sum(axis=1)
        means = divide_or_zero(totals, counted.sum(axis=1, keepdims=True))
        # B-splines add up to 1, so a constant comes off their coefficients.
        to_bsplines -= (means[..., None] * to_bsplines).sum(axis=1, keepdims=True)
    columns = einsum("snb,sbc->snc", bsplines, to_bsplines)
    return Block(columns, to_bsplines, stiffness, bending, space, breaks, penalty)


def side_by_side(parts: Sequence[Array], intercept: float = 1) -> Array:
    """Join `(series, ..., k)` arrays along the last axis, after a column for the intercept."""
    leading = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
    parts = [jnp.broadcast_to(part, (*leading, part.shape[-1])) for part in parts]
    return jnp.concatenate([jnp.full((*leading, 1), intercept, parts[0].dtype), *parts], axis=-1)


def along_diagonal(parts: Sequence[Array], intercept: float = 0) -> Array:
    """Join `(series, rows, columns)` matrices corner to corner, after one entry."""
    height, start, padded = 1 + sum(part.shape[1] for part in parts), 1, []
    for part in parts:
        padded.append(pad_axis(part, start, height - start - part.shape[1], axis=1))
        start += part.shape[1]
    return side_by_side(padded, 0).at[:, 0, 0].set(intercept)


def _products(left: Array, right: Array) -> Array:
    return einsum("ips,jps->sij", left, right)


def _stiffness(penalty: Penalty, units: Array, used: Array, ridge: Array) -> Array:
    """The penalty on `units`. A `ridge` measures them from whichever level makes it least."""
    pulls, constant = jax.vmap(penalty.multiply)(units), used.astype(units.dtype)
    shares = (pulls * constant[None]).sum(axis=1).T
    total = jnp.where(ridge, (constant * penalty.multiply(constant)).sum(axis=0), 0)
    centring = divide_or_zero(shares[:, None] * shares[..., None], total[:, None, None])
    return _products(units, pulls) - centring
