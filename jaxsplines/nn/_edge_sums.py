"""Compute `y[o] = sum(c[i, j, o] * B[i, j](x[i]))`, over the inputs i and their B-splines j.

All edges that leave one input share its knots, so the B-splines are evaluated once an input.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, einsum, lookup, lookup_rows
from jaxsplines._backend.fusion import materialise
from jaxsplines._bspline.recursion import bezier_extraction, domain_breaks, sliding_windows
from jaxsplines._bspline.spans import find_span

# A matrix product is worth its zeros until B-splines outnumber the nonzero ones by this much.
_MOST_WASTE = 8


def sum_over_edges(knot_vector: Array, coefficients: Array, degree: int, x: Array) -> Array:
    """For each output, add up its splines of all inputs. The result is `(m, outputs)`.

    Args:
        knot_vector: `(inputs, size + degree + 1)`, or one row for all.
        coefficients: `(inputs, size, outputs)`.
        degree: At least 1.
        x: `(m, inputs)`, within the domain.
    """
    first, values = _nonzero_bsplines(knot_vector, degree, x.T)
    dense = coefficients.shape[1] <= _MOST_WASTE * (degree + 1)
    return (_by_matrix_product if dense else _by_rows)(coefficients, first, values)


def _nonzero_bsplines(knot_vector: Array, degree: int, x: Array) -> tuple[Array, list[Array]]:
    """Return the index of the first nonzero B-spline at each x, and all `degree + 1` values.

    Points far outnumber spans, so a table of each span's polynomials beats the recursion.
    """
    breaks = domain_breaks(knot_vector, degree)
    windows = sliding_windows(knot_vector.T[1:], 2 * degree, breaks.shape[-1] - 1)
    table, rate = materialise((bezier_extraction(windows).mT, divide_or_zero(1, jnp.diff(breaks))))
    span = materialise(find_span(breaks, x))
    # Storing u also parts its gradient from the caller's, which XLA would not vectorise as one.
    u = materialise((x - lookup(breaks, span)) * lookup(rate, span))
    powers = [u**j * (1 - u) ** (degree - j) for j in range(degree + 1)]
    return span, [
        sum(lookup(entry, span) * power for entry, power in zip(row, powers, strict=True))  # type: ignore[misc]
        for row in table
    ]


def _by_matrix_product(coefficients: Array, first: Array, values: list[Array]) -> Array:
    inputs, size, outputs = coefficients.shape
    entries = first.T, [value.T for value in materialise(values)]
    design = _design(size, *materialise(entries))
    return einsum("mp,po->mo", design, coefficients.reshape(inputs * size, outputs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _design(size: int, first: Array, values: list[Array]) -> Array:
    """Build the dense `(m, inputs * size)` design matrix from `(m, inputs)` entries."""
    offset = lax.broadcasted_iota(first.dtype, (1, 1, size), 2) - first[..., None]
    design = jnp.zeros_like(offset, values[0].dtype)
    for k, value in enumerate(values):
        design = jnp.where(offset == k, value[..., None], design)
    return design.reshape(len(first), first.shape[1] * size)


@_design.defjvp
def _design_jvp(
    size: int, primals: tuple[Array, list[Array]], tangents: tuple[Array, list[Array]]
) -> tuple[Array, Array]:
    """Scatter the tangents, so that the transpose gathers a few entries instead of summing rows."""
    first, design, changes = primals[0], _design(size, *primals), tangents[1]
    starts = first + size * lax.broadcasted_iota(first.dtype, first.shape, 1)

    # Row by row, or a sharded batch would be gathered.
    def scatter(zeros: Array, starts: Array, changes: list[Array]) -> Array:
        entries = zeros.at[jnp.stack([starts + k for k in range(len(changes))])]
        return entries.add(
            jnp.stack(changes), mode="promise_in_bounds", wrap_negative_indices=False
        )

    return design, jax.vmap(scatter)(jnp.zeros_like(design), starts, changes)


def _by_rows(coefficients: Array, first: Array, values: list[Array]) -> Array:
    """Add up, input by input, only the rows of coefficients that each point touches."""

    # Fetching the rows again is cheaper than storing them for the gradient.
    @jax.checkpoint
    def add_input(total: Array, of_input: tuple[Array, Array, list[Array]]) -> tuple[Array, None]:
        rows, first, values = of_input
        for k, value in enumerate(values):
            chosen = lookup_rows(rows, first + k)
            total += value[:, None] * chosen
        return total, None

    start = jnp.zeros_like(values[0][0, :, None] * coefficients[0, :1])
    return lax.scan(add_input, start, (coefficients, first, materialise(values)))[0]
