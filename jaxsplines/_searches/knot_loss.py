"""The RSS of a least-squares spline, as a function that is cheap to differentiate."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._fitting.data import Data, map_over_design, prepare
from jaxsplines._fitting.regression import solve
from jaxsplines._fitting.report import report
from jaxsplines._kernels.least_squares import Solution
from jaxsplines._kernels.residuals import sum_over_points
from jaxsplines._kernels.screening import Points
from jaxsplines._kernels.space import Space
from jaxsplines._kernels.status import Status, has, merge
from jaxsplines._splines.basis import Basis


def knot_loss(x: Any, y: Any, basis: Basis, *, weights: Any = None) -> Array:
    """`min over c of sum(w * (y - basis(x) @ c)**2)` for each series: the `rss` of `fit`.

    The RSS is stationary in the coefficients, so its gradient needs no derivative of the solve.
    It is differentiable to any order in the knots, the domain, x, y and the weights, and stays
    finite at coincident knots, empty spans and missing points. A series that cannot be fitted
    is NaN, with a zero gradient. Arguments and errors are as for `fit`.

    Example:
        >>> import jaxsplines as js
        >>> def loss(knots):
        ...     return js.knot_loss([0, 1, 2, 3, 4], [2, 1, 0, 1, 2], js.BSplineBasis(knots, 1))
        >>> bool(jax.grad(loss)(jnp.array([1.5]))[0] < 0)  # The kink lies to the right.
        True
    """
    data, placed, rounded_from = prepare(x, y, weights, basis)
    space = dataclasses.replace(placed._space, points_outside=basis._domain is not None)
    loss, status = _knot_loss(space, data, placed, rounded_from)
    report(status)
    return loss


@functools.partial(jax.jit, static_argnums=0)
def _knot_loss(space: Space, data: Data, basis: Basis, rounded_from: Array) -> tuple[Array, Array]:
    breaks, basis_status = basis._breaks(data.y.dtype)
    rss, status = least_rss(space, data.points, breaks)
    status = merge(status, basis_status, data.coarse_x(basis, rounded_from))
    return jnp.where(has(status, Status.FAILED), jnp.nan, rss), status


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def least_rss(space: Space, points: Points, breaks: Array) -> tuple[Array, Array]:
    """Each series' least RSS, which is 0 if it failed, and its status."""
    return _rss(space, solve(space, points, breaks), points, breaks)


@least_rss.defjvp
def _least_rss_jvp(space: Space, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # The solution is fixed for this derivative, but not for a derivative of it.
    return jax.jvp(functools.partial(_rss, space, solve(space, *primals)), primals, tangents)


def _rss(space: Space, solution: Solution, points: Points, breaks: Array) -> tuple[Array, Array]:
    failed = has(solution.status, Status.FAILED)
    sums = map_over_design(sum_over_points, space, points, breaks, solution.coefficients, failed)
    return sums.residual_squares, solution.status
