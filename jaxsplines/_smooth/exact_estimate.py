"""Fit a batch with the exact cubic smoothing spline, which has a knot at each distinct x."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.residue import split
from jaxsplines._backend.series_map import Tiling, map_series
from jaxsplines._backend.tuning import size_to_tune_for
from jaxsplines._data import repairs
from jaxsplines._data.arrays import PyTree, with_rank
from jaxsplines._data.points import Data, Points
from jaxsplines._data.pytrees import pytree, replace
from jaxsplines._data.status import merge
from jaxsplines._fit.basis_estimate import BasisEstimate
from jaxsplines._fit.rounding import flag_crowded_x, flag_merged_x, flag_shifted
from jaxsplines._fit.task import Outcome, Task
from jaxsplines._results.estimate import CurveEstimate
from jaxsplines._smooth.curve import Curve
from jaxsplines._smooth.exact import ExactSmoother, spectrum_of
from jaxsplines._smooth.grid import Grid, arrange
from jaxsplines._solve.families import GAUSSIAN
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.lam_search import Smoothness, flag_interpolation
from jaxsplines._solve.roughness import Roughness
from jaxsplines._solve.stiff import has_light_points
from jaxsplines._solve.sums import Sums, sums_of

# Where one eigendecomposition repays itself in the search on a shared grid.
_MOST_TABLE_POINTS, _FEWEST_TABLE_SERIES = 1024, 256


class ExactPosterior(NamedTuple):
    """The Bayesian covariance, span by span."""

    covariances: Array
    """`(..., 10, n)`, as `ExactSmoother` gives them."""
    mean_weight: Array
    weights: Array
    """Of the sorted points."""


@pytree
class ExactEstimate(CurveEstimate):
    """The smoothing spline, which evaluates its own `curve` and not its B-splines."""

    lam: Lam
    curve: Curve

    def less_level(self, x: Array, derivative: int = 0, scalar: bool = False) -> Array:
        return self.without_data._evaluate(x, derivative, scalar)

    def sums(self) -> Sums:
        def kernel(curve: Curve, points: Points, failed: Array) -> Sums:
            x, y, weights = points.made_safe(jnp.zeros(len(failed)), failed, curve.x)
            return sums_of(GAUSSIAN, y, weights, curve.at(x, 0))

        rank, dtype = self.status.ndim, self.edf.dtype
        return map_series(kernel, self.curve, self.points, self.failed, rank=rank, dtype=dtype)

    def posterior(self) -> ExactPosterior:
        def kernel(points: Points, grid: Grid, lam: Lam) -> ExactPosterior:
            smoother = ExactSmoother(points, grid)
            covariances = smoother.covariances(lam.strength(smoother.log_unit[0]))
            weights = smoother.steps.weight.T * smoother.mean_weight[:, None]
            return ExactPosterior(covariances, smoother.mean_weight, weights)

        grid = _arrange(self.require_data("bands"))[0]
        tiling = Tiling(rank=self.status.ndim, dtype=self.edf.dtype, footprint=4 * grid.x.shape[-1])
        return map_series(kernel, self.points, grid, self.lam, **tiling)

    def variance(self, posterior: ExactPosterior, x: Array, derivative: int) -> Array:
        def kernel(curve: Curve, posterior: ExactPosterior, x: Array) -> Array:
            variance = curve.variance_at(posterior.covariances, x, derivative)
            return variance / posterior.mean_weight[:, None]

        return self._map_at(kernel, posterior, x)

    def covariance(self, posterior: ExactPosterior) -> Array:
        # Nobody asks for a dense matrix of a long series, so the banded equations will do.
        data = Data(self.curve.x, jnp.zeros_like(posterior.weights), posterior.weights)
        fields = {name: getattr(self, name) for name in CurveEstimate.__dataclass_fields__}
        fields |= {"data": data, "roughness": Roughness("derivative", 2)}
        banded = BasisEstimate(**fields, binding=None, constraint=None)
        return banded.covariance(banded.posterior())

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def _evaluate(self, x: Array, derivative: int, scalar: bool) -> Array:
        def kernel(curve: Curve, failed: Array, x: Array) -> Array:
            return jnp.where(failed[:, None], jnp.nan, curve.at(x, derivative))

        values = self._map_at(kernel, self.failed, x)
        return values[..., 0] if scalar else values

    def _map_at(self, kernel: Callable[..., Array], operand: PyTree, x: Array) -> Array:
        """Map `kernel(curve, operand, x)`, where x may hold NaN, and have more batch axes."""

        def where_known(curve: Curve, operand: PyTree, x: Array) -> Array:
            values = kernel(curve, operand, jnp.where(jnp.isnan(x), 0, x))
            return jnp.where(jnp.isnan(x), jnp.nan, values)

        rank = max(x.ndim - 1, self.status.ndim)
        extra = (1,) * (rank - self.status.ndim)
        operands = jax.tree.map(lambda a: a.reshape(extra + a.shape), (self.curve, operand))
        return map_series(where_known, *operands, with_rank(x, rank), rank=rank, dtype=x.dtype)


def smooth_exactly(task: Task, smoothness: Smoothness) -> ExactEstimate:
    """Smooth the data of a task whose basis is a `NaturalBasis` without knots."""
    data = task.data
    if data.x.shape[-1] < 2:
        raise ValueError(f"A smoothing spline needs at least 2 points, got {data.x.shape[-1]}.")
    run = functools.partial(_smooth, task, smoothness)
    return repairs.when_needed(ExactEstimate, run, (task, smoothness))


def _smooth(task: Task, smoothness: Smoothness) -> ExactEstimate:
    data = task.data
    grid, knots, counts = _arrange(data)
    lam, lam_status = _choose_lam(data, grid, smoothness)
    outcome, curve, residue = _solve(smoothness.for_each_series, task, grid, lam, lam_status)
    basis = replace(task.basis, knot_offsets=knots, n_knots=knots.shape[-1])
    fields = outcome._asdict() | {
        "family": GAUSSIAN,
        "level": task.level,
        "basis": basis,
        "data": data,
    }
    return ExactEstimate(**fields, knot_counts=counts, lam=lam, curve=curve, residue=residue)


@jax.jit
def _arrange(data: Data) -> tuple[Grid, Array, Array]:
    """The grid, the knots, and how many of those each series uses."""
    x, _, weights = data.points
    grid, breaks = map_series(arrange, x, weights, rank=data.rank, dtype=x.dtype)
    return grid, breaks[..., 1:-1], jnp.maximum(grid.distinct - 2, 0)


@jax.jit
def _choose_lam(data: Data, grid: Grid, smoothness: Smoothness) -> tuple[Lam, Array]:
    points, count, spectrum = data.points, data.x.shape[-1], None
    rank, dtype = data.rank, data.y.dtype
    many = size_to_tune_for(data.y.size // count) >= max(count, _FEWEST_TABLE_SERIES)
    if smoothness.by_evidence and many and grid.x.size == count and 2 < count <= _MOST_TABLE_POINTS:
        shared = lax.stop_gradient((points.x, points.weights, grid))
        spectrum = map_series(spectrum_of, *shared, rank=rank, dtype=dtype, footprint=count**2)
    # The evidence stores nothing, so its tiles can be wide enough to repay the cost of a step.
    footprint = max(count // 8, min(count // 2, 256)) if smoothness.by_evidence else count
    tiling = Tiling(rank=rank, dtype=dtype, footprint=footprint)
    lam, status = smoothness.choose(ExactSmoother, points, grid, spectrum, **tiling)
    return lam.of_penalty(0), status


@functools.partial(jax.jit, static_argnums=0)
def _solve(
    chosen_lam: bool, task: Task, grid: Grid, lam: Lam, status: Array
) -> tuple[Outcome, Curve, Array | None]:
    def kernel(points: Points, grid: Grid, lam: Lam) -> PyTree:
        smoother = ExactSmoother(points, grid)
        strength = lam.strength(smoother.log_unit[0])
        curve, edf = smoother.solve(strength)
        flags = repairs.mark(has_light_points(points.weights) & repairs.are_skipped())
        if task.data.x.dtype == jnp.float32:
            flags |= _flag_coarse_x(smoother, curve, strength, points)
        coefficients = split(curve.bspline_coefficients(grid.firsts), task.data.y.dtype)
        return smoother.screening, flags, edf, coefficients, curve[1:]

    data = task.data
    results = map_series(kernel, data.points, grid, lam, rank=data.rank, dtype=data.y.dtype)
    screening, flags, edf, (coefficients, residue), terms = results
    if chosen_lam:
        status |= flag_interpolation(Lam.stack([lam]), screening.n_points, edf, known_scale=False)
    status = merge(status, flags)
    outcome = task.outcome(screening, status, edf, coefficients, given_knots=False)
    return outcome, Curve(grid.x, *terms), residue


def _flag_coarse_x(smoother: ExactSmoother, curve: Curve, strength: Array, points: Points) -> Array:
    """Flag a curve that follows bursts of x, or that heavy points turn, within their rounding."""
    crowded = flag_crowded_x(curve.x)

    def confirmed() -> Array:
        slopes = jnp.where(crowded[:, None] > 0, jnp.abs(curve.slopes) / curve.spacing[:, None], 0)
        return flag_shifted(slopes + smoother.turning(strength), curve.x, points.spread)

    suspect = crowded > 0 if smoother.stiff is None else (crowded > 0) | smoother.stiff
    merged = flag_merged_x(curve.x, smoother.grid.distinct < smoother.grid.usable)
    return merged | repairs.flags_if(jnp.broadcast_to(suspect, len(curve.values)), confirmed)
