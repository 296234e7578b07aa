"""The B-splines that are nonzero on one span, by the Cox-de Boor recursion.

A span's `window` holds the `degree` knots on either side of it, along its first axis, so
the span is `[window[degree - 1], window[degree])`. All other axes are elementwise.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._kernels.arithmetic import divide_or_zero, lookup, pad_axis
from jaxsplines._kernels.spans import find_span


def sliding_windows(values: Array, length: int, count: int, stride: int = 1) -> Array:
    """`(length, count, ...)` windows along the first axis; window s starts at s * stride."""
    return values[np.arange(length)[:, None] + stride * np.arange(count)]


def domain_breaks(knot_vector: Array, degree: int) -> Array:
    """The part of a knot vector that lies in the domain, ends included."""
    return knot_vector[..., degree : knot_vector.shape[-1] - degree]


def _raise_degree(values: Array, window: Array, x: Array | None) -> Array:
    """One level of the recursion; for `x=None`, its derivative with respect to x."""
    middle, level = len(window) // 2, len(values)
    left, right = window[middle - level : middle], window[middle : middle + level]
    if x is None:
        rising = values * divide_or_zero(level, right - left)
        falling = -rising
    else:
        share = divide_or_zero(x[None] - left, right - left)
        rising, falling = values * share, values * (1 - share)
    return pad_axis(falling, 0, 1) + pad_axis(rising, 1, 0)


def _blossom(window: Array, arguments: Sequence[Array | None]) -> Array:
    values = jnp.ones((1, *window.shape[1:]), window.dtype)
    for x in arguments:
        values = _raise_degree(values, window, x)
    return values


def local_values(
    knot_vector: Array, degree: int, x: Array, derivative: int = 0
) -> tuple[Array, Array]:
    """The `degree + 1` B-splines that may be nonzero at each x.

    Returns:
        Their indices and their values, both `(degree + 1, ..., m)`.
    """
    first = find_span(domain_breaks(knot_vector, degree), x)
    columns = jnp.stack([first + i for i in range(degree + 1)])
    if derivative > degree or degree == 0:
        return columns, jnp.full(columns.shape, derivative == 0, knot_vector.dtype)
    window = jnp.stack([lookup(knot_vector, first + i + 1) for i in range(2 * degree)])
    return columns, _blossom(window, [x] * (degree - derivative) + [None] * derivative)


def bezier_extraction(window: Array) -> Array:
    """The B-splines of a span in terms of `u**j * (1 - u)**(degree - j)`.

    Returns:
        `(degree + 1, degree + 1, ...)`: B-spline by power j. No entry is negative.
    """
    degree = len(window) // 2
    power = np.arange(degree + 1).reshape(-1, *[1] * (window.ndim - 1))
    ends = [
        jnp.where(level < power, window[degree][None], window[degree - 1][None])
        for level in range(degree)
    ]
    binomials = np.vectorize(math.comb)(degree, power).astype(window.dtype)
    return _blossom(window[:, None], ends) * binomials[None]


def taylor_coefficients(
    window: Array, coefficients: Array, centre: Array, step: Array
) -> list[Array]:
    """A span's polynomial in powers of `(x - centre) / step`, lowest first.

    Higher powers come from differences of the `degree + 1` coefficients, so that a large
    constant in the spline does not cost them any digits.
    """
    degree = len(window) // 2
    by_degree = [_blossom(window, [])]
    for _ in range(degree):
        by_degree.append(_raise_degree(by_degree[-1], window, centre))
    powers: list[Array] = []
    for power in range(degree + 1):
        order = degree - power
        if power:
            support = window[degree : degree + order + 1] - window[power - 1 : degree]
            scale = divide_or_zero(step[None], support) * ((order + 1) / power)
            coefficients = (coefficients[1:] - coefficients[:-1]) * scale
        relative = (coefficients - coefficients[:1]) * by_degree[order]
        powers.append(coefficients[0] + sum(relative[1:]))
    return powers
