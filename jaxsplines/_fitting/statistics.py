"""The formulas behind a fit's statistics.

They take plain arrays, so that one compilation serves fits of every kind. NaN marks what
is undefined, and is kept out of the arithmetic so that other series' gradients stay finite.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._inputs.arrays import with_rank
from jaxsplines._kernels.arithmetic import divide_or_zero, safe_sqrt
from jaxsplines._kernels.residuals import Sums
from jaxsplines._kernels.screening import Points

# `1 - leverage` counts as zero below this multiple of the root of its rounding.
_LEAST_SLACK = 0.1


class Statistics(NamedTuple):
    """One value a series, as `Fit` documents them."""

    rss: Array
    sigma: Array
    gcv: Array
    aic: Array
    bic: Array
    r_squared: Array


@jax.jit
def gaussian_statistics(sums: Sums, n_points: Array, edf: Array) -> Statistics:
    """The statistics of series with Gaussian errors; `edf` is NaN for those that failed."""
    rss, total, log_weights = sums
    failed = jnp.isnan(edf)
    n, edf = jnp.where(failed, 1, n_points).astype(rss.dtype), jnp.where(failed, 0, edf)
    saturated = edf >= n
    freedom = jnp.where(saturated, 1, n - edf)
    misfit = n * (jnp.log(2 * math.pi * jnp.where(rss > 0, rss, 1) / n) + 1) - log_weights
    misfit = jnp.where(rss > 0, misfit, -jnp.inf)
    statistics = Statistics(
        rss=rss,
        sigma=jnp.where(saturated, jnp.nan, safe_sqrt(rss / freedom)),
        gcv=jnp.where(saturated, jnp.nan, n * rss / freedom**2),
        aic=misfit + 2 * (edf + 1),
        bic=misfit + jnp.log(n) * (edf + 1),
        r_squared=1 - divide_or_zero(rss, total),
    )
    return jax.tree.map(lambda value: jnp.where(failed, jnp.nan, value), statistics)


@jax.jit
def difference(y: Array, fitted: Array) -> Array:
    """The residuals."""
    return jnp.where(jnp.isnan(y), jnp.nan, y - fitted)


@jax.jit
def leave_one_out_error(points: Points, residuals: Array, leverage: Array) -> Array:
    """`mean(w * (r / (1 - leverage))**2)`; `leverage` is NaN for series that failed."""
    counted = points.present & ~jnp.isnan(leverage)
    slack = jnp.where(counted, 1 - leverage, 1)
    alone = slack < _LEAST_SLACK * math.sqrt(jnp.finfo(slack.dtype).eps)
    errors = jnp.where(counted, residuals, 0) / jnp.where(alone, 1, slack)
    total = (jnp.where(counted, points.weights, 0) * errors**2).sum(axis=-1)
    count = counted.sum(axis=-1).astype(total.dtype)
    mean = jnp.where(count > 0, divide_or_zero(total, count), jnp.nan)
    return jnp.where(alone.any(axis=-1), jnp.inf, mean)


@functools.partial(jax.jit, static_argnames="added")
def standard_errors(sigma: Array, variance: Array, *, added: float = 0.0) -> Array:
    """`sigma * sqrt(variance + added)`, for `(..., m)` variances in units of sigma**2."""
    sigma = with_rank(sigma[..., None], variance.ndim - 1)
    undefined = jnp.isnan(sigma) | jnp.isnan(variance)
    root = safe_sqrt(jnp.where(undefined, 0, variance + added))
    return jnp.where(undefined, jnp.nan, jnp.where(undefined, 0, sigma) * root)


@jax.jit
def band(centre: Array, errors: Array, factor: Array) -> tuple[Array, Array]:
    """`centre` less and plus each series' `factor` times its `(..., m)` standard errors."""
    undefined = jnp.isnan(errors)
    margin = with_rank(factor[..., None], errors.ndim - 1) * jnp.where(undefined, 0, errors)
    return jnp.where(undefined, jnp.nan, centre - margin), jnp.where(
        undefined, jnp.nan, centre + margin
    )
