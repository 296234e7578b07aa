"""An additive model, `link = intercept + f1(x1) + f2(x2) + ...`, as a `Model` for the solver.

See Wood (2017), Generalized Additive Models: An Introduction with R.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._additive.block import Block
from jaxsplines._backend.arithmetic import divide_or_zero, einsum, safe_sqrt
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.series_map import TILE
from jaxsplines._data.points import Screening
from jaxsplines._linalg import dense
from jaxsplines._solve.dense_design import DenseDesign
from jaxsplines._solve.dense_equations import DenseEquations, DenseInverse
from jaxsplines._solve.loss import Loss
from jaxsplines._solve.model import Inputs, Model, Optimum
from jaxsplines._solve.penalty import stack_rows
from jaxsplines._solve.rank import firm_prior
from jaxsplines._solve.reweighting import damped
from jaxsplines._solve.roughness import Roughness
from jaxsplines._solve.row_problem import RowFit, RowProblem
from jaxsplines._solve.stiff import weight_range
from jaxsplines._solve.sums import Sums, sums_of
from jaxsplines._splines.basis import Basis

# Each tile forms the design anew, so it takes at least this many series.
_FEWEST_IN_TILE = 32
# The standard error of what the data leave undetermined, in those of a single point.
_VAST = 100.0


class Table(NamedTuple):
    """The layout of an `AdditiveModel`. Its arrays are `(..., n)`."""

    bases: tuple[Basis, ...]
    columns: tuple[Array, ...]
    """Measured on their bases' axes."""
    counted: Array
    """1 on the rows over which the terms are centred."""


class Results(NamedTuple):
    """What a fit keeps, in terms of the intercept and then every term's B-splines."""

    coefficients: Array
    spread: Array
    """`(..., unknowns, coefficients)`: its Gram matrix is their covariance over sigma**2."""
    term_edf: Array
    sums: Sums


class _BlockDesign(DenseDesign):
    """It keeps its blocks, since centring them again would take another pass over the rows."""

    def __init__(self, blocks: list[Block]) -> None:
        super().__init__(materialise(dense.side_by_side([b.columns() for b in blocks])))
        self.blocks = blocks


@dataclasses.dataclass(frozen=True)
class AdditiveModel(Model):
    """The kinds of the terms. It omits their names, so that new names never recompile."""

    degrees: tuple[int, ...]
    factors: tuple[bool, ...]
    roughness: tuple[Roughness | None, ...]

    @property
    def degree(self) -> int:
        return max(self.degrees)

    def design(self, inputs: Inputs, used: Array) -> _BlockDesign:
        return _BlockDesign(self._blocks(inputs))

    def shares_gram(self, inputs: Inputs) -> bool:
        return all(len(leaf) == 1 for leaf in jax.tree.leaves(inputs.layout))

    def changes_in_x(self, inputs: Inputs, change: Callable[[Array], Array]) -> Inputs:
        columns = tuple(map(change, inputs.layout.columns))
        return Inputs(None, Table(None, columns, None))  # type: ignore[arg-type]

    def equations(self, inputs: Inputs) -> DenseEquations:
        return DenseEquations([block.matrices() for block in self._blocks(inputs)])

    def results(self, optimum: Optimum) -> Results:
        loss, unknowns = optimum.loss, optimum.unknowns
        sums = sums_of(self.family, loss.y, loss.weights, loss.link(unknowns))
        root = self._covariance_root(optimum)
        return _results(loss, optimum.screening, unknowns, root, _term_edf(optimum), sums)

    def row_results(self, problem: RowProblem, fit: RowFit) -> Results:
        equations, (_, *penalties, bridge) = (
            problem.equations,
            problem.by_kind(fit.factors.leverages),
        )
        assert isinstance(equations, DenseEquations)
        # Every unknown has one degree of freedom, less the leverage of the rows that hold it back.
        solved = equations.sum_by_term(((fit.factors.pivots > 0) - bridge).T)
        penalised = stack_rows([leverages.sum(axis=1) for leverages in penalties])
        edf = solved - equations.term_strengths(penalised)
        edf = jnp.where(equations.term_strengths(problem.strength) == 0, jnp.round(edf), edf)
        lightest = weight_range(problem.loss.weights)[0]
        root = problem.spread(fit, _VAST * lax.rsqrt(lightest)[:, None, None])
        unknowns, sums = problem.unknowns(fit), problem.sums(fit)
        return _results(problem.loss, problem.screening, unknowns, root, edf, sums)

    def footprint(self, inputs: Inputs) -> int:
        bases, columns, counted = inputs.layout
        length, size = counted.shape[-1], sum(basis.size for basis in bases)
        footprint = max(length // 4, size**2)
        if all(math.prod(array.shape[:-1]) == 1 for array in (*columns, counted)):
            return min(footprint, max(TILE.cpu // _FEWEST_IN_TILE, size**2 // 8))
        return max(footprint, length * size // 4)

    def _blocks(self, inputs: Inputs) -> list[Block]:
        bases, columns, counted = inputs.layout
        terms = zip(bases, self.roughness, columns, self.factors, strict=True)
        return [
            Block(basis, roughness, x, None if factor else counted)
            for basis, roughness, x, factor in terms
        ]

    def _covariance_root(self, optimum: Optimum) -> Array:
        """The R for which `R'R` is the unknowns' covariance, and vast along aliased directions."""
        equations, (gram, inverse) = optimum.equations, optimum.curvature()
        assert isinstance(equations, DenseEquations) and isinstance(inverse, DenseInverse)
        if not self.family.is_quadratic:
            gram = damped(equations, gram)
        prior = firm_prior(equations, gram, optimum.prior.strength, optimum.deficient)
        matrix, _ = equations.matrix(gram, prior)
        held = inverse.held.T
        elimination = dense.eliminate(
            matrix, jnp.where(held, jnp.inf, dense.relative_floors(matrix))
        )
        vast = _VAST * safe_sqrt(divide_or_zero(optimum.screening.n_points, gram[:, 0, 0]))
        aliases = jnp.where(held[..., None], vast[:, None, None] * elimination.operations, 0)
        return elimination.root + lax.stop_gradient(aliases)


def _results(
    loss: Loss, screening: Screening, unknowns: Array, root: Array, term_edf: Array, sums: Sums
) -> Results:
    """Take the unknowns, and the root of their covariance, to B-spline coefficients."""
    assert isinstance(loss.design, _BlockDesign)
    blocks = [block.to_bsplines() for block in loss.design.blocks]
    to_bsplines = dense.block_diagonal(blocks, corner=1)
    coefficients = dense.multiply(to_bsplines, unknowns.at[0].add(screening.level)).T
    return Results(coefficients, einsum("ski,sbi->skb", root, to_bsplines), term_edf.T, sums)


def _term_edf(optimum: Optimum) -> Array:
    """`(terms, series)`: each term's share of the trace of the hat matrix."""
    equations, (gram, inverse) = optimum.equations, optimum.curvature()
    assert isinstance(equations, DenseEquations) and isinstance(inverse, DenseInverse)
    by_term = equations.sum_by_term
    edf = by_term((inverse.matrix * gram).sum(axis=2).T)
    # Separation takes weight from an unknown, but not its place in the rank.
    rank = jnp.where(optimum.deficient[None], jnp.round(edf), by_term(~inverse.held))
    return jnp.where(equations.term_strengths(optimum.prior.strength) == 0, rank, edf)
