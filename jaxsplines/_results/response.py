"""Families and offsets: on the way in, and between the link scale and y's own."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._data.arrays import AnyArray, as_array, one_of, to_device, with_rank
from jaxsplines._data.points import Points
from jaxsplines._results.statistics import mean_left_out
from jaxsplines._solve.families import FAMILIES


def as_response(y: Any, family: Any, offset: Any) -> tuple[Any, AnyArray | None]:
    """Check the family, and convert the offset.

    Returns:
        y, which takes on the offset's NaN and infinities and, if Gaussian, has it taken off;
        and the offset, with y's rank.
    """
    one_of(family, "family", ("gaussian", *FAMILIES))
    if offset is None:
        return y, None
    y, offset = _aligned(as_array(y, "y"), offset, "y")
    if family == "gaussian":
        with np.errstate(invalid="ignore"):
            return y - offset * 1.0, offset
    module: Any = np if isinstance(y, np.ndarray) and isinstance(offset, np.ndarray) else jnp
    return y + module.where(module.isfinite(offset), 0, offset), offset


def shifted(link: Array, offset: Any) -> Array:
    """`(..., m)` values on the link scale, plus the caller's offset if there is one."""
    if offset is None:
        return link
    link, offset = _aligned(link, offset, "the prediction")
    return link + to_device(offset, link.dtype)


def expected(family: str, link: Array, *slopes: Array) -> Array:
    """The mean of y; or given the link's first k derivatives, the mean's k-th."""
    return (link, *slopes)[-1] if family == "gaussian" else _expected(family, link, slopes)


@functools.partial(jax.jit, static_argnums=0)
def working_weights(family: str, points: Points, link: Array) -> Array:
    """The weights of the least-squares problem that the fit solves; 0 at absent points."""
    counted = points.present & ~jnp.isnan(link)
    weights = jnp.where(counted, points.weights, 0)
    return weights if family == "gaussian" else weights * _variance(family, link, counted)


@functools.partial(jax.jit, static_argnums=0)
def left_out_deviance(family: str, points: Points, link: Array, leverage: Array) -> Array:
    """The mean deviance of each point, one Newton step towards the fit without it."""
    counted = points.present & ~jnp.isnan(leverage)
    y, link, share = (jnp.where(counted, a, 0) for a in (points.y, link, leverage))
    step = share * (y - FAMILIES[family].moments(link).mean) / _variance(family, link, counted)
    return mean_left_out(
        points, leverage, step, lambda step: FAMILIES[family].deviances(y, link - step)
    )


def _aligned(values: AnyArray, offset: Any, name: str) -> tuple[AnyArray, AnyArray]:
    offset = as_array(offset, "offset")
    try:
        rank = max(len(np.broadcast_shapes(values.shape, offset.shape)) - 1, 0)
    except ValueError:
        raise ValueError(
            f"offset has shape {offset.shape} and {name} has shape {values.shape}. Pass one "
            "offset for each point, on the last axis."
        ) from None
    return with_rank(values, rank), with_rank(offset, rank)


def _variance(family: str, link: Array, counted: Array) -> Array:
    variance = FAMILIES[family].moments(jnp.where(counted, link, 0)).variance
    return jnp.maximum(variance, jnp.finfo(link.dtype).tiny ** 0.5)


@functools.partial(jax.jit, static_argnums=0)
def _expected(family: str, link: Array, slopes: tuple[Array, ...]) -> Array:
    undefined = jnp.isnan(link)
    taylor = [jnp.where(undefined, 0, a) / math.factorial(k) for k, a in enumerate((link, *slopes))]

    def differentiate(order: int, step: Array) -> Array:
        if order == 0:
            link = functools.reduce(lambda total, term: total * step + term, taylor[::-1])
            return FAMILIES[family].moments(link).mean
        lower = functools.partial(differentiate, order - 1)
        return jax.jvp(lower, (step,), (jnp.ones_like(step),))[1]

    return jnp.where(undefined, jnp.nan, differentiate(len(slopes), jnp.zeros((), link.dtype)))
