"""Fits that keep a shape: monotone, convex, concave or nonnegative."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import largest_row
from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import one_of
from jaxsplines._data.points import Points, Screening, screen
from jaxsplines._data.pytrees import pytree, replace, static
from jaxsplines._data.status import Status, edf_unless_failed, flag, merge
from jaxsplines._fit.generalised import FamilyEstimator
from jaxsplines._fit.penalised import PenalisedEstimator, tiled
from jaxsplines._results.estimator import Estimator, Posterior
from jaxsplines._results.fit import Fit
from jaxsplines._results.task import Outcome, Task
from jaxsplines._solve.assembly import assemble
from jaxsplines._solve.cones import SHAPES, can_jump, cone_of
from jaxsplines._solve.constrained import ConstrainedEquations, Stiffness
from jaxsplines._solve.constrained_family import most_likely
from jaxsplines._solve.design import make_design
from jaxsplines._solve.families import FAMILIES, Family
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.least_squares import accuracy_limits
from jaxsplines._solve.reweighting import Reweighting
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.penalty import Roughness
from jaxsplines._splines.truncated_power import TruncatedPowerBasis

# By default, a knot at every point up to 100 of them, and ever fewer for each point beyond.
_KNOTS_PER_FOURTH_ROOT = 32
_MOST_KNOTS = 256
_SHRINK_THE_LEVEL = (Roughness("derivative", 0), Roughness("difference", 0))


def check_constraint(constraint: Any, basis: Basis) -> None:
    """Raise unless the caller's choice is None, or a shape that makes sense in `basis`."""
    if constraint is None:
        return
    order, space = SHAPES[one_of(constraint, "constraint", tuple(SHAPES))][0], basis.space
    if order > 0 and space.ends == "periodic":
        raise ValueError(
            f"A periodic curve that is {constraint} is constant. With a PeriodicBasis, "
            'the only constraint is "nonnegative".'
        )
    if order == 2 and space.multiplicity > space.degree:
        raise ValueError(
            f"A {constraint} curve cannot jump, but the pieces of this basis are disconnected. "
            "Use a degree of 1 or more, and a continuity of 0 or more."
        )


def smoothing_basis(length: int) -> Basis:
    """The space of a constrained smoothing spline of `length` points, if the caller names none."""
    thinned = round(_KNOTS_PER_FOURTH_ROOT * length**0.25)
    return NaturalBasis(min(max(length - 2, 0), thinned, _MOST_KNOTS))


@dataclasses.dataclass(frozen=True)
class _Problem:
    """What is static about a constrained fit. Its methods run in kernels."""

    space: Space
    constraint: str
    roughness: Roughness | None

    def equations(self, basis: Basis, lam: Lam | None) -> Callable[[Array], ConstrainedEquations]:
        """As a function of the Gram band."""
        breaks, stiffness = basis.breaks(jnp.float64)[0], None
        if self.roughness is not None and lam is not None:
            penalty = self.roughness.on(basis)
            centred = self.roughness.kind == "ridge" and not isinstance(basis, TruncatedPowerBasis)
            stiffness = Stiffness(penalty, lam.strength(penalty.log_unit), centred)
        cone = cone_of(self.constraint, self.space, breaks)
        return functools.partial(ConstrainedEquations, self.space, breaks, cone, stiffness)

    def least_squares(
        self, points: Points, basis: Basis, lam: Lam | None, *, dtype: DTypeLike
    ) -> tuple["_Optimum", Screening]:
        """Fit each series, and flag what results stored in `dtype` cannot hold."""
        breaks, series = basis.breaks(jnp.float64)[0], _series(points, basis, lam)
        # y's level can be taken off only where neither the constraint nor the penalty sees it.
        centre = SHAPES[self.constraint][0] > 0 and self.roughness not in _SHRINK_THE_LEVEL
        screening, gram, projected, squares, condition = assemble(
            self.space, points, breaks, series, centre=centre
        )
        equations = self.equations(basis, lam)(gram)
        unknowns, face, status = equations.solve(projected)
        if lam is None:
            edf, deficient = equations.rank(face, condition)
            largest = largest_row(unknowns**2) * screening.total_weight
            oversized = largest > accuracy_limits(self.space, dtype).swing ** 2 * squares
            bridged = status & ~Status.ILL_CONDITIONED.value | Status.RANK_DEFICIENT.value
            status = jnp.where(deficient, bridged, status | flag(oversized, Status.ILL_CONDITIONED))
        else:
            edf = equations.edf(face)
        unknowns += screening.level[None]
        return self._optimum(breaks, unknowns, face.bound, edf, status), screening

    def most_likely(
        self,
        family: Family,
        points: Points,
        basis: Basis,
        lam: Lam | None,
        offset: Array | None,
        failed: Array,
    ) -> "_Optimum":
        """Fit each series of counts or proportions."""
        breaks, series = basis.breaks(jnp.float64)[0], len(failed)
        x, y, weights = points.made_safe(jnp.zeros(series), failed, breaks)
        offset = jnp.zeros((1, 1)) if offset is None else jnp.where(jnp.isfinite(offset), offset, 0)
        design: Any = make_design(self.space, breaks, x, series)
        reweighting = Reweighting(design, family, y, weights, offset)
        lowest = 0 if self.constraint == "nonnegative" else -math.inf
        results = most_likely(reweighting, self.equations(basis, lam), failed, lowest)
        return self._optimum(breaks, *results)

    def leverage(self, points: Points, basis: Basis, lam: Lam | None, bound: Array) -> Array:
        """The slope of each fitted value in its own y, while the same inequalities bind."""
        breaks, series = basis.breaks(jnp.float64)[0], len(bound)
        failed = screen(points, series).failed
        x, y, weights = points.made_safe(jnp.zeros(series), failed, breaks)
        design = make_design(self.space, breaks, x, series)
        gram, transpose = jax.vjp(lambda weights: design.normal_equations(weights, y)[0], weights)
        equations = self.equations(basis, lam)(gram)
        face = equations.face(bound.T)
        inverse = jax.grad(lambda gram: equations.leverages(face, gram).sum())(gram)
        return weights * transpose(inverse)[0]

    def _optimum(
        self, breaks: Array, unknowns: Array, bound: Array, edf: Array, status: Array
    ) -> "_Optimum":
        if SHAPES[self.constraint][0] == 2:
            status |= flag(can_jump(self.space, breaks), Status.INVALID_SETTING)
        coefficients = self.space.bspline_coefficients(unknowns, breaks)
        return _Optimum(status, edf.astype(unknowns.dtype), coefficients.T, bound.T)


class _Optimum(NamedTuple):
    status: Array
    edf: Array
    coefficients: Array
    bound: Array


@pytree
class ConstrainedEstimator(Estimator):
    """The optimum of another estimator on a cone. The posterior is that of the other."""

    free: Estimator
    bound: Array
    """`(..., size)`: the inequalities that hold as equalities."""
    constraint: str = static()

    def lam(self, fit: Fit) -> Any:
        return self.free.lam(fit)

    def posterior(self, fit: Fit) -> Posterior:
        return self.free.posterior(fit)

    def leverage(self, fit: Fit) -> Array:
        roughness, lam = _penalty_of(self.free)
        problem = _Problem(fit._basis.space, self.constraint, roughness)
        operands, tiling = tiled(problem.space, fit._points, fit._basis)
        return map_series(problem.leverage, *operands, lam, self.bound, **tiling)


def fit_constrained(task: Task, constraint: str) -> Fit:
    """`fit` with a constraint, on what `prepare` returned, without reporting."""
    outcome, bound = _fit(constraint, task)
    return Fit._of(task, outcome, ConstrainedEstimator(Estimator(), bound, constraint))


def constrain(free: Fit, constraint: str | None) -> Fit:
    """Fit again under a constraint, at the lam that `free` has without it."""
    if constraint is None:
        return free
    estimator = free._estimator
    linear = estimator.linear if isinstance(estimator, FamilyEstimator) else estimator
    roughness, lam = _penalty_of(linear)
    problem = _Problem(free._basis.space, constraint, roughness)
    status, edf, coefficients, bound = _refit(problem, free, lam)
    constrained = ConstrainedEstimator(linear, bound, constraint)
    estimator = constrained if linear is estimator else replace(estimator, linear=constrained)
    return replace(free, status=status, edf=edf, _coefficients=coefficients, _estimator=estimator)


def _penalty_of(estimator: Estimator) -> tuple[Roughness | None, Lam | None]:
    if isinstance(estimator, PenalisedEstimator):
        return estimator.roughness, estimator.weight
    return None, None


def _series(*operands: Any) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(operands))


@functools.partial(jax.jit, static_argnums=0)
def _fit(constraint: str, task: Task) -> tuple[Outcome, Array]:
    problem = _Problem(task.space, constraint, None)
    operands, tiling = tiled(task.space, task.data.points, task.basis)
    tiling["footprint"] //= 2  # The search takes many small steps, which wider tiles repay.
    kernel = functools.partial(problem.least_squares, dtype=task.data.y.dtype)
    (status, edf, coefficients, bound), screening = map_series(kernel, *operands, None, **tiling)
    return task.outcome(screening, status, edf, coefficients), bound


@functools.partial(jax.jit, static_argnums=0)
def _refit(problem: _Problem, free: Fit, lam: Lam | None) -> _Optimum:
    operands, tiling = tiled(problem.space, free._points, free._basis)
    if free.family == "gaussian":
        kernel = functools.partial(problem.least_squares, dtype=free.edf.dtype)
        optimum, _ = map_series(kernel, *operands, lam, **tiling)
    else:
        iterate = functools.partial(problem.most_likely, FAMILIES[free.family])
        optimum = map_series(iterate, *operands, lam, free._offset, free._failed, **tiling)
    # A curve that diverges when it is free may well not under the constraint.
    status = merge(free.status & ~Status.SEPARATED.value, optimum.status)
    return optimum._replace(status=status, edf=edf_unless_failed(optimum.edf, status))
