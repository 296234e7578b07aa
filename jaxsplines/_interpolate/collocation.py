"""Interpolate with any degree, by solving the banded equations `sum(c[j] * B[j](x[i])) = y[i]`.

B-spline collocation matrices are totally positive, so elimination needs no pivoting: de Boor and
Pinkus (1977), Backward error analysis for totally positive linear systems. Series with fewer nodes
than others park their spare knots on the right end of the domain.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, lookup, pad_axis
from jaxsplines._bspline.recursion import local_values
from jaxsplines._interpolate.nodes import Boundary, Nodes
from jaxsplines._linalg import banded
from jaxsplines._solve.ragged_periodic import RaggedPeriodicSpace, alternating


def interpolation_breaks(nodes: Nodes, degree: int, boundary: Boundary) -> Array:
    """Choose the breaks. The knots lie on nodes, or for even degrees halfway between them."""
    x, count = nodes.x, nodes.length
    lower, upper = x[:, :1], x[:, -1:]
    if degree == 0:
        if boundary == "periodic":
            return x
        # The last value needs a span of its own.
        beyond = 2 * upper - nodes.at(count - 2)
        index = jnp.arange(x.shape[1] + 1)[None]
        return jnp.where(index < count, pad_axis(x, 0, 1, axis=1), beyond)
    sites = x[:, 1:-1] if degree % 2 else (x[:, :-1] + x[:, 1:]) / 2
    first = degree // 2 if boundary == "not-a-knot" else 0
    dropped = int(degree % 2 == 0) if boundary == "periodic" else 2 * first
    knots = sites[:, first : first + sites.shape[1] - dropped]
    spare = x.shape[1] - count
    knots = jnp.where(jnp.arange(knots.shape[1])[None] < knots.shape[1] - spare, knots, upper)
    return jnp.concatenate([lower, knots, upper], axis=1)


def coefficients_with_ends(
    nodes: Nodes, knot_vector: Array, degree: int, boundary: Boundary
) -> Array:
    """Compute the `(series, size)` B-spline coefficients, for any `boundary` but periodic."""
    size, count = knot_vector.shape[1] - degree - 1, nodes.length
    # Between the first node and the second, and likewise at the other end, come the rows that
    # make derivatives zero. Too few nodes for the degree get a polynomial of lower degree.
    left, right, lowest = 0, jnp.maximum(degree + 1 - count, 0), count
    if boundary != "not-a-knot":
        left, right = degree // 2, jnp.full_like(count, degree // 2)
        lowest = jnp.minimum(1 if boundary == "clamped" else degree // 2 + 1, count)
    row = jnp.arange(size, dtype=jnp.int32)[None]
    from_end = count + left + right - 1 - row
    depth = jnp.where(row <= left, row, jnp.where(from_end <= right, from_end, 0))
    order = jnp.where(depth > 0, lowest + depth - 1, 0)
    node = jnp.clip(row - left, 0, count - 1)

    columns, values = local_values(knot_vector, degree, nodes.at(node), order)
    level = lax.stop_gradient(nodes.y[:, :1])
    target = jnp.where(order > 0, 0, lookup(nodes.y, node) - level)
    return _solve(row, columns, values, target, from_end >= 0, degree - 1) + level


def periodic_coefficients(nodes: Nodes, space: RaggedPeriodicSpace, breaks: Array) -> Array:
    """Compute the coefficients on `space.knot_vector(breaks)`. The last node repeats the first."""
    degree, period = space.degree, nodes.length - 1
    # Equation i is for the node at the peak of B-spline i, and both are numbered alternately.
    row = jnp.arange(space.size, dtype=jnp.int32)[None]
    peak = jnp.where(row % 2 == 0, row // 2, period - (row + 1) // 2)
    node = (peak - degree // 2) % period
    columns, values = space.local_values(breaks, nodes.at(node), 0)
    level = lax.stop_gradient(nodes.y[:, :1])
    target = lookup(nodes.y, node) - level
    width = max(2 * (degree // 2 + (degree % 2 == 0)), 1)
    unknowns = _solve(row, alternating(columns, period[None]), values, target, row < period, width)
    return space.spline_coefficients(unknowns, breaks) + level


def _solve(
    row: Array, columns: Array, values: Array, target: Array, used: Array, width: int
) -> Array:
    """Solve for `(series, size)` unknowns, given each row's `(k, series, size)` entries."""
    series, size = values.shape[1:]
    offset = columns - row[None]
    inside = used[None] & (jnp.abs(offset) <= width)
    # Row j holds the diagonal, the entries to its right, and to its left those below it.
    slot = jnp.minimum(row[None], columns) * (2 * width + 1) + jnp.where(inside, offset, 0) + width
    band = jnp.zeros(size * (2 * width + 1) * series, values.dtype)
    slot = slot * series + np.arange(series, dtype=np.int32)[None, :, None]
    band = band.at[slot.ravel()].add(jnp.where(inside, values, 0).ravel(), mode="promise_in_bounds")
    factor, upper = _factorise(band.reshape(size, 2 * width + 1, series))
    return banded.solve(factor, jnp.where(used, target, 0).T, upper).T


def _factorise(band: Array) -> tuple[banded.Factor, Array]:
    """Factor a nonsymmetric band as `L D U`, without pivoting. An empty row gets a unit pivot."""
    width = band.shape[1] // 2

    def eliminate(update: Array, entries: Array) -> tuple[Array, tuple[Array, ...]]:
        update = pad_axis(pad_axis(update, 0, 1), 0, 1, axis=1)
        across, down = entries[width:] - update[0], entries[:width][::-1] - update[1:, 0]
        pivot, upper = across[0], divide_or_zero(across[1:], across[:1])
        lower = divide_or_zero(down, across[:1])
        return update[1:, 1:] + down[:, None] * upper[None], (pivot, lower, upper)

    start = jnp.zeros((width, width, band.shape[-1]), band.dtype)
    pivots, lower, upper = lax.scan(eliminate, start, band)[1]
    return banded.Factor(jnp.where(pivots == 0, 1, pivots), lower, jnp.ones_like(pivots[0])), upper
