"""The solver, for one tile of series.

Every fit minimises `deviance(y, B c) + sum(lam * c'S c)`, perhaps inside a cone:

1. One pass over the points gives the normal equations at the family's first guess.
2. They are factored, with a bridge for the series that are singular (`rank.py`).
3. Their solution is the answer for least squares. Other families reweight (`reweighting.py`).
4. Normal equations square the design's condition. The few series for which that could show are
   refined against their residuals, which takes more passes over their points alone.
5. Series whose weights differ too much for normal equations are solved again (`stiff.py`).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import divide_or_zero, largest_row
from jaxsplines._backend.tuning import Tuned
from jaxsplines._data import repairs
from jaxsplines._data.accuracy import VISIBLE_ERROR, largest_condition, largest_overshoot
from jaxsplines._data.arrays import PyTree
from jaxsplines._data.points import Screening
from jaxsplines._data.status import Status, flag
from jaxsplines._solve.equations import Equations, Inverse, Prior
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.model import Inputs, Model, Optimum
from jaxsplines._solve.rank import Factorisation, factor_with_bridge, rank_of
from jaxsplines._solve.reweighting import Reweighting
from jaxsplines._solve.row_problem import RowProblem
from jaxsplines._solve.sensitivity import error_from_x, error_of_rows
from jaxsplines._solve.stiff import Stiff

# Each gains at least two digits, even at the condition where a series counts as singular.
_REFINEMENTS = 4
# A last refinement above this share of the unknowns shows that they still lack digits.
_LARGEST_CORRECTION = 1e-5
# Beyond this condition, the rounding of x to float32 may show in the curve.
_SUSPECT_CONDITION = 1e5
# How many series are refined together.
_GROUP = Tuned(cpu=16, accelerator=4096)


class Solution(NamedTuple):
    """The fit of each series, with the series first. Those that failed are finite."""

    results: PyTree
    """As `Model.results` gives them."""
    edf: Array
    unknowns: Array
    """`(..., size)`, for y less the screening's level."""
    screening: Screening
    status: Array
    """The solver's flags, to which the screening's are still to be added."""
    bridged: Array
    held: Array | None
    """`(..., size)`, as an `Inverse` has them."""


def strength_of(lam: Lam | None, equations: Equations, gram: Array) -> Array:
    """`(penalties, series)` strengths, each at most the one that is as good as infinite."""
    strength = equations.strength_for(lam)
    if lam is None:
        return strength
    return equations.strength_range(gram, known_scale=False).capped(strength)


def edf_of(prior: Prior, inverse: Inverse, gram: Array, rank: Array) -> Array:
    """The trace of the hat matrix. Where nothing is penalised, that is exactly the rank."""
    if not len(prior.strength):
        return rank.astype(gram.dtype)
    return jnp.where((prior.strength == 0).all(axis=0), rank, inverse.edf(gram))


def may_feel_rounding(equations: Equations, gram: Array, condition: Array) -> Array:
    """Whether the rounding of x to float32 could show in the curve."""
    # The condition takes no account of a B-spline that its points barely reach.
    diagonal = equations.diagonal(gram)
    imbalance = largest_row(diagonal) * largest_row(divide_or_zero(1, diagonal))
    return condition * imbalance > _SUSPECT_CONDITION


def _overshoots(model: Model, unknowns: Array, spread: Array, dtype: DTypeLike) -> Array:
    """Whether the unknowns are so far beyond y's spread that `dtype` cannot hold the fit."""
    bound = largest_overshoot(model.degree, dtype) * spread
    return ~(largest_row(jnp.abs(unknowns)) <= bound)


def solve_rows(dtype: DTypeLike, problem: RowProblem) -> Solution:
    """What `Problem.solve` gives, for stiff series."""
    fit = problem.solve()
    unknowns, deficient = problem.unknowns(fit), problem.deficient(fit)
    model, spread = problem.model, problem.model.spread(problem.inputs)
    shifted = error_of_rows(problem, fit, dtype) > VISIBLE_ERROR * spread
    swings = _overshoots(model, unknowns, spread, dtype)
    status = fit.status | flag(deficient, Status.RANK_DEFICIENT)
    doubt = Status.COARSE_X if jnp.dtype(dtype) == jnp.float32 else Status.ILL_CONDITIONED
    status |= jnp.where(
        status == 0, jnp.where(swings, int(Status.ILL_CONDITIONED), flag(shifted, doubt)), 0
    )
    held = fit.factors.held if problem.equations.holds_unknowns else None
    results, edf = model.row_results(problem, fit), problem.edf(fit)
    return Solution(results, edf, unknowns.T, problem.screening, status, deficient, held)


class Problem:
    """A model on one tile of its inputs, after the first pass over the points."""

    def __init__(self, model: Model, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self.screening = model.screen(inputs)
        self.failed = self.screening.failed
        self.loss, self.equations = model.loss(inputs, self.screening), model.equations(inputs)
        self.first = model.first_quadratic(inputs, self.screening, self.loss)
        self.strength = strength_of(inputs.lam, self.equations, self.first.gram)
        self.stiff = Stiff(model, inputs, self.equations, self.failed, lambda: self.first.gram)

    def solve(self, dtype: DTypeLike) -> Solution:
        """Fit each series, as accurately as results that are stored in `dtype` call for."""
        equations, first, strength = self.equations, self.first, self.strength
        # Rank is judged at the first weights, since separation drives some later ones to 0.
        factored = factor_with_bridge(equations, first.gram, strength, self.failed)
        prior, gram = factored.prior, first.gram
        inverse = (
            equations.constrained_inverse(first, prior)
            if equations.constrained
            else factored.inverse
        )
        state = equations.solve(inverse, strength, gram, first.score)
        rank = free_rank = rank_of(equations, factored.inverse, factored)
        status = jnp.int32(0)

        if not self.model.family.is_quadratic:
            reweighting = Reweighting(self.loss, equations)
            state, last = reweighting.iterate(prior, state, ~self.failed, last_step=True)
            gram, inverse = last.details.near.gram, last.details.inverse
            status = reweighting.diagnose(last)
        if equations.constrained:
            rank = rank_of(equations, inverse, factored)

        state, inexact = self._refine(factored, inverse, state, status == 0, dtype)
        deficient = free_rank < (~equations.idle).sum(axis=0)
        status |= inverse.status | flag(deficient, Status.RANK_DEFICIENT)
        if repairs.are_skipped():
            status |= repairs.mark(inexact | self.stiff.suspects)
        inexact |= self.stiff.beyond_repair
        status |= flag(~deficient & inexact, Status.ILL_CONDITIONED)

        if jnp.dtype(dtype) == jnp.float32:
            status |= self._flag_coarse_x(factored, inverse, state, status == 0)

        unknowns = jnp.where(self.failed[None], 0, state[0])
        parts = self.inputs, self.screening, self.loss, equations, prior, unknowns, deficient
        solution = Solution(
            self.model.results(Optimum(*parts, lambda: (gram, inverse))),
            edf_of(prior, inverse, gram, rank),
            unknowns.T,
            self.screening,
            status,
            factored.bridged,
            None if inverse.held is None else inverse.held.T,
        )
        return self.stiff.repaired(solution, functools.partial(solve_rows, dtype))

    def _refine(
        self,
        factored: Factorisation,
        inverse: Inverse,
        state: Array,
        converged: Array,
        dtype: DTypeLike,
    ) -> tuple[Array, Array]:
        """Refine the series that need it, and tell which may still miss the promised accuracy."""
        equations, prior = self.equations, factored.prior
        waiting = ~(factored.condition < largest_condition(dtype)) | factored.bridged
        waiting |= _overshoots(self.model, state[0], self._least_spread(state[0]), dtype)
        waiting &= converged & ~self.failed
        if repairs.are_skipped():
            return state, waiting

        def refine() -> tuple[Array, Array]:
            assert prior.bridge is not None
            bridge = equations.bridge(prior.bridge)

            def score(step: Array, unknowns: Array) -> Array:
                # The last step leaves the bridge out, which squares the bias that it causes.
                bending = equations.multiply(bridge, unknowns)
                bending = jnp.where(step < _REFINEMENTS - 1, bending, 0)
                return self._score_where(waiting, unknowns) - bending

            refined, change = equations.refine(inverse, prior.strength, state, score, _REFINEMENTS)
            spread = self.model.spread(self.inputs)
            scale = largest_row(jnp.abs(refined[0])) + spread
            inexact = ~(largest_row(jnp.abs(change)) <= _LARGEST_CORRECTION * scale)
            inexact |= _overshoots(self.model, refined[0], spread, dtype)
            return jnp.where(waiting[None, None], refined, state), waiting & inexact

        return lax.cond(waiting.any(), refine, lambda: (state, waiting))

    def _least_spread(self, unknowns: Array) -> Array:
        """A lower bound on the model's spread that costs no pass: what the fit explains of it."""
        if not self.model.family.is_quadratic:
            return self.model.spread(self.inputs)
        explained = (unknowns * self.first.score).sum(axis=0)
        return jnp.sqrt(divide_or_zero(explained, self.screening.total_weight))

    def _flag_coarse_x(
        self, factored: Factorisation, inverse: Inverse, state: Array, unflagged: Array
    ) -> Array:
        suspect = may_feel_rounding(self.equations, self.first.gram, factored.condition)
        suspect &= unflagged & ~self.failed

        def confirmed() -> Array:
            error = error_from_x(self.model, self.inputs, self.screening, inverse, state)
            return flag(error > VISIBLE_ERROR * self.model.spread(self.inputs), Status.COARSE_X)

        return repairs.flags_if(suspect, confirmed)

    def _score_where(self, waiting: Array, unknowns: Array) -> Array:
        """The score of the series that are `waiting`, a small group of them at a time."""

        def add_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            waiting, score = carry
            chosen, rows = lax.top_k(waiting.astype(jnp.float32), min(_GROUP(), len(waiting)))
            rows = jnp.where(chosen > 0, rows, rows[0])
            # Building the design anew spares the tiles that need no refinement from storing it.
            group = jax.tree.map(
                lambda leaf: leaf if len(leaf) == 1 else leaf[rows], (self.inputs, self.screening)
            )
            of_group = self.model.loss(*group).score(unknowns[:, rows])
            return waiting.at[rows].set(False), score.at[:, rows].set(of_group)

        start = (waiting, jnp.zeros_like(unknowns))
        return lax.while_loop(lambda carry: carry[0].any(), add_group, start)[1]
