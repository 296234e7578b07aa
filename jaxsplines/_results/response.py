"""Apply offsets, convert from the link scale to y's, and compute leave-one-out deviances."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array, is_traced, to_device, with_rank
from jaxsplines._data.points import Points
from jaxsplines._solve.design import leave_one_out_factors
from jaxsplines._solve.families import Family


def as_response(
    y: ArrayInput, family: Family, offset: ArrayInput | None
) -> tuple[AnyArray, AnyArray]:
    """Convert the offset, if there is one, and give it y's rank.

    y takes on the offset's NaN and infinities. For a quadratic family it has the offset taken off.
    """
    if offset is None:
        return y, None
    values, shift = _aligned(as_array(y, "y"), offset, "y")
    if family.is_quadratic:
        with np.errstate(invalid="ignore"):
            # On the device, y would be rounded before its level came off.
            on_host = isinstance(values, np.ndarray) and not is_traced(shift)
            return values - (np.asarray(shift) if on_host else shift) * 1.0, shift
    module = np if isinstance(values, np.ndarray) and isinstance(shift, np.ndarray) else jnp
    return values + module.where(module.isfinite(shift), 0, shift), shift


def shifted(link: Array, offset: ArrayInput | None) -> Array:
    """`(..., m)` values on the link scale, plus the caller's offset if there is one."""
    if offset is None:
        return link
    link, shift = _aligned(link, offset, "the prediction")
    return link + to_device(shift, link.dtype)


def expected(family: Family, link: Array, *slopes: Array) -> Array:
    """The mean of y; or given the link's first k derivatives, the mean's k-th."""
    return (link, *slopes)[-1] if family.is_quadratic else _expected(family, link, slopes)


@functools.partial(jax.jit, static_argnums=0)
def working_weights(family: Family, points: Points, link: Array | None) -> Array:
    """The weights of the least-squares problem that the fit solves; 0 at absent points."""
    if link is None:
        return jnp.where(points.present, points.weights, 0)
    counted = points.present & ~jnp.isnan(link)
    y, link, weights = (jnp.where(counted, a, 0) for a in (points.y, link, points.weights))
    return weights * _curvature(family, y, link)


@functools.partial(jax.jit, static_argnums=0)
def left_out_deviance(family: Family, points: Points, link: Array, leverage: Array) -> Array:
    """The mean deviance of each point, one Newton step towards the fit without it.

    For least squares that is exactly `mean(w * (r / (1 - leverage))**2)`. It is infinite if some
    leverage is 1, and NaN for the series that failed, as their leverages are.
    """
    counted = points.present & ~jnp.isnan(leverage)
    y, link, weights, share = (
        jnp.where(counted, a, 0) for a in (points.y, link, points.weights, leverage)
    )
    factors, alone = leave_one_out_factors(share)
    step = family.expand(y, link).residual / _curvature(family, y, link) * share * factors
    if family.is_quadratic:
        # A large level in y would round the step away.
        y, link = y - link, jnp.zeros_like(link)
    total = (weights * family.deviances(y, link - step)).sum(axis=-1)
    count = counted.sum(axis=-1).astype(total.dtype)
    mean = jnp.where(count > 0, divide_or_zero(total, count), jnp.nan)
    return jnp.where(alone.any(axis=-1), jnp.inf, mean)


def _aligned(values: AnyArray, offset: AnyArray, name: str) -> tuple[AnyArray, AnyArray]:
    offset = as_array(offset, "offset")
    try:
        rank = max(len(jnp.broadcast_shapes(values.shape, offset.shape)) - 1, 0)
    except ValueError:
        raise ValueError(
            f"offset has shape {offset.shape} and {name} has shape {values.shape}. Pass one "
            "offset for each point, on the last axis."
        ) from None
    return with_rank(values, rank), with_rank(offset, rank)


def _curvature(family: Family, y: Array, link: Array) -> Array:
    return jnp.maximum(family.expand(y, link).curvature, jnp.finfo(link.dtype).tiny ** 0.5)


@functools.partial(jax.jit, static_argnums=0)
def _expected(family: Family, link: Array, slopes: tuple[Array, ...]) -> Array:
    undefined = jnp.isnan(link)
    taylor = [jnp.where(undefined, 0, a) / math.factorial(k) for k, a in enumerate((link, *slopes))]

    def differentiate(order: int, step: Array) -> Array:
        if order == 0:
            link = functools.reduce(lambda total, term: total * step + term, taylor[::-1])
            return family.mean(link)
        lower = functools.partial(differentiate, order - 1)
        return jax.jvp(lower, (step,), (jnp.ones_like(step),))[1]

    return jnp.where(undefined, jnp.nan, differentiate(len(slopes), jnp.zeros((), link.dtype)))
