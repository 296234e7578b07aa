"""The *bridge*: a faint penalty that settles the coefficients which the data leave undetermined.

Of all the curves that fit equally well, it picks the one that crosses a gap most smoothly.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._bspline.recursion import sliding_windows
from jaxsplines._bspline.space import Space
from jaxsplines._linalg.banded import add_up_band, band_width

# Keeps the slopes on either side of a jump, where two control points coincide, related.
_LEAST_SHARE = 0.02


def bridge_width(space: Space) -> int:
    """How many off-diagonals a Gram matrix needs, so that adding the bridge does not widen it."""
    return 1 if space.degree == 0 and space.ends != "periodic" else 2


@functools.singledispatch
def bridge_penalty(space: Space, breaks: Array) -> Array:
    """A band that measures how much the control polygon bends, with rows of equal scale.

    It is zero on straight lines (on constants, for step functions). Unlike the integral
    of f''**2 it does not vary with the cube of the knot spacing, so that one tiny
    multiple of it is above rounding and below the data everywhere in the domain.
    """
    reach = 2 if _bridges_by_steps(space) else 3
    skipped = int(space.ends == "natural")
    rows = space.size if space.ends == "periodic" else max(0, space.size - reach + 1)
    rows = min(rows, space.bspline_count - 1)
    stencil = bridge_stencil(space, breaks, skipped, rows)
    columns = space.unknown_of[skipped + np.arange(rows)[:, None] + np.arange(reach)]
    stencil = jnp.where(space.idle(breaks)[columns.T].any(axis=0)[None], 0, stencil)
    blocks = stencil[:, None] * stencil[None]
    return add_up_band(blocks, columns, space.size, band_width(columns))


def bridge_stencil(space: Space, breaks: Array, first: int, rows: int) -> Array:
    """Return the `(2 or 3, rows, series)` weights of the differences that the bridge squares.

    Row i acts on the B-spline coefficients from `first + i` on.
    """
    if _bridges_by_steps(space):
        return jnp.broadcast_to(jnp.array([-1.0, 1.0])[:, None, None], (2, rows, 1))
    before, after = sliding_windows(space.polygon_gaps(breaks)[first:], 2, rows)
    share = 0.5 + divide_or_zero(before - after, 2 * (before + after))
    share = jnp.clip(share, _LEAST_SHARE, 1 - _LEAST_SHARE)
    return 2 * jnp.stack([1 - share, -jnp.ones_like(share), share])


def _bridges_by_steps(space: Space) -> bool:
    return space.degree == 0 or (space.degree == 1 and space.ends == "periodic")
