"""How least-squares fits change with their data and knots, from the normal equations.

Moving a knot only changes the polynomial that each span holds. So its effect follows from the
spans' moments, and a gradient with respect to the knots needs no further pass over the points.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, einsum
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.series_map import derivative_on_tile
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._data.status import Status, has
from jaxsplines._linalg import banded
from jaxsplines._solve.assembly import complete_grid
from jaxsplines._solve.bridge import bridge_penalty, bridge_strength
from jaxsplines._solve.design import Design, make_design, times
from jaxsplines._solve.least_squares import BRIDGE_STRENGTH, Solution, score
from jaxsplines._solve.sums import Sums, sum_over_points

T = TypeVar("T")


def solution_tangent(
    space: Space,
    points: Points,
    breaks: Array,
    solution: Solution,
    point_changes: Points,
    break_changes: Array | None,
) -> Array:
    """The change in the coefficients. Changes that are zero may be None."""
    arguments = space, points, breaks, solution, point_changes, break_changes
    in_general = functools.partial(_by_normal_equations, *arguments)
    only_y = all(a is None for a in (point_changes.x, point_changes.weights, break_changes))
    grid = complete_grid(space, points, breaks) if only_y else None
    if grid is None or point_changes.y is None:
        return in_general()

    def by_one_product() -> Array:
        operator = grid.invert()[0] * grid.weights
        changes = jnp.where(grid.weights > 0, point_changes.y, jnp.zeros_like(points.y))
        unknowns = einsum("sn,pn->sp", materialise(changes), operator)
        return space.bspline_coefficients(unknowns.T, breaks).T

    complete = (solution.n_points == grid.screening.n_points) & (solution.status == 0)
    return lax.cond((complete & ~solution.bridged).all(), by_one_product, in_general)


def _by_normal_equations(
    space: Space,
    points: Points,
    breaks: Array,
    solution: Solution,
    point_changes: Points,
    break_changes: Array | None,
) -> Array:
    failed = has(solution.status, Status.FAILED)
    level, unknowns = space.centred(solution.coefficients)
    x, y, weights = points.made_safe(level, failed, breaks)

    def pull_of_points(points: Points, breaks: Array) -> Array:
        safe = points.made_safe(level, failed, breaks)
        return score(make_design(space, breaks, safe.x, len(level)), safe, unknowns)

    def bending(breaks: Array) -> Array:
        return banded.multiply(bridge_penalty(space, breaks), unknowns)

    pull = _through_points(space, pull_of_points, points, breaks, point_changes, break_changes)
    if break_changes is not None and _moments_suffice(space):
        design = Design(space, breaks, x)
        products, loads = design.moments(weights, weights * y)
        gram = design.gram(products)
        misfit = materialise(loads - times(products, design.polynomials(unknowns)))

        def pull_of_knot(slope: Array) -> Array:
            moved = materialise(times(slope.swapaxes(0, 1), design.local(unknowns)))
            resisted = materialise(times(products, moved))
            return times(slope, misfit) - times(design.extraction, resisted)

        rates = materialise(jax.vmap(pull_of_knot)(space.extraction_slopes(breaks)))
        # Row by row, since XLA is slow at the sum that a broadcast would become in a gradient.
        moves = space.windows(break_changes)
        blocks = jnp.stack([add_rows(rate * moves) for rate in jnp.unstack(rates, axis=1)])
        pull += banded.add_up_vector(blocks, space.columns, space.size)
    else:
        gram, _ = make_design(space, breaks, x, len(level)).normal_equations(weights, y)

    strength = bridge_strength(gram, solution.bridged, BRIDGE_STRENGTH)
    if break_changes is not None:
        pull -= lax.cond(
            solution.bridged.any(),
            lambda: strength[0] * derivative_on_tile(bending, [breaks], [break_changes]),
            lambda: jnp.zeros_like(pull),
        )
    factor = banded.factorise(banded.add(gram, strength * bridge_penalty(space, breaks)))
    return derivative_on_tile(
        lambda unknowns, breaks: space.bspline_coefficients(unknowns.T, breaks).T,
        (unknowns.T, breaks),
        (banded.solve(factor, pull).T, break_changes),
    )


def sums_tangent(
    space: Space,
    points: Points,
    breaks: Array,
    coefficients: Array,
    failed: Array,
    unit: Array,
    point_changes: Points,
    break_changes: Array | None,
) -> Sums:
    """The change in the sums while the solver's unknowns stay as they are."""

    def sums(points: Points, breaks: Array) -> Sums:
        return sum_over_points(space, points, breaks, coefficients, failed)

    change = _through_points(space, sums, points, breaks, point_changes, break_changes)
    if break_changes is None or not _moments_suffice(space):
        return change
    level, unknowns = space.centred(coefficients)
    x, y, weights = points.made_safe(level, failed, breaks)
    design = Design(space, breaks, x)
    products, loads = design.moments(weights, weights * y)
    misfit = loads - times(products, design.polynomials(unknowns))
    pulls = jax.vmap(times, (0, None), 1)(space.extraction_slopes(breaks), misfit)
    rates = -2 * add_rows(pulls * design.local(unknowns)[:, None])
    by_knots = (rates * space.windows(break_changes)).sum(axis=(0, 1))
    return change._replace(residual_squares=change.residual_squares + by_knots / unit**2)


def _moments_suffice(space: Space) -> bool:
    """A change of period also moves the points, as they wrap. Steps have no windows."""
    return space.ends != "periodic" and space.degree > 0


def _through_points(
    space: Space,
    function: Callable[[Points, Array], T],
    points: Points,
    breaks: Array,
    point_changes: Points,
    break_changes: Array | None,
) -> T:
    """The part of a change in `function(points, breaks)` that the moments do not give."""
    changes = (*point_changes, None if _moments_suffice(space) else break_changes)
    if all(change is None for change in changes):
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, points, breaks))
    return derivative_on_tile(
        lambda x, y, weights, breaks: function(Points(x, y, weights), breaks),
        (*points, breaks),
        changes,
    )
