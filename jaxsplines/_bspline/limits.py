"""The limits of a spline's end pieces at infinity.

The highest power of a piece decides them. A power that is within the rounding of the coefficients
counts as zero, or else a line that is stored as a cubic would go whichever way it was rounded.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._backend.fusion import materialise
from jaxsplines._bspline.evaluation import domain_of, evaluate
from jaxsplines._bspline.recursion import domain_breaks, taylor_coefficients
from jaxsplines._bspline.spans import find_span
from jaxsplines._bspline.tails import Tails

# By how many units in their last place the coefficients may be off.
_ROUNDINGS = 4


def evaluate_to_infinity(
    knot_vector: Array,
    coefficients: Array,
    degree: int,
    tails: Tails,
    x: Array,
    derivative: int = 0,
    residue: Array | None = None,
    *,
    dtype: DTypeLike,
) -> Array:
    """`evaluate`, with the limits of polynomial tails. The spline was once rounded to `dtype`."""
    if tails.kind != "polynomial":
        return evaluate(knot_vector, coefficients, degree, tails, x, derivative, residue)

    def by_side(pairs: Array) -> Array:
        return jnp.where(x < 0, pairs[..., :1], pairs[..., 1:])

    # A piece that does not grow keeps the value that it has at its end.
    near = jnp.where(jnp.isinf(x), by_side(domain_of(knot_vector, degree)), x)
    values = evaluate(knot_vector, coefficients, degree, tails, near, derivative, residue)
    if derivative >= degree:
        return values
    arrays = lax.stop_gradient((knot_vector, coefficients, residue))
    growth = by_side(materialise(_growth(*arrays, degree, derivative, dtype)))
    return jnp.where(jnp.isinf(x) & (growth != 0) & ~jnp.isnan(values), growth, values)


def _growth(
    knot_vector: Array,
    coefficients: Array,
    residue: Array | None,
    degree: int,
    derivative: int,
    dtype: DTypeLike,
) -> Array:
    """`(..., 2)`: the infinity to which a derivative tends on either side, or else 0."""
    domain = domain_of(knot_vector, degree)
    first = find_span(domain_breaks(knot_vector, degree), domain)[None]
    steps = np.arange(2 * degree + 1, dtype=np.int32).reshape(-1, *[1] * domain.ndim)
    window = lookup(knot_vector[None], first + steps[1:])
    local = lookup(coefficients[None], first + steps[: degree + 1])
    level, local = local[0], local - local[:1]
    eps, of_level = float(jnp.finfo(dtype).eps), float(jnp.finfo(coefficients.dtype).eps)
    if residue is not None:
        local += lookup(residue[None], first + steps[: degree + 1])
        of_level = eps**2
    error = eps * jnp.abs(local).max(axis=0) + of_level * jnp.abs(level)
    powers = taylor_coefficients(window, local, domain, window[degree] - window[degree - 1])
    growth = jnp.zeros_like(error)
    for power in range(derivative + 1, degree + 1):
        signs = np.array([(-1) ** (power - derivative), 1], error.dtype)[(None,) * (error.ndim - 1)]
        counts = jnp.abs(powers[power]) > _ROUNDINGS * math.comb(degree, power) * 2**power * error
        growth = jnp.where(counts, jnp.copysign(jnp.inf, signs * powers[power]), growth)
    return growth
