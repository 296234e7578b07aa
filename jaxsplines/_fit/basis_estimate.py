"""Fit one spline in a given basis, with any family, any penalty and any constraint."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.series_map import map_series
from jaxsplines._data import repairs
from jaxsplines._data.arrays import PyTree, with_rank
from jaxsplines._data.points import Data
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.status import Status, flag, merge
from jaxsplines._fit.task import Outcome, Task
from jaxsplines._results.estimate import CurveEstimate
from jaxsplines._solve.cones import Constraint, check_constraint, flag_jumps
from jaxsplines._solve.families import GAUSSIAN, Family
from jaxsplines._solve.fitted_spline import BandPosterior, FittedSpline, sums_at_optimum
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.lam_search import Smoothness, flag_interpolation
from jaxsplines._solve.model import Inputs
from jaxsplines._solve.model_smoother import ModelSmoother
from jaxsplines._solve.roughness import Roughness
from jaxsplines._solve.solve import solve
from jaxsplines._solve.spline_model import SplineModel
from jaxsplines._solve.sums import Sums
from jaxsplines._solve.variance import coefficient_covariance, variance_at
from jaxsplines._splines.basis import Basis


@pytree
class BasisEstimate(CurveEstimate):
    """The optimum of a `SplineModel`. Its posterior is a `BandPosterior`."""

    binding: Array | None
    """`(..., size)`: which inequalities of the constraint hold as equalities."""
    roughness: Roughness | None = static()
    constraint: Constraint | None = static()

    def sums(self) -> Sums:
        if self.family.is_quadratic and self.roughness is None and self.constraint is None:
            return sums_at_optimum(*self._problem)
        return FittedSpline.map(FittedSpline.sums, *self._problem)

    def posterior(self) -> PyTree:
        model, inputs, *arrays = self._problem
        free = dataclasses.replace(model, constraint=None)
        return FittedSpline.map(FittedSpline.posterior, free, inputs, *arrays)

    def leverage(self, posterior: BandPosterior) -> Array:
        if self.binding is not None:
            # Whatever the weights, close knots can make a constrained series stiff.
            with repairs.skipped(repairs.are_skipped() and self.lam is None):
                return FittedSpline.map(FittedSpline.leverage, *self._problem, self.binding)
        leverage = super().leverage(posterior)
        if self.require_data("leverages").weights is None or repairs.are_skipped():
            return leverage
        return FittedSpline.map(FittedSpline.with_stiff_leverages, *self._problem, leverage)

    def variance(self, posterior: BandPosterior, x: Array, derivative: int) -> Array:
        basis, rank = self.basis, max(x.ndim - 1, self.status.ndim)
        kernel = functools.partial(variance_at, basis.space, basis.tails, derivative)
        arrays = (
            with_rank(posterior.root, rank + 1),
            with_rank(self.breaks, rank),
            with_rank(x, rank),
        )
        variance = map_series(kernel, *arrays, rank=rank, dtype=x.dtype)
        if posterior.spread is not None:
            known = jnp.where(jnp.isnan(x), 0, x)
            for coefficients in jnp.unstack(posterior.spread, axis=-2):
                values = basis.from_bsplines(coefficients).at_offsets(known, derivative)
                variance += jnp.where(jnp.isnan(values), 0, values) ** 2
        return variance

    def covariance(self, posterior: BandPosterior) -> Array:
        (root, spread), space = posterior, self.basis.space
        kernel, rank = functools.partial(coefficient_covariance, space), self.status.ndim
        of_band = map_series(
            kernel, root, self.breaks, rank=rank, dtype=root.dtype, footprint=space.size**2
        )
        return of_band if spread is None else of_band + einsum("...mi,...mj->...ij", spread, spread)

    @property
    def _problem(self) -> tuple[SplineModel, Inputs, Array, Array]:
        model = SplineModel(self.family, self.basis.space, self.roughness, self.constraint)
        inputs = _inputs(model, self.require_data("points"), self.basis, self.lam)
        status = self.status
        if self.constraint and self.knot_counts is not None and self.lam is not None:
            # The default knots of a constrained interpolant outnumber its points, with no flag.
            status |= flag(self.lam.mantissa == 0, Status.RANK_DEFICIENT)
        return model, inputs, self.coefficients, status


class _Flags(NamedTuple):
    """What is known of a fit that decides which flags it can earn."""

    parked_knots: bool
    given_knots: bool
    chosen_lam: bool


def fit_in_basis(
    task: Task,
    family: Family = GAUSSIAN,
    constraint: Constraint | None = None,
    smoothing: tuple[Roughness, Smoothness] | None = None,
    *,
    knot_counts: Array | None = None,
    given_knots: bool = True,
) -> BasisEstimate:
    """Solve the problem that `prepare` set up, without reporting its flags.

    Args:
        knot_counts: How many knots each series uses, if the rest are parked on the right end.
        given_knots: As for `Task.outcome`.
    """
    check_constraint(constraint, task.space)
    run = functools.partial(_fit, task, family, constraint, smoothing, knot_counts, given_knots)
    roughness, smoothness = smoothing or (None, None)
    kind = task.space, task.light_points, family, constraint, roughness
    return repairs.when_needed(kind, run, (task, smoothness, knot_counts))


def _fit(
    task: Task,
    family: Family,
    constraint: Constraint | None,
    smoothing: tuple[Roughness, Smoothness] | None,
    knot_counts: Array | None,
    given_knots: bool,
) -> BasisEstimate:
    model_of = functools.partial(SplineModel, family, task.space, light_points=task.light_points)
    roughness, lam, lam_status, chosen = None, None, None, False
    if smoothing is not None:
        roughness, smoothness = smoothing
        # lam is chosen without the constraint, under which the criteria are not smooth.
        lam, lam_status = _choose_lam(model_of(roughness), task, smoothness)
        chosen = smoothness.for_each_series
    model = model_of(roughness, constraint)
    flags = _Flags(knot_counts is not None, given_knots, chosen)
    outcome, binding = _solve(model, flags, task, lam, lam_status)
    return BasisEstimate(
        **outcome._asdict(),
        family=family,
        level=task.level,
        basis=task.basis,
        data=task.data,
        knot_counts=knot_counts,
        lam=lam,
        residue=None,
        binding=binding,
        roughness=roughness,
        constraint=constraint,
    )


def _inputs(model: SplineModel, data: Data, basis: Basis, lam: Lam | None) -> Inputs:
    offset = None if model.family.is_quadratic else data.offset
    return Inputs(data.points, basis.layout(data.y.dtype), offset, lam and Lam.stack([lam]))


@functools.partial(jax.jit, static_argnums=0)
def _choose_lam(model: SplineModel, task: Task, smoothness: Smoothness) -> tuple[Lam, Array]:
    inputs = _inputs(model, task.data, task.basis, None)
    build = functools.partial(ModelSmoother, model, [0])
    lam, status = smoothness.choose(build, inputs, **model.tiling(inputs))
    return lam.of_penalty(0), status


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    model: SplineModel, flags: _Flags, task: Task, lam: Lam | None, lam_status: Array | None
) -> tuple[Outcome, Array | None]:
    inputs = _inputs(model, task.data, task.basis, lam)
    solution = solve(model, inputs)
    status = solution.status | flag_jumps(model.constraint, model.space, inputs.layout.breaks)
    if flags.chosen_lam and inputs.lam is not None:
        n_points, known_scale = solution.screening.n_points, model.family.known_scale
        status |= flag_interpolation(inputs.lam, n_points, solution.edf, known_scale)
    outcome = task.outcome(
        solution.screening,
        status if lam_status is None else merge(lam_status, status),
        solution.edf,
        solution.results,
        link=not model.family.is_quadratic,
        given_knots=flags.given_knots,
    )
    if flags.parked_knots:
        outcome = outcome._replace(status=outcome.status & ~Status.KNOT_OUTSIDE.value)
    return outcome, solution.held
