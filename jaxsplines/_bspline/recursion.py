"""The B-splines that are nonzero on one span, by the Cox-de Boor recursion.

On knots t, with `w[i] = (x - t[i]) / (t[i + k] - t[i])`, the B-splines of degree k are

    B[i, k] = w[i] * B[i, k - 1] + (1 - w[i + 1]) * B[i + 1, k - 1].

Running the recursion with a different x at each level gives the *blossom*, from which Bernstein
coefficients and knot refinement follow.

A span's `window` holds the `degree` knots on either side of it, along its first axis, so the span
is `[window[degree - 1], window[degree])`. All other axes are elementwise.

References:
    de Boor (1972), On calculating with B-splines.
    Ramshaw (1989), Blossoms are polar forms.
    Cohen, Lyche and Riesenfeld (1980), Discrete B-splines and subdivision techniques in
    computer-aided geometric design and computer graphics, for the Oslo algorithm.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, lookup, pad_axis
from jaxsplines._backend.loops import scan
from jaxsplines._bspline.spans import find_span


def sliding_windows(values: Array, length: int, count: int, stride: int = 1) -> Array:
    """Cut `(length, count, ...)` windows from the first axis; window s starts at `s * stride`."""
    return values[np.arange(length)[:, None] + stride * np.arange(count)]


def domain_breaks(knot_vector: Array, degree: int) -> Array:
    """Return the part of a knot vector that lies in the domain, ends included."""
    return knot_vector[..., degree : knot_vector.shape[-1] - degree]


def differentiate(
    knot_vector: Array, coefficients: Array, degree: int, times: int = 1
) -> tuple[Array, Array]:
    """Return the knot vector and coefficients of a derivative, whose degree is at least 0."""
    for order in range(degree, max(degree - times, 0), -1):
        support = knot_vector[..., order + 1 : -1] - knot_vector[..., 1 : -order - 1]
        coefficients = divide_or_zero(order * jnp.diff(coefficients), support)
        knot_vector = knot_vector[..., 1:-1]
    return knot_vector, coefficients if times <= degree else jnp.zeros_like(coefficients)


def cox_de_boor(window: Array, arguments: Array, slopes: int | Array = 0) -> tuple[Array, Array]:
    """Run the recursion, with one of `(degree, ...)` `arguments` in place of x at each level.

    The last `slopes` levels are differentiated with respect to x. A loop over levels of one
    shape compiles as quickly for degree 15 as for 1; rows beyond a level's degree are zero.

    Returns:
        The `(degree + 1, ...)` B-splines, and those of all lower degrees, lowest first.
    """
    degree = len(window) // 2
    right = pad_axis(window[degree:], 0, 1)
    per_point = (slopes or None) if isinstance(slopes, int) else slopes[None]

    def raise_degree(values: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        level, x = step
        left = lax.dynamic_slice_in_dim(window, degree - level, degree + 1)
        is_slope = False if per_point is None else level > degree - per_point
        rising = divide_or_zero(
            jnp.where(is_slope, level.astype(x.dtype), x[None] - left), right - left
        )
        falling = jnp.where(is_slope, 0, 1) - rising
        return values * falling + pad_axis(values * rising, 1, -1), values

    ones = jnp.ones_like(window.sum(axis=0) + arguments.sum(axis=0))
    start = pad_axis(ones[None], 0, degree)
    if degree == 0:
        return start, start[:0, None]
    return scan(raise_degree, start, (jnp.arange(1, degree + 1, dtype=jnp.int32), arguments))


def local_values(
    knot_vector: Array, degree: int, x: Array, derivative: int | Array = 0
) -> tuple[Array, Array]:
    """Evaluate the `degree + 1` B-splines that may be nonzero at each of `(..., m)` points.

    An array gives each x its own `derivative`, up to the degree.

    Returns:
        Their indices and their values, both `(degree + 1, ..., m)`.
    """
    first = find_span(domain_breaks(knot_vector, degree), x)
    columns = jnp.stack([first + i for i in range(degree + 1)])
    if degree == 0 or (isinstance(derivative, int) and derivative > degree):
        return columns, jnp.full(columns.shape, derivative == 0, knot_vector.dtype)
    offsets = np.arange(1, 2 * degree + 1, dtype=np.int32).reshape(-1, *[1] * first.ndim)
    window = lookup(knot_vector[None], first[None] + offsets)
    return columns, cox_de_boor(window, jnp.broadcast_to(x, (degree, *x.shape)), derivative)[0]


@jax.jit
def bezier_extraction(window: Array, frame: Array | None = None) -> Array:
    """Express the B-splines of a span in the Bernstein terms `u**j * (1 - u)**(degree - j)`.

    u runs from 0 to 1 across the span of the window `frame`, which is `window` by default.

    Returns:
        `(degree + 1, degree + 1, ...)`: B-spline by power j. No entry is negative.
    """
    degree = len(window) // 2
    power = np.arange(degree + 1).reshape(-1, *[1] * (window.ndim - 1))
    # The blossom at j right ends and degree - j left ends.
    levels = np.arange(degree).reshape(-1, *[1] * window.ndim)
    frame = window if frame is None else frame
    right, left = frame[degree : degree + 1, None], frame[degree - 1 : degree, None]
    ends = jnp.where(levels < power[None], right, left)
    binomials = np.vectorize(math.comb)(degree, power).astype(window.dtype)
    return cox_de_boor(window[:, None], ends)[0] * binomials[None]


@jax.jit
def taylor_coefficients(window: Array, coefficients: Array, centre: Array, step: Array) -> Array:
    """Expand a span's polynomial in powers of `(x - centre) / step`, lowest first.

    Higher powers come from differences of the `degree + 1` coefficients, so that a large
    constant in the spline does not cost them any digits.
    """
    degree = len(window) // 2
    highest, lower = cox_de_boor(window, jnp.broadcast_to(centre, (degree, *centre.shape)))
    right = pad_axis(window[degree:], 0, 1)

    def differentiate(coefficients: Array, level: tuple[Array, Array]) -> tuple[Array, Array]:
        power, values = level
        left = lax.dynamic_slice_in_dim(window, power - 1, degree + 1)
        index = lax.broadcasted_iota(jnp.int32, left.shape, 0)
        scale = divide_or_zero(step[None], jnp.where(index <= degree - power, right - left, 0))
        differences = pad_axis(coefficients, -1, 1) - coefficients
        scaled = differences * scale
        ratio = (degree + 1 - power).astype(step.dtype) / power.astype(step.dtype)
        coefficients = scaled * ratio
        return coefficients, add_rows(coefficients * values)

    value = coefficients[0] + add_rows((coefficients - coefficients[:1]) * highest)
    if degree == 0:
        return value[None]
    start = coefficients + jnp.zeros_like(highest)
    levels = (jnp.arange(1, degree + 1, dtype=jnp.int32), lower[::-1])
    return jnp.concatenate([value[None], scan(differentiate, start, levels)[1]])


def refined_coefficients(
    knot_vector: Array, coefficients: Array, degree: int, finer: Array
) -> Array:
    """Express a spline on a `finer` knot vector, which holds all of its knots and more.

    This is the Oslo algorithm: each is a blossom of the piece in which its B-spline starts.
    """
    count = finer.shape[-1] - degree - 1
    first = find_span(domain_breaks(knot_vector, degree), finer[..., :count])
    offsets = np.arange(2 * degree + 1, dtype=np.int32).reshape(-1, *[1] * first.ndim)
    window = lookup(knot_vector[None], first[None] + offsets[1:])
    arguments = jnp.moveaxis(
        finer[..., np.arange(1, degree + 1)[:, None] + np.arange(count)], -2, 0
    )
    local = lookup(coefficients[None], first[None] + offsets[: degree + 1])
    return add_rows(local * cox_de_boor(window, arguments)[0])
