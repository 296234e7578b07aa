"""What a fitted `SplineModel` gives on request: its sums, its posterior and its leverages.

Each takes a pass over the points, which the fit itself is spared. The posterior covariance over
sigma**2 is `(B'WB + lam S)^-1` at the working weights, whatever the constraint; see Wood (2017),
Generalized Additive Models: An Introduction with R.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.tangents import change_in, changing
from jaxsplines._data.arrays import PyTree
from jaxsplines._data.points import Screening
from jaxsplines._data.status import Status, has
from jaxsplines._solve import knot_slopes
from jaxsplines._solve.design import leverages
from jaxsplines._solve.equations import Prior
from jaxsplines._solve.loss import Quadratic
from jaxsplines._solve.model import Inputs
from jaxsplines._solve.problem import strength_of
from jaxsplines._solve.rank import firm_prior
from jaxsplines._solve.row_problem import RowProblem
from jaxsplines._solve.spline_model import SplineModel
from jaxsplines._solve.stiff import Stiff
from jaxsplines._solve.sums import Sums, sums_of
from jaxsplines._solve.variance import root_of

Result = TypeVar("Result")

# The root of a precision that leaves an unknown no variance, and that float32 can hold.
_RIGID = 1e36
# The most that a point's weight may be, times the variance of the unknowns near it or of any.
_MOST_NEARBY, _MOST_ANYWHERE = 1e9, 1e12


class BandPosterior(NamedTuple):
    """A covariance over sigma**2: the inverse of a band, plus a few outer products."""

    root: Array
    """`(..., size, width + 1)`: the Cholesky factor of the unknowns' precision."""
    spread: Array | None
    """`(..., m, bspline_count)`: the vectors of the outer products, if there is a penalty."""


class FittedSpline:
    """In a kernel: a model and a tile of its inputs, with the B-spline coefficients of its fit."""

    def __init__(
        self, model: SplineModel, inputs: Inputs, coefficients: Array, status: Array
    ) -> None:
        self.model, self.inputs = model, inputs
        level, self.unknowns = model.space.centred(coefficients)
        if not model.family.is_quadratic:
            level, self.unknowns = jnp.zeros_like(level), model.space.unknowns(coefficients.T)
        # A loss needs only the level and the flags, so the points are not counted again.
        uncounted = jnp.zeros_like(status)
        self.screening = Screening(uncounted, uncounted, level, status)
        self.loss = model.loss(inputs, self.screening)

    @classmethod
    def map(
        cls, method: Callable[..., Result], model: SplineModel, inputs: Inputs, *arrays: PyTree
    ) -> Result:
        """Apply `method` to a batch, given its coefficients, its status and any more arguments."""

        def kernel(inputs: Inputs, coefficients: Array, status: Array, *more: PyTree) -> Result:
            return method(cls(model, inputs, coefficients, status), *more)

        return model.map(kernel, inputs, *arrays)

    @functools.cached_property
    def stiff(self) -> Stiff:
        equations = self.model.equations(self.inputs)
        return Stiff(
            self.model,
            self.inputs,
            equations,
            self.screening.failed,
            lambda: self.loss.gram(self.unknowns),
        )

    def sums(self) -> Sums:
        return self.stiff.repaired(self.sums_of_coefficients(), _row_sums)

    def sums_of_coefficients(self) -> Sums:
        """The `sums`, but for stiff series, whose heavy points magnify the rounding of those."""
        loss = self.loss
        return sums_of(loss.family, loss.y, loss.weights, loss.link(self.unknowns))

    def posterior(self) -> BandPosterior:
        weights = self.stiff.repaired(self.loss.weights, _weights_for_band)
        equations = self.model.equations(self.inputs)
        gram = self.loss._replace(weights=weights).gram(self.unknowns)
        inverse = equations.invert(gram, self._prior(gram))
        root = root_of(inverse.factor)
        if inverse.null is None:
            return BandPosterior(root, None)
        diagonal = jnp.where(inverse.null.free.T, jnp.minimum(root[..., 0], _RIGID), _RIGID)
        convert = jax.vmap(self.model.space.bspline_coefficients, (0, None))
        spread = convert(inverse.null.spread, self.inputs.layout.breaks)
        return BandPosterior(
            root * (diagonal / root[..., 0])[..., None], jnp.moveaxis(spread, -1, 0)
        )

    def leverage(self, binding: Array) -> Array:
        """The slope of each fitted value in its own y, while the same inequalities bind."""
        equations, design = self.model.equations(self.inputs), self.loss.design
        weights = self.loss.working_problem(self.unknowns)[0]
        gram, score = design.normal_equations(weights, weights)
        prior = self._prior(gram)._replace(held=binding.T)
        inverse = equations.constrained_inverse(Quadratic(jnp.zeros(1), score, gram), prior)
        return self.with_stiff_leverages(leverages(design, inverse.trace, weights))

    def with_stiff_leverages(self, leverages: Array) -> Array:
        """Repair leverages from a band, which cannot hold the variance at a heavy point."""
        return self.stiff.repaired(leverages, lambda problem: problem.leverages(problem.solve()))

    def _prior(self, gram: Array) -> Prior:
        equations = self.model.equations(self.inputs)
        deficient = has(self.screening.status, Status.RANK_DEFICIENT)
        return firm_prior(equations, gram, strength_of(self.inputs.lam, equations, gram), deficient)


def _row_sums(problem: RowProblem) -> Sums:
    return problem.sums(problem.solve())


def _weights_for_band(problem: RowProblem) -> Array:
    """The weights, lowered where they leave a point less variance than a band can resolve."""
    fit = problem.solve()
    variances = (problem.spread(fit, undetermined=0.0) ** 2).sum(axis=1)
    nearby = einsum("sj,sjn->sn", variances, problem.design**2)
    # A penalty's null space is eliminated through every point.
    anywhere = jnp.where((problem.strength > 0).any(axis=0), variances.max(axis=1), 0)
    working = problem.by_kind(fit.factors.weights)[0]
    excess = working * jnp.maximum(nearby / _MOST_NEARBY, anywhere[:, None] / _MOST_ANYWHERE)
    return problem.loss.weights / lax.stop_gradient(jnp.maximum(excess, 1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sums_at_optimum(model: SplineModel, inputs: Inputs, coefficients: Array, status: Array) -> Sums:
    """The sums of plain least squares, whose gradient needs no derivative of the solve.

    The RSS is stationary in the coefficients, so they stay fixed for the first derivative.
    """
    return FittedSpline.map(FittedSpline.sums, model, inputs, coefficients, status)


@functools.partial(sums_at_optimum.defjvp, symbolic_zeros=True)
def _sums_jvp(model: SplineModel, primals: PyTree, tangents: PyTree) -> tuple[Sums, Sums]:
    sums = sums_at_optimum(model, *primals)

    def kernel(
        inputs: Inputs, coefficients: Array, status: Array, unit: Array, changes: Inputs
    ) -> Sums:
        def sums_at(inputs: Inputs) -> Sums:
            return FittedSpline(model, inputs, coefficients, status).sums_of_coefficients()

        moves = changes.layout.breaks
        if moves is None or not knot_slopes.moments_suffice(model.space):
            return change_in(sums_at, inputs, changes)
        fitted = FittedSpline(model, inputs, coefficients, status)
        design, loss = model.span_design(inputs, fitted.screening), fitted.loss
        moments = design.moments(loss.weights, loss.weights * loss.y)
        change = change_in(sums_at, inputs, changes._replace(layout=None))
        by_knots = knot_slopes.rss_change(design, *moments, fitted.unknowns, moves)
        squares = change.residual_squares + by_knots / unit**2
        return change._replace(residual_squares=squares, deviance=squares, pearson=squares)

    return sums, model.map(kernel, *primals, sums.unit, changing(tangents[0]))
