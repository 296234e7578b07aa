"""Reduce the points of a tile to their normal equations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._kernels import banded
from jaxsplines._kernels.arithmetic import divide_or_zero, einsum
from jaxsplines._kernels.design import SharedDesign, make_design, suits_shared_design
from jaxsplines._kernels.screening import Points, Screening, screen
from jaxsplines._kernels.space import Space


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


def assemble(space: Space, points: Points, breaks: Array, series: int, *, centre: bool) -> Assembly:
    """`B'WB` and `B'Wy`. A tile on one grid with no gaps needs just one Gram matrix."""

    def for_all(assembly: Assembly) -> Assembly:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], series)), assembly)

    def in_general() -> Assembly:
        screening = screen(points, series)
        level = jnp.where(screening.failed, 0, screening.level) * centre
        x, y, weights = points.made_safe(level, screening.failed, breaks)
        gram, projected = make_design(space, breaks, x, series).normal_equations(
            weights, weights * y
        )
        sums = gram, projected, (weights * y * y).sum(axis=1)
        return for_all(Assembly(screening._replace(level=level), *sums, _condition(gram)))

    shared = len(points.x) == len(points.weights) == len(breaks) == 1
    if not (shared and suits_shared_design(space, points.x.shape[1], points.series)):
        return in_general()
    grid = points._replace(y=jnp.zeros_like(points.x))
    screening = screen(grid)
    x, zeros, weights = grid.made_safe(screening.level, screening.failed, breaks)
    shares = divide_or_zero(weights[0], screening.total_weight)
    mean = einsum("sn,n->s", *lax.stop_gradient((points.y, shares)))

    def on_grid() -> Assembly:
        design, y = SharedDesign(space, breaks, x), points.y - centre * mean[:, None]
        gram, _ = design.normal_equations(weights, zeros)
        projected = einsum("sn,pn->sp", y, design.transpose * weights).T
        sums = gram, projected, (weights * y * y).sum(axis=1)
        return for_all(Assembly(screening._replace(level=centre * mean), *sums, _condition(gram)))

    return lax.cond(jnp.isfinite(mean.sum()) & ~screening.failed[0], on_grid, in_general)


def _condition(gram: Array) -> Array:
    return banded.factorise(lax.stop_gradient(gram)).condition
