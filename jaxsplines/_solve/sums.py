"""The sums over a fit's points from which its scalar statistics follow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._solve.families import Family

_MODERATE_SIZE = 2.0**30
_LEAST_CURVATURE = 1e-100


class Sums(NamedTuple):
    """Weighted sums over the present points of each series; zero where it failed.

    The first four are in the square of `unit`, so that float32 can hold them whatever y's size.
    """

    residual_squares: Array
    total_squares: Array
    """About the weighted mean."""
    deviance: Array
    pearson: Array
    log_constant: Array
    """As `Family.log_constant` gives it."""
    unit: Array
    """A power of two."""

    @property
    def rss(self) -> Array:
        return self.residual_squares * self.unit * self.unit


def sums_of(family: Family, y: Array, weights: Array, link: Array) -> Sums:
    """Sum finite `(series, n)` arrays, in which absent points have no weight.

    The residuals themselves are summed, since `y'y - c'B'y` cancels for a close fit.
    """
    mean = divide_or_zero((weights * y).sum(axis=1), weights.sum(axis=1))
    total = (weights * (y - mean[:, None]) ** 2).sum(axis=1)
    squares = deviance = pearson = (weights * (y - family.mean(link)) ** 2).sum(axis=1)
    unit = unit_of(jnp.sqrt(lax.stop_gradient(total)))
    if not family.is_quadratic:
        _, residual, curvature = family.expand(y, link)
        deviance = jnp.maximum((weights * family.deviances(y, link)).sum(axis=1), 0)
        pearson = (weights * residual**2 / jnp.maximum(curvature, _LEAST_CURVATURE)).sum(axis=1)
    scaled = (part / unit**2 for part in (squares, total, deviance, pearson))
    return Sums(*scaled, family.log_constant(y, weights).sum(axis=1), unit)  # type: ignore[call-arg]


def unit_of(size: Array) -> Array:
    """1, or if squares of this size would near the ends of float32's range, a power of two."""
    size = lax.stop_gradient(size)
    moderate = (size == 0) | ((size > 1 / _MODERATE_SIZE) & (size < _MODERATE_SIZE))
    # Not `frexp`, whose exponent loses its sharding under `vmap` in JAX 0.12.
    power = lax.reduce_precision(jnp.clip(size, 2.0**-120, 2.0**120), 8, mantissa_bits=0)
    return jnp.where(moderate | ~jnp.isfinite(size), 1, power)
