"""Fit all series of a tile by one matrix product, if they share everything but y.

Least squares without a constraint is linear in y: the unknowns are `(B'WB + lam S)^-1 B'W y`.
A tile that has a gap, or whose equations need a bridge or any repair, takes the general way.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.fusion import materialise
from jaxsplines._data.accuracy import largest_condition, largest_overshoot
from jaxsplines._data.arrays import PyTree
from jaxsplines._solve.design import transpose_of
from jaxsplines._solve.equations import Prior
from jaxsplines._solve.model import Inputs, Model
from jaxsplines._solve.problem import Solution, edf_of, may_feel_rounding, strength_of
from jaxsplines._solve.rank import SINGULAR_CONDITION
from jaxsplines._solve.spline_model import SplineModel
from jaxsplines._solve.stiff import Stiff

# How many series are looked at for gaps before the product is tried.
_GLANCE = 16


class SolutionOperator:
    """The `(size, n)` matrix that takes each series' y to its unknowns."""

    def __init__(self, model: SplineModel, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        grid = inputs._replace(points=inputs.points._replace(y=jnp.zeros_like(inputs.points.x)))
        self.screening = model.screen(grid)
        used, zeros, self.weights = grid.points.counted(self.screening.level, self.screening.failed)
        design = model.design(grid, used, series=inputs.series)
        gram, equations = design.normal_equations(self.weights, zeros)[0], model.equations(grid)
        prior = Prior(strength_of(inputs.lam, equations, gram))
        inverse = equations.invert(gram, prior)
        # The solver's lanes hold the points here, each with the load of a y of 1.
        self.unweighted = equations.solve(inverse, prior.strength, gram, transpose_of(design))[0]
        self.matrix = self.unweighted * self.weights
        self.conditions = inverse.conditions(gram)
        self.feels_rounding = may_feel_rounding(equations, gram, self.conditions[1])
        stiff = Stiff(model, grid, equations, self.screening.failed, lambda: gram)
        self.stiff = stiff.suspects if stiff.mask is None else stiff.mask
        self.edf = edf_of(prior, inverse, gram, inverse.dimension)

    @classmethod
    def of(cls, model: Model, inputs: Inputs) -> "SolutionOperator | None":
        """None, unless the model is linear and its series share all inputs but y."""
        if not (isinstance(model, SplineModel) and model.has_free_level and not model.constraint):
            return None
        x, _, weights = inputs.points
        others = jax.tree.leaves((x, weights, inputs.layout, inputs.lam))
        shared = all(len(leaf) == 1 for leaf in others) and model.is_dense(inputs, inputs.series)
        return cls(model, inputs) if shared else None

    def apply(self, dtype: DTypeLike) -> tuple[Array, Callable[[], Solution]]:
        """Whether the product fits every series accurately, and a function for that solution."""
        y, screening, matrix = self.inputs.points.y, self.screening, self.matrix
        # By the Cauchy-Schwarz inequality, this bounds the overshoot whatever y is.
        gain = (self.unweighted * matrix).sum(axis=1).max() * screening.total_weight
        whole, of_gram = self.conditions
        sound = (whole < SINGULAR_CONDITION) & (of_gram < largest_condition(dtype))
        sound &= (gain < largest_overshoot(self.model.degree, dtype) ** 2) & ~screening.failed

        sound &= ~self.stiff & ~(self.feels_rounding & (jnp.dtype(dtype) == jnp.float32))

        def multiply() -> Array:
            # Rows add up to 1 only to within the condition number, which y's level must not meet.
            level = lax.dynamic_slice_in_dim(y, self.weights.argmax(), 1, axis=1)
            return einsum("sn,np->sp", y, matrix.T) + level * (1 - matrix.sum(axis=1))[None]

        def solution() -> Solution:
            ok = jnp.zeros(1, jnp.int32)
            return Solution(
                self._results(unknowns), self.edf, unknowns, screening, ok, ok > 0, None
            )

        # A gap shows in the product. A glance at some series usually spares a tile that has gaps.
        promising = sound[0] & jnp.isfinite(y[:_GLANCE].sum())
        unknowns = lax.cond(promising, multiply, lambda: jnp.full((len(y), len(matrix)), jnp.nan))
        return jnp.isfinite(unknowns.sum()), solution

    def applies_to(self, solution: Solution) -> Array:
        """Whether the matrix holds for every series of a tile with this solution."""
        complete = solution.screening.n_points == self.screening.n_points
        return (complete & (solution.status == 0) & ~solution.screening.failed & ~self.stiff).all()

    def tangents(self, y_change: Array) -> tuple[PyTree, Array, Array]:
        """The changes in the results, the edf and the unknowns, for a change in y."""
        changes = jnp.where(self.weights > 0, y_change, jnp.zeros_like(self.inputs.points.y))
        unknowns = einsum("sn,pn->sp", materialise(changes), self.matrix)
        return self._results(unknowns), jnp.zeros(len(unknowns)), unknowns

    def _results(self, unknowns: Array) -> Array:
        return self.model.space.bspline_coefficients(unknowns.T, self.inputs.layout.breaks).T
