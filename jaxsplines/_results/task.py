"""The one way in for a fitter's arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import batch_shape, float_dtype, to_device, with_rank
from jaxsplines._data.points import Points, equal_weights
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.samples import as_samples
from jaxsplines._data.status import edf_unless_failed, merge
from jaxsplines._results.rounding import flag_coarse_x, flag_steep_curve
from jaxsplines._solve.design import tile_footprint
from jaxsplines._splines.basis import Basis, require_basis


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


class Outcome(NamedTuple):
    """The leading fields of a `Fit`."""

    status: Array
    edf: Array
    n_points: Array
    coefficients: Array


@pytree
class Task:
    """A fitter's checked arguments: the data, and a placed basis of the same batch rank."""

    data: Data
    basis: Basis
    rounded_from: Array
    """How much larger than its offsets x was when it was rounded to its dtype."""
    points_outside: bool = static()
    """False promises that the domain holds every point, which saves time."""

    @property
    def space(self) -> Space:
        return dataclasses.replace(self.basis.space, points_outside=self.points_outside)

    def breaks(self) -> tuple[Array, Array]:
        """The basis' breaks and flags."""
        return self.basis.breaks(self.data.y.dtype)

    def coarse_x(self, coefficients: Array | None = None, link: bool = False) -> Array:
        """Flag the series whose x is too coarse in float32, for its range or for its spline."""
        points, space = self.data.points, self.space
        if points.x.dtype != jnp.float32:
            return jnp.int32(0)

        def kernel(points: Points, origin: Array, breaks: Array, spline: Array | None) -> Array:
            status = flag_coarse_x(points.x, points.weights, origin, breaks[:, :: space.spans])
            if spline is None or space.degree == 0:
                return status
            return status | flag_steep_curve(space, points, origin, breaks, spline, link=link)

        arrays = lax.stop_gradient((points, self.rounded_from, self.breaks()[0], coefficients))
        return map_series(kernel, *arrays, rank=self.data.rank, dtype=jnp.float32)

    def outcome(
        self,
        screening: Any,
        others: Array,
        edf: Array,
        coefficients: Array,
        *,
        link: bool = False,
        given_knots: bool = True,
    ) -> Outcome:
        """Join the flags of the data, the basis and the solver; failed series have no edf.

        Args:
            link: Whether the coefficients are on a family's link scale.
            given_knots: False if the knots were made to suit x as it was rounded.
        """
        coarse = self.coarse_x(coefficients if given_knots else None, link)
        status = merge(screening.status, self.breaks()[1], others, coarse)
        return Outcome(status, edf_unless_failed(edf, status), screening.n_points, coefficients)


def prepare(x: Any, y: Any, weights: Any, basis: Basis) -> Task:
    """Convert and check a fitter's arguments, and place the basis."""
    require_basis(basis)
    x, y, weights = as_samples(x, y, weights)
    rank = len(
        batch_shape(
            x=x, y=y, weights=weights, knots=basis.knot_offsets, domain=basis.domain_offsets
        )
    )
    dtype = float_dtype(x, y, weights)
    weights = None if weights is None else to_device(with_rank(weights, rank), dtype)
    placed, offsets = basis.place_and_measure(with_rank(x, rank), weights, dtype, y)
    y = to_device(with_rank(y, rank), dtype)
    narrow_already = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
    rounded_from = placed.known_axis.origin[..., 0] * narrow_already
    return Task(Data(offsets, y, weights), placed, rounded_from, basis.domain_offsets is not None)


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
