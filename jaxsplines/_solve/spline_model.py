"""The model of one spline: a space, with any family, any penalty and any constraint."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxsplines._backend.long_series import sum_over_segments
from jaxsplines._backend.tangents import any_change, change_in, changing
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points, Screening
from jaxsplines._solve import knot_slopes
from jaxsplines._solve.banded_equations import BandedEquations
from jaxsplines._solve.cone_equations import ConeEquations
from jaxsplines._solve.cones import SHAPES, Constraint, cone_of
from jaxsplines._solve.design import (
    Design,
    SpanDesign,
    make_design,
    suits_shared_design,
    tile_footprint,
)
from jaxsplines._solve.families import Family
from jaxsplines._solve.loss import Loss, Quadratic
from jaxsplines._solve.model import Inputs, Model, Optimum
from jaxsplines._solve.roughness import Roughness
from jaxsplines._solve.row_problem import RowFit, RowProblem


def has_free_level(
    family: Family, constraint: Constraint | None, roughness: Roughness | None = None
) -> bool:
    """Whether adding a constant to y adds just that constant to a spline's fit."""
    bounded = constraint in [name for name, shape in SHAPES.items() if shape.order == 0]
    shrunk = roughness is not None and roughness.shrinks_level
    return family.is_quadratic and not bounded and not shrunk


@dataclasses.dataclass(frozen=True)
class SplineModel(Model):
    """A model of one spline, whose layout is `Knots` and whose results are its coefficients."""

    space: Space
    roughness: Roughness | None = None
    constraint: Constraint | None = None

    @property
    def degree(self) -> int:
        return self.space.degree

    @property
    def has_free_level(self) -> bool:
        return has_free_level(self.family, self.constraint, self.roughness)

    def is_dense(self, inputs: Inputs, series: int) -> bool:
        """Whether this many series of a tile would share one dense design."""
        x, breaks = inputs.points.x, inputs.layout.breaks
        return len(x) == len(breaks) == 1 and suits_shared_design(self.space, x.shape[1], series)

    def shares_gram(self, inputs: Inputs) -> bool:
        # Without a constraint, a `SolutionOperator` has already taken the series that are alike.
        return self.constraint is not None and self.is_dense(inputs, inputs.series)

    def design(self, inputs: Inputs, used: Array, series: int | None = None) -> Design:
        breaks = inputs.layout.breaks
        x = inputs.points.finite_x(used, breaks)
        return make_design(self.space, breaks, x, series or len(used))

    def span_design(self, inputs: Inputs, screening: Screening) -> SpanDesign:
        """The design in the form that has each span's moments, even on a shared grid."""
        breaks = inputs.layout.breaks
        x = inputs.points.made_safe(screening.level, screening.failed, breaks).x
        return SpanDesign(self.space, breaks, x)

    def equations(self, inputs: Inputs) -> BandedEquations:
        space, breaks, penalty = self.space, inputs.layout.breaks, None
        if self.roughness is not None:
            penalty = self.roughness.on(space, inputs.layout)
            if inputs.lam is not None:
                penalty = penalty.unsplit(inputs.lam.mantissa[:, 0] == 0, space.idle(breaks))
        if self.constraint is None:
            return BandedEquations(space, breaks, penalty)
        return ConeEquations(space, breaks, penalty, cone_of(self.constraint, space, breaks))

    def results(self, optimum: Optimum) -> Array:
        return self._coefficients(optimum.inputs, optimum.screening, optimum.unknowns)

    def row_results(self, problem: RowProblem, fit: RowFit) -> Array:
        return self._coefficients(problem.inputs, problem.screening, problem.unknowns(fit))

    def _coefficients(self, inputs: Inputs, screening: Screening, unknowns: Array) -> Array:
        coefficients = self.space.bspline_coefficients(unknowns, inputs.layout.breaks)
        return (coefficients + screening.level[None]).T

    def footprint(self, inputs: Inputs) -> int:
        x = inputs.points.x
        shared = all(math.prod(array.shape[:-1]) == 1 for array in (x, inputs.layout.breaks))
        footprint = tile_footprint(self.space, x.shape[-1], shared)
        # The search for a face takes many small steps, which wider tiles repay.
        return footprint if self.constraint is None else footprint // 2

    def first_quadratic(self, inputs: Inputs, screening: Screening, loss: Loss) -> Quadratic:
        if not self.family.is_quadratic:
            return loss.working_quadratic()
        return _normal_equations(self, inputs._replace(lam=None), screening)

    def score_change(
        self, inputs: Inputs, screening: Screening, unknowns: Array, changes: Inputs
    ) -> tuple[Quadratic, Array]:
        moves = changes.layout.breaks
        if moves is None or not knot_slopes.moments_suffice(self.space):
            return super().score_change(inputs, screening, unknowns, changes)

        design = self.span_design(inputs, screening)
        weights, response, deviances = self.loss(inputs, screening).working_problem(unknowns)
        products, loads = design.moments(weights, response)
        quadratic = Quadratic(deviances.sum(axis=1), design.gathered(loads), design.gram(products))
        by_knots = knot_slopes.score_change(design, products, loads, unknowns, moves)
        by_points = self.direct_score_change(
            inputs, screening, unknowns, changes._replace(layout=None)
        )
        return quadratic, by_knots + by_points


def _in_one_pass(model: SplineModel, inputs: Inputs, screening: Screening) -> Quadratic:
    """Least squares' normal equations. A long series never has its whole design made for them."""

    def of_segment(*points: Array) -> Quadratic:
        return model.loss(inputs._replace(points=Points(*points)), screening).working_quadratic()

    return sum_over_segments(of_segment, *inputs.points, padding=jnp.nan)


_normal_equations = jax.custom_jvp(_in_one_pass, nondiff_argnums=(0,))


@functools.partial(_normal_equations.defjvp, symbolic_zeros=True)
def _normal_equations_jvp(
    model: SplineModel, primals: tuple[Inputs, Screening], tangents: tuple[Inputs, Screening]
) -> tuple[Quadratic, Quadratic]:
    """One pass makes both sums, which must not hide that y leaves the Gram matrix alone."""
    (inputs, screening), changes = primals, changing(tangents[0])
    quadratic = _normal_equations(model, inputs, screening)
    if any_change(changes.layout, changes.points.x, changes.points.weights):
        return quadratic, change_in(lambda a: _in_one_pass(model, a, screening), inputs, changes)

    def parts_with_y(inputs: Inputs) -> tuple[Array, Array]:
        loss = model.loss(inputs, screening)
        _, response, deviances = loss.working_problem()
        return deviances.sum(axis=1), loss.design.project(response)

    constant: Any = SymbolicZero(jax.typeof(quadratic.gram))
    return quadratic, Quadratic(*change_in(parts_with_y, inputs, changes), constant)
