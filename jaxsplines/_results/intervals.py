"""How many standard errors wide a band is."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, safe_sqrt
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import is_traced, one_of, with_rank
from jaxsplines._results.critical_values import critical_t, critical_z
from jaxsplines._results.estimator import Posterior

if TYPE_CHECKING:
    from jaxsplines._results.fit import Fit

# The quadrature of a band's length takes about this many nodes, and at least two a span.
_NODES = 256


def checked_kind(kind: Any, kinds: tuple[str, ...], level: Any, family: str) -> str:
    """Check the arguments of a band, and return its kind."""
    kind = one_of(kind, "kind", kinds)
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}.")
    if kind == "prediction" and family != "gaussian":
        raise ValueError(
            f"A prediction band needs Gaussian errors, but this fit is {family}. "
            'kind="confidence" covers the mean of y.'
        )
    return kind


@functools.partial(jax.jit, static_argnums=4)
def critical_value(
    level: Array,
    n_points: Array,
    edf: Array,
    tube: tuple[Array, Array] | None,
    known_scale: bool = False,
) -> Array:
    """The multiple of the standard error that covers at a point, or along a whole `tube`."""
    freedom = n_points.astype(edf.dtype) - jnp.where(jnp.isnan(edf), 0, edf)
    freedom = jnp.where(freedom > 0, freedom, 1)
    length, pieces = tube or (jnp.zeros_like(freedom), jnp.ones_like(freedom))
    level = jnp.reshape(level, (1,) * edf.ndim)
    kernel, others = (critical_z, ()) if known_scale else (critical_t, (freedom,))
    return map_series(kernel, level, *others, length, pieces, rank=edf.ndim, dtype=edf.dtype)


@jax.jit
def tube_of(fit: "Fit", posterior: Posterior) -> tuple[Array, Array]:
    """The length of each curve's path on the unit sphere, and its number of pieces."""
    length = _tube_length(fit, posterior)
    return length, (1 + _jumps(fit) + posterior.jumps(fit)).astype(length.dtype)


def _tube_length(fit: "Fit", posterior: Posterior) -> Array:
    """The integral over the domain of the speed of `f(x) / se(f(x))`, by Gauss' rule."""
    breaks = fit._breaks
    count = min(max(_NODES // (breaks.shape[-1] - 1), 2), 8 * fit._basis.degree + 1)
    nodes, weights = (
        with_rank(array.astype(breaks.dtype), breaks.ndim)
        for array in np.polynomial.legendre.leggauss(count)
    )
    half = jnp.diff(breaks)[..., None] / 2
    x = breaks[..., :-1, None] + half * (1 + nodes)
    x, step = (a.reshape(*x.shape[:-2], -1) for a in (x, half * weights))
    # Half the change in f's variance is the covariance of f and its change.
    variance, change = jax.jvp(lambda x: posterior.variance(fit, x, 0), (x,), (step,))
    spread = divide_or_zero(posterior.variance(fit, x, 1) * step * step, variance)
    return safe_sqrt(spread - divide_or_zero(change / 2, variance) ** 2).sum(axis=-1)


def _jumps(fit: "Fit") -> Array:
    """The number of knots at which the curve may be discontinuous."""
    space, breaks = fit._basis.space, fit._breaks
    repeats = -(-(space.degree + 1) // space.multiplicity)
    knots = breaks[..., 1:-1]
    count = max(knots.shape[-1] - repeats + 1, 0)
    first, last = knots[..., :count], knots[..., repeats - 1 : repeats - 1 + count]
    return ((first == last) & (first > breaks[..., :count]) & (first < breaks[..., -1:])).sum(
        axis=-1
    )
