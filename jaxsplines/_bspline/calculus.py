"""Integrate a spline, insert a knot into it, or expand it in powers, exactly.

Each function takes `(..., n + degree + 1)` knot vectors and `(..., n)` coefficients, with as many
batch axes. Those that give a spline return its knot vectors and coefficients.

References:
    de Boor (1978), A Practical Guide to Splines.
    Boehm (1980), Inserting new knots into B-spline curves.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import divide_or_zero, pad_axis
from jaxsplines._bspline.evaluation import domain_of, evaluate, span_polynomials, without_nan
from jaxsplines._bspline.limits import evaluate_to_infinity
from jaxsplines._bspline.recursion import domain_breaks
from jaxsplines._bspline.tails import Tails


def antidifferentiate(
    knot_vector: Array, coefficients: Array, degree: int, times: int = 1
) -> tuple[Array, Array]:
    """Integrate from the left end of the domain, `times` times."""
    for order in range(degree, degree + times):
        knot_vector, coefficients = _integral(knot_vector, coefficients, order)
    return knot_vector, coefficients


def integrate(
    knot_vector: Array,
    coefficients: Array,
    degree: int,
    tails: Tails,
    a: Array,
    b: Array,
    dtype: DTypeLike,
) -> Array:
    """The integrals between `(..., m)` limits, of coefficients that were rounded to `dtype`."""
    knot_vector, coefficients, missing = without_nan(knot_vector, coefficients)
    integral = (
        *antidifferentiate(knot_vector, coefficients, degree),
        degree + 1,
        tails.integrated(1),
    )
    start, end = (evaluate_to_infinity(*integral, x, dtype=dtype) for x in (a, b))
    return jnp.where(missing, jnp.nan, end - start)


def _integral(knot_vector: Array, coefficients: Array, degree: int) -> tuple[Array, Array]:
    support = knot_vector[..., degree + 1 :] - knot_vector[..., : -degree - 1]
    # The integral of a B-spline is the length of its support over `degree + 1`.
    areas = pad_axis(coefficients * support / (degree + 1), 1, 0, axis=-1)
    sums = jnp.cumsum(areas, axis=-1)
    padded = jnp.concatenate([knot_vector[..., :1], knot_vector, knot_vector[..., -1:]], -1)
    lower = domain_of(knot_vector, degree)[..., :1]
    return padded, sums - evaluate(padded, sums, degree + 1, Tails("polynomial"), lower)


def insert_knot(
    knot_vector: Array, coefficients: Array, knot: Array, degree: int
) -> tuple[Array, Array]:
    """Add one knot, `(..., 1)`, inside the domain by Boehm's rule. The curve does not change."""
    count = coefficients.shape[-1]
    left, right = knot_vector[..., : count + 1], knot_vector[..., degree:]
    share = jnp.where(
        right <= knot, 1, jnp.where(left >= knot, 0, divide_or_zero(knot - left, right - left))
    )
    # An end coefficient is repeated, for knots that land on an end of the domain.
    own = jnp.concatenate([coefficients, coefficients[..., -1:]], axis=-1)
    previous = jnp.concatenate([coefficients[..., :1], coefficients], axis=-1)
    batch = jnp.broadcast_shapes(knot_vector.shape[:-1], knot.shape[:-1])
    both = [jnp.broadcast_to(a, (*batch, a.shape[-1])) for a in (knot_vector, knot)]
    return lax.sort(jnp.concatenate(both, axis=-1)), previous + share * (own - previous)


def powers_by_span(knot_vector: Array, coefficients: Array, degree: int) -> Array:
    """Each span's polynomial about its left end, `(..., spans, degree + 1)`, lowest power first."""
    powers, left, width = span_polynomials(knot_vector, coefficients, degree, about=0)
    scaled = [divide_or_zero(p * (width > 0), width**k) for k, p in enumerate(powers)]
    # The table is expanded about a fixed point, so shift it along with the knot.
    moved = domain_breaks(knot_vector, degree)[..., :-1] - left
    shifted = [
        sum(math.comb(j, k) * scaled[j] * moved ** (j - k) for j in range(k, degree + 1))
        for k in range(degree + 1)
    ]
    return jnp.stack(shifted, axis=-1)
