"""Continue a spline beyond its domain, in a way that derivatives and integrals respect.

A `taylor` tail is the Taylor polynomial at the nearer end: of degree 0 for a constant tail and 1
for a linear one. The integral of a periodic spline drifts from period to period, so a `periodic`
tail adds a polynomial, built from Bernoulli's, to the repeated pieces.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import clamp


class Tails(NamedTuple):
    """An extrapolation rule. The family is closed under differentiation and integration."""

    kind: Literal["polynomial", "taylor", "periodic", "nan"]
    order: int = -1
    """For `taylor`, the degree of the tails; for `periodic`, the degree of the polynomial
    `f(x + period) - f(x)`. The zero polynomial has degree -1."""

    def integrated(self, times: int) -> "Tails":
        """Return the rule for an antiderivative, or for a derivative if `times` is negative."""
        if self.kind in ("polynomial", "nan"):
            return self
        return self._replace(order=max(self.order + times, -1))


def extrapolate(
    inside: Callable[[Array, int], Array],
    at_ends: Callable[[int], Array],
    domain: Array,
    tails: Tails,
    x: Array,
    derivative: int,
) -> Array:
    """Evaluate on the whole line. A NaN in x gives NaN, and leaves gradients finite.

    Args:
        inside: Maps `(..., m)` points and an order to that derivative of the pieces.
        at_ends: Maps an order to that derivative at the ends of the domain, `(..., 2)`.
        domain: `(..., 2)`.
        tails: The rule beyond the domain.
        x: `(..., m)`.
        derivative: The order wanted.
    """
    lower, upper = domain[..., :1], domain[..., 1:]
    undefined = jnp.isnan(x)
    if tails.kind == "nan":
        undefined |= (x < lower) | (x > upper)
    # A constant in place of NaN keeps a shared x shared.
    x = jnp.where(undefined, 0, x)
    nearest = onto_domain(domain, tails, x)
    values = inside(nearest, derivative)
    orders = range(derivative, tails.order + 1)

    if tails.kind == "taylor":
        beyond = jnp.zeros_like(values)
        for order in reversed(orders):
            # A tail that is zero stays so at infinity.
            distance = jnp.where((beyond == 0) & jnp.isinf(x), 0, x - nearest)
            ends = at_ends(order)
            term = jnp.where(x < lower, ends[..., :1], ends[..., 1:])
            beyond = term + beyond * distance / (order - derivative + 1)
        values = jnp.where((x < lower) | (x > upper), beyond, values)
    elif tails.kind == "periodic":
        period = upper - lower
        for order in orders:
            ends = at_ends(order)
            power = order - derivative
            here, there = (_summed_power(power, (a - lower) / period) for a in (x, nearest))
            values += (ends[..., 1:] - ends[..., :1]) * period**power * (here - there)
    return jnp.where(undefined, jnp.nan, values)


def onto_domain(domain: Array, tails: Tails, x: Array) -> Array:
    """Map x to the point at which the pieces are evaluated: wrapped, clamped or unchanged."""
    lower, upper = domain[..., :1], domain[..., 1:]
    if tails.kind == "polynomial":
        return x
    if tails.kind == "periodic":
        wrapped = lower + jnp.mod(x - lower, upper - lower)
        return jnp.where((x < lower) | (x >= upper), wrapped, x)
    return clamp(x, lower, upper)


def _summed_power(power: int, t: Array) -> Array:
    """Evaluate the polynomial p with `p(0) = 0` and `p(t + 1) - p(t) = t**power / power!`."""
    degrees = np.arange(power + 1)
    growth = np.array([[math.comb(j + 1, i) * (i <= j) for j in degrees] for i in degrees])
    coefficients = np.linalg.solve(growth, degrees == power) / math.factorial(power)
    return t * jnp.polyval(coefficients[::-1].astype(t.dtype), t)
