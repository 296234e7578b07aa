"""Score many knot sets of one space on a tile of series, in one loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    divide_or_zero,
    einsum,
    largest_row,
    safe_sqrt,
)
from jaxsplines._backend.fusion import materialise
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points, screen
from jaxsplines._linalg import banded
from jaxsplines._results.statistics import statistics_of
from jaxsplines._select.folds import FoldDesign, for_each_fold, members, sum_by_fold, without_each
from jaxsplines._solve.banded_equations import BandedEquations, BandedInverse
from jaxsplines._solve.design import (
    Design,
    leave_one_out_factors,
    leverages,
    make_design,
    suits_shared_design,
    transpose_of,
)
from jaxsplines._solve.families import GAUSSIAN
from jaxsplines._solve.ragged_periodic import RaggedPeriodicSpace, WrappedDesign
from jaxsplines._solve.rank import factor_with_bridge, rank_of
from jaxsplines._solve.sums import Sums

SelectionCriterion = Literal["cv", "loocv", "gcv", "aic", "bic"]

# Beyond this, a dense design for each fold costs more than scattering the points.
_MOST_DENSE_FOLDS = 32


class Scores(NamedTuple):
    """Each field is `(series,)` for one candidate, and `(series, candidates)` for all."""

    values: Array
    standard_errors: Array
    deficient: Array
    """Whether the whole of the data leaves some coefficient undetermined."""


class _FoldErrors(NamedTuple):
    sums: Array
    """`(series, folds)`: of the weighted squares of the held-out residuals."""
    failed: Array
    undetermined: Array


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A criterion, as a kernel."""

    space: Space
    criterion: SelectionCriterion
    folds: int
    largest_fold: int
    rounding: float
    """Errors below this multiple of y's size count as equal, so that exact fits tie."""

    def __call__(self, points: Points, fold: Array | None, breaks: Array) -> Scores:
        """Score `(series, candidates, spans + 1)` breaks; `fold` numbers the points' folds."""
        series = max(points.series, len(breaks), 1 if fold is None else len(fold))
        screening = screen(points, series)
        safe = points.made_safe(screening.level, screening.failed, breaks[:, 0])
        count = jnp.maximum(screening.n_points, 1).astype(safe.y.dtype)
        # y's level is rounded once, and its variation again through x.
        size = (safe.weights * (safe.y**2 + screening.level[:, None] ** 2 / 16)).sum(axis=1) / count
        floor = lax.stop_gradient(self.rounding**2 * size) + jnp.finfo(size.dtype).tiny

        def over_candidates(score: Callable[..., Scores], *arguments: object) -> Scores:
            scores = lax.map(
                lambda one: score(*arguments, count, floor, one), breaks.swapaxes(0, 1)
            )
            return jax.tree.map(lambda a: jnp.broadcast_to(a, (len(a), series)).T, scores)

        if fold is None:
            return over_candidates(self._from_one_fit, safe)
        fold = jnp.broadcast_to(fold, safe.y.shape)

        def in_general() -> Scores:
            sizes = sum_by_fold((safe.weights > 0).astype(count.dtype), fold, self.folds)
            errors = functools.partial(self._fold_errors, safe, fold)
            return over_candidates(_cross_validate, errors, sizes)

        def on_grid() -> Scores:
            index, used = members(fold[0], safe.weights[0] > 0, self.folds, self.largest_fold)
            weights = jnp.where(used, safe.weights[0, index], 0)
            by_fold = Points(safe.x[0, index], materialise(safe.y.T[index]), weights)
            errors = functools.partial(self._fold_errors_on_grid, by_fold)
            return over_candidates(_cross_validate, errors, used.sum(axis=1)[None])

        shared = len(points.x) == len(points.weights) == len(breaks) == 1
        if not (shared and self.suits_grid(safe.x.shape[1], series)):
            return in_general()
        alike = (safe.weights == safe.weights[:1]).all() & (fold == fold[:1]).all()
        return lax.cond(alike, on_grid, in_general)

    def suits_grid(self, points: int, series: int) -> bool:
        """Whether series that share all but y should go through matrix products."""
        padded = self.folds * self.largest_fold
        few = self.folds <= _MOST_DENSE_FOLDS and padded <= 2 * points
        return few and suits_shared_design(self.space, padded, series)

    def _fold_errors(self, points: Points, fold: Array, breaks: Array) -> _FoldErrors:
        x, y, weights = points
        space, folds, series = self.space, self.folds, len(y)
        design: Design
        if isinstance(space, RaggedPeriodicSpace):
            unrolled = FoldDesign(space.unrolled, breaks, x, fold, folds)
            design = WrappedDesign(space, _in_lanes(breaks, folds), unrolled)
        else:
            design = FoldDesign(space, breaks, x, fold, folds)
        gram, projected = design.normal_equations(weights, weights * y)
        by_fold = gram.reshape(*gram.shape[:2], folds, series)
        factor, *factored = _factorise_without_each(space, breaks, by_fold)
        others, _ = without_each(projected.reshape(-1, folds, series), axis=1)
        residuals = y - design.values(banded.solve(factor, others.reshape(projected.shape)))
        return _FoldErrors(sum_by_fold(weights * residuals**2, fold, folds), *factored)

    def _fold_errors_on_grid(self, by_fold: Points, breaks: Array) -> _FoldErrors:
        """For x and weights of shape `(folds, m)`, and y of shape `(folds, m, series)`."""
        x, y, weights = by_fold
        design = make_design(self.space, breaks, x.reshape(1, -1), y.shape[-1])
        transpose = transpose_of(design).reshape(-1, *x.shape)
        own_weights = (jnp.eye(self.folds)[..., None] * weights[None]).reshape(self.folds, -1)
        gram, _ = design.normal_equations(own_weights, own_weights)
        factor, *factored = _factorise_without_each(self.space, breaks, gram[..., None])
        factor = jax.tree.map(lambda a: jnp.repeat(a, x.shape[1], axis=-1), factor)
        predictor = banded.solve(factor, transpose_of(design)).reshape(transpose.shape)
        others, _ = without_each(einsum("pfm,fms->fps", transpose * weights[None], y), axis=0)
        residuals = y - einsum("pfm,fps->fms", predictor, others)
        return _FoldErrors(einsum("fm,fms->sf", weights, residuals**2), *factored)

    def _from_one_fit(self, points: Points, count: Array, floor: Array, breaks: Array) -> Scores:
        x, y, weights = points
        design = make_design(self.space, breaks, x, len(y))
        gram, projected = design.normal_equations(weights, weights * y)
        factor, undetermined = _factorise(self.space, breaks, gram, gram[:, 0])
        errors = weights * (y - design.values(banded.solve(factor, projected))) ** 2

        if self.criterion == "loocv":
            trace = functools.partial(banded.trace_of_product, banded.inverse_band(factor))
            factors, alone = leave_one_out_factors(leverages(design, trace, weights))
            errors *= factors**2
            error = _standard_error(errors, weights > 0)
            value = jnp.maximum(errors.sum(axis=1) / count, floor)
            return _scores(value, error, alone.any(axis=1), undetermined)

        edf = self.space.size - self.space.idle(breaks).sum(axis=0) - undetermined
        rss = jnp.maximum(errors.sum(axis=1), count * floor)
        log_constant = GAUSSIAN.log_constant(y, weights).sum(axis=1)
        sums = Sums(rss, rss, rss, rss, log_constant, unit=jnp.ones(1))
        value = getattr(statistics_of(sums, count, edf.astype(y.dtype), False), self.criterion)
        return _scores(value, jnp.nan, edf >= count, undetermined)


def _scores(value: Array, error: Array | float, failed: Array, undetermined: Array) -> Scores:
    error = jnp.where(failed, jnp.nan, error).astype(value.dtype)
    return Scores(jnp.where(failed, jnp.inf, value), error, undetermined > 0)


def _cross_validate(
    fold_errors: Callable[[Array], _FoldErrors],
    sizes: Array,
    count: Array,
    floor: Array,
    breaks: Array,
) -> Scores:
    sums, failed, undetermined = fold_errors(breaks)
    error = _standard_error(divide_or_zero(sums, sizes), sizes > 0)
    return _scores(jnp.maximum(sums.sum(axis=1) / count, floor), error, failed, undetermined)


class _RidgedEquations(BandedEquations):
    """Equations that a ridge bridges, so that even a line counts if the data do not settle it."""

    def __init__(self, space: Space, breaks: Array, scale: Array) -> None:
        super().__init__(space, breaks, None)
        self.scale = scale

    def scales(self, gram: Array) -> Array:
        return self.scale

    def bridge(self, weights: Array) -> Array:
        return (weights * ~self.idle)[:, None]


def _factorise(
    space: Space, breaks: Array, gram: Array, whole: Array
) -> tuple[banded.Factor, Array]:
    """Factor Gram matrices, and count the directions that each leaves undetermined.

    Args:
        whole: The diagonals of the matrices from which they were got by subtraction, and whose
            rounding error they therefore have.
    """
    gram, equations = materialise(gram), _RidgedEquations(space, breaks, largest_row(whole)[None])
    cancelled = largest_row(jnp.where(gram[:, 0] > 0, whole / gram[:, 0], 1))
    factored = factor_with_bridge(equations, gram, jnp.zeros((0, 1)), jnp.array(False), cancelled)
    assert isinstance(factored.inverse, BandedInverse)
    return factored.inverse.factor, equations.dimension - rank_of(
        equations, factored.inverse, factored
    )


def _factorise_without_each(
    space: Space, breaks: Array, by_fold: Array
) -> tuple[banded.Factor, Array, Array]:
    """Factor the training sets of `(size, width + 1, folds, series)` Gram matrices.

    Returns:
        The factor, with a lane for each fold; whether some fold alone determines a part of
        the curve; and how many directions the whole of the data leaves undetermined.
    """
    *shape, folds, series = by_fold.shape
    others, whole = without_each(by_fold, axis=2)
    # The whole of the data takes the lanes of one more fold.
    grams = jnp.concatenate([others.reshape(*shape, -1), whole], axis=-1)
    diagonals = for_each_fold(whole[:, 0], folds + 1, series)
    factor, undetermined = _factorise(space, _in_lanes(breaks, folds + 1), grams, diagonals)
    undetermined = undetermined.reshape(folds + 1, series)
    failed = (undetermined[:-1] > undetermined[-1:]).any(axis=0)
    return jax.tree.map(lambda a: a[..., :-series], factor), failed, undetermined[-1]


def _in_lanes(breaks: Array, folds: int) -> Array:
    return breaks if len(breaks) == 1 else for_each_fold(breaks.T, folds, len(breaks)).T


def _standard_error(values: Array, counted: Array) -> Array:
    """Return the standard error of the mean of each row's counted values."""
    count = counted.sum(axis=1).astype(values.dtype)
    mean = divide_or_zero(values.sum(axis=1), count)
    squares = jnp.where(counted, values - mean[:, None], 0) ** 2
    return safe_sqrt(divide_or_zero(squares.sum(axis=1), count * (count - 1)))
