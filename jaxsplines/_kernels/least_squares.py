"""Weighted least squares for a tile of series.

Well-conditioned series take one pass over their points and one banded solve. The few
others are gathered into small groups and refined against their residuals; where their
Gram matrix is singular, a faint penalty picks the smoothest of the solutions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._kernels import banded
from jaxsplines._kernels.bridge import bridge_penalty
from jaxsplines._kernels.design import Design, SharedDesign, make_design
from jaxsplines._kernels.screening import Points, Screening, screen
from jaxsplines._kernels.series_map import derivative_on_tile
from jaxsplines._kernels.space import Space
from jaxsplines._kernels.status import Status, flag

# A Gram matrix is accurate to about 1e-15, so beyond this it may well be singular.
_SINGULAR_CONDITION = 1e12
_BRIDGE_STRENGTH = 1e-12
_REFINEMENTS = 4
_GROUP = 16


class Solution(NamedTuple):
    """The least-squares fit of each series."""

    coefficients: Array
    """Of the B-splines, `(series, bspline_count)`; zero where the series failed."""
    rank: Array
    count: Array
    status: Array
    bridged: Array
    """Whether the bridge penalty took part."""


def promised_accuracy(dtype: DTypeLike) -> float:
    """The error in fitted values, over std(y), beyond which a series is flagged."""
    return 1e-4 if jnp.dtype(dtype) == jnp.float32 else 1e-9


def least_squares(space: Space, points: Points, breaks: Array, *, dtype: DTypeLike) -> Solution:
    """Fit each series, to the accuracy that results stored in `dtype` call for."""
    screening, gram, projected = _assemble(space, points, breaks)
    failed = screening.failed
    factor = banded.factorise(gram)
    unknowns = jnp.where(failed[None], 0, banded.solve(factor, projected))

    accuracy = promised_accuracy(dtype)
    largest_safe = accuracy / jnp.finfo(dtype).eps
    explained = (unknowns * projected).sum(axis=0) / screening.total_weight
    trusted = (factor.condition * jnp.finfo(gram.dtype).eps < accuracy) & (
        (unknowns**2).max(axis=0) <= largest_safe**2 * explained
    )
    bridged = ~(factor.condition < _SINGULAR_CONDITION) & ~failed

    def refine_group(state: tuple[Array, ...]) -> tuple[Array, ...]:
        waiting, *results = state
        (rows,) = jnp.nonzero(waiting, size=min(_GROUP, len(waiting)), fill_value=waiting.argmax())
        group_points, group_breaks, group_screening, group_bridged = jax.tree.map(
            lambda a: a if len(a) == 1 else a[rows], (points, breaks, screening, bridged)
        )
        safe = group_points.made_safe(group_screening.level, group_screening.failed, group_breaks)
        refined, rank, variance = _refine(space, safe, group_breaks, gram[..., rows], group_bridged)
        oversized = (refined**2).max(axis=0) > largest_safe**2 * variance
        status = jnp.where(
            rank < space.size,
            Status.RANK_DEFICIENT.value,
            flag(oversized | group_bridged, Status.ILL_CONDITIONED),
        )
        updates = (False, refined, rank, status)
        return tuple(a.at[..., rows].set(b) for a, b in zip(state, updates, strict=True))

    rank = jnp.full(failed.shape, space.size, jnp.int32)
    start = (~trusted & ~failed, unknowns, rank, screening.status)
    _, unknowns, rank, status = lax.while_loop(lambda s: s[0].any(), refine_group, start)
    level = jnp.where(failed, 0, screening.level)
    coefficients = space.bspline_coefficients(unknowns, breaks) + level[None]
    return Solution(coefficients.T, rank, screening.count, status, bridged)


def least_squares_tangent(
    space: Space,
    points: Points,
    breaks: Array,
    solution: Solution,
    point_changes: Points,
    break_changes: Array,
) -> Array:
    """The change in the coefficients, by differentiating the normal equations."""
    failed = solution.status & Status.FAILED.value != 0
    level = lax.stop_gradient(solution.coefficients.mean(axis=1))
    unknowns = space.unknowns(solution.coefficients.T - level[None])
    safe = points.made_safe(level, failed, breaks)
    design = make_design(space, breaks, safe.x, len(level))
    gram, _ = design.normal_equations(safe.weights, safe.y)
    strength = _bridge_strength(gram, solution.bridged)
    factor = banded.factorise(_add(gram, strength * bridge_penalty(space, breaks)))

    def score(x: Array, y: Array, weights: Array, breaks: Array) -> Array:
        safe = Points(x, y, weights).made_safe(level, failed, breaks)
        design = make_design(space, breaks, safe.x, len(level))
        bending = banded.multiply(bridge_penalty(space, breaks), unknowns)
        return _score(design, safe, unknowns) - strength[0] * bending

    pull = derivative_on_tile(score, (*points, breaks), (*point_changes, break_changes))
    return derivative_on_tile(
        lambda unknowns, breaks: space.bspline_coefficients(unknowns.T, breaks).T,
        (unknowns.T, breaks),
        (banded.solve(factor, pull).T, break_changes),
    )


def _assemble(space: Space, points: Points, breaks: Array) -> tuple[Screening, Array, Array]:
    """Screen the series, and form `B'WB` and `B'W (y - level)` for each."""
    series = max(points.series, len(breaks))

    def filled(
        screening: Screening, gram: Array, projected: Array
    ) -> tuple[Screening, Array, Array]:
        return jax.tree.map(
            lambda a: jnp.broadcast_to(a, (*a.shape[:-1], series)),
            (screening, gram, projected),
        )

    def in_general() -> tuple[Screening, Array, Array]:
        screening = screen(points)
        x, y, weights = points.made_safe(screening.level, screening.failed, breaks)
        design = make_design(space, breaks, x, series)
        return filled(screening, *design.normal_equations(weights, weights * y))

    if series == 1 or max(len(points.x), len(points.weights), len(breaks)) > 1:
        return in_general()

    # If no y is missing, series on one grid also share their screening and Gram matrix.
    grid = points._replace(y=jnp.zeros_like(points.x))
    screening = screen(grid)
    x, _, weights = grid.made_safe(screening.level, screening.failed, breaks)
    level = (points.y * weights).sum(axis=1) / screening.total_weight

    def without_gaps() -> tuple[Screening, Array, Array]:
        design = make_design(space, breaks, x, series)
        centred = weights * (points.y - level[:, None])
        return filled(screening._replace(level=level), *design.normal_equations(weights, centred))

    complete = jnp.isfinite(level).all() & ~screening.failed[0]
    return lax.cond(complete, without_gaps, in_general)


def _score(design: Design | SharedDesign, points: Points, unknowns: Array) -> Array:
    """`B'W r`, which is zero at the solution."""
    return design.project(points.weights * (points.y - design.values(unknowns)))


def _bridge_strength(gram: Array, bridged: Array) -> Array:
    scale = lax.stop_gradient(gram[:, :1].max(axis=0, keepdims=True))
    return jnp.where(bridged[None, None], _BRIDGE_STRENGTH * scale, 0)


def _add(first: Array, second: Array) -> Array:
    width = max(first.shape[1], second.shape[1]) - 1
    return banded.widen(first, width) + banded.widen(second, width)


def _refine(
    space: Space, points: Points, breaks: Array, gram: Array, bridged: Array
) -> tuple[Array, Array, Array]:
    """Solve by iterative refinement; returns the unknowns, the rank and y's variance."""
    design = make_design(space, breaks, points.x, len(bridged))
    penalty = _bridge_strength(gram, bridged) * bridge_penalty(space, breaks)
    factor = banded.factorise(_add(gram, penalty))

    def step(index: Array, unknowns: Array) -> Array:
        # The last step leaves the penalty out, which squares the bias that it causes.
        bending = jnp.where(index < _REFINEMENTS - 1, banded.multiply(penalty, unknowns), 0)
        return unknowns + banded.solve(factor, _score(design, points, unknowns) - bending)

    unknowns = lax.fori_loop(0, _REFINEMENTS, step, jnp.zeros_like(gram[:, 0]))
    # trace((G + P)^-1 P) counts the directions that only the penalty determines.
    undetermined = banded.trace_of_product(banded.inverse_band(factor), penalty)
    rank = space.size - jnp.round(undetermined).astype(jnp.int32)
    variance = (points.weights * points.y**2).sum(axis=1) / points.weights.sum(axis=1)
    return unknowns, rank, variance
