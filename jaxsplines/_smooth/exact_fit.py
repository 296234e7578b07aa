"""The exact cubic smoothing spline: a natural spline with a knot at each distinct x."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import with_rank
from jaxsplines._data.points import Points
from jaxsplines._data.pytrees import pytree, replace
from jaxsplines._data.status import merge
from jaxsplines._fit.penalised import PenalisedEstimator
from jaxsplines._results.estimator import Estimator, Posterior
from jaxsplines._results.fit import Fit
from jaxsplines._results.rounding import flag_crowded_x
from jaxsplines._results.task import Data, Outcome, Task, prepare
from jaxsplines._smooth.exact import Curve, ExactSmoother, Grid, arrange, spectrum_of
from jaxsplines._solve.lam import Lam, Smoothness
from jaxsplines._solve.sums import Sums, sums_of
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.penalty import Roughness

# Where one eigendecomposition repays itself in the search on a shared grid.
_MOST_TABLE_POINTS, _FEWEST_TABLE_SERIES = 1024, 256


@pytree
class ExactPosterior(Posterior):
    """The Bayesian covariance, span by span."""

    covariances: Array
    """`(..., 10, n)`, as `ExactSmoother` gives them."""
    mean_weight: Array
    weights: Array
    """Of the sorted points."""

    def variance(self, fit: Fit, x: Array, derivative: int) -> Array:
        def kernel(curve: Curve, posterior: ExactPosterior, x: Array) -> Array:
            variance = curve.variance_at(posterior.covariances, _without_nan(x), derivative)
            return jnp.where(jnp.isnan(x), jnp.nan, variance / posterior.mean_weight[:, None])

        return _map_at(kernel, fit, self, x)

    def covariance(self, fit: Fit) -> Array:
        # Nobody asks for a dense matrix of a long series, so the banded equations will do.
        estimator = _estimator_of(fit)
        data = Data(estimator.curve.x, jnp.zeros_like(self.weights), self.weights)
        banded = PenalisedEstimator(estimator.weight, Roughness("derivative", 2))
        return banded.posterior(replace(fit, _data=data)).covariance(fit)


@pytree
class ExactEstimator(Estimator):
    """The smoothing spline, which evaluates its own curve."""

    weight: Lam
    curve: Curve

    def lam(self, fit: Fit) -> Any:
        return self.weight.restore(fit._failed)

    def evaluate(self, fit: Fit, x: Array, derivative: int, scalar: bool) -> Array:
        return _evaluate(fit._curve, x, derivative, scalar)

    def sums(self, fit: Fit) -> Sums:
        def kernel(curve: Curve, points: Points, failed: Array) -> Sums:
            x, y, weights = points.made_safe(jnp.zeros(len(failed)), failed, curve.x)
            return sums_of(y, y - curve.at(x, 0), weights)

        rank, dtype = fit.status.ndim, fit.edf.dtype
        return map_series(kernel, self.curve, fit._points, fit._failed, rank=rank, dtype=dtype)

    def posterior(self, fit: Fit) -> Posterior:
        def kernel(points: Points, grid: Grid, lam: Lam) -> Posterior:
            smoother = ExactSmoother(points, grid)
            covariances = smoother.covariances(lam.strength(smoother.log_unit))
            weights = smoother.steps.weight.T * smoother.mean_weight[:, None]
            return ExactPosterior(covariances, smoother.mean_weight, weights)

        points, grid = fit._points, _arrange(fit._require_data("bands"))[0]
        tiling: dict[str, Any] = {"rank": fit.status.ndim, "footprint": 4 * grid.x.shape[-1]}
        return map_series(kernel, points, grid, self.weight, dtype=fit.edf.dtype, **tiling)


def smooth_exactly(x: Any, y: Any, weights: Any, smoothness: Smoothness) -> Fit:
    """`smooth` without a basis, and without reporting."""
    task = prepare(x, y, weights, NaturalBasis(0))
    data = task.data
    if data.x.shape[-1] < 2:
        raise ValueError(f"A smoothing spline needs at least 2 points, got {data.x.shape[-1]}.")
    grid, knots, counts = _arrange(data)
    lam, lam_status = _settle(data, grid, smoothness)
    outcome, curve = _solve(task, grid, lam, lam_status)
    basis = replace(task.basis, knot_offsets=knots, n_knots=knots.shape[-1])
    return Fit._of(replace(task, basis=basis), outcome, ExactEstimator(lam, curve), counts)


@jax.jit
def _arrange(data: Data) -> tuple[Grid, Array, Array]:
    """The grid, the knots, and how many of those each series uses."""
    x, _, weights = data.points
    grid, breaks = map_series(arrange, x, weights, rank=data.rank, dtype=x.dtype)
    return grid, breaks[..., 1:-1], jnp.maximum(grid.distinct - 2, 0)


@jax.jit
def _settle(data: Data, grid: Grid, smoothness: Smoothness) -> tuple[Lam, Array]:
    points, count, spectrum = data.points, data.x.shape[-1], None
    tiling: dict[str, Any] = {"rank": data.rank, "dtype": data.y.dtype}
    many = data.y.size // count >= max(count, _FEWEST_TABLE_SERIES)
    if smoothness.by_evidence and many and grid.x.size == count and 2 < count <= _MOST_TABLE_POINTS:
        shared = lax.stop_gradient((points.x, points.weights, grid))
        spectrum = map_series(spectrum_of, *shared, footprint=count**2, **tiling)
    # The evidence stores nothing, so its tiles can be wide enough to repay the cost of a step.
    footprint = max(count // 8, min(count // 2, 256)) if smoothness.by_evidence else count
    return smoothness.settle(ExactSmoother, points, grid, spectrum, footprint=footprint, **tiling)


@jax.jit
def _solve(task: Task, grid: Grid, lam: Lam, lam_status: Array) -> tuple[Outcome, Curve]:
    def kernel(points: Points, grid: Grid, lam: Lam) -> tuple:
        smoother = ExactSmoother(points, grid)
        curve, edf = smoother.solve(lam.strength(smoother.log_unit))
        return smoother.screening, edf, curve.bspline_coefficients(grid.firsts), curve[1:]

    data = task.data
    results = map_series(kernel, data.points, grid, lam, rank=data.rank, dtype=data.y.dtype)
    screening, edf, coefficients, terms = results
    if data.x.dtype == jnp.float32:
        crowded = map_series(flag_crowded_x, grid.x, rank=data.rank, dtype=data.x.dtype)
        lam_status = merge(lam_status, crowded)
    outcome = task.outcome(screening, lam_status, edf, coefficients, given_knots=False)
    return outcome, Curve(grid.x, *terms)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _evaluate(fit: Fit, x: Array, derivative: int, scalar: bool) -> Array:
    def kernel(curve: Curve, failed: Array, x: Array) -> Array:
        values = curve.at(_without_nan(x), derivative)
        return jnp.where(jnp.isnan(x) | failed[:, None], jnp.nan, values)

    values = _map_at(kernel, fit, fit._failed, x)
    return values[..., 0] if scalar else values


def _map_at(kernel: Any, fit: Fit, operand: Any, x: Array) -> Array:
    """Map `kernel(curve, operand, x)`, where x may have more batch axes than the fit."""
    rank = max(x.ndim - 1, fit.status.ndim)
    extra = (1,) * (rank - fit.status.ndim)
    operands = jax.tree.map(
        lambda a: a.reshape(extra + a.shape), (_estimator_of(fit).curve, operand)
    )
    return map_series(kernel, *operands, with_rank(x, rank), rank=rank, dtype=x.dtype)


def _estimator_of(fit: Fit) -> ExactEstimator:
    assert isinstance(fit._estimator, ExactEstimator)
    return fit._estimator


def _without_nan(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, x)
