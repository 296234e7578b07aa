"""The penalties of a ragged periodic space: those of its unrolled B-splines, wrapped."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._bspline.recursion import sliding_windows
from jaxsplines._bspline.space import Space, alternating
from jaxsplines._solve.penalty import Penalty
from jaxsplines._solve.ragged_periodic import RaggedPeriodicSpace, spans_in_use


def wrapped_penalty(
    penalty_on: Callable[[Space, Array], Penalty],
    order: int,
    in_spans: bool,
    space: RaggedPeriodicSpace,
    breaks: Array,
) -> Penalty:
    """Make a penalty of some `order` from `penalty_on(space, breaks)` for an unrolled space.

    With `in_spans`, it takes the mean span as x's unit, and that differs from series to series.
    """
    # Differences above the degree reach further, and must not be joined into a cycle yet.
    extra = max(order - space.degree, 0)
    line = dataclasses.replace(space.unrolled, spans=space.spans + extra)
    line = dataclasses.replace(line, ends="free") if extra else line
    longer = jnp.pad(breaks, ((0, 0), (0, extra)), mode="edge")
    penalty, count, used = penalty_on(line, longer), spans_in_use(breaks).T, ~space.idle(breaks)
    rows, columns = _wrapped_rows(penalty.rows, count, used)
    softest = penalty.log_softest
    if in_spans:
        share = count[0].astype(rows.dtype) / line.spans
        rows, softest = (
            rows * share[None, None, None] ** -order,
            softest + (1 - 2 * order) * jnp.log(share),
        )

    nullity = min(len(penalty.null), 1)
    # Where the derivative has a B-spline without support, the spline can bend at no cost.
    knots, shift = line.knot_vector(longer).T, space.degree + 1 + extra - order
    empty = (knots[shift:] == knots[:-shift])[order - extra :]
    hidden = (sliding_windows(empty, extra + 1, space.size).any(axis=0) & used).sum(axis=0)
    pins = 0 if penalty.centred else nullity
    return penalty._replace(
        rows=rows,
        columns=columns,
        null=used[None][:nullity].astype(rows.dtype),
        free=used & (jnp.arange(space.size)[:, None] >= pins),
        hidden=jnp.maximum(hidden - nullity, 0).astype(rows.dtype),
        log_softest=softest,
    )


def _wrapped_rows(rows: Array, count: Array, used: Array) -> tuple[Array, np.ndarray]:
    """Move blocks of rows that act on the B-splines from s on to the unknowns of `count` spans.

    A block takes the number of its middle unknown. The others are then near that number
    whatever the count, so all series can share the columns.
    """
    size, length = len(used), rows.shape[1]
    half, block = length // 2, np.arange(size, dtype=np.int32)[:, None]
    reach = min(4 * half + 1, size)
    columns = np.clip(block - 2 * half, 0, size - reach) + np.arange(reach)
    first = (jnp.where(block % 2, count - 1 - block // 2, block // 2) - half) % count
    rows = jnp.take_along_axis(rows, first[None, None], axis=2)
    unknowns = alternating(first[None] + jnp.arange(length)[:, None, None], count[None])
    picks = (unknowns[:, None] == columns.T[None, ..., None]) & used[None, None]
    return jnp.where(picks[None], rows[:, :, None], 0).sum(axis=1), columns
