"""Shapes, as linear inequalities on the B-spline coefficients.

A spline is nonnegative, monotone or convex on its whole domain if its control polygon is.
Each inequality compares one unknown with a mix of the next one or two, which is the form that
banded elimination can hold as an equality.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, largest_row, pad_axis
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import one_of
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import banded

Constraint = Literal["increasing", "decreasing", "convex", "concave", "nonnegative"]


class Shape(NamedTuple):
    """Which derivative a constraint bounds, and on which side of its bound an unknown then lies."""

    order: int
    side: int


SHAPES: dict[Constraint, Shape] = {
    "increasing": Shape(1, -1),
    "decreasing": Shape(1, 1),
    "convex": Shape(2, 1),
    "concave": Shape(2, -1),
    "nonnegative": Shape(0, 1),
}


class Cone(NamedTuple):
    """`side * (v[j] - mix[j] @ v[j + 1 : j + 1 + k]) >= 0`, wherever `applies[j]`.

    The coordinates v are the unknowns u, except that `u[j + 1] = v[j + 1] + shear[j] * v[j]`.
    """

    side: int
    mix: Array
    """`(size, k, series)`, with k of 1 or 2."""
    applies: Array
    """`(size, series)`."""
    shear: Array | None
    """`(size, series)`: zero, but for the unknown before a natural spline's last."""

    def unknowns(self, coordinates: Array) -> Array:
        """Map `(size, series)` coordinates to unknowns."""
        if self.shear is None:
            return coordinates
        return coordinates + pad_axis(self.shear * coordinates, 1, -1)

    def edges(self) -> Array:
        """`(size, size, series)`: unknowns at most 1 in size, each slack in one inequality."""
        mix = jnp.where(self.applies[:, None], self.mix, 0)
        identity = banded.Factor(jnp.ones_like(mix[:, 0]), jnp.zeros_like(mix), mix[0, 0])

        def edge(slack: Array) -> Array:
            unknowns = self.unknowns(banded.solve(identity, self.side * slack, -mix))
            return unknowns / largest_row(jnp.abs(unknowns))[None]

        return jax.vmap(edge)(jnp.eye(len(mix))[..., None])

    def load(self, load: Array) -> Array:
        """A right-hand side for the unknowns, as one for the coordinates."""
        return load if self.shear is None else load + self.shear * pad_axis(load, -1, 1)

    def band(self, band: Array) -> Array:
        """A matrix of the unknowns, as one of the coordinates."""
        if self.shear is None:
            return band
        width = band.shape[1] - 1
        ahead = jnp.stack([pad_axis(self.shear, -k, k) for k in range(width + 1)], axis=1)
        following = pad_axis(band[:, 0], -1, 1)
        below = jnp.stack([band[:, 1] + self.shear * following, following], axis=1)
        below = pad_axis(self.shear[:, None] * below, 0, width - 1, axis=1)
        return band + ahead * pad_axis(band, -1, 1, axis=1) + below


def cone_of(constraint: Constraint, space: Space, breaks: Array) -> Cone:
    """The inequalities for one of `SHAPES`. Periodic spaces can only be nonnegative."""
    order, side = SHAPES[constraint]
    live = ~space.idle(breaks)
    zeros = jnp.zeros(live.shape)
    applies = live & pad_axis(live, -order, order) if order <= space.size else live & False
    if order == 1:
        return Cone(side, zeros[:, None] + 1, applies, None)
    if order == 0 and space.ends != "natural":
        return Cone(side, zeros[:, None], applies, None)

    gaps = space.polygon_gaps(breaks)
    if order == 2:
        gaps = pad_axis(gaps, -(space.ends == "natural"), 2)[: space.size + 1]
        ratio = jnp.where(applies, divide_or_zero(gaps[:-1], gaps[1:]), 0)
        return Cone(side, jnp.stack([1 + ratio, -ratio], axis=1), applies, None)

    # The outermost coefficients extend the polygon in a straight line, and may not cross zero.
    before, after = gaps[:-1], gaps[1:]
    first, last = live & ~pad_axis(live, 1, -1), live & ~pad_axis(live, -1, 1)
    shear = pad_axis(jnp.where(last, divide_or_zero(after, before + after), 0), -1, 1)
    share = jnp.where(first, divide_or_zero(before, before + after), 0)
    return Cone(side, (share / (1 - share * shear))[:, None], applies, shear)


def check_constraint(constraint: Constraint | None, space: Space) -> None:
    """Raise unless the caller's choice is None, or a shape that makes sense on `space`."""
    if constraint is None:
        return
    order = SHAPES[one_of(constraint, "constraint", SHAPES)].order
    if order > 0 and space.ends == "periodic":
        raise ValueError(
            f"A periodic curve that is {constraint} is constant. With a PeriodicBasis, "
            'the only constraint is "nonnegative".'
        )
    if order == 2 and space.multiplicity > space.degree:
        raise ValueError(
            f"A {constraint} curve cannot jump, but the pieces of this basis are disconnected. "
            "Use a degree of 1 or more, and a continuity of 0 or more."
        )


def flag_jumps(constraint: Constraint | None, space: Space, breaks: Array) -> Array:
    """Fail the series whose curve is to be convex or concave, but whose knots let it jump."""
    if constraint is None or SHAPES[constraint].order < 2:
        return jnp.int32(0)
    knots = space.knot_vector(breaks)
    left, right = knots[..., 1 : -space.degree - 1], knots[..., space.degree + 1 : -1]
    inside = (left > breaks[..., :1]) & (left < breaks[..., -1:])
    return flag((inside & (left == right)).any(axis=-1), Status.INVALID_SETTING)
