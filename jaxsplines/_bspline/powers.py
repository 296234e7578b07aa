"""Express a spline in truncated powers: `sum(a[k] * x**k) + sum(b[j] * (x - knot[j])_+**degree)`.

The a are its Taylor terms at x = 0, and each b is the jump of a derivative over a factorial. See
de Boor (2001), A Practical Guide to Splines.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._bspline.recursion import differentiate
from jaxsplines._bspline.space import Space


def power_coefficients(space: Space, breaks: Array, origin: Array, coefficients: Array) -> Array:
    """Convert `(series, size)` B-spline coefficients, on breaks measured from `origin`'s sum."""
    degree = space.degree
    # scaled[r] holds the B-spline coefficients of the r-th derivative, over r!.
    knot_vector, scaled = space.knot_vector(breaks), [coefficients]
    for order in range(1, degree + 1):
        knot_vector, slopes = differentiate(knot_vector, scaled[-1], degree - order + 1)
        scaled.append(slopes / order)

    # At a knot of full multiplicity, a spline equals one of its coefficients.
    lower, knots, upper = breaks[:, :1], breaks[:, 1:-1], breaks[:, -1:]
    first = (knots <= lower).sum(axis=1, keepdims=True)
    zero = -(lower + origin.sum(axis=1, keepdims=True))
    taylor = [lookup(derivative, first) for derivative in scaled]
    plain = [
        sum(math.comb(j, k) * taylor[j] * zero ** (j - k) for j in range(k, degree + 1))
        for k in range(degree + 1)
    ]

    earlier, later = repeats(knots)
    index = jnp.arange(knots.shape[1])[None]
    jumps = jnp.zeros_like(coefficients[:, degree + 1 :])
    for order, derivative in enumerate(scaled):
        jump = lookup(derivative, index + later + 1) - derivative[:, : index.size]
        jumps += jnp.where(earlier == degree - order, jump, 0)
    return jnp.concatenate([*plain, jnp.where((knots > lower) & (knots < upper), jumps, 0)], axis=1)


def repeats(knots: Array) -> tuple[Array, Array]:
    """For each of the sorted knots, how many equal ones come before it, and after it."""
    equal = knots[..., :, None] == knots[..., None, :]
    return jnp.tril(equal, -1).sum(axis=-1), jnp.triu(equal, 1).sum(axis=-1)
