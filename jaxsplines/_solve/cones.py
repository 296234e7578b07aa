"""Shapes, as linear inequalities on the B-spline coefficients.

A spline is nonnegative, monotone or convex on its whole domain if its control polygon is.
Each inequality compares one unknown with a mix of the next one or two, which is the form that
banded elimination can hold as an equality.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, pad_axis
from jaxsplines._bspline.space import Space

# Which derivative each shape bounds, and on which side of its bound an unknown then lies.
SHAPES = {
    "increasing": (1, -1),
    "decreasing": (1, 1),
    "convex": (2, 1),
    "concave": (2, -1),
    "nonnegative": (0, 1),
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


def cone_of(shape: str, space: Space, breaks: Array) -> Cone:
    """The inequalities for one of `SHAPES`. Periodic spaces can only be nonnegative."""
    order, side = SHAPES[shape]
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


def can_jump(space: Space, breaks: Array) -> Array:
    """`(series,)`: whether knots repeat so often that the splines need not be continuous."""
    knots = space.knot_vector(breaks).T[1 : -space.degree - 1]
    inside = (knots > breaks.T[:1]) & (knots < breaks.T[-1:])
    return (inside & (space.polygon_gaps(breaks) == 0)).any(axis=0)
