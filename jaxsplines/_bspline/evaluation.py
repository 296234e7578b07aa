"""Evaluate splines `sum(c[j] * B[j](x))` and their derivatives, in the dtype of the coefficients.

Many series on the same knots and points take one product with a dense design matrix. Otherwise each
span is converted to a polynomial once, and each point looks up its own span: the piecewise
polynomial form of de Boor (1978), A Practical Guide to Splines.

All arrays have the same number of leading batch axes, which broadcast.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    add_rows,
    divide_or_zero,
    einsum,
    ends_of,
    lookup,
    lookup_each,
)
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.residue import Split, joined, split
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.tuning import for_each_device, size_to_tune_for
from jaxsplines._bspline.recursion import (
    bezier_extraction,
    differentiate,
    domain_breaks,
    local_values,
    sliding_windows,
    taylor_coefficients,
)
from jaxsplines._bspline.spans import find_span
from jaxsplines._bspline.tails import Tails, extrapolate, onto_domain

# A dense design matrix is mostly zeros, so multiplying by it pays only while it is narrow.
_MOST_DENSE_COLUMNS = 128
# Powers of x lose up to 2.4**degree to cancellation, which Bernstein terms do not.
_HIGHEST_HORNER_DEGREE = 5


class SpanPolynomials(NamedTuple):
    """Each span's polynomial in `(x - centre) / radius`. Arrays are `(..., spans)`."""

    powers: list[Array]
    centre: Array
    radius: Array


def span_polynomials(
    knot_vector: Array, coefficients: Array, degree: int, *, about: float = 0.5
) -> SpanPolynomials:
    """Expand each span `about` a fraction of its width; the middle is best conditioned."""
    breaks = lax.stop_gradient(domain_breaks(knot_vector, degree))
    width = breaks[..., 1:] - breaks[..., :-1]
    centre, radius = breaks[..., :-1] + about * width, (1 - about) * width
    middle, step = (jnp.moveaxis(a, -1, 0) for a in (centre, radius))
    powers = taylor_coefficients(*_span_windows(knot_vector, coefficients, degree), middle, step)
    return SpanPolynomials([jnp.moveaxis(power, 0, -1) for power in powers], centre, radius)


def evaluate(
    knot_vector: Array,
    coefficients: Array,
    degree: int,
    tails: Tails,
    x: Array,
    derivative: int = 0,
    residue: Array | None = None,
) -> Array:
    """Evaluate the splines, or a derivative of them, at `(..., m)` points anywhere on the line.

    If the coefficients have a `residue`, derivatives are taken with it, in float64.
    """
    knot_vector, coefficients, missing = without_nan(knot_vector, coefficients)
    residue = None if residue is None else jnp.where(missing, 0, residue)
    domain = domain_of(knot_vector, degree)

    @functools.cache
    def derived(order: int) -> tuple[Array, Array, int, Array | int]:
        """A derivative's knot vector, coefficients and degree, and a constant to add to it."""
        operation = functools.partial(differentiate, degree=degree, times=order)
        if residue is None:
            return *operation(knot_vector, coefficients), max(degree - order, 0), 0
        given = knot_vector, coefficients, residue
        knots, rounded, rest = in_float64(operation, *given) if order else given
        level = _level_of(rounded)
        return knots, joined(rounded - level, rest), max(degree - order, 0), level

    def inside(x: Array, order: int) -> Array:
        if residue is None:
            return _in_domain(knot_vector, coefficients, degree, x, order)
        knots, centred, lower_degree, level = derived(order)
        return _in_domain(knots, centred, lower_degree, x, 0) + level

    def at_ends(order: int) -> Array:
        # Unlike Horner's rule, this gives an end's own coefficient exactly, which may be zero.
        knots, centred, lower_degree, level = derived(order)
        columns, values = local_values(knots, lower_degree, domain)
        return add_rows(lookup(centred[None], columns) * values) + level

    return jnp.where(missing, jnp.nan, extrapolate(inside, at_ends, domain, tails, x, derivative))


def in_float64(
    operation: Callable[..., tuple[Array, Array]],
    knot_vector: Array,
    coefficients: Array,
    residue: Array | None,
    *others: Array,
) -> tuple[Array, Array, Array | None]:
    """Apply `operation(knot_vector, coefficients, *others)`, whose new knots need no rounding.

    Returns:
        The new knot vector, and the new coefficients with their residue.
    """
    dtype = coefficients.dtype

    def kernel(knots: Array, rounded: Array, residue: Array | None, *others: Array) -> Split:
        return split(operation(knots, joined(rounded, residue), *others)[1], dtype)

    arrays = knot_vector, coefficients, residue, *others
    results = map_series(kernel, *arrays, rank=coefficients.ndim - 1, dtype=dtype)
    return operation(knot_vector, coefficients, *others)[0], *results


def extrapolated_values(
    knot_vector: Array, degree: int, tails: Tails, x: Array, derivative: int = 0
) -> tuple[Array, Array]:
    """Extend `local_values` beyond the domain. Indices and values are `(degree + 1, ..., m)`."""
    domain = domain_of(knot_vector, degree)

    def inside(x: Array, order: int) -> Array:
        return local_values(knot_vector, degree, x[0], order)[1]

    columns, _ = local_values(knot_vector, degree, onto_domain(domain, tails, x))
    at_ends = functools.partial(inside, domain[None])
    return columns, extrapolate(inside, at_ends, domain[None], tails, x[None], derivative)


def domain_of(knot_vector: Array, degree: int) -> Array:
    """Return the ends of the domain, `(..., 2)`."""
    return ends_of(domain_breaks(knot_vector, degree))


def without_nan(knot_vector: Array, coefficients: Array) -> tuple[Array, Array, Array]:
    """Replace failed series with finite stand-ins, and return a `(..., 1)` mask of them too.

    Masking afterwards would not do: NaN would reach the gradient of whatever is shared.
    """
    no_knots = jnp.isnan(knot_vector).any(axis=-1, keepdims=True)
    missing = no_knots | jnp.isnan(coefficients).any(axis=-1, keepdims=True)
    stand_in = lax.broadcasted_iota(knot_vector.dtype, knot_vector.shape, knot_vector.ndim - 1)
    return jnp.where(no_knots, stand_in, knot_vector), jnp.where(missing, 0, coefficients), missing


def dense_rows(columns: Array, values: Array, size: int) -> Array:
    """Build dense `(..., m, size)` rows from `(k, ..., m)` entries. Repeated columns add up."""
    index = lax.broadcasted_iota(columns.dtype, (*[1] * (columns.ndim - 1), size), columns.ndim - 1)
    rows = jnp.zeros((*values.shape[1:], size), values.dtype)
    for column, value in zip(columns, values, strict=True):
        rows += jnp.where(column[..., None] == index, value[..., None], 0)
    return rows


def _level_of(coefficients: Array) -> Array:
    """The first coefficient if the middle and the last are close to it, and else 0."""
    fixed, half = lax.stop_gradient(coefficients), coefficients.shape[-1] // 2
    first, middle, last = fixed[..., :1], fixed[..., half : half + 1], fixed[..., -1:]
    return jnp.where(jnp.abs(middle - first) + jnp.abs(last - first) < jnp.abs(first) / 8, first, 0)


def _in_domain(
    knot_vector: Array, coefficients: Array, degree: int, x: Array, derivative: int
) -> Array:
    shared = math.prod(x.shape[:-1]) == math.prod(knot_vector.shape[:-1]) == 1
    series = size_to_tune_for(math.prod(coefficients.shape[:-1]))
    dense = shared and coefficients.shape[-1] <= min(_MOST_DENSE_COLUMNS, series)
    by_span = _by_horner if degree <= _HIGHEST_HORNER_DEGREE else _by_bernstein
    method = _by_matrix_product if dense else by_span
    return for_each_device(lambda: method(knot_vector, coefficients, degree, x, derivative))


def _by_horner(
    knot_vector: Array, coefficients: Array, degree: int, x: Array, derivative: int
) -> Array:
    powers, centre, radius = span_polynomials(knot_vector, coefficients, degree)
    rate = divide_or_zero(1, radius)
    for _ in range(derivative):
        powers = [power * k * rate for k, power in enumerate(powers)][1:] or [0 * powers[0]]
    powers, centre, rate, breaks = materialise(
        (powers, centre, rate, domain_breaks(knot_vector, degree))
    )
    centre, rate, values, *powers = lookup_each([centre, rate, *powers[::-1]], find_span(breaks, x))
    t = (x - centre) * rate
    for power in powers:
        values = values * t + power
    return values


def _by_bernstein(
    knot_vector: Array, coefficients: Array, degree: int, x: Array, derivative: int
) -> Array:
    knot_vector, coefficients = differentiate(knot_vector, coefficients, degree, derivative)
    degree = max(degree - derivative, 0)
    breaks = domain_breaks(knot_vector, degree)
    window, local = _span_windows(knot_vector, coefficients, degree)
    mixed = add_rows(bezier_extraction(window) * (local - local[:1])[:, None])
    level, terms = jnp.moveaxis(local[0], 0, -1), list(jnp.moveaxis(mixed, 1, -1))
    rate = divide_or_zero(1, jnp.diff(breaks))
    level, terms, rate, breaks = materialise((level, terms, rate, breaks))
    tables = [breaks[..., :-1], rate, level, *terms]
    left, rate, level, values, *terms = lookup_each(tables, find_span(breaks, x))
    u = (x - left) * rate
    for power, term in enumerate(terms, 1):
        values = values * (1 - u) + term * u**power
    return values + level


def _span_windows(knot_vector: Array, coefficients: Array, degree: int) -> tuple[Array, Array]:
    """Gather each span's knots, `(2 * degree, spans, ...)`, and its `degree + 1` coefficients."""
    spans = coefficients.shape[-1] - degree
    window = sliding_windows(jnp.moveaxis(knot_vector, -1, 0)[1:], 2 * degree, spans)
    return window, sliding_windows(jnp.moveaxis(coefficients, -1, 0), degree + 1, spans)


def _by_matrix_product(
    knot_vector: Array, coefficients: Array, degree: int, x: Array, derivative: int
) -> Array:
    columns, values = local_values(knot_vector.ravel(), degree, x.ravel(), derivative)
    design = dense_rows(columns, values, coefficients.shape[-1])
    # Taking off one coefficient keeps a large constant out of the rounding.
    level = lax.stop_gradient(coefficients[..., coefficients.shape[-1] // 2, None])
    product = einsum("...p,mp->...m", coefficients - level, design)
    return product if derivative else product + level
