"""The limits of a spline's end pieces at infinity.

The highest power of a piece decides them. A power that only comes from rounding counts as zero, or
else the integral of a constant that is stored as a cubic would go whichever way it was rounded.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._backend.residue import Split, joined
from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.evaluation import domain_of, evaluate, without_nan
from jaxsplines._bspline.recursion import domain_breaks, taylor_coefficients
from jaxsplines._bspline.spans import find_span
from jaxsplines._bspline.tails import Tails

# A few units in the last place of the coefficients, which in float32 is that of their residue.
_PRECISION = {"float32": 2.0**-44, "float64": 2.0**-49}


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
    knot_residue: Array | None = None,
) -> Array:
    """`evaluate`, with the limits of polynomial tails, for a spline that is stored in `dtype`."""
    values = evaluate(knot_vector, coefficients, degree, tails, x, derivative, residue)
    if tails.kind != "polynomial" or derivative >= degree:
        return values

    def kernel(needed: Array, knots: Split, coefficients: Split) -> Array:
        def find() -> Array:
            return _limits(*knots, joined(*coefficients), degree, derivative, dtype)

        shape = max(len(knots[0]), len(coefficients[0])), 2
        return lax.cond(needed.any(), find, lambda: jnp.zeros(shape))

    infinite = jnp.isinf(x)
    arrays = lax.stop_gradient(((knot_vector, knot_residue), (coefficients, residue)))
    limits = map_series(kernel, infinite.any(axis=-1), *arrays, rank=x.ndim - 1, dtype=x.dtype)
    return jnp.where(infinite, jnp.where(x < 0, limits[..., :1], limits[..., 1:]), values)


def _limits(
    knot_vector: Array,
    knot_residue: Array | None,
    coefficients: Array,
    degree: int,
    derivative: int,
    dtype: DTypeLike,
) -> Array:
    """`(series, 2)`: what a derivative tends to on either side; NaN if the series failed."""
    domain = domain_of(knot_vector, degree)
    span = find_span(domain_breaks(knot_vector, degree), domain)
    near = span[None] + np.arange(2 * degree + 1, dtype=np.int32)[:, None, None]
    window = lookup(knot_vector[None], near[1:])
    local = lookup(coefficients[None], near[: degree + 1])
    width = window[degree] - window[degree - 1]
    error = _PRECISION[np.dtype(dtype).name] * jnp.abs(local).max(axis=0)
    if knot_residue is not None:
        moved = jnp.abs(lookup(knot_residue[None], near[1:])).max(axis=0)
        error += moved * jnp.ptp(local, axis=0) / jnp.ptp(window, axis=0)
    powers = taylor_coefficients(window, local, domain, width)
    limits = powers[derivative] * math.factorial(derivative) / width**derivative
    for power in range(derivative + 1, degree + 1):
        signed = powers[power] * np.array([[(-1.0) ** (power - derivative), 1]])
        counts = jnp.abs(signed) > math.comb(degree, power) * 2**power * error
        limits = jnp.where(counts, jnp.copysign(jnp.inf, signed), limits)
    return jnp.where(without_nan(knot_vector, coefficients)[2], jnp.nan, limits)
