"""Fits of counts and proportions in a given basis, with or without a penalty."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import AnyArray, to_device, with_rank
from jaxsplines._data.points import Points
from jaxsplines._data.pytrees import pytree, replace, static
from jaxsplines._data.status import merge
from jaxsplines._fit.penalised import PenalisedEstimator, tiled
from jaxsplines._results.estimator import Estimator, Posterior
from jaxsplines._results.fit import Fit
from jaxsplines._results.response import working_weights
from jaxsplines._results.task import Data, Outcome, Task
from jaxsplines._solve.design import make_design
from jaxsplines._solve.families import FAMILIES, LikelihoodSums
from jaxsplines._solve.family_smoother import FamilySmoother
from jaxsplines._solve.lam import Lam, Smoothness
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.penalty import Roughness


@pytree
class FamilyEstimator(Estimator):
    """Maximum likelihood, which at its optimum is a `linear` estimator on working weights."""

    linear: Estimator
    family: str = static()

    def lam(self, fit: Fit) -> Any:
        return self.linear.lam(fit)

    def sums(self, fit: Fit) -> LikelihoodSums:
        def kernel(
            space: Space,
            points: Points,
            breaks: Array,
            coefficients: Array,
            offset: Array | None,
            failed: Array,
        ) -> LikelihoodSums:
            x, y, weights = points.made_safe(jnp.zeros(len(failed)), failed, breaks)
            link = make_design(space, breaks, x, len(failed)).values(space.unknowns(coefficients.T))
            return FAMILIES[self.family].sums(y, weights, link if offset is None else link + offset)

        return self._over_points(kernel, fit, fit._coefficients, fit._offset, fit._failed)

    def posterior(self, fit: Fit) -> Posterior:
        return self.linear.posterior(self._working(fit))

    def leverage(self, fit: Fit) -> Array:
        return self.linear.leverage(replace(self._working(fit), _posterior=fit._posterior))

    def _working(self, fit: Fit) -> Fit:
        points = fit._points
        weights = working_weights(self.family, points, fit._at_data("weights").link)
        return replace(fit, _data=Data(points.x, points.y, weights))


def with_offset(fit: Fit, offset: AnyArray | None) -> Fit:
    """The fit, told of the offset that `as_response` returned."""
    if offset is None:
        return fit
    return replace(fit, _offset=_on_device(offset, fit._require_data("offset")))


def fit_family(task: Task, family: str, offset: AnyArray | None) -> Fit:
    """`fit` for a family, on what `prepare` returned, without reporting."""
    # Every basis has a penalty of order 0, and lam = 0 switches it off.
    nothing = Roughness("derivative", 0), Smoothness.checked(0.0, None, "reml", False)
    fit = smooth_family(task, family, offset, *nothing)
    return replace(fit, _estimator=FamilyEstimator(Estimator(), family))


def smooth_family(
    task: Task, family: str, offset: AnyArray | None, roughness: Roughness, smoothness: Smoothness
) -> Fit:
    """`smooth` for a family, on what `prepare` returned, without reporting."""
    if smoothness.criterion == "loocv":
        raise ValueError(
            f'criterion="loocv" needs Gaussian errors. For family={family!r} use "reml" or "gcv".'
        )
    offset = None if offset is None else _on_device(offset, task.data)
    outcome, lam = _smooth(family, roughness, task, offset, smoothness)
    estimator = FamilyEstimator(PenalisedEstimator(lam, roughness), family)
    return replace(Fit._of(task, outcome, estimator), _offset=offset)


def _on_device(offset: AnyArray, data: Data) -> Array:
    return to_device(with_rank(offset, data.rank), data.y.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _smooth(
    family: str, roughness: Roughness, task: Task, offset: Array | None, smoothness: Smoothness
) -> tuple[Outcome, Lam]:
    space = task.space

    def build(points: Points, basis: Basis, offset: Array | None) -> FamilySmoother:
        breaks, penalty = basis.breaks(jnp.float64)[0], roughness.on(basis)
        offset = jnp.zeros((1, 1)) if offset is None else offset
        return FamilySmoother(FAMILIES[family], space, points, offset, breaks, penalty)

    def kernel(lam: Lam, *operands: Any) -> tuple:
        smoother = build(*operands)
        unknowns, edf, status = smoother.solve(lam.strength(smoother.log_unit))
        coefficients = space.bspline_coefficients(unknowns, smoother.breaks).T
        return smoother.screening, status, edf, coefficients

    operands, tiling = tiled(space, task.data.points, task.basis)
    lam, lam_status = smoothness.settle(build, *operands, offset, **tiling)
    screening, of_solve, edf, coefficients = map_series(kernel, lam, *operands, offset, **tiling)
    status = merge(lam_status, of_solve)
    return task.outcome(screening, status, edf, coefficients, link=True), lam
