"""Regression splines: weighted least squares in a given basis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.series_map import no_change, without_zeros
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._data.pytrees import pytree
from jaxsplines._data.report import report
from jaxsplines._data.status import Status
from jaxsplines._fit.constraints import check_constraint, constrain, fit_constrained
from jaxsplines._fit.generalised import fit_family, with_offset
from jaxsplines._results.estimator import Estimator
from jaxsplines._results.fit import Fit
from jaxsplines._results.response import as_response
from jaxsplines._results.task import Outcome, Task, map_over_design, prepare
from jaxsplines._solve.least_squares import Solution, least_squares
from jaxsplines._solve.sensitivity import solution_tangent, sums_tangent
from jaxsplines._solve.sums import Sums, sum_over_points
from jaxsplines._splines.basis import Basis


def fit(
    x: Any,
    y: Any,
    basis: Basis,
    *,
    weights: Any = None,
    family: str = "gaussian",
    offset: Any = None,
    constraint: str | None = None,
) -> Fit:
    """For each series, the spline f in `basis` that minimises `sum(w * (y - f(x))**2)`.

    Points may be unsorted and tied. A point with NaN, a mask or a zero weight is absent.
    Where the points leave f undetermined, it bridges the gap smoothly and is flagged.

    Args:
        x: `(n,)` or `(..., n)`: numbers, timestamps or dates.
        y: `(..., n)`. The leading axes of all arguments index series, and broadcast.
        basis: The spline space. It is placed on x if its knots or domain are open.
        weights: `(n,)` or `(..., n)`. These are the squares of SciPy's `w`.
        family: `"gaussian"`, or else minimise the deviance of `"poisson"` counts, with f their
            logarithm, or of `"binomial"` shares of `weights` trials, with f their logit.
        offset: `(n,)` or `(..., n)`: added to f, such as the logarithm of an exposure.
        constraint: A shape for f to keep on its whole domain: `"increasing"`, `"decreasing"`,
            `"convex"`, `"concave"` or `"nonnegative"`.

    Raises:
        ValueError: In an eager call, if no series could be fitted. If only some could
            not, those are NaN and flagged in `status`, and a `FitWarning` counts them.

    Example:
        >>> import jaxsplines as js, numpy as np
        >>> y = [[0, 1, 2, 1, 0], [4, 3, float("nan"), 1, 0]]
        >>> lines = js.fit([0, 1, 2, 3, 4], y, js.BSplineBasis([2], degree=1))
        >>> np.array(lines([0.5, 2.0]), float).round(3).tolist()
        [[0.5, 2.0], [3.5, 2.0]]
    """
    y, offset = as_response(y, family, offset)
    task = prepare(x, y, weights, basis)
    check_constraint(constraint, task.basis)
    if family != "gaussian":
        result = constrain(fit_family(task, family, offset), constraint)
    else:
        result = fit_task(task) if constraint is None else fit_constrained(task, constraint)
        result = with_offset(result, offset)
    report(result.status)
    return result


def fit_task(task: Task, knot_counts: Array | None = None, *, given_knots: bool = True) -> Fit:
    """`fit` on what `prepare` returned, without reporting.

    Args:
        knot_counts: How many knots each series uses, if the rest are parked on the right end.
        given_knots: As for `Task.outcome`.
    """
    outcome = _fit(task, knot_counts is not None, given_knots)
    return Fit._of(task, outcome, LeastSquares(), knot_counts)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _fit(task: Task, parked: bool, given_knots: bool) -> Outcome:
    breaks, _ = task.breaks()
    solution = solve(task.space, task.data.points, breaks)
    rank = solution.rank.astype(breaks.dtype)
    outcome = task.outcome(
        solution, jnp.int32(0), rank, solution.coefficients, given_knots=given_knots
    )
    return outcome._replace(status=outcome.status & ~(parked * Status.KNOT_OUTSIDE.value))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve(space: Space, points: Points, breaks: Array) -> Solution:
    """Least squares over a batch, differentiable to any order in the points and breaks."""
    kernel = functools.partial(least_squares, dtype=breaks.dtype)
    return map_over_design(kernel, space, points, breaks)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    space: Space, primals: tuple[Points, Array], tangents: tuple[Points, Array]
) -> tuple[Solution, Solution]:
    solution = solve(space, *primals)
    changes = without_zeros(tangents)
    change = map_over_design(solution_tangent, space, *primals, solution, *changes)
    constant = no_change(solution)
    return solution, constant._replace(coefficients=change)


@pytree
class LeastSquares(Estimator):
    """The RSS is stationary in the coefficients, so its gradient needs no second solve."""

    def sums(self, fit: Fit) -> Sums:
        arrays = (fit._points, fit._breaks, fit._coefficients, fit._failed)
        return sums_at_optimum(fit._basis.space, *arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sums_at_optimum(
    space: Space, points: Points, breaks: Array, coefficients: Array, failed: Array
) -> Sums:
    """The sums of a least-squares fit, differentiated as those of the optimum."""
    return map_over_design(sum_over_points, space, points, breaks, coefficients, failed)


@functools.partial(sums_at_optimum.defjvp, symbolic_zeros=True)
def _sums_jvp(space: Space, primals: tuple, tangents: tuple) -> tuple[Sums, Sums]:
    # The coefficients are fixed for this derivative, but not for a derivative of it.
    sums, changes = sums_at_optimum(space, *primals), without_zeros(tangents[:2])
    return sums, map_over_design(sums_tangent, space, *primals, sums.unit, *changes)
