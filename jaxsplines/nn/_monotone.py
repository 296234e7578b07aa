"""Increasing splines, represented by the coefficients of their derivative, and their inverses."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import bisect, clamp, divide_or_zero, ends_of, pad_axis
from jaxsplines._bspline.evaluation import domain_of, evaluate
from jaxsplines._bspline.tails import Tails

_CONSTANT = Tails("taylor", 0)


class Monotone(NamedTuple):
    """Splines on clamped knot vectors. Arrays have as many leading axes, which broadcast.

    Slopes never come from differences of values, which on a narrow span round to zero.
    """

    knot_vector: Array
    level: Array
    """`(..., 1)`: the mean of the values at the two ends of the domain."""
    slopes: Array
    """`(..., size - 1)`: the positive B-spline coefficients of the derivative."""
    linear_tails: bool
    """Whether the tangents continue beyond the domain, rather than the values."""

    @property
    def degree(self) -> int:
        return self.knot_vector.shape[-1] - self.slopes.shape[-1] - 2

    @property
    def coefficients(self) -> Array:
        """The `(..., size)` B-spline coefficients of the curve itself."""
        knots, degree = self.knot_vector, self.degree
        steps = self.slopes * (knots[..., degree + 1 : -1] - knots[..., 1 : -degree - 1]) / degree
        rise = jnp.cumsum(pad_axis(steps, 1, 0, axis=-1), axis=-1)
        return self.level + (rise - rise[..., -1:] / 2)

    def __call__(self, x: Array, derivative: int = 0) -> Array:
        """Evaluate the curve or a derivative at `(..., m)` points."""
        if derivative:
            tails = _CONSTANT if self.linear_tails else _CONSTANT.integrated(-1)
            inner = self.knot_vector[..., 1:-1]
            return evaluate(inner, self.slopes, self.degree - 1, tails, x, derivative - 1)
        values = evaluate(self.knot_vector, self.coefficients, self.degree, _CONSTANT, x)
        if not self.linear_tails:
            return values
        domain = domain_of(self.knot_vector, self.degree)
        beyond = _excess(jnp.where(jnp.isnan(x), 0, x), domain)
        return values + beyond * self._tail_slope(beyond)

    def inverse(self, y: Array) -> Array:
        """Solve `self(x) = y` for `(..., m)` y. Derivatives come from that equation."""
        domain = domain_of(self.knot_vector, self.degree)
        coefficients = self.coefficients
        ends = ends_of(coefficients)
        missing = jnp.isnan(y)
        y = jnp.where(missing, 0, y)
        beyond, within = _excess(y, ends), clamp(y, ends[..., :1], ends[..., 1:])

        def residual(x: Array) -> Array:
            tails = Tails("polynomial")
            return evaluate(self.knot_vector, coefficients, self.degree, tails, x) - within

        def divide(linear: Callable[[Array], Array], change: Array) -> Array:
            return divide_or_zero(change, linear(jnp.ones_like(change)))

        lower, upper = domain[..., :1], domain[..., 1:]
        start = jnp.zeros_like(within) + lower
        x = lax.custom_root(residual, start, lambda f, left: _zero_of(f, left, upper), divide)
        if not self.linear_tails:
            return jnp.where(missing | (beyond != 0), jnp.nan, x)
        tail = jnp.where(beyond < 0, lower, upper) + beyond / self._tail_slope(beyond)
        return jnp.where(missing, jnp.nan, jnp.where(beyond != 0, tail, x))

    def _tail_slope(self, beyond: Array) -> Array:
        at_ends = self(domain_of(self.knot_vector, self.degree), 1)
        return jnp.where(beyond < 0, at_ends[..., :1], at_ends[..., 1:])


def _excess(values: Array, ends: Array) -> Array:
    return values - clamp(values, ends[..., :1], ends[..., 1:])


def _zero_of(increasing: Callable[[Array], Array], left: Array, upper: Array) -> Array:
    """Bisect until the bracket is narrower than the precision of its dtype."""
    steps = jnp.finfo(left.dtype).nmant + 3
    return bisect(lambda x: increasing(x) < 0, left, jnp.zeros_like(left) + upper, steps)
