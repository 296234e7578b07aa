"""How estimated knots vary: in which groups, how far, and what that does to the curve."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, einsum, pad_axis
from jaxsplines._backend.series_map import derivative_on_tile
from jaxsplines._bspline.evaluation import evaluate
from jaxsplines._bspline.space import Space
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.points import Points
from jaxsplines._linalg import banded
from jaxsplines._solve.design import SpanDesign
from jaxsplines._solve.variance import factor_of

# As shares of the domain: knots this close are one multiple knot, or lie on a point.
_COINCIDENT = 1e-4
_ON_POINT = 3e-6
# The constants of `widened` were set by simulation, for bands to cover about as they claim.
# A knot is wholly loose if its error is this share of the way to the next one.
_LOOSE = 0.3
# A kink makes the curve uncertain for this many of its standard errors on either side.
_SPILL = 12
# The growth of a band with a loose knot, and the share of a kink's variance that spills over.
_POINTWISE, _SIMULTANEOUS = (0.18, 0.1), (0.27, 0.5)


def knot_groups(breaks: Array) -> Array:
    """`(series, K, K)`: row g has ones at the knots of the g-th distinct position.

    Coincident knots move together. Those on an end of the domain belong to no group.
    """
    apart = jnp.diff(breaks) > _COINCIDENT * (breaks[:, -1:] - breaks[:, :1])
    group = jnp.cumsum(apart, axis=1) - 1
    group = jnp.where(group[:, :-1] < group[:, -1:], group[:, :-1], -1)
    return (group[:, None] == jnp.arange(group.shape[1])[None, :, None]).astype(breaks.dtype)


def on_points(points: Points, breaks: Array) -> Array:
    """`(series, K)`: the knots that lie on a point."""
    x = jnp.where(points.present, points.x, jnp.inf)
    distance = jnp.abs(x[:, None] - breaks[:, 1:-1, None]).min(axis=2)
    return distance < _ON_POINT * (breaks[:, -1:] - breaks[:, :1])


def longest_moves(breaks: Array, n_points: Array) -> Array:
    """`knot_groups`, each scaled to the distance beyond which a linear model of it is void.

    That is the distance to the nearest other knot or end, but at least the points' spacing.
    """
    groups, extent = knot_groups(breaks), breaks[:, -1:] - breaks[:, :1]
    spans = jnp.diff(breaks)
    spans = jnp.where(spans > _COINCIDENT * extent, spans, extent)
    nearest = jnp.minimum(spans[:, :-1], spans[:, 1:])
    reach = jnp.where(groups > 0, nearest[:, None], extent[:, None]).min(axis=2)
    return groups * jnp.maximum(reach, extent / jnp.maximum(n_points, 1)[:, None])[..., None]


def refit_after(
    space: Space,
    points: Points,
    breaks: Array,
    coefficients: Array,
    failed: Array,
    root: Array,
    moves: Array,
) -> tuple[Array, Array]:
    """To first order, move the knots by each of `(series, K, K)` moves and refit the curve.

    Returns:
        The changes in the B-spline coefficients, `(series, K, bspline_count)`, and the weighted
        inner products of those in the fitted values, `(series, K, K)`.
    """
    level, unknowns = space.centred(coefficients)
    x, _, weights = points.made_safe(level, failed, breaks)
    breaks = jnp.broadcast_to(breaks, (len(level), breaks.shape[1]))
    design, factor = SpanDesign(space, breaks, x), factor_of(root)

    def refit(move: Array) -> tuple[Array, Array]:
        move = jnp.broadcast_to(pad_axis(move, 1, 1, axis=1), breaks.shape)
        drift = jax.jvp(lambda b: SpanDesign(space, b, x).values(unknowns), (breaks,), (move,))[1]
        answer = -banded.solve(factor, design.project(weights * drift))
        change = jax.jvp(space.bspline_coefficients, (unknowns, breaks), (answer, move))[1]
        return change.T, drift + design.values(answer)

    changes, values = lax.map(refit, moves.swapaxes(0, 1))
    return changes.swapaxes(0, 1), einsum("jsn,ksn->sjk", weights[None] * values, values)


def variance_from_knots(
    space: Space,
    tails: Tails,
    derivative: int,
    breaks: Array,
    coefficients: Array,
    knot_modes: Array,
    coefficient_modes: Array,
    x: Array,
) -> Array:
    """The sum over independent modes, `(series, K, ...)`, of the squared change in the curve."""
    known = ~jnp.isnan(x)
    x = jnp.where(known, x, 0)

    def curve(breaks: Array, coefficients: Array) -> Array:
        return evaluate(space.knot_vector(breaks), coefficients, space.degree, tails, x, derivative)

    def add_mode(total: Array, mode: tuple[Array, Array]) -> tuple[Array, None]:
        return total + derivative_on_tile(curve, (breaks, coefficients), mode) ** 2, None

    modes = pad_axis(knot_modes, 1, 1, axis=2).swapaxes(0, 1), coefficient_modes.swapaxes(0, 1)
    start = jnp.zeros_like(x + coefficients[:, :1])
    return jnp.where(known, lax.scan(add_mode, start, modes)[0], jnp.nan)


def widened(
    space: Space,
    tails: Tails,
    simultaneous: bool,
    breaks: Array,
    coefficients: Array,
    errors: Array,
    sigma: Array,
    n_points: Array,
    x: Array,
    variance: Array,
) -> Array:
    """A band's variance at x, given the linearised one and the knots' linearised `errors`.

    A knot that is free to roam settles where it fits the most noise, so it costs more than one
    degree of freedom. And a kink that may lie elsewhere makes the curve uncertain on both sides.
    """
    growth, share = _SIMULTANEOUS if simultaneous else _POINTWISE
    errors, sigma = (jnp.where(jnp.isnan(a), 0, a) for a in (errors, sigma))
    looseness = divide_or_zero(errors, longest_moves(breaks, n_points[:, 0]).sum(axis=1))
    loosest = jnp.minimum(looseness.max(axis=1, keepdims=True) / _LOOSE, 1)
    known = ~jnp.isnan(variance)
    variance = jnp.where(known, variance, 0) * (1 + growth * loosest) ** 2
    if space.degree == space.multiplicity:
        knots, knot_vector = breaks[:, 1:-1], space.knot_vector(breaks)
        at = jnp.concatenate([knots - errors, knots, knots + errors], axis=1)
        at = jnp.clip(at, breaks[:, :1], breaks[:, -1:])
        before, on, after = jnp.split(
            evaluate(knot_vector, coefficients, space.degree, tails, at, 0), 3, 1
        )
        bends = divide_or_zero(before - 2 * on + after, sigma)[..., None]
        distances = jnp.abs(jnp.where(known, x, 0)[:, None] - knots[..., None])
        nearness = jnp.maximum(1 - divide_or_zero(distances, _SPILL * errors[..., None]), 0)
        variance += share * ((bends * nearness) ** 2).sum(axis=1)
    return jnp.where(known, variance, jnp.nan)
