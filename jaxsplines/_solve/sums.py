"""Sums over a fit's points, for its statistics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._solve.design import make_design

_MODERATE_SIZE = 2.0**30


class Sums(NamedTuple):
    """Over the present points of each series; zero where it failed."""

    residual_squares: Array
    total_squares: Array
    """About the weighted mean."""
    log_weights: Array
    unit: Array
    """A power of two, in whose square the sums of squares are given."""

    @property
    def rss(self) -> Array:
        return self.residual_squares * self.unit * self.unit


def sum_over_points(
    space: Space, points: Points, breaks: Array, coefficients: Array, failed: Array
) -> Sums:
    """Sum the residuals themselves, since `y'y - c'B'y` cancels for a close fit."""
    level, unknowns = space.centred(coefficients)
    x, y, weights = points.made_safe(level, failed, breaks)
    design = make_design(space, breaks, x, len(level))
    return sums_of(y, y - design.values(unknowns), weights)


def sums_of(y: Array, residuals: Array, weights: Array) -> Sums:
    """For finite `(series, n)` arrays, with no weight on absent points."""
    mean = divide_or_zero((weights * y).sum(axis=1), weights.sum(axis=1))
    total = (weights * (y - mean[:, None]) ** 2).sum(axis=1)
    unit = unit_of(jnp.sqrt(lax.stop_gradient(total)))
    return Sums(
        (weights * residuals**2).sum(axis=1) / unit**2,
        total / unit**2,
        jnp.log(jnp.where(weights > 0, weights, 1)).sum(axis=1),
        unit,
    )


def unit_of(size: Array) -> Array:
    """1, or if squares of this size would near the ends of float32's range, a power of two."""
    size = lax.stop_gradient(size)
    moderate = (size == 0) | ((size > 1 / _MODERATE_SIZE) & (size < _MODERATE_SIZE))
    # Not `frexp`, whose exponent loses its sharding under `vmap` in JAX 0.12.
    power = lax.reduce_precision(jnp.clip(size, 2.0**-120, 2.0**120), 8, mantissa_bits=0)
    return jnp.where(moderate | ~jnp.isfinite(size), 1, power)
