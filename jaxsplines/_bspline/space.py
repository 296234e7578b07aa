"""A spline space: B-splines on a knot vector, and a linear map to their coefficients.

The solver's *unknowns* are chosen so that every space has a banded Gram matrix. A natural
spline drops the outermost B-spline coefficients, which its end conditions determine. A
periodic one is numbered from both ends alternately, which turns a cycle into a band.
"""

import dataclasses
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, pad_axis
from jaxsplines._bspline.recursion import bezier_extraction, sliding_windows
from jaxsplines._linalg.banded import band_width

Index = TypeVar("Index", np.ndarray, Array)


@dataclasses.dataclass(frozen=True)
class Space:
    """The static description of a spline space.

    Its methods take the `breaks`, `(series, spans + 1)`: the knots between the domain's two ends.
    """

    degree: int
    spans: int
    multiplicity: int = 1
    """How often each knot stands in the knot vector."""
    ends: Literal["free", "natural", "periodic"] = "free"
    points_outside: bool = True
    """Whether data may lie beyond the domain."""
    linear_tails: bool = False
    """Whether the splines follow their tangents there, and not their end pieces."""

    @property
    def bspline_count(self) -> int:
        return self.degree + 1 + (self.spans - 1) * self.multiplicity

    @property
    def size(self) -> int:
        """The number of unknowns."""
        dropped = {"free": 0, "natural": 2, "periodic": self.degree}[self.ends]
        return self.bspline_count - dropped

    @property
    def unknown_of(self) -> np.ndarray:
        """For each B-spline, the unknown that holds its coefficient."""
        index = np.arange(self.bspline_count, dtype=np.int32)
        if self.ends == "natural":
            return np.clip(index - 1, 0, self.size - 1)
        if self.ends == "periodic":
            return alternating(index, self.size)
        return index

    @property
    def columns(self) -> np.ndarray:
        """The unknowns that act on each span, `(spans, degree + 1)`."""
        first = self.multiplicity * np.arange(self.spans)
        return self.unknown_of[first[:, None] + np.arange(self.degree + 1)]

    @property
    def width(self) -> int:
        """The number of off-diagonals of the Gram matrix."""
        return band_width(self.columns)

    def knot_vector(self, breaks: Array) -> Array:
        """Pad `(..., spans + 1)` breaks to a knot vector."""
        if self.ends == "periodic":
            index = np.arange(-self.degree, self.spans + self.degree + 1)
            inside = (index >= 0) & (index <= self.spans)
            wraps = np.where(inside, 0, index // self.spans)
            period = breaks[..., -1:] - breaks[..., :1]
            shifts = np.broadcast_to(wraps, (*period.shape[:-1], len(index)))
            return breaks[..., index - wraps * self.spans] + period * shifts.astype(breaks.dtype)
        repeats = [self.degree + 1, *[self.multiplicity] * (self.spans - 1), self.degree + 1]
        return breaks[..., np.repeat(np.arange(self.spans + 1), repeats)]

    def idle(self, breaks: Array) -> Array:
        """Mark the unknowns, `(size, series)`, that have no support because knots lie on an end.

        Parking knots on the right end is how series with fewer knots share one shape.
        """
        knots, index = breaks[:, 1:-1], jnp.arange(self.size)[:, None]
        per_knot = 0 if self.ends == "periodic" else self.multiplicity
        leading = per_knot * (knots == breaks[:, :1]).sum(axis=1)
        trailing = per_knot * (knots == breaks[:, -1:]).sum(axis=1)
        return (index < leading[None]) | (index >= self.size - trailing[None])

    def curve(self, coefficients: Array, breaks: Array) -> tuple[Array, Array]:
        """Return the knot vector and B-spline coefficients of a fit's `(..., k)` coefficients."""
        return self.knot_vector(breaks), coefficients

    def polygon_gaps(self, breaks: Array) -> Array:
        """Return `degree` times the gaps between control points, `(bspline_count - 1, series)`."""
        knots = self.knot_vector(breaks).T
        return knots[self.degree + 1 : -1] - knots[1 : -self.degree - 1]

    def windows(self, breaks: Array) -> Array:
        """Gather the knots around each span, `(2 * degree, spans, series)`."""
        knot_vector = self.knot_vector(breaks).T
        return sliding_windows(knot_vector[1:], 2 * self.degree, self.spans, self.multiplicity)

    def extraction(self, breaks: Array) -> Array:
        """Compute the matrices that map each span's unknowns to its Bernstein coefficients.

        Returns:
            `(degree + 1, degree + 1, spans, series)`: unknown by power.
        """
        window = self.windows(breaks)
        return self._extraction(window, window)

    def extraction_slopes(self, breaks: Array) -> Array:
        """Differentiate `extraction` in each knot of `windows`, with the Bernstein terms fixed."""
        window = self.windows(breaks)

        def along(direction: Array) -> Array:
            direction = jnp.broadcast_to(direction[:, None, None], window.shape)
            return jax.jvp(lambda moved: self._extraction(moved, window), [window], [direction])[1]

        return jax.vmap(along)(jnp.eye(len(window), dtype=window.dtype))

    def _extraction(self, window: Array, frame: Array) -> Array:
        rows = bezier_extraction(window, frame)
        if self.ends != "natural":
            return rows
        at_left, at_right, ratio = _natural_ends(window)
        first = jnp.where(at_left[None], rows[0], 0)
        last = jnp.where(at_right[None], rows[3], 0)
        moved = ratio[None] * (first - last)
        return rows + jnp.stack([-first, first + moved, last - moved, -last])

    def bspline_coefficients(self, unknowns: Array, breaks: Array) -> Array:
        """Map `(size, series)` unknowns to `(bspline_count, series)` coefficients."""
        coefficients = unknowns[self.unknown_of]
        if self.ends != "natural":
            return coefficients
        local = sliding_windows(coefficients, 4, self.spans)[:, None]
        change = (self.with_end_conditions(local, breaks) - local)[:, 0]
        return coefficients + pad_axis(change[0], 0, 3) + pad_axis(change[3], 3, 0)

    def with_end_conditions(self, local: Array, breaks: Array) -> Array:
        """Map each span's unknowns, `(degree + 1, k, spans, series)`, to its coefficients."""
        if self.ends != "natural":
            return local
        ends = _natural_ends(self.windows(breaks))
        at_left, at_right, ratio = (array[None] for array in ends)
        first, second, third, last = local
        first = jnp.where(at_left, second + ratio * (second - third), first)
        last = jnp.where(at_right, third + ratio * (third - second), last)
        return jnp.stack(jnp.broadcast_arrays(first, second, third, last))

    def unknowns(self, coefficients: Array) -> Array:
        """Map `(bspline_count, series)` coefficients to `(size, series)` unknowns."""
        if self.ends == "natural":
            return coefficients[1:-1]
        return coefficients[np.argsort(self.unknown_of[: self.size])]

    def centred(self, coefficients: Array) -> tuple[Array, Array]:
        """Split `(series, bspline_count)` coefficients into their mean and centred unknowns."""
        level = lax.stop_gradient(coefficients.mean(axis=1))
        return level, self.unknowns(coefficients.T - level[None])


def alternating(index: Index, length: Index | int) -> Index:
    """Number a cycle from both ends in turn, which keeps neighbours within two of each other."""
    index = index % length
    return 2 * index + (2 * index >= length) * (2 * length - 4 * index - 1)


def _natural_ends(window: Array) -> tuple[Array, Array, Array]:
    """Find the cubic spans that touch the left and right ends, and the ratio that zeroes f''.

    On such a span, `outer = inner + ratio * (inner - next)`. It need not be the first or
    last span, because knots on an end of the domain leave empty spans behind them.
    """
    width = window[3] - window[2]
    at_left = (window[2] == window[2, :1]) & (width > 0)
    at_right = (window[3] == window[3, -1:]) & (width > 0)
    return at_left, at_right, divide_or_zero(width, window[4] - window[1])
