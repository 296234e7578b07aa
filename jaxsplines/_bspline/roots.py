"""Find the zeros of a spline in its domain, span by span.

Between the zeros of its derivative a polynomial is monotone, so working up from the
highest derivative brackets every zero, and bisection cannot miss one.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import bisect, divide_or_zero
from jaxsplines._bspline.evaluation import evaluate, span_polynomials
from jaxsplines._bspline.recursion import domain_breaks, sliding_windows
from jaxsplines._bspline.tails import Tails

# This many halvings narrow [-1, 1] to the spacing of float64 numbers.
_BISECTIONS = 54


def find_roots(degree: int, epsilon: float, knot_vector: Array, coefficients: Array) -> Array:
    """Find the distinct zeros, `(series, spans * degree)`, ascending and padded with NaN.

    A turning point or knot counts if the spline is zero there to within the rounding of
    its coefficients, `epsilon`. Spans on which it is zero throughout contribute nothing.
    """
    knots, values = lax.stop_gradient((knot_vector, coefficients))
    powers, centre, radius = span_polynomials(knots, values, degree)
    polynomial = jnp.stack(powers)
    nodes = _turning_points(polynomial)

    scale = jnp.abs(sliding_windows(values.T, degree + 1, centre.shape[-1])).max(axis=0).T
    heights = _horner(polynomial, nodes)
    touches = jnp.abs(heights) <= 4 * epsilon * scale[None]
    crosses = (heights[:-1] * heights[1:] < 0) & ~touches[:-1] & ~touches[1:]
    # Of neighbouring nodes that touch, the first stands for all: f is zero between them.
    first_touch = touches & ~jnp.pad(touches[:-1], ((1, 0), (0, 0), (0, 0)))
    found = jnp.concatenate([first_touch, crosses]) & ((radius > 0) & (scale > 0))[None]
    t = jnp.concatenate([nodes, _zero_between(polynomial, nodes[:-1], nodes[1:])])

    breaks = domain_breaks(knots, degree)[None]
    x = centre[None] + radius[None] * t
    x = jnp.where(t == -1, breaks[..., :-1], jnp.where(t == 1, breaks[..., 1:], x))
    x = jnp.sort(jnp.where(found, x, jnp.inf).transpose(1, 0, 2).reshape(len(scale), -1))
    # Both neighbours of a knot may report a zero at it.
    resolution = 64 * epsilon * (breaks[0, :, -1:] - breaks[0, :, :1]) / centre.shape[-1]
    repeated = jnp.pad(jnp.diff(x) <= resolution, ((0, 0), (1, 0)))
    x = jnp.sort(jnp.where(repeated, jnp.inf, x))[:, : centre.shape[-1] * degree]
    return _with_implicit_gradient(degree, knot_vector, coefficients, x)


def _horner(polynomial: Array, t: Array) -> Array:
    value = jnp.zeros_like(t)
    for coefficient in polynomial[::-1]:
        value = value * t + coefficient[None]
    return value


def _zero_between(polynomial: Array, left: Array, right: Array) -> Array:
    """Find the zero on each interval where the polynomial is monotone, or else its right end."""
    sign = jnp.sign(_horner(polynomial, left))
    return bisect(lambda t: jnp.sign(_horner(polynomial, t)) == sign, left, right, _BISECTIONS)


def _turning_points(polynomial: Array) -> Array:
    """Find `degree + 1` ascending points from -1 to 1 that include every turning point."""
    degree = len(polynomial) - 1
    index = np.arange(degree + 1)
    orders = index[1:-1][::-1]
    source = np.minimum(orders[:, None] + index, degree)
    factors = [[math.comb(i + k, k) * (i + k <= degree) for i in index] for k in orders]
    derivatives = polynomial[source] * np.reshape(factors, (*source.shape, 1, 1)).astype(float)

    def refine(nodes: Array, derivative: Array) -> tuple[Array, None]:
        return nodes.at[1:-1].set(_zero_between(derivative, nodes[:-2], nodes[1:-1])), None

    return lax.scan(refine, jnp.ones_like(polynomial).at[0].set(-1), derivatives)[0]


def _with_implicit_gradient(
    degree: int, knot_vector: Array, coefficients: Array, x: Array
) -> Array:
    """Give the zeros x their derivative `dx = -df / f'`, without changing their values.

    Each pass is a Newton step of length zero. Two of them make second derivatives right too.
    """
    found = jnp.isfinite(x)
    x = jnp.where(found, x, lax.stop_gradient(knot_vector[:, degree, None]))
    for _ in range(2):
        height, slope = (
            evaluate(knot_vector, coefficients, degree, Tails("polynomial"), x, order)
            for order in (0, 1)
        )
        x -= divide_or_zero(height - lax.stop_gradient(height), lax.stop_gradient(slope))
    return jnp.where(found, x, jnp.nan)
