"""The RSS of a least-squares spline, as a function that is cheap to differentiate."""

import jax
from jax import Array

from jaxsplines._backend.settings import own_settings
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import ArrayInput
from jaxsplines._data.points import Points
from jaxsplines._data.report import report
from jaxsplines._fit.basis_estimate import fit_in_basis
from jaxsplines._fit.task import Task, prepare
from jaxsplines._solve.families import GAUSSIAN
from jaxsplines._solve.fitted_spline import sums_at_optimum
from jaxsplines._solve.model import Inputs
from jaxsplines._solve.roughness import Knots
from jaxsplines._solve.solve import solve
from jaxsplines._solve.spline_model import SplineModel
from jaxsplines._splines.basis import Basis


@own_settings
def knot_loss(
    x: ArrayInput, y: ArrayInput, basis: Basis, *, weights: ArrayInput | None = None
) -> Array:
    """`min over c of sum(w * (y - basis(x) @ c)**2)` for each series: the `rss` of `fit`.

    The RSS is stationary in the coefficients, so its gradient needs no derivative of the solve.
    It is differentiable to any order in the knots, the domain, x, y and the weights, and stays
    finite at coincident knots, empty spans and missing points. A series that cannot be fitted
    is NaN, with a zero gradient. Arguments and errors are as for `fit`.

    Example:
        >>> import jax.numpy as jnp, jaxsplines as js
        >>> def loss(knots):
        ...     return js.knot_loss([0, 1, 2, 3, 4], [2, 1, 0, 1, 2], js.BSplineBasis(knots, 1))
        >>> bool(jax.grad(loss)(jnp.array([1.5]))[0] < 0)  # The kink lies to the right.
        True
    """
    loss, status = _knot_loss(prepare(x, y, weights, basis))
    report(status)
    return loss


@jax.jit
def _knot_loss(task: Task) -> tuple[Array, Array]:
    estimate = fit_in_basis(task)
    return estimate.masked(estimate.sums().rss), estimate.status


def least_rss(space: Space, points: Points, breaks: Array) -> Array:
    """Each series' least RSS, which is 0 if it failed."""
    model, inputs = SplineModel(GAUSSIAN, space), Inputs(points, Knots(breaks))
    solution = solve(model, inputs)
    return sums_at_optimum(model, inputs, solution.results, solution.screening.status).rss
