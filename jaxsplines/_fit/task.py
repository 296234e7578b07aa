"""What every univariate fitter does before its solve, and after it."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    batch_shape,
    float_dtype,
    to_device,
    with_rank,
)
from jaxsplines._data.points import Data, Points, Screening
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.samples import as_samples
from jaxsplines._data.status import edf_unless_failed, merge
from jaxsplines._fit.rounding import flag_coarse_x, flag_steep_curve
from jaxsplines._splines.basis import Basis, require_basis


class Outcome(NamedTuple):
    """The leading fields of an `Estimate`."""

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
        screening: Screening,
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


def prepare(
    x: ArrayInput, y: ArrayInput, weights: ArrayInput | None, basis: Basis, offset: AnyArray = None
) -> Task:
    """Convert and check a fitter's arguments, and place the basis.

    y and `offset` are as `as_response` returns them.
    """
    require_basis(basis)
    x, y, weights = as_samples(x, y, weights)
    rank = len(
        batch_shape(
            x=x, y=y, weights=weights, knots=basis.knot_offsets, domain=basis.domain_offsets
        )
    )
    dtype = float_dtype(x, y, weights)

    def on_device(array: AnyArray) -> AnyArray:
        return None if array is None else to_device(with_rank(array, rank), dtype)

    weights = on_device(weights)
    placed, offsets = basis.place_and_measure(with_rank(x, rank), weights, dtype, y)
    data = Data(offsets, on_device(y), weights, on_device(offset))
    narrow_already = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
    rounded_from = placed.known_axis.origin[..., 0] * narrow_already
    return Task(data, placed, rounded_from, basis.domain_offsets is not None)
