"""Prepare the points at which a batch of splines or bases is evaluated."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    float_dtype,
    is_traced,
    with_rank,
)
from jaxsplines._data.axis import Axis


def as_query(
    x: ArrayInput, batch: tuple[int, ...], like: AnyArray | None, name: str = "x"
) -> tuple[AnyArray, np.dtype, bool]:
    """Convert `x` for a batch whose values have the dtype of `like`, if that is not None.

    Returns:
        The points as `(..., m)`, the dtype of the result, and whether x was a scalar.
    """
    points = as_array(x, name, dates=True)
    dtype = float_dtype(like) if type(x) is float else float_dtype(like, points)
    try:
        jnp.broadcast_shapes(points.shape[:-1], batch)
    except ValueError:
        raise ValueError(
            f"{name} has shape {points.shape}, but the batch has shape {batch}. Pass "
            f"(m,) points for all series, or one row per series."
        ) from None
    return with_rank(points, 0), dtype, points.ndim == 0


def measure(
    points: AnyArray, axis: Axis, dtype: DTypeLike, cycle: AnyArray | None = None
) -> AnyArray:
    """Convert points to offsets on `axis`.

    `cycle` is the `(..., 2)` domain of a periodic spline. Points are wrapped into it on the host,
    since after many periods float32 would have lost their phase.
    """
    if cycle is None or not isinstance(points, np.ndarray) or is_traced(cycle, axis.origin):
        return axis.offsets(points, dtype)
    offsets = axis.offsets(points, np.float64)
    lower, upper = np.split(np.asarray(cycle, np.float64), 2, axis=-1)
    with np.errstate(invalid="ignore"):
        wrapped = lower + np.mod(offsets - lower, upper - lower)
    beyond = ((offsets < lower) | (offsets >= upper)) & np.isfinite(offsets)
    return np.where(beyond, wrapped, offsets).astype(dtype)
