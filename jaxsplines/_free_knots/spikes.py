"""Find the curves that spike between their points, and damp those that no knots could tame."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import bisect, divide_or_zero, pad_axis, where_rows
from jaxsplines._bspline.placement import data_range
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._linalg import banded
from jaxsplines._solve.banded_equations import BandedEquations
from jaxsplines._solve.design import SpanDesign
from jaxsplines._solve.equations import Prior

MOST_OVERSHOOT = 0.5
"""How far a curve may leave the range of y between the points, as a share of that range."""
# A search drives curves up to that limit, and rounding must not tip them over it.
_SLACK = 0.05
# The penalty's weight over the total weight of the points lies between these.
_FAINTEST, _FIRMEST = math.log(1e-13), math.log(1e6)
_HALVINGS = 12


def range_of(values: Array, weights: Array) -> Array:
    """The least and greatest value of positive weight, `(series, 2)`, or zeros if there is none."""
    return jnp.nan_to_num(data_range(values, weights))


def overshoot(breaks: Array, polynomials: Array, x_range: Array, y_range: Array) -> Array:
    """How far each curve leaves `y_range` within `x_range`, as a share of the former."""
    degree, (first, last), (low, high) = len(polynomials) - 1, x_range.T, y_range.T
    left, right = breaks.T[None, :-1], breaks.T[None, 1:]
    start, stop = jnp.maximum(left, first[None, None]), jnp.minimum(right, last[None, None])
    shares = np.linspace(0, 1, 2 * degree)[:, None, None]
    u = divide_or_zero(start - left + shares * (stop - start), right - left)
    curve = sum(
        term * u**j * (1 - u) ** (degree - j) for j, term in enumerate(polynomials[:, None])
    )
    distance = jnp.where(start < stop, jnp.abs(curve - (high + low)[None, None] / 2), 0)
    return divide_or_zero(distance.max(axis=(0, 1)), high - low) - 0.5


def without_spikes(
    space: Space, points: Points, breaks: Array, coefficients: Array, failed: Array
) -> tuple[Array, Array]:
    """Refit the curves that spike, with the least penalty that stops it, and say which they were.

    The penalty is on the differences of neighbouring coefficients. It acts first on those that
    the points hardly determine, and at its strongest leaves a constant, which cannot spike.
    """
    level, unknowns = space.centred(coefficients)
    x, y, weights = points.made_safe(level, failed, breaks)
    design = SpanDesign(space, breaks, x)

    def excess(unknowns: Array) -> Array:
        curve = design.polynomials(unknowns)
        return overshoot(breaks, curve, range_of(x, weights), range_of(y, weights)) - MOST_OVERSHOOT

    def damped() -> Array:
        shares = divide_or_zero(weights, weights.sum(axis=1, keepdims=True))
        gram, load = design.normal_equations(shares, shares * y)
        equations = BandedEquations(space, breaks, None)
        linked = (~equations.idle[1:] & ~equations.idle[:-1]).astype(gram.dtype)
        before, after = pad_axis(linked, 1, 0), pad_axis(linked, 0, 1)
        penalty = jnp.stack([before + after, -after], axis=1)

        def solve(log_weight: Array) -> Array:
            weight = jnp.where(spiking, jnp.exp(log_weight), 0)[None, None]
            matrix = banded.add(jnp.where(weight > 0, gram, 0), weight * penalty)
            return banded.solve(equations.invert(matrix, Prior(jnp.zeros((0, 1)))).factor, load)

        faint, firm = (jnp.full_like(level, end) for end in (_FAINTEST, _FIRMEST))
        least = bisect(lambda at: excess(solve(at)) > -_SLACK, faint, firm, _HALVINGS)
        tamed = space.bspline_coefficients(solve(least), breaks).T + level[:, None]
        return where_rows(spiking, tamed, coefficients)

    spiking = excess(unknowns) > _SLACK
    return lax.cond(spiking.any(), damped, lambda: coefficients), spiking
