"""Weighted least squares for a tile of series.

Well-conditioned series take one pass over their points and one banded solve. The few
others are gathered into small groups and refined against their residuals; where their
Gram matrix is singular, a faint penalty picks the smoothest of the solutions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.tuning import Tuned
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points, screen
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import banded
from jaxsplines._solve.assembly import CompleteGrid, complete_grid, normal_equations
from jaxsplines._solve.bridge import bridge_penalty, bridge_strength
from jaxsplines._solve.design import Design, SharedDesign, make_design

# Promised of fitted values, in standard deviations of y.
FLOAT32_ACCURACY = 1e-4
# A Gram matrix is accurate to about 1e-15, so beyond this it may well be singular.
_SINGULAR_CONDITION = 1e12
BRIDGE_STRENGTH = 1e-12
_REFINEMENTS = 4
_GROUP = Tuned(cpu=16, accelerator=4096)
_GLANCE = 16


class Solution(NamedTuple):
    """The least-squares fit of each series."""

    coefficients: Array
    """Of the B-splines, `(series, bspline_count)`; zero where the series failed."""
    rank: Array
    n_points: Array
    status: Array
    bridged: Array
    """Whether the bridge penalty took part."""


class _Limits(NamedTuple):
    """How far a series may go before its fitted values miss the promised accuracy."""

    condition: float
    """Of the Gram matrix, without refinement."""
    swing: float
    """Of the coefficients about y's mean, in standard deviations of y."""


def accuracy_limits(space: Space, dtype: DTypeLike) -> _Limits:
    accuracy = FLOAT32_ACCURACY if jnp.dtype(dtype) == jnp.float32 else 1e-9
    evaluation_error = float(jnp.finfo(dtype).eps) * (1 + space.degree / 4)
    return _Limits(accuracy / float(jnp.finfo(jnp.float64).eps), accuracy / evaluation_error)


def least_squares(space: Space, points: Points, breaks: Array, *, dtype: DTypeLike) -> Solution:
    """Fit each series, to the accuracy that results stored in `dtype` call for."""
    limits = accuracy_limits(space, dtype)
    in_general = functools.partial(_solve_each, space, points, breaks, limits)
    if (grid := complete_grid(space, points, breaks)) is None:
        solution = in_general()
    else:
        solution = lax.cond(*_by_one_product(space, points, breaks, grid, limits), in_general)
    return solution._replace(rank=solution.rank - space.idle(breaks).sum(axis=0))


def _by_one_product(
    space: Space, points: Points, breaks: Array, grid: CompleteGrid, limits: _Limits
) -> tuple[Array, Callable[[], Solution]]:
    """Whether one matrix product can fit a whole tile on one grid, and how."""
    screening, weights = grid.screening, grid.weights
    pseudoinverse, condition = grid.invert()
    operator, heaviest = pseudoinverse * weights, weights.argmax()

    def multiply() -> Array:
        # Rows add up to 1 only to within the condition number, which y's level must not meet.
        level = lax.dynamic_slice_in_dim(points.y, heaviest, 1, axis=1)
        return einsum("sn,np->sp", points.y, operator.T) + level * (1 - operator.sum(axis=1))[None]

    def shortcut() -> Solution:
        coefficients = space.bspline_coefficients(unknowns.T, breaks).T
        each = jnp.zeros(len(unknowns), jnp.int32)
        return Solution(coefficients, each + space.size, each + screening.n_points, each, each > 0)

    # By Cauchy-Schwarz, this bounds the swing whatever y is.
    gain = (pseudoinverse * operator).sum(axis=1).max() * screening.total_weight
    sound = (condition < limits.condition) & (gain < limits.swing**2) & ~screening.failed
    # A gap shows in the product. A glance at some series usually spares a tile that has gaps.
    promising = sound[0] & jnp.isfinite(points.y[:_GLANCE].sum())
    unknowns = lax.cond(promising, multiply, lambda: jnp.full((points.series, space.size), jnp.nan))
    return jnp.isfinite(unknowns.sum()), shortcut


def _solve_each(space: Space, points: Points, breaks: Array, limits: _Limits) -> Solution:
    series = max(points.series, len(breaks))
    screening = screen(points, series)
    failed = screening.failed
    gram, projected, _ = normal_equations(space, points, breaks, screening)
    factor = banded.factorise(gram)
    unknowns = jnp.where(failed[None], 0, banded.solve(factor, projected))

    # The variance that the fit explains is a lower bound on y's, and costs no pass.
    explained = (unknowns * projected).sum(axis=0) / screening.total_weight
    modest = (unknowns**2).max(axis=0) <= limits.swing**2 * explained
    waiting = ~(modest & (factor.condition < limits.condition) | failed)
    bridged = ~(factor.condition < _SINGULAR_CONDITION) & ~failed

    def refine_group(state: tuple[Array, ...]) -> tuple[Array, ...]:
        waiting = state[0]
        first, rows = lax.top_k(waiting.astype(jnp.float32), min(_GROUP(), series))
        rows = jnp.where(first > 0, rows, rows[0])
        group = jax.tree.map(
            lambda a: a if len(a) == 1 else a[rows], (points, breaks, screening.level, bridged)
        )
        updates = (False, *_refine(space, limits, gram[..., rows], *group))
        return tuple(a.at[..., rows].set(b) for a, b in zip(state, updates, strict=True))

    def refine_all(state: tuple[Array, ...]) -> tuple[Array, ...]:
        return lax.while_loop(lambda state: state[0].any(), refine_group, state)

    # The branch keeps XLA from hoisting the loop's work to where every tile pays for it.
    start = (waiting, unknowns, jnp.full(series, space.size, jnp.int32), screening.status)
    _, unknowns, rank, status = lax.cond(waiting.any(), refine_all, lambda same: same, start)
    level = jnp.where(failed, 0, screening.level)
    coefficients = space.bspline_coefficients(unknowns, breaks) + level[None]
    return Solution(coefficients.T, rank, screening.n_points, status, bridged)


def score(design: Design | SharedDesign, points: Points, unknowns: Array) -> Array:
    """`B'W r`, which is zero at the solution."""
    return design.project(points.weights * (points.y - design.values(unknowns)))


def _refine(
    space: Space,
    limits: _Limits,
    gram: Array,
    points: Points,
    breaks: Array,
    level: Array,
    bridged: Array,
) -> tuple[Array, Array, Array]:
    """Solve by iterative refinement; returns the unknowns, the rank and the flags."""
    points = points.made_safe(level, jnp.zeros_like(bridged), breaks)
    design = make_design(space, breaks, points.x, len(bridged))
    penalty = bridge_strength(gram, bridged, BRIDGE_STRENGTH) * bridge_penalty(space, breaks)
    factor = banded.factorise(banded.add(gram, penalty))

    def step(index: Array, unknowns: Array) -> Array:
        # The last step leaves the penalty out, which squares the bias that it causes.
        bending = jnp.where(index < _REFINEMENTS - 1, banded.multiply(penalty, unknowns), 0)
        return unknowns + banded.solve(factor, score(design, points, unknowns) - bending)

    unknowns = lax.fori_loop(0, _REFINEMENTS, step, jnp.zeros_like(gram[:, 0]))
    # trace((G + P)^-1 P) counts the directions that only the penalty determines.
    undetermined = banded.trace_of_product(banded.inverse_band(factor), penalty)
    rank = space.size - jnp.round(undetermined).astype(jnp.int32)
    variance = (points.weights * points.y**2).sum(axis=1) / points.weights.sum(axis=1)
    oversized = (unknowns**2).max(axis=0) > limits.swing**2 * variance
    deficient = rank < space.size
    doubtful = ~deficient & (oversized | bridged)
    status = flag(deficient, Status.RANK_DEFICIENT) | flag(doubtful, Status.ILL_CONDITIONED)
    return unknowns, rank, status
