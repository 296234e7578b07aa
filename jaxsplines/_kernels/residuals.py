"""Sums over a fit's points, for its statistics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._kernels.arithmetic import divide_or_zero
from jaxsplines._kernels.design import make_design
from jaxsplines._kernels.screening import Points
from jaxsplines._kernels.space import Space


class Sums(NamedTuple):
    """Over the present points of each series; zero where it failed."""

    residual_squares: Array
    total_squares: Array
    """About the weighted mean."""
    log_weights: Array


def sum_over_points(
    space: Space, points: Points, breaks: Array, coefficients: Array, failed: Array
) -> Sums:
    """Sum the residuals themselves, since `y'y - c'B'y` cancels for a close fit."""
    level = lax.stop_gradient(coefficients.mean(axis=1))
    x, y, weights = points.made_safe(level, failed, breaks)
    design = make_design(space, breaks, x, len(level))
    return sums_of(y, y - design.values(space.unknowns(coefficients.T - level[None])), weights)


def sums_of(y: Array, residuals: Array, weights: Array) -> Sums:
    """For finite `(series, n)` arrays, with no weight on absent points."""
    mean = divide_or_zero((weights * y).sum(axis=1), weights.sum(axis=1))
    return Sums(
        (weights * residuals**2).sum(axis=1),
        (weights * (y - mean[:, None]) ** 2).sum(axis=1),
        jnp.log(jnp.where(weights > 0, weights, 1)).sum(axis=1),
    )
