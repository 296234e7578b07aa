"""Interpolate with a cubic spline, from its second derivatives M at the nodes.

With gaps h and chord slopes d on either side of node i, a continuous slope requires

    h[i-1] M[i-1] + 2 (h[i-1] + h[i]) M[i] + h[i] M[i+1] = 6 (d[i] - d[i-1]).

The rows are diagonally dominant by a factor of two, so a few rounds of cyclic reduction solve them
to rounding error, with no sequential sweep.

References:
    Hockney and Jesshope (1981), Parallel Computers, for parallel cyclic reduction.
    Heller (1976), Some aspects of the cyclic reduction algorithm for block tridiagonal linear
    systems, for stopping it early.
"""

import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, lookup, pad_axis
from jaxsplines._backend.fusion import materialise
from jaxsplines._interpolate.nodes import Boundary, Nodes

# A node's influence at least halves with each node between, so at 2**6 it is below rounding.
_REDUCTIONS = 6


def cubic_coefficients(nodes: Nodes, knot_vector: Array, boundary: Boundary) -> Array:
    """Compute the `(series, size)` B-spline coefficients, for any `boundary` but periodic."""
    x, y, count, _ = nodes
    index = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    gaps = pad_axis(x[:, 1:] - x[:, :-1], 1, 1, axis=1)
    chords = divide_or_zero(pad_axis(y[:, 1:] - y[:, :-1], 1, 1, axis=1), gaps)
    gaps, chords = materialise((gaps, chords))
    curvature = _solve_tridiagonal(*_equations(gaps, chords, index, count - 1, boundary))

    # Each coefficient is the blossom at three consecutive knots, the middle one a node.
    following = pad_axis(curvature, -1, 1, axis=1)
    slope = chords[:, 1:] - gaps[:, 1:] * (2 * curvature + following) * (1 / 6)
    skip = 1 if boundary == "not-a-knot" else 2
    before, after = (knot_vector[:, k : k + x.shape[1]] - x for k in (skip, skip + 2))
    inner = y + (before + after) * slope * (1 / 3) + before * after * curvature * (1 / 6)

    if boundary == "not-a-knot":
        last = jnp.maximum(count, 4) - 1
    else:
        inner, last = pad_axis(inner, 1, 1, axis=1), count + 1
    left, right = (
        _near_end(nodes, curvature, knot_vector, boundary, *side)
        for side in ((0 * count, 1, 0 * last + 4), (count - 1, -1, last))
    )
    index = jnp.arange(inner.shape[1], dtype=jnp.int32)[None]
    inner = jnp.where(index == 0, y[:, :1], jnp.where(index == 1, left, inner))
    return jnp.where(index >= last, y[:, -1:], jnp.where(index == last - 1, right, inner))


def _equations(
    gaps: Array, chords: Array, index: Array, last: Array, boundary: Boundary
) -> tuple[Array, Array, Array]:
    """Return the sub- and superdiagonal and the right side, scaled to a unit diagonal."""
    before, after = gaps[:, :-1], gaps[:, 1:]
    lower, diagonal, upper = before, 2 * (before + after), after
    used = (index > 0) & (index < last)
    if boundary == "clamped":
        used = index <= last
    elif boundary == "not-a-knot":
        # The outermost unknowns are eliminated; with three nodes, the curve is a parabola.
        first, final = index == 1, index == last - 1
        near, far = jnp.where(first, before, after), jnp.where(first, after, before)
        ratio = divide_or_zero(near, far)
        outer = jnp.where(first & final, 0, far - near * ratio)
        lower = jnp.where(first, 0, jnp.where(final, outer, lower))
        upper = jnp.where(final, 0, jnp.where(first, outer, upper))
        factor = jnp.where(first & final, 3, jnp.where(first | final, 2 + ratio, 2))
        diagonal = factor * (before + after)
    scale = divide_or_zero(1, jnp.where(used, diagonal, 0))
    return lower * scale, upper * scale, 6 * (chords[:, 1:] - chords[:, :-1]) * scale


def _solve_tridiagonal(lower: Array, upper: Array, right: Array) -> Array:
    """Solve by parallel cyclic reduction: each round couples a row to those twice as far away."""
    rounds = min(_REDUCTIONS, (right.shape[1] - 1).bit_length())
    reach = 2**rounds - 1
    system = [pad_axis(a, reach, reach, axis=1) for a in materialise((lower, upper, right))]
    for distance in (2**k for k in range(rounds)):
        system = materialise(system)
        above, (lower, upper, right), below = (
            [a[:, start : a.shape[1] - 2 * distance + start] for a in system]
            for start in (0, distance, 2 * distance)
        )
        scale = 1 / (1 - lower * above[1] - upper * below[0])
        right = (right - lower * above[2] - upper * below[2]) * scale
        system = [-lower * above[0] * scale, -upper * below[1] * scale, right]
    return materialise(right)


def _near_end(
    nodes: Nodes,
    curvature: Array,
    knot_vector: Array,
    boundary: Boundary,
    end: Array,
    inward: int,
    next_knot: Array,
) -> Array:
    """Compute the second coefficient from an end, `(series, 1)`, which sets the slope there."""
    index = jnp.clip(end + inward * jnp.arange(3, dtype=jnp.int32)[None], 0, nodes.length - 1)
    x, y, M = (jnp.split(lookup(a, index), 3, axis=1) for a in (nodes.x, nodes.y, curvature))
    gap, outermost = x[1] - x[0], M[0]
    if boundary == "not-a-knot":
        ratio = jnp.where(nodes.length > 3, divide_or_zero(gap, x[2] - x[1]), 0)
        outermost = M[1] + ratio * (M[1] - M[2])
    slope = (y[1] - y[0]) / gap - gap * (2 * outermost + M[1]) / 6
    return y[0] + (lookup(knot_vector, next_knot) - x[0]) * slope / 3
