"""Bands: the curve, plus and minus a multiple of its standard error.

A simultaneous band takes its multiple from the length of the path that the normalised estimator
traces on the unit sphere. See Sun and Loader (1994), Simultaneous confidence bands for linear
regression and smoothing.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, safe_sqrt
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import PyTree, is_traced, one_of, with_rank
from jaxsplines._results.critical_values import critical_t, critical_z
from jaxsplines._results.estimate import CurveEstimate, Estimate

BandKind = Literal["confidence", "prediction", "simultaneous"]

# The quadrature of a band's length takes about this many nodes, and at least two a span.
_NODES = 256


class Tube(NamedTuple):
    """Each curve's path on the unit sphere."""

    length: Array
    pieces: Array


def check_level(level: float) -> None:
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}.")


def checked_kind(
    kind: BandKind, kinds: tuple[BandKind, ...], level: float, estimate: Estimate
) -> BandKind:
    """Check the arguments of a band, and return its kind."""
    kind = one_of(kind, "kind", kinds)
    check_level(level)
    if kind == "prediction" and not estimate.family.is_quadratic:
        raise ValueError(
            f"A prediction band needs Gaussian errors, but this fit is {estimate.family.name}. "
            'kind="confidence" covers the mean of y.'
        )
    return kind


def band(
    estimate: Estimate, centre: Array, errors: Array, level: float, tube: Tube | None = None
) -> tuple[Array, Array]:
    """The ends of a band that covers at each of `(..., m)` points, or along a whole `tube`."""
    return _around(centre, errors, critical_value(estimate, level, tube))


def critical_value(estimate: Estimate, level: float | Array, tube: Tube | None = None) -> Array:
    """How many standard errors each series' band spans on either side."""
    return _critical_value(
        level, estimate.n_points, estimate.edf, tube, estimate.family.known_scale
    )


@functools.partial(jax.jit, static_argnums=4)
def _critical_value(
    level: Array, n_points: Array, edf: Array, tube: Tube | None, known_scale: bool
) -> Array:
    freedom = n_points.astype(edf.dtype) - jnp.where(jnp.isnan(edf), 0, edf)
    freedom = jnp.where(freedom > 0, freedom, 1)
    length, pieces = tube or (jnp.zeros_like(freedom), jnp.ones_like(freedom))
    level = jnp.reshape(level, (1,) * edf.ndim)
    kernel, others = (critical_z, ()) if known_scale else (critical_t, (freedom,))
    return map_series(kernel, level, *others, length, pieces, rank=edf.ndim, dtype=edf.dtype)


@jax.jit
def _around(centre: Array, errors: Array, factor: Array) -> tuple[Array, Array]:
    undefined = jnp.isnan(errors)
    margin = with_rank(factor[..., None], errors.ndim - 1) * jnp.where(undefined, 0, errors)
    margin = jnp.where(undefined, jnp.nan, margin)
    return centre - margin, centre + margin


@jax.jit
def tube_of(estimate: CurveEstimate, posterior: PyTree) -> Tube:
    """Measure the path of each curve."""
    length = _tube_length(estimate, posterior)
    return Tube(length, (1 + _jumps(estimate) + estimate.error_jumps()).astype(length.dtype))


def _tube_length(estimate: CurveEstimate, posterior: PyTree) -> Array:
    """The integral over the domain of the speed of `f(x) / se(f(x))`, by Gauss' rule."""
    breaks = estimate.breaks
    count = min(max(_NODES // (breaks.shape[-1] - 1), 2), 8 * estimate.basis.degree + 1)
    nodes, weights = (
        with_rank(array.astype(breaks.dtype), breaks.ndim)
        for array in np.polynomial.legendre.leggauss(count)
    )
    half = jnp.diff(breaks)[..., None] / 2
    x = breaks[..., :-1, None] + half * (1 + nodes)
    x, step = (a.reshape(*x.shape[:-2], -1) for a in (x, half * weights))
    # Half the change in f's variance is the covariance of f and its change.
    variance, change = jax.jvp(lambda x: estimate.variance(posterior, x, 0), (x,), (step,))
    spread = divide_or_zero(estimate.variance(posterior, x, 1) * step * step, variance)
    return safe_sqrt(spread - divide_or_zero(change / 2, variance) ** 2).sum(axis=-1)


def _jumps(estimate: CurveEstimate) -> Array:
    """The number of knots at which the curve may be discontinuous."""
    space, breaks = estimate.basis.space, estimate.breaks
    repeats = -(-(space.degree + 1) // space.multiplicity)
    knots = breaks[..., 1:-1]
    count = max(knots.shape[-1] - repeats + 1, 0)
    first, last = knots[..., :count], knots[..., repeats - 1 : repeats - 1 + count]
    jumps = (first == last) & (first > breaks[..., :count]) & (first < breaks[..., -1:])
    return jumps.sum(axis=-1)
