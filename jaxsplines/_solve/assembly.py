"""Reduce the points of a tile to their normal equations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, einsum
from jaxsplines._backend.long_series import sum_over_stretches
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points, Screening, screen
from jaxsplines._linalg import banded
from jaxsplines._solve.design import SharedDesign, make_design, suits_shared_design


class Assembly(NamedTuple):
    """Sums over each series' points, with the series on the last axis; zero where it failed."""

    screening: Screening
    """Its `level` is what was taken off y."""
    gram: Array
    projected: Array
    squares: Array
    """`y'Wy`."""
    condition: Array
    """Of the Gram matrix."""


class CompleteGrid(NamedTuple):
    """What the series of a tile have in common if they share x and none lacks a y."""

    screening: Screening
    design: SharedDesign
    weights: Array
    gram: Array

    def invert(self) -> tuple[Array, Array]:
        """`(B'WB)^-1 B'`, which takes weighted y to the unknowns; and `B'WB`'s condition."""
        factor = banded.factorise(self.gram)
        return banded.solve(factor, self.design.transpose), factor.condition


def complete_grid(space: Space, points: Points, breaks: Array) -> CompleteGrid | None:
    """None unless the series share x, weights and knots, and a dense design suits them."""
    shared = len(points.x) == len(points.weights) == len(breaks) == 1
    if not (shared and suits_shared_design(space, points.x.shape[1], points.series)):
        return None
    grid = points._replace(y=jnp.zeros_like(points.x))
    screening = screen(grid)
    x, zeros, weights = grid.made_safe(screening.level, screening.failed, breaks)
    design = SharedDesign(space, breaks, x)
    return CompleteGrid(screening, design, weights, design.normal_equations(weights, zeros)[0])


def normal_equations(
    space: Space, points: Points, breaks: Array, screening: Screening
) -> tuple[Array, Array, Array]:
    """`B'WB`, `B'Wy` and `y'Wy`, with the screening's level taken off y."""
    level, failed = screening.level, screening.failed

    def of_stretch(*stretch: Array) -> tuple[Array, Array, Array]:
        x, y, weights = Points(*stretch).made_safe(level, failed, breaks)
        design = make_design(space, breaks, x, len(level))
        return *design.normal_equations(weights, weights * y), (weights * y * y).sum(axis=1)

    return sum_over_stretches(of_stretch, *points, padding=jnp.nan)


def assemble(space: Space, points: Points, breaks: Array, series: int, *, centre: bool) -> Assembly:
    """`B'WB` and `B'Wy`. A tile on one grid with no gaps needs just one Gram matrix."""

    def finished(screening: Screening, gram: Array, projected: Array, squares: Array) -> Assembly:
        condition = banded.factorise(lax.stop_gradient(gram)).condition
        assembly = Assembly(screening, gram, projected, squares, condition)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], series)), assembly)

    def in_general() -> Assembly:
        screening = screen(points, series)
        level = jnp.where(screening.failed, 0, screening.level) * centre
        screening = screening._replace(level=level)
        return finished(screening, *normal_equations(space, points, breaks, screening))

    grid = complete_grid(space, points, breaks)
    if grid is None:
        return in_general()
    screening, design, weights, gram = grid
    shares = divide_or_zero(weights[0], screening.total_weight)
    mean = einsum("sn,n->s", *lax.stop_gradient((points.y, shares)))

    def on_grid() -> Assembly:
        y = points.y - centre * mean[:, None]
        projected = einsum("sn,pn->sp", y, design.transpose * weights).T
        squares = (weights * y * y).sum(axis=1)
        return finished(screening._replace(level=centre * mean), gram, projected, squares)

    return lax.cond(jnp.isfinite(mean.sum()) & ~screening.failed[0], on_grid, in_general)
