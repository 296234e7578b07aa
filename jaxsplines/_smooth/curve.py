"""The exact smoothing spline's curve, as its value and two derivatives at each point.

With knots this close, differences of B-spline coefficients are mostly rounding. The filter gives
these terms directly.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, lookup, pad_axis
from jaxsplines._bspline.spans import find_span


class Curve(NamedTuple):
    """A natural cubic spline, by its Taylor terms at sorted points that may be tied."""

    x: Array
    spacing: Array
    """`(series,)`: the unit of x in which the derivatives are stated."""
    values: Array
    slopes: Array
    curvatures: Array

    def at(self, x: Array, derivative: int) -> Array:
        """A derivative at `(series, m)` points that are not NaN."""
        span, terms = self._terms(x, derivative)
        here = [lookup(a, span) for a in (self.values, self.slopes, self.curvatures)]
        change = lookup(self.curvatures, jnp.minimum(span + 1, self.x.shape[1] - 1)) - here[2]
        return add_rows(map(jnp.multiply, terms, [*here, change]))

    def variance_at(self, covariances: Array, x: Array, derivative: int) -> Array:
        """Return the variance of a derivative at x, from `ExactSmoother.covariances`."""
        span, terms = self._terms(x, derivative)
        pairs = zip(*np.triu_indices(4), jnp.unstack(covariances, axis=1), strict=True)
        products = (
            (1 + int(i != j)) * terms[i] * terms[j] * lookup(entry, span) for i, j, entry in pairs
        )
        return add_rows(products)

    def bspline_coefficients(self, firsts: Array) -> Array:
        """On the distinct x: each is the blossom at a knot and its two neighbours."""
        gaps = jnp.diff(lookup(self.x, firsts)) / self.spacing[:, None]
        before, after = pad_axis(gaps, 1, 0, axis=1), pad_axis(gaps, 0, 1, axis=1)
        value, slope, curvature = (lookup(a, firsts) for a in self[2:])
        inner = value + slope * (after - before) / 3 - curvature * before * after / 6
        return jnp.concatenate([self.values[:, :1], inner, self.values[:, -1:]], axis=1)

    def _terms(self, x: Array, derivative: int) -> tuple[Array, list[Array]]:
        """Each x's span, and what multiplies f, f', f'' at its start and the change in f''."""
        last, spacing = self.x.shape[1] - 1, self.spacing[:, None]
        span = find_span(self.x, x)
        inside = (x >= self.x[:, :1]) & (x <= self.x[:, -1:])
        if derivative < 3:
            span = jnp.where(x >= self.x[:, -1:], last, span)
        start = lookup(self.x, span)
        gap = (lookup(self.x, jnp.minimum(span + 1, last)) - start) / spacing
        u = (x - start) / spacing
        bent, rate = jnp.where(inside & (gap > 0), u, 0), divide_or_zero(inside, gap)
        powers = [jnp.ones_like(u), u, bent**2 / 2, bent**3 / 6]
        bent_powers = [(inside & (gap > 0)).astype(u.dtype), bent, *powers[2:]]
        terms = [
            (powers if k < 2 else bent_powers)[k - derivative] if k >= derivative else 0 * u
            for k in range(4)
        ]
        terms[3] *= rate
        return span, [term / spacing**derivative for term in terms]
