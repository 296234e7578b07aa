"""Flag the series in which the rounding of x to float32 shows in the curve."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, ends_of, lookup
from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.placement import data_range
from jaxsplines._bspline.space import Space
from jaxsplines._data import repairs
from jaxsplines._data.accuracy import SPREAD_OF_A_LINK, VISIBLE_ERROR
from jaxsplines._data.points import Data, Points
from jaxsplines._data.status import Status, flag
from jaxsplines._splines.basis import Basis

# How much a curve may change, in standard deviations of y.
_CHANGE_OVER_RANGE, _CHANGE_BETWEEN_COEFFICIENTS = 10.0, 4.0
# Knots are rounded too, though seldom all the way and against x.
_WITH_KNOTS = 1.5


def flag_rounded_x(
    data: Data, basis: Basis, origin: Array, coefficients: Array | None, *, link: bool
) -> Array:
    """Flag the series of a batch whose x is too coarse, for its range or for any fitted spline."""
    if data.x.dtype != jnp.float32:
        return jnp.int32(0)

    def kernel(points: Points, origin: Array, breaks: Array, spline: Array | None) -> Array:
        status = flag_coarse_x(points.x, points.weights, origin, ends_of(breaks))
        if spline is None or basis.degree == 0:
            return status
        return status | _flag_steep_curve(basis.space, points, origin, breaks, spline, link=link)

    arrays = lax.stop_gradient((data.points, origin, basis.breaks(jnp.float32)[0], coefficients))
    return map_series(kernel, *arrays, rank=data.rank, dtype=jnp.float32)


def flag_coarse_x(x: Array, weights: Array, origin: Array, domain: Array) -> Array:
    """Flag x that was too far from zero for its range, when it was rounded as `x + origin`."""
    ends = data_range(x, weights)
    extent = jnp.minimum(ends[:, 1] - ends[:, 0], domain[:, 1] - domain[:, 0])
    error = _rounding(ends, origin).max(axis=1)
    suspect = (_CHANGE_OVER_RANGE * error > VISIBLE_ERROR * extent) & (extent > 0)
    return _flag_if(suspect, lambda: (_is_rounded(x, error[:, None]) & (weights > 0)).any(axis=1))


def flag_crowded_x(x: Array) -> Array:
    """Flag sorted x that comes in bursts too tight, for their distance, to be float32.

    A curve with a knot at each x can follow a burst, so the range of x is no guide.
    """
    x = lax.stop_gradient(x)
    gaps, typical = jnp.diff(x), jnp.abs(x[:, 1:]) * jnp.finfo(jnp.float32).eps / 4
    count = (gaps > 0).sum(axis=1, keepdims=True)
    crowded = (gaps > 0) & (_CHANGE_OVER_RANGE * typical > VISIBLE_ERROR * count * gaps)
    suspect = 4 * crowded.sum(axis=1) > count[:, 0]
    return _flag_if(suspect, lambda: _is_rounded(x, _rounding(x, jnp.zeros(1))).any(axis=1))


def flag_merged_x(x: Array, tied: Array) -> Array:
    """Flag sorted x whose ties may be of float32's making, since near zero it has gaps as small."""
    gaps, rounding = jnp.diff(x), _rounding(ends_of(x), jnp.zeros(1)).max(axis=1, keepdims=True)
    return flag(tied & ((gaps > 0) & (gaps < rounding)).any(axis=1), Status.COARSE_X)


def flag_shifted(shifts: Array, x: Array, spread: Array) -> Array:
    """Flag a curve that moves visibly when x is rounded, given its `shifts` for a unit step."""
    error = _rounding(x, jnp.zeros(1))
    visible = (shifts * error > VISIBLE_ERROR * spread[:, None]) & _is_rounded(x, error)
    return flag(visible.any(axis=1) & (spread > 0), Status.COARSE_X)


def _flag_steep_curve(
    space: Space, points: Points, origin: Array, breaks: Array, coefficients: Array, *, link: bool
) -> Array:
    """Flag a spline whose crowded knots let it change visibly within the rounding of x.

    Args:
        link: Whether it is on a family's link scale, and not on y's.
    """
    knots, coefficients = space.curve(coefficients, breaks)
    left, right = knots[:, 1 : -space.degree - 1], knots[:, space.degree + 1 : -1]
    error = jnp.maximum(_rounding(left, origin), _rounding(right, origin))
    # Rounding x and the knots can move the curve by this share of a step between coefficients.
    share = divide_or_zero(_WITH_KNOTS * space.degree * error, right - left)
    narrow = _CHANGE_BETWEEN_COEFFICIENTS * share > VISIBLE_ERROR

    def is_steep() -> Array:
        shifts = jnp.where(narrow, share * jnp.abs(jnp.diff(coefficients)), 0)
        worst = shifts.argmax(axis=1, keepdims=True)
        start, end, rounding = (lookup(a, worst) for a in (left, right, error))
        x, present = points.x, points.present
        on_slope = present & (x >= start) & (x <= end) & _is_rounded(x, rounding)
        visible = lookup(shifts, worst)[:, 0] > VISIBLE_ERROR * (
            SPREAD_OF_A_LINK if link else points.spread
        )
        return visible & on_slope.any(axis=1)

    return _flag_if(jnp.broadcast_to(narrow.any(axis=1), len(coefficients)), is_steep)


def _rounding(x: Array, origin: Array) -> Array:
    """The most by which float32 moves `(series, k)` offsets, or their sums with the origin."""
    largest = jnp.maximum(jnp.abs(x), jnp.abs(x + origin[:, None]))
    return jnp.spacing(largest.astype(jnp.float32)).astype(x.dtype) / 2


def _is_rounded(x: Array, rounding: Array) -> Array:
    """Values on a much coarser grid than float32's, such as years, are exact."""
    return x / (16 * rounding) % 1 > 0


def _flag_if(suspect: Array, confirmed: Callable[[], Array]) -> Array:
    """Confirming takes a pass over the points, which a tile with no suspect is spared."""
    return repairs.flags_if(suspect, lambda: flag(confirmed(), Status.COARSE_X))
