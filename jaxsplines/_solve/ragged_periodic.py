"""Periodic spaces that differ in their number of knots, in one shape.

A knot parked on the end of a period would lower the continuity there. So the spare spans
carry on into the next period, where no point lies, and each series wraps its B-splines
onto its own number of unknowns.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import ends_of, lookup
from jaxsplines._bspline.recursion import local_values, refined_coefficients
from jaxsplines._bspline.space import Space, alternating
from jaxsplines._bspline.tails import Tails, onto_domain
from jaxsplines._linalg import banded
from jaxsplines._solve.bridge import bridge_penalty, bridge_stencil
from jaxsplines._solve.design import Design, SpanDesign, make_design, transpose_of
from jaxsplines._solve.variance import factor_of, variance_at


def spans_in_use(breaks: Array) -> Array:
    """`(..., 1)`: the number of spans that come before the parked knots."""
    return (breaks[..., :-1] < breaks[..., -1:]).sum(axis=-1, keepdims=True, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Unrolled(Space):
    """The B-splines of a periodic space before they are wrapped: each is an unknown."""

    @property
    def size(self) -> int:
        return self.bspline_count

    @property
    def unknown_of(self) -> np.ndarray:
        return np.arange(self.size, dtype=np.int32)

    def knot_vector(self, breaks: Array) -> Array:
        index = np.arange(-self.degree, self.spans + self.degree + 1, dtype=np.int32)
        wraps, within = jnp.divmod(index[(None,) * (breaks.ndim - 1)], spans_in_use(breaks))
        lower, upper = breaks[..., :1], breaks[..., -1:]
        knots = lookup(breaks, within) + (upper - lower) * wraps.astype(breaks.dtype)
        return jnp.where((wraps == 1) & (within == 0), upper, knots)


@dataclasses.dataclass(frozen=True)
class RaggedPeriodicSpace(Space):
    """A periodic space on which parked knots have no effect. Its fits keep their unknowns."""

    @property
    def width(self) -> int:
        return 2 * self.degree

    @property
    def unrolled(self) -> Unrolled:
        return Unrolled(self.degree, self.spans, ends="periodic")

    def idle(self, breaks: Array) -> Array:
        return jnp.arange(self.size)[:, None] >= spans_in_use(breaks).T

    def bspline_coefficients(self, unknowns: Array, breaks: Array) -> Array:
        return unknowns

    def unknowns(self, coefficients: Array) -> Array:
        return coefficients

    def unwrap(self, unknowns: Array, breaks: Array) -> Array:
        """Map `(..., size)` unknowns to the coefficients of the unrolled B-splines."""
        index = np.arange(self.bspline_count, dtype=np.int32)[(None,) * (breaks.ndim - 1)]
        return lookup(unknowns, alternating(jnp.asarray(index), spans_in_use(breaks)))

    def curve(self, coefficients: Array, breaks: Array) -> tuple[Array, Array]:
        return self.unrolled.knot_vector(breaks), self.unwrap(coefficients, breaks)

    def spline_coefficients(self, unknowns: Array, breaks: Array) -> Array:
        """Map them to coefficients on `knot_vector`, whose domain is exactly one period."""
        return refined_coefficients(
            *self.curve(unknowns, breaks), self.degree, self.knot_vector(breaks)
        )

    def local_values(self, breaks: Array, x: Array, derivative: int) -> tuple[Array, Array]:
        """The basis functions that act at each x, and their values: `(degree + 1, ..., m)`."""
        x = onto_domain(ends_of(breaks), Tails("periodic"), x)
        knot_vector = self.unrolled.knot_vector(breaks)
        columns, values = local_values(knot_vector, self.degree, x, derivative)
        return columns % spans_in_use(breaks)[None], values


class WrappedDesign:
    """The design of a `RaggedPeriodicSpace`, from one of its unrolled space."""

    def __init__(self, space: RaggedPeriodicSpace, breaks: Array, unrolled: Design) -> None:
        self.space, self.breaks, self.unrolled = space, breaks, unrolled

    @property
    def transpose(self) -> Array:
        """`B'`, where the unrolled design is dense."""
        return self._wrap(transpose_of(self.unrolled))

    def values(self, unknowns: Array) -> Array:
        return self.unrolled.values(self.space.unwrap(unknowns.T, self.breaks).T)

    def project(self, values: Array) -> Array:
        return self._wrap(self.unrolled.project(values))

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        gram, projected = self.unrolled.normal_equations(weights, values)
        return _wrap_band(gram, self.breaks), self._wrap(projected)

    def _wrap(self, vector: Array) -> Array:
        return _wrap_vector(vector, self.breaks)


class _WrappedSpans(SpanDesign):
    """The `polynomials` and `gathered` of a ragged space, from the spans of its unrolled one."""

    def __init__(self, space: RaggedPeriodicSpace, breaks: Array, x: Array) -> None:
        super().__init__(space.unrolled, breaks, x)
        self.ragged = space

    def local(self, unknowns: Array) -> Array:
        return super().local(self.ragged.unwrap(unknowns.T, self.breaks).T)

    def gathered(self, sums: Array) -> Array:
        return _wrap_vector(super().gathered(sums), self.breaks)


def span_design(space: Space, breaks: Array, x: Array) -> SpanDesign:
    """A `SpanDesign` of any space, for its values and projections."""
    return (
        _WrappedSpans(space, breaks, x)
        if isinstance(space, RaggedPeriodicSpace)
        else SpanDesign(space, breaks, x)
    )


@make_design.register
def _make_design(space: RaggedPeriodicSpace, breaks: Array, x: Array, series: int) -> Design:
    return WrappedDesign(space, breaks, make_design(space.unrolled, breaks, x, series))


@bridge_penalty.register
def _bridge_penalty(space: RaggedPeriodicSpace, breaks: Array) -> Array:
    stencil = bridge_stencil(space.unrolled, breaks, 0, space.size)
    columns = np.arange(space.size)[:, None] + np.arange(len(stencil))
    blocks = stencil[:, None] * stencil[None] * ~space.idle(breaks)[None, None]
    reach = len(stencil) - 1
    return _wrap_band(banded.add_up_band(blocks, columns, space.size + reach, reach), breaks)


@variance_at.register
def _variance_at(
    space: RaggedPeriodicSpace, tails: Tails, derivative: int, root: Array, breaks: Array, x: Array
) -> Array:
    known = ~jnp.isnan(x)
    columns, values = space.local_values(breaks, jnp.where(known, x, 0), derivative)
    unknown = alternating(columns, spans_in_use(breaks)[None])
    inverse = banded.inverse_band(factor_of(root))
    slots = _slots(unknown[:, None], unknown[None], inverse.shape[1])
    entries = lookup(inverse.reshape(-1, len(root)).T[None, None], slots)
    return jnp.where(known, (values[:, None] * entries * values[None]).sum(axis=(0, 1)), jnp.nan)


def _slots(row: Array, column: Array, stride: int) -> Array:
    """Where entries of a symmetric matrix lie in its flattened band."""
    return jnp.minimum(row, column) * stride + jnp.abs(row - column)


def _wrap_vector(vector: Array, breaks: Array) -> Array:
    rows = alternating(jnp.arange(len(vector))[:, None], spans_in_use(breaks).T)
    return _add_rows_at(vector, rows, breaks.shape[1] - 1)


def _wrap_band(band: Array, breaks: Array) -> Array:
    size, stride = breaks.shape[1] - 1, 2 * band.shape[1] - 1
    first, reach = jnp.indices((*band.shape[:2], 1), jnp.int32, sparse=True)[:2]
    row, column = (alternating(i, spans_in_use(breaks).T[None]) for i in (first, first + reach))
    # On a short cycle, an entry and its mirror image may both land on the diagonal.
    entries = jnp.where((row == column) & (reach > 0), 2, 1) * band
    entries, slots = (a.reshape(-1, a.shape[-1]) for a in (entries, _slots(row, column, stride)))
    return _add_rows_at(entries, slots, size * stride).reshape(size, stride, -1)


def _add_rows_at(values: Array, rows: Array, size: int) -> Array:
    total = jnp.zeros((size, values.shape[1]), values.dtype)
    if rows.shape[1] == 1:
        return total.at[rows[:, 0]].add(values, mode="promise_in_bounds")
    return total.at[rows, jnp.arange(values.shape[1])[None]].add(values, mode="promise_in_bounds")
