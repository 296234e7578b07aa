"""The formulas behind a fit's statistics.

They take plain arrays, so that one compilation serves fits of every kind. NaN marks what
is undefined, and is kept out of the arithmetic so that other series' gradients stay finite.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, safe_sqrt
from jaxsplines._data.arrays import with_rank
from jaxsplines._data.points import Points
from jaxsplines._data.status import Status, has
from jaxsplines._solve.families import LikelihoodSums
from jaxsplines._solve.sums import Sums

# `1 - leverage` counts as zero below this multiple of the root of its rounding.
_LEAST_SLACK = 0.1
# The bridge over a gap takes up to this much from a leverage of 1.
_BRIDGE_SHARE = 2e-4


class Statistics(NamedTuple):
    """One value a series, as `Fit` documents them."""

    rss: Array
    sigma: Array
    gcv: Array
    aic: Array
    bic: Array
    r_squared: Array
    deviance: Array
    dispersion: Array


def statistics_of(sums: Sums | LikelihoodSums, n_points: Array, edf: Array) -> Statistics:
    """The statistics of either kind of sums."""
    formulas = gaussian_statistics if isinstance(sums, Sums) else likelihood_statistics
    return formulas(sums, n_points, edf)


@jax.jit
def gaussian_statistics(sums: Sums, n_points: Array, edf: Array) -> Statistics:
    """The statistics of series with Gaussian errors; `edf` is NaN for those that failed."""
    rss, total, log_weights, unit = sums
    failed = jnp.isnan(edf)
    n, edf = jnp.where(failed, 1, n_points).astype(rss.dtype), jnp.where(failed, 0, edf)
    saturated = _is_saturated(n, edf)
    freedom = jnp.where(saturated, 1, n - edf)
    misfit = n * (jnp.log(2 * math.pi * jnp.where(rss > 0, rss, 1) / n) + 1) - log_weights
    misfit += 2 * n * jnp.log(unit)
    misfit = jnp.where(rss > 0, misfit, -jnp.inf)
    statistics = Statistics(
        rss=sums.rss,
        sigma=jnp.where(saturated, jnp.nan, unit * safe_sqrt(rss / freedom)),
        gcv=jnp.where(saturated, jnp.nan, n * sums.rss / freedom**2),
        aic=misfit + 2 * (edf + 1),
        bic=misfit + jnp.log(n) * (edf + 1),
        r_squared=1 - divide_or_zero(rss, total),
        deviance=sums.rss,
        dispersion=jnp.where(saturated, jnp.nan, sums.rss / freedom),
    )
    return jax.tree.map(lambda value: jnp.where(failed, jnp.nan, value), statistics)


@jax.jit
def likelihood_statistics(sums: LikelihoodSums, n_points: Array, edf: Array) -> Statistics:
    """The statistics of series whose scale is known; `edf` is NaN for those that failed."""
    failed = jnp.isnan(edf)
    n, edf = jnp.where(failed, 1, n_points).astype(edf.dtype), jnp.where(failed, 0, edf)
    misfit = sums.deviance - 2 * sums.best_log_likelihood
    statistics = Statistics(
        rss=sums.residual_squares,
        sigma=jnp.ones_like(edf),
        gcv=(sums.deviance + 2 * edf) / n - 1,
        aic=misfit + 2 * edf,
        bic=misfit + jnp.log(n) * edf,
        r_squared=1 - divide_or_zero(sums.residual_squares, sums.total_squares),
        deviance=sums.deviance,
        dispersion=jnp.where(_is_saturated(n, edf), jnp.nan, divide_or_zero(sums.pearson, n - edf)),
    )
    return jax.tree.map(lambda value: jnp.where(failed, jnp.nan, value), statistics)


def _is_saturated(n: Array, edf: Array) -> Array:
    """Whether no freedom is left to measure the noise. A smoother's edf is a rounded sum."""
    return edf >= n * (1 - jnp.finfo(edf.dtype).eps ** 0.75)


@jax.jit
def difference(y: Array, fitted: Array) -> Array:
    """The residuals."""
    return jnp.where(jnp.isnan(y), jnp.nan, y - fitted)


@jax.jit
def leverage(weights: Array, variance: Array, status: Array) -> Array:
    """`weights * variance`, where absent points have no weight; NaN for series that failed."""
    failed, bridged = (has(status, s)[..., None] for s in (Status.FAILED, Status.RANK_DEFICIENT))
    counted = (weights > 0) & ~failed
    values = jnp.where(counted, weights, 0) * jnp.where(counted, variance, 0)
    return jnp.where(failed, jnp.nan, jnp.where(bridged & (values > 1 - _BRIDGE_SHARE), 1, values))


@jax.jit
def leave_one_out_error(points: Points, residuals: Array, leverage: Array) -> Array:
    """`mean(w * (r / (1 - leverage))**2)`; `leverage` is NaN for series that failed."""
    return mean_left_out(points, leverage, residuals, jnp.square)


def mean_left_out(
    points: Points, leverage: Array, residuals: Array, loss: Callable[[Array], Array]
) -> Array:
    """`mean(w * loss(r / (1 - leverage)))`; infinite if some leverage is 1."""
    counted = points.present & ~jnp.isnan(leverage)
    slack = jnp.where(counted, 1 - leverage, 1)
    alone = slack < _LEAST_SLACK * math.sqrt(jnp.finfo(slack.dtype).eps)
    errors = jnp.where(counted, residuals, 0) / jnp.where(alone, 1, slack)
    total = (jnp.where(counted, points.weights, 0) * loss(errors)).sum(axis=-1)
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
    margin = jnp.where(undefined, jnp.nan, margin)
    return centre - margin, centre + margin
