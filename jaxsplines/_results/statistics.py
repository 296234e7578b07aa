"""A fit's statistics, from its sums over n points. For Gaussian errors they are

    sigma**2 = RSS / (n - edf)        AIC = -2 log(likelihood) + 2 (edf + 1)
    GCV = n RSS / (n - edf)**2        BIC = -2 log(likelihood) + log(n) (edf + 1).

Where a family's scale is known, it is not counted as a parameter, and GCV gives way to the unbiased
risk estimate. See Wood (2017), Generalized Additive Models: An Introduction with R.

The functions take plain arrays, so that one compilation serves fits of every kind. NaN marks what
is undefined, and is kept out of the arithmetic so that other series' gradients stay finite.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import along_series, divide_or_zero, safe_sqrt
from jaxsplines._data.arrays import AnyArray, is_traced, with_rank
from jaxsplines._data.repairs import can_look_at
from jaxsplines._data.status import Status, has
from jaxsplines._solve.sums import Sums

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


def unit_beyond_float32(sums: Sums, known_scale: bool) -> Array | None:
    """y's unit, if float32 may not hold its square and the host can take over; else None."""
    unit = sums.unit
    if known_scale or unit.dtype != jnp.float32 or not can_look_at(sums):
        return None
    return unit if (np.asarray(unit) != 1).any() else None


def times_square(values: Array, unit: Array) -> AnyArray:
    """Take a statistic of `y / unit` to y's squared units, as NumPy float64 unless it is traced."""
    unit = along_series(unit, values)
    if is_traced(values, unit):
        return values * unit * unit
    return np.asarray(values, np.float64) * np.asarray(unit, np.float64) ** 2


def statistics_of(sums: Sums, n_points: Array, edf: Array, known_scale: bool) -> Statistics:
    """The scalar statistics. `edf` is NaN for the series that failed."""
    statistics = _statistics_of(sums, n_points, edf, known_scale)
    if (unit := unit_beyond_float32(sums, known_scale)) is None:
        return statistics
    scaled = _statistics_of(sums._replace(unit=jnp.ones_like(unit)), n_points, edf, known_scale)
    squares = "rss", "gcv", "deviance", "dispersion"
    return statistics._replace(**{k: times_square(getattr(scaled, k), unit) for k in squares})


@functools.partial(jax.jit, static_argnums=3)
def _statistics_of(sums: Sums, n_points: Array, edf: Array, known_scale: bool) -> Statistics:
    failed, unit = jnp.isnan(edf), sums.unit
    n, edf = jnp.where(failed, 1, n_points).astype(edf.dtype), jnp.where(failed, 0, edf)
    # Whether no freedom is left to measure the noise. A smoother's edf is a rounded sum.
    saturated = edf >= n * (1 - jnp.finfo(edf.dtype).eps ** 0.75)
    freedom, deviance = jnp.where(saturated, 1, n - edf), sums.deviance * unit * unit
    if known_scale:
        sigma, gcv = jnp.ones_like(edf), (deviance + 2 * edf) / n - 1
        misfit, parameters = deviance, edf
    else:
        sigma = jnp.where(saturated, jnp.nan, unit * safe_sqrt(sums.pearson / freedom))
        gcv = jnp.where(saturated, jnp.nan, n * deviance / freedom**2)
        inexact = sums.deviance > 0
        log_variance = jnp.log(jnp.where(inexact, sums.deviance, 1) / n) + 2 * jnp.log(unit)
        misfit = jnp.where(inexact, n * (log_variance + math.log(2 * math.pi) + 1), -jnp.inf)
        parameters = jnp.where(saturated, jnp.nan, edf + 1)
    misfit -= 2 * sums.log_constant
    statistics = Statistics(
        rss=sums.rss,
        sigma=sigma,
        gcv=gcv,
        aic=misfit + 2 * parameters,
        bic=misfit + jnp.log(n) * parameters,
        r_squared=1 - divide_or_zero(sums.residual_squares, sums.total_squares),
        deviance=deviance,
        dispersion=jnp.where(saturated, jnp.nan, sums.pearson * unit * unit / freedom),
    )
    return jax.tree.map(lambda value: jnp.where(failed, jnp.nan, value), statistics)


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
    # A vast weight magnifies the rounding of its variance.
    full = values > jnp.where(bridged, 1 - _BRIDGE_SHARE, 1)
    return jnp.where(failed, jnp.nan, jnp.where(full, 1, values))


@functools.partial(jax.jit, static_argnames="added")
def standard_errors(sigma: Array, variance: Array, *, added: float = 0.0) -> Array:
    """`sigma * sqrt(variance + added)`, for `(..., m)` variances in units of sigma**2."""
    sigma = with_rank(sigma[..., None], variance.ndim - 1)
    undefined = jnp.isnan(sigma) | jnp.isnan(variance)
    root = safe_sqrt(jnp.where(undefined, 0, variance + added))
    return jnp.where(undefined, jnp.nan, jnp.where(undefined, 0, sigma) * root)
