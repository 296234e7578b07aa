"""What the fitters do before their solve, and after it."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    batch_shape,
    float_dtype,
    to_device,
    with_rank,
)
from jaxsplines._data.axis import Axis
from jaxsplines._data.level import split_level
from jaxsplines._data.points import Data, Screening, may_have_light_points
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.samples import as_samples
from jaxsplines._data.status import edf_unless_failed, merge
from jaxsplines._fit.rounding import flag_rounded_x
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
    level: Axis
    """Its origin has been taken off y."""
    points_outside: bool = static()
    """False promises that the domain holds every point, which saves time."""
    light_points: bool | None = static()
    """Whether some weights are far below others, or None if that is not known."""

    @property
    def space(self) -> Space:
        return dataclasses.replace(self.basis.space, points_outside=self.points_outside)

    def breaks(self) -> tuple[Array, Array]:
        """The basis' breaks and flags."""
        return self.basis.breaks(self.data.y.dtype)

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
        coarse = flag_rounded_x(
            self.data,
            self.basis,
            self.rounded_from,
            coefficients if given_knots else None,
            link=link,
        )
        status = merge(screening.status, self.breaks()[1], others, coarse)
        return Outcome(status, edf_unless_failed(edf, status), screening.n_points, coefficients)


def prepare(
    x: ArrayInput,
    y: ArrayInput,
    weights: ArrayInput | None,
    basis: Basis,
    offset: AnyArray = None,
    *,
    free_level: bool = True,
) -> Task:
    """Convert and check a fitter's arguments, and place the basis.

    y and `offset` are as `as_response` returns them. `free_level` promises that a constant added to
    y would only add that constant to the fit.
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

    y = with_rank(y, rank)
    level, centred = split_level(x, y, weights, dtype, free=free_level)
    light, weights = may_have_light_points(weights), on_device(weights)
    placed, offsets = basis.place_and_measure(with_rank(x, rank), weights, dtype, y)
    data = Data(offsets, on_device(centred), weights, on_device(offset))
    narrow_already = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
    rounded_from = placed.known_axis.origin[..., 0] * narrow_already
    return Task(data, placed, rounded_from, level, basis.domain_offsets is not None, light)
