"""The one way in for a fitter's arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._inputs.arrays import batch_shape, float_dtype, to_device, with_rank
from jaxsplines._inputs.samples import as_samples
from jaxsplines._kernels.design import tile_footprint
from jaxsplines._kernels.screening import Points, equal_weights, flag_coarse_x
from jaxsplines._kernels.series_map import map_series
from jaxsplines._kernels.space import Space
from jaxsplines._splines.basis import Basis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """Samples `(..., n)` of one dtype and rank, with x measured on the basis' axis."""

    x: Array
    y: Array
    weights: Array | None

    @property
    def rank(self) -> int:
        return self.y.ndim - 1

    @property
    def points(self) -> Points:
        weights = equal_weights(self.y) if self.weights is None else self.weights
        return Points(self.x, self.y, weights)

    def coarse_x(self, basis: Basis, rounded_from: Array) -> Array:
        """Flag the series whose x is too far from zero, for its range, to be float32."""
        if self.x.dtype != jnp.float32:
            return jnp.int32(0)
        domain = jnp.asarray(basis._domain, self.x.dtype)
        arrays = lax.stop_gradient((self.x, self.points.weights, rounded_from, domain))
        return map_series(flag_coarse_x, *arrays, rank=self.rank, dtype=self.x.dtype)


def prepare(x: Any, y: Any, weights: Any, basis: Basis) -> tuple[Data, Basis, Array]:
    """Convert and check a fitter's arguments, and place the basis.

    Returns:
        The data; the placed basis, with the same batch rank; and for `Data.coarse_x`, how
        much larger than its offsets x was when it was rounded to its dtype.
    """
    if not isinstance(basis, Basis):
        raise TypeError(f"basis must be a basis such as js.BSplineBasis(8), got {basis!r}.")
    x, y, weights = as_samples(x, y, weights)
    rank = len(batch_shape(x=x, y=y, weights=weights, knots=basis._knots, domain=basis._domain))
    dtype = float_dtype(x, y, weights)
    y, weights = (None if a is None else to_device(with_rank(a, rank), dtype) for a in (y, weights))
    placed, offsets = basis._place(with_rank(x, rank), weights, dtype)
    data = Data(offsets, y, weights)
    narrow_already = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
    return data, placed, placed._known_axis.origin[..., 0] * narrow_already


def map_over_design(
    kernel: Callable[..., Any], space: Space, points: Points, breaks: Array, *rest: Any
) -> Any:
    """Map `kernel(space, points, breaks, *rest)` over the batch, in tiles that suit it."""
    shared = all(math.prod(array.shape[:-1]) == 1 for array in (points.x, breaks))
    return map_series(
        functools.partial(kernel, space),
        points,
        breaks,
        *rest,
        rank=breaks.ndim - 1,
        dtype=breaks.dtype,
        footprint=tile_footprint(space, points.x.shape[-1], shared),
    )
