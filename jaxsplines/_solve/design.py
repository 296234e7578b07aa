"""Products with the design matrix B of a tile of series, whose rows are a basis at the points.

Points are `(series, n)`, as they arrive. Unknowns are `(size, series)`, and a spline's Gram matrix
is a band, as the solver wants them. Each may have one series that all share.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, einsum, lookup_rows, pad_axis
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.long_series import sum_over_segments
from jaxsplines._backend.tuning import size_to_tune_for
from jaxsplines._bspline.space import Space
from jaxsplines._bspline.spans import find_span
from jaxsplines._linalg.banded import add_up_band, add_up_vector

# How many float64 numbers fill a vector register.
_LANES = 4
# Beyond these, matrix products with a dense B cost more than scattering the points.
_MOST_DENSE_COLUMNS = 1024
_MOST_DENSE_ELEMENTS = 2**24
_FEWEST_DENSE_SERIES = 8


class Design(Protocol):
    """All that the solver asks of B."""

    def values(self, unknowns: Array) -> Array:
        """`B c`: the curve at the points."""

    def project(self, values: Array) -> Array:
        """`B' v`."""

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        """`B'WB` and `B' v`, in one pass over the points."""


def leverages(design: Design, trace: Callable[[Array], Array], weights: Array) -> Array:
    """The diagonal of the hat matrix, `w b' A^-1 b`, given the function `trace(A^-1 gram)`.

    The Gram matrix is the sum of `w b b'`, so `b' A^-1 b` is the slope of that trace in w.
    """

    def total(weights: Array) -> Array:
        return trace(design.normal_equations(weights, jnp.zeros_like(weights))[0]).sum()

    return weights * jax.grad(total)(weights)


def leave_one_out_factors(leverage: Array) -> tuple[Array, Array]:
    """By how much each residual grows if its point is left out of the fit: `1 / (1 - leverage)`.

    Also returns a mask of the points that alone determine their fit, for which the factor is 1.
    """
    # A leverage comes from an inverse, and so has about half of its dtype's digits.
    alone = 1 - leverage < 0.1 * math.sqrt(jnp.finfo(leverage.dtype).eps)
    return 1 / jnp.where(alone, 1, 1 - leverage), alone


class SpanDesign:
    """B for series that each have their own points or knots. It is never formed.

    On a span every B-spline is a nonnegative mix of the Bernstein terms
    `u**j * (1 - u)**(degree - j)`, and a product of two terms depends only on the sum of
    their powers. So `2 * degree + 1` sums per span determine B'WB, with no cancellation.
    """

    def __init__(self, space: Space, breaks: Array, x: Array) -> None:
        self.space, self.breaks = space, breaks
        self.extraction = space.extraction(breaks)
        if space.ends == "periodic":
            start = breaks[:, :1]
            x = start + jnp.mod(x - start, breaks[:, -1:] - start)
        self.span = materialise(find_span(breaks, x))
        left, right = self.at_points(jnp.stack([breaks[:, :-1], breaks[:, 1:]]))
        self.u = (x - left) / (right - left)
        self.linear_tails = space.linear_tails and space.points_outside

    def at_points(self, tables: Array) -> list[Array]:
        """Each point's entry in each of `(k, series, spans)` tables."""
        slots = self._slots(self.span, tables.shape[1])
        return [lookup_rows(table, slots) for table in materialise(tables.reshape(len(tables), -1))]

    def by_span(self, values: Array) -> Array:
        """Sum `(series, n, ...)` values to `(series, spans, ...)`."""
        return self._scatter(self.span, values)

    def terms(self) -> list[Array]:
        """The Bernstein terms at the points."""
        return [self._term(self.u, np.asarray(j)) for j in range(self.space.degree + 1)]

    def local_values(self) -> list[Array]:
        """The `degree + 1` functions that act at each point, each `(series, n)`."""
        terms = self.terms()
        return [
            add_rows(map(jnp.multiply, self.at_points(row.mT), terms)) for row in self.extraction
        ]

    def local(self, unknowns: Array) -> Array:
        """`(degree + 1, spans, series)`: the unknowns that act on each span."""
        return unknowns[self.space.columns.T]

    def polynomials(self, unknowns: Array) -> Array:
        """`(degree + 1, spans, series)`: what multiplies each span's terms in `B c`."""
        return times(self.extraction.swapaxes(0, 1), self.local(unknowns))

    def gathered(self, sums: Array) -> Array:
        """The transpose of `polynomials`: `B' v`, from each span's sums of v times a term."""
        return add_up_vector(times(self.extraction, sums), self.space.columns, self.space.size)

    def values(self, unknowns: Array) -> Array:
        tables = self.at_points(self.polynomials(unknowns).mT)
        return add_rows(map(jnp.multiply, tables, self.terms()))

    def project(self, values: Array) -> Array:
        return self.gathered(jnp.stack([self.by_span(values * term).T for term in self.terms()]))

    def moments(self, weights: Array, values: Array) -> tuple[Array, Array]:
        """Each span's sums of `weights` times two terms, and of `values` times one.

        Returns:
            `(degree + 1, degree + 1, spans, series)` and `(degree + 1, spans, series)`.
        """
        if not self.linear_tails:
            return self._moments(weights, values)
        # Points beyond the domain take more sums, which most tiles are spared.
        inside = copy.copy(self)
        inside.linear_tails = False
        outside = ((self.u < 0) | (self.u > 1)).any()
        return lax.cond(outside, self._moments, inside._moments, weights, values)

    def _moments(self, weights: Array, values: Array) -> tuple[Array, Array]:
        degree = self.space.degree
        powers = range(degree + 1)

        def canonical(i: int, j: int) -> tuple[int, int]:
            if self.linear_tails:
                return min(i, j), max(i, j)
            return (i + j, 0) if i + j <= degree else (i + j - degree, degree)

        pairs = sorted({canonical(i, j) for i in powers for j in powers})
        sums = self._sums(pairs, weights, values)
        lane = np.array([[pairs.index(canonical(i, j)) for j in powers] for i in powers])
        return sums[lane], sums[len(pairs) : len(pairs) + len(powers)]

    def blocks(self, products: Array) -> Array:
        """Each span's part of `B'WB`, from the first of the `moments` and shaped like it."""
        return mix(self.extraction, mix(self.extraction, products).swapaxes(0, 1))

    def gram(self, products: Array) -> Array:
        """`B'WB`, from the first of the `moments`."""
        space = self.space
        return add_up_band(self.blocks(products), space.columns, space.size, space.width)

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        products, loads = self.moments(weights, values)
        return self.gram(products), self.gathered(loads)

    def _slots(self, span: Array, series: int) -> Array:
        """Spans numbered through the tile, as XLA's fastest gathers and scatters want."""
        return span + self.space.spans * jnp.arange(series, dtype=span.dtype)[:, None]

    def _scatter(self, span: Array, values: Array) -> Array:
        series, _, *lanes = values.shape
        sums = jax.ops.segment_sum(
            values.reshape(-1, *lanes),
            self._slots(span, series).ravel(),
            series * self.space.spans,
            mode="promise_in_bounds",
        )
        return sums.reshape(series, -1, *lanes)

    def _term(self, u: Array, power: np.ndarray) -> Array:
        """The Bernstein term of each `power`."""
        degree = self.space.degree
        power = power.reshape((1,) * (u.ndim - power.ndim) + power.shape)
        term = jnp.ones_like(u)
        for level in range(degree):
            # u or 1 - u, as one fused multiply-add, which is faster than a choice.
            rising = level < power
            term *= (2.0 * rising - 1) * u + (1.0 - rising)
        if self.linear_tails:
            for outside, distance, index in ((u < 0, u, power), (u > 1, 1 - u, degree - power)):
                slope = (index == 1) - degree * (index == 0).astype(u.dtype)
                term = jnp.where(outside, (index == 0) + distance * slope, term)
        return term

    def _sums(self, pairs: list[tuple[int, int]], weights: Array, values: Array) -> Array:
        """Sum `weights` times each pair of terms, then `values` times each term, by span.

        Returns:
            `(sums, spans, series)`.
        """
        if len(self.span) == 1 and suits_shared_design(self.space, self.u.shape[1], len(values)):
            return self._sums_on_grid(pairs, weights, values)
        lanes = pairs + [(power, -1) for power in range(self.space.degree + 1)]
        # XLA vectorises across the lanes only if they fill whole registers.
        first, second = np.array(lanes + lanes[-1:] * (-len(lanes) % _LANES)).T

        def segment_sums(span: Array, u: Array, weights: Array, values: Array) -> Array:
            u, weights, values = (a[..., None] for a in (u, weights, values))
            scale = values
            for power in np.unique(second[second >= 0]):
                scale = jnp.where(
                    second[None, None] == power, weights * self._term(u, power), scale
                )
            return self._scatter(span, scale * self._term(u, first))

        return sum_over_segments(segment_sums, self.span, self.u, weights, values).T

    def _sums_on_grid(self, pairs: list[tuple[int, int]], weights: Array, values: Array) -> Array:
        """`_sums` as matrix products, for series that share their points and knots."""
        terms, (first, second) = jnp.stack(self.terms()), np.array(pairs).T
        within = (self.span == jnp.arange(self.space.spans)[:, None])[None]
        tables = materialise(
            [jnp.where(within, a, 0) for a in (terms[first] * terms[second], terms)]
        )
        arrays = jnp.broadcast_arrays(weights, values)
        return jnp.concatenate([*map(functools.partial(einsum, "kpn,sn->kps"), tables, arrays)])


class SharedDesign:
    """B for series on one grid with the same knots: a small dense matrix serves them all."""

    def __init__(self, space: Space, breaks: Array, x: Array) -> None:
        self.space = space
        design = SpanDesign(space, breaks, x)
        columns = jnp.asarray(space.columns.T)[:, design.span[0]]
        local, columns = materialise((jnp.concatenate(design.local_values()), columns))
        hits = columns[:, None] == np.arange(space.size, dtype=np.int32)[None, :, None]
        self.transpose = materialise(add_rows(jnp.where(hits, local[:, None], 0)))

    def values(self, unknowns: Array) -> Array:
        return einsum("ps,pn->sn", unknowns, self.transpose)

    def project(self, values: Array) -> Array:
        return einsum("sn,pn->sp", materialise(values), self.transpose).T

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        size, width = self.space.size, self.space.width
        padded = pad_axis(self.transpose, 0, width)
        products = padded[np.arange(size)[:, None] + np.arange(width + 1)]
        products *= self.transpose[:, None]
        return einsum("pkn,sn->pks", products, weights), self.project(values)


def transpose_of(design: Design) -> Array:
    """The `(size, n)` matrix `B'` of a design for which `suits_shared_design` holds."""
    return design.transpose  # type: ignore[attr-defined]


def suits_shared_design(space: Space, points: int, series: int) -> bool:
    """Whether series that share their points and knots should use `SharedDesign`."""
    columns = space.size * (space.width + 1)
    return (
        size_to_tune_for(series) >= _FEWEST_DENSE_SERIES
        and columns <= _MOST_DENSE_COLUMNS
        and columns * points <= _MOST_DENSE_ELEMENTS
    )


def tile_footprint(space: Space, points: int, shared: bool) -> int:
    """What one series counts towards the size of a tile."""
    dense = shared and suits_shared_design(space, points, _FEWEST_DENSE_SERIES)
    # A tile forms a dense design anew, so long series still come many at a time.
    length = min(points // 2, max(points // 8, 256)) if dense else points
    return max(length, space.size * (space.width + 1) // 2)


@functools.singledispatch
def make_design(space: Space, breaks: Array, x: Array, series: int) -> Design:
    """The faster design for a tile of `series`. All x must be finite."""
    shared = len(x) == len(breaks) == 1 and suits_shared_design(space, x.shape[1], series)
    return (SharedDesign if shared else SpanDesign)(space, breaks, x)


@jax.jit
def mix(matrix: Array, other: Array) -> Array:
    """A matrix product over the first two axes, elementwise over the rest."""
    return add_rows(matrix[:, j, None] * other[None, j] for j in range(len(other)))


@jax.jit
def times(matrix: Array, vector: Array) -> Array:
    """`mix` for a vector."""
    return mix(matrix, vector[:, None])[:, 0]
