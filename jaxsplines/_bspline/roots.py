"""The zeros of a spline in its domain.

Between the zeros of its derivative a polynomial is monotone, so working up from the
highest derivative brackets every zero, and bisection cannot miss one.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._bspline.evaluation import evaluate, span_polynomials
from jaxsplines._bspline.recursion import domain_breaks, sliding_windows
from jaxsplines._bspline.tails import Tails

_BISECTIONS = 54


def find_roots(degree: int, epsilon: float, knot_vector: Array, coefficients: Array) -> Array:
    """`(series, spans * degree)` distinct zeros in ascending order, padded with NaN.

    A turning point or knot counts if the spline is zero there to within the rounding of
    its coefficients, `epsilon`. Spans on which it is zero throughout contribute nothing.
    """
    knots, values = lax.stop_gradient((knot_vector, coefficients))
    powers, centre, radius = span_polynomials(knots, values, degree)
    polynomial = jnp.stack(powers)
    nodes = _monotone_stretches(polynomial)

    scale = jnp.abs(sliding_windows(values.T, degree + 1, centre.shape[-1])).max(axis=0).T
    heights = _horner(polynomial, nodes)
    touches = jnp.abs(heights) <= 4 * epsilon * scale[None]
    crosses = (heights[:-1] * heights[1:] < 0) & ~touches[:-1] & ~touches[1:]
    # Of neighbouring nodes that touch, the first stands for all: f is zero between them.
    first_touch = touches & ~jnp.pad(touches[:-1], ((1, 0), (0, 0), (0, 0)))
    found = jnp.concatenate([first_touch, crosses]) & ((radius > 0) & (scale > 0))[None]
    t = jnp.concatenate([nodes, _bisect(polynomial, nodes[:-1], nodes[1:])])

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


def _bisect(polynomial: Array, left: Array, right: Array) -> Array:
    """The zero in each monotone stretch, or the stretch's right end if there is none."""
    sign = jnp.sign(_horner(polynomial, left))

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = bracket
        middle = (left + right) / 2
        same = jnp.sign(_horner(polynomial, middle)) == sign
        return jnp.where(same, middle, left), jnp.where(same, right, middle)

    return lax.fori_loop(0, _BISECTIONS, halve, (left, right))[1]


def _monotone_stretches(polynomial: Array) -> Array:
    """`degree + 1` ascending points from -1 to 1 that include every turning point."""
    degree = len(polynomial) - 1
    index = np.arange(degree + 1)
    orders = index[1:-1][::-1]
    source = np.minimum(orders[:, None] + index, degree)
    factors = [[math.comb(i + k, k) * (i + k <= degree) for i in index] for k in orders]
    derivatives = polynomial[source] * np.reshape(factors, (*source.shape, 1, 1)).astype(float)

    def refine(nodes: Array, derivative: Array) -> tuple[Array, None]:
        return nodes.at[1:-1].set(_bisect(derivative, nodes[:-2], nodes[1:-1])), None

    return lax.scan(refine, jnp.ones_like(polynomial).at[0].set(-1), derivatives)[0]


def _with_implicit_gradient(
    degree: int, knot_vector: Array, coefficients: Array, x: Array
) -> Array:
    """Move x by `-df / f'`, in steps of value zero: two of them make second derivatives right."""
    found = jnp.isfinite(x)
    x = jnp.where(found, x, lax.stop_gradient(knot_vector[:, degree, None]))
    for _ in range(2):
        height, slope = (
            evaluate(knot_vector, coefficients, degree, Tails("polynomial"), x, order)
            for order in (0, 1)
        )
        x -= divide_or_zero(height - lax.stop_gradient(height), lax.stop_gradient(slope))
    return jnp.where(found, x, jnp.nan)
