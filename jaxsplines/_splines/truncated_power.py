"""The truncated power basis: easy to read, and too ill-conditioned to compute in."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.recursion import differentiate
from jaxsplines._bspline.space import Space
from jaxsplines._data.pytrees import pytree
from jaxsplines._splines.basis import Basis


@pytree
class TruncatedPowerBasis(Basis):
    """`1, x, ..., x**degree`, then `max(x - knot, 0)**degree` for each knot.

    It spans the same space as `BSplineBasis`. Fits are computed and evaluated through
    B-splines; only `coefficients` and the design matrix are in these terms, with x in the
    caller's units. Each repeat of a knot has the next lower power. No column is local.

    Args:
        knots: The count of interior knots, or their positions, `(..., K)`.
        degree: From 0 to 15.
        domain: `(lower, upper)` or an array `(..., 2)`. By default, the range of x.
        placement: Where a count of knots goes: at `"quantile"`s of x, or `"uniform"`ly.

    Example:
        >>> TruncatedPowerBasis([1], degree=2, domain=(0, 4))(3.0).tolist()
        [1.0, 3.0, 9.0, 4.0]
    """

    def __init__(
        self, knots: Any, degree: int = 3, *, domain: Any = None, placement: str = "quantile"
    ) -> None:
        super().__init__(knots, degree, domain, placement)

    @property
    def space(self) -> Space:
        return Space(self.degree, self.n_knots + 1)

    def _entries(self, x: Array, derivative: int, intercept: bool) -> tuple[Array, Array]:
        def monomial(base: Array, power: int) -> Array:
            return math.perm(power, derivative) * base ** max(power - derivative, 0)

        knots = self.breaks(x.dtype)[0][..., 1:-1]
        powers = self.degree - _repeats(knots)[0]
        knots, powers = (jnp.moveaxis(a, -1, 0)[..., None] for a in (knots, powers))
        past = x[None] - knots
        truncated = jnp.zeros_like(past)
        for power in range(self.degree + 1):
            truncated += jnp.where((past >= 0) & (powers == power), monomial(past, power), 0)
        absolute = jnp.broadcast_to(self.known_axis.absolute(x), past.shape[1:])
        plain = jnp.stack([monomial(absolute, power) for power in range(self.degree + 1)])
        values = jnp.concatenate([plain, truncated])
        return lax.broadcasted_iota(jnp.int32, values.shape, 0) - (not intercept), values

    def own_coefficients(self, coefficients: Array) -> Array:
        space, degree = self.space, self.degree

        def kernel(breaks: Array, origin: Array, coefficients: Array) -> Array:
            # scaled[r] holds the B-spline coefficients of the r-th derivative, over r!.
            knot_vector, scaled = space.knot_vector(breaks), [coefficients]
            for order in range(1, degree + 1):
                knot_vector, slopes = differentiate(knot_vector, scaled[-1], degree - order + 1)
                scaled.append(slopes / order)

            # At a knot of full multiplicity, a spline equals one of its coefficients.
            lower, knots, upper = breaks[:, :1], breaks[:, 1:-1], breaks[:, -1:]
            first = (knots <= lower).sum(axis=1, keepdims=True)
            zero = -(lower + lax.stop_gradient(origin).sum(axis=1, keepdims=True))
            taylor = [lookup(derivative, first) for derivative in scaled]
            plain = [
                sum(math.comb(j, k) * taylor[j] * zero ** (j - k) for j in range(k, degree + 1))
                for k in range(degree + 1)
            ]

            earlier, later = _repeats(knots)
            index = jnp.arange(knots.shape[1])[None]
            jumps = jnp.zeros_like(coefficients[:, degree + 1 :])
            for order, derivative in enumerate(scaled):
                jump = lookup(derivative, index + later + 1) - derivative[:, : index.size]
                jumps += jnp.where(earlier == degree - order, jump, 0)
            return jnp.concatenate(
                [*plain, jnp.where((knots > lower) & (knots < upper), jumps, 0)], axis=1
            )

        breaks, _ = self.breaks(coefficients.dtype)
        origin, rank = self.known_axis.origin, coefficients.ndim - 1
        return map_series(kernel, breaks, origin, coefficients, rank=rank, dtype=coefficients.dtype)


def _repeats(knots: Array) -> tuple[Array, Array]:
    """For each of the sorted knots, how many equal ones come before it, and after it."""
    equal = knots[..., :, None] == knots[..., None, :]
    return jnp.tril(equal, -1).sum(axis=-1), jnp.triu(equal, 1).sum(axis=-1)
