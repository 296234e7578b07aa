"""Find the *stiff* series, whose heavy points round their light ones out of the normal equations.

The penalty between very close knots can do the same. Whatever the solver
computes for a tile, it computes again for these series from a `RowProblem`. Fits that can have none
never compile that, and tiles that have none never run it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    for_each_series,
    greater,
    lesser,
    reduce_together,
    where_rows,
)
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.tangents import change_in
from jaxsplines._data import repairs
from jaxsplines._data.arrays import PyTree, with_rank
from jaxsplines._data.points import LIGHT
from jaxsplines._solve.cone_equations import ConeEquations
from jaxsplines._solve.equations import Equations, Prior
from jaxsplines._solve.model import Inputs, Model
from jaxsplines._solve.row_problem import RowProblem

Result = TypeVar("Result")

# Below this share of the largest weight, not even refinement recovers a point.
_LOST = 1e-12
# Up to this condition the normal equations are good for every purpose, light points or not.
_HARMLESS_CONDITION = 1e8
# The most arithmetic, and memory in a gradient, that one solve of a `RowProblem` may take.
_MOST_WORK = 2**25


def weight_range(weights: Array) -> list[Array]:
    """The least and the greatest positive weight of each series, with no gradient."""
    weights = lax.stop_gradient(weights)
    return reduce_together(
        (jnp.where(weights > 0, weights, jnp.inf), lesser, jnp.inf),
        (jnp.where(weights > 0, weights, 0), greater, 0),
    )


def lightest_share(weights: Array) -> Array:
    """The least positive weight of each series over its greatest, kept from 1e-30 to 1."""
    lightest, heaviest = weight_range(weights)
    return jnp.clip(lightest / heaviest, 1e-30, 1)


def _elements(inputs: Inputs, size: int) -> int:
    """About how many numbers the rows of one series hold."""
    return (inputs.points.y.shape[1] + 4 * size) * size


@jax.jit
def has_light_points(weights: Array) -> Array:
    return lightest_share(weights) < LIGHT


def _by_weights(inputs: Inputs, equations: Equations, gram: Callable[[], Array]) -> Array:
    """The series that have light points, unless their heavy ones alone make sound equations."""

    def judge() -> Array:
        weights = lax.stop_gradient(jnp.where(inputs.points.present, inputs.points.weights, 0))
        heavy = (weights > LIGHT * weights.max(axis=1, keepdims=True)).sum(axis=1)
        matrix = lax.stop_gradient(gram())
        unpenalised = equations.invert(matrix, Prior(jnp.zeros_like(equations.log_unit)))
        sound = unpenalised.conditions(matrix)[0] < _HARMLESS_CONDITION
        # Heavy points that the curve passes through leave a misfit that is all rounding.
        sound &= heavy > len(equations.idle)
        return jnp.broadcast_to(has_light_points(weights) & ~sound, inputs.series)

    any_light = has_light_points(inputs.points.weights).any()
    return lax.cond(any_light, judge, lambda: jnp.zeros(inputs.series, bool))


def _with_slope_of(value: Array, other: Array) -> Array:
    """A value that has the derivatives of another."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return value + jnp.where(jnp.isfinite(other), other - lax.stop_gradient(other), 0)


class Stiff:
    """The stiff series of a tile.

    `mask` is `(series,)`, or None if there can be none or repairs are skipped. `suspects` is a
    cheaper mask that includes it. `beyond_repair` marks those that are wrong unless repaired.

    Args:
        gram: Gives the tile's Gram matrix, if it is needed.
    """

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        equations: Equations,
        failed: Array,
        gram: Callable[[], Array],
    ) -> None:
        self.model, self.inputs, self.size = model, inputs, len(equations.idle)
        weights, crowded = inputs.points.weights, equations.has_crowded_knots()
        weighted, short = weights.shape[1] > 1 and model.light_points is not False, None
        if isinstance(equations, ConeEquations) and inputs.lam is not None:
            short = equations.falls_short(gram(), equations.strength_for(inputs.lam))
        by_knots = crowded if short is None else crowded | short
        self.suspects = by_knots | has_light_points(weights) if weighted else by_knots
        self.mask: Array | None = None
        self.beyond_repair = crowded
        # Crowded knots alone are too rare to repay compiling the rows for every smoother.
        if repairs.are_skipped() or not (weighted or short is not None):
            return
        stiff = by_knots | _by_weights(inputs, equations, gram) if weighted else by_knots
        if _elements(inputs, self.size) * self.size <= _MOST_WORK:
            self.mask = stiff & ~failed
        else:
            self.beyond_repair |= stiff & (lightest_share(weights) < _LOST)

    def choose(self, of_stiff: Array, of_others: Array) -> Array:
        """Take each series' part from one of two arrays that have the series last."""
        if self.mask is None:
            return of_others
        return jnp.where(with_rank(self.mask, of_others.ndim - 1), of_stiff, of_others)

    def repaired(
        self, results: Result, redo: Callable[[RowProblem], Result], strength: Array | None = None
    ) -> Result:
        """Replace the results of the stiff series. Their leaves lead with the series.

        Args:
            strength: `(penalties, series)`, in place of the inputs' lams.
        """
        model = self.model

        def anew(inputs: Inputs, strength: Array | None) -> Result:
            return redo(RowProblem(model, inputs, None if strength is None else strength.T))

        operand = None if strength is None else strength.T
        if self.mask is None or model.light_points:
            return self._replaced(results, anew, self.inputs, operand)
        # Derivatives of the rows take minutes to compile, so those of the normal equations serve.
        fixed, *arguments = lax.stop_gradient((results, self.inputs, operand))
        return jax.tree.map(_with_slope_of, self._replaced(fixed, anew, *arguments), results)

    def repaired_change(
        self, tangents: Result, redo: Callable[[RowProblem], Result], changes: Inputs
    ) -> Result:
        """`repaired`, for the change in the results that some `changes` in the inputs make."""
        model = self.model

        def anew(inputs: Inputs, changes: Inputs) -> Result:
            return change_in(lambda inputs: redo(RowProblem(model, inputs)), inputs, changes)

        return self._replaced(tangents, anew, self.inputs, changes)

    def _replaced(self, results: Result, anew: Callable[..., Result], *arguments: PyTree) -> Result:
        if self.mask is None:
            return results
        series = max(len(leaf) for leaf in jax.tree.leaves(arguments))
        results = for_each_series(series, results)

        def kernel(mask: Array, results: Result, *arguments: PyTree) -> Result:
            return lax.cond(
                mask.any(), lambda: where_rows(mask, anew(*arguments), results), lambda: results
            )

        def in_small_tiles() -> Result:
            operands = self.mask, results, *arguments
            footprint = _elements(self.inputs, self.size)
            return map_series(kernel, *operands, rank=1, dtype=jnp.float64, footprint=footprint)

        return lax.cond(self.mask.any(), in_small_tiles, lambda: results)
