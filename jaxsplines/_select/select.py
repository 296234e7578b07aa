"""Choose among bases, by cross-validation or an information criterion.

See Hastie, Tibshirani and Friedman (2009), The Elements of Statistical Learning, chapter 7, for
the criteria and for the rule of one standard error.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, safe_sqrt
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    BatchIndex,
    batch_shape,
    is_traced,
    one_of,
    whole_number,
    with_rank,
)
from jaxsplines._data.points import Data, Points, Screening, screen
from jaxsplines._data.pytrees import pytree, replace, select_series, static, without_shared_axes
from jaxsplines._data.report import report
from jaxsplines._data.samples import as_samples
from jaxsplines._data.status import Status, flag, has, merge
from jaxsplines._fit.basis_estimate import fit_in_basis
from jaxsplines._fit.rounding import flag_rounded_x
from jaxsplines._fit.task import Task
from jaxsplines._results.fit import Fit
from jaxsplines._select.candidates import Stack, kind_of, measure_data, stack
from jaxsplines._select.folds import deal
from jaxsplines._select.scoring import Scorer, Scores, SelectionCriterion
from jaxsplines._solve.design import tile_footprint
from jaxsplines._solve.sums import unit_of
from jaxsplines._splines.basis import Basis

_HAVE_STANDARD_ERRORS = ("cv", "loocv")
# Scores that differ by less than this share are tied.
_LEAST_DIFFERENCE = 1e-8
_merged = jax.jit(merge)


@own_settings
@pytree
class Selection:
    """The scores of each candidate on each series, and the choices. `selection[i]` picks series."""

    scores: Array
    """`(..., candidates)`: lower is better. Infinite where a candidate cannot be scored."""
    standard_errors: Array
    """Of the scores; NaN for criteria other than `"cv"` and `"loocv"`."""
    status: Array
    """The `Status` flags of each series with its chosen candidate."""
    choices: Array
    pooled_scores: tuple[Array, Array] | None
    chosen_fit: Fit | None
    criterion: SelectionCriterion = static()
    candidate_sizes: tuple[int, ...] = static()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes, which index series."""
        return self.status.shape

    @property
    def best(self) -> Array:
        """The index of the chosen candidate: `(...)`, or a scalar if the batch shares it."""
        return without_shared_axes(self.choices, self.batch_shape)

    @property
    def ok(self) -> Array:
        """True for the series that have no flag."""
        return self.status == 0

    @property
    def sizes(self) -> np.ndarray:
        """`(candidates,)`: the number of coefficients of each."""
        return np.array(self.candidate_sizes)

    @property
    def pooled(self) -> tuple[Array, Array]:
        """The `(candidates,)` scores and standard errors behind a choice with `shared=True`."""
        if self.pooled_scores is None:
            raise ValueError("Scores are pooled over the batch only with shared=True.")
        return without_shared_axes(self.pooled_scores, self.batch_shape)

    @property
    def fit(self) -> Fit:
        """Each series fitted, on all its points, in its chosen basis."""
        if self.chosen_fit is None:
            raise ValueError(
                "The candidates differ in kind, degree or tails, so no one Fit can hold them. "
                "Fit each choice i by itself: js.fit(x, y[selection.best == i], candidates[i])."
            )
        return self.chosen_fit

    def compact(self) -> "Selection":
        """The selection with a fit that no longer refers to the data."""
        return (
            self if self.chosen_fit is None else replace(self, chosen_fit=self.chosen_fit.compact())
        )

    def __getitem__(self, index: BatchIndex) -> "Selection":
        return select_series(self, self.batch_shape, index)

    def __repr__(self) -> str:
        shape = getattr(self.status, "shape", None)
        return f"Selection({self.criterion} of {len(self.sizes)} candidates, batch shape {shape})"


@own_settings
def select(
    x: ArrayInput,
    y: ArrayInput,
    candidates: Iterable[Basis],
    *,
    weights: ArrayInput | None = None,
    criterion: SelectionCriterion = "cv",
    folds: int | ArrayInput = 10,
    one_se: bool = False,
    key: Array | None = None,
    shared: bool = False,
) -> Selection:
    """For each series, the candidate basis whose least-squares fit scores lowest.

    Knots are placed once, on all the data. Cross-validation scores the mean of `w * r**2`
    over all points, each predicted without its fold. A candidate that cannot predict some
    point without that point's fold scores infinity. Ties go to the smallest basis.

    Args:
        x: `(n,)` or `(..., n)`, as for `fit`.
        y: `(..., n)`.
        candidates: The bases. Those of one kind and degree share one compilation.
        weights: `(n,)` or `(..., n)`.
        criterion: `"cv"` (k-fold), `"loocv"`, `"gcv"`, `"aic"` or `"bic"`.
        folds: For `"cv"`, a count, or a label for each point: `(n,)` or `(..., n)`.
        one_se: Take the smallest basis within one standard error of the lowest score.
        key: Deals the points to a count of folds at random, rather than in turn along x.
        shared: Make one choice for the whole batch.

    Example:
        >>> import jaxsplines as js
        >>> x = np.linspace(0, 1, 41)
        >>> y = np.stack([x, abs(x - 0.5)])
        >>> chosen = js.select(x, y, [js.BSplineBasis(k, degree=1) for k in range(4)])
        >>> chosen.best.tolist(), chosen.fit.n_knots.tolist()
        ([0, 1], [0, 1])
    """
    criterion = one_of(criterion, "criterion", get_args(SelectionCriterion))
    if one_se and criterion not in _HAVE_STANDARD_ERRORS:
        raise ValueError(f'one_se needs criterion="cv" or "loocv"; {criterion} has no errors.')
    bases = _as_candidates(candidates)
    x, y, weights = as_samples(x, y, weights)
    count, largest, labels = _as_folds(folds, key, x) if criterion == "cv" else (0, 0, None)
    positions = [leaf for basis in bases for leaf in jax.tree.leaves(basis)]
    widest = max(positions, key=np.ndim, default=None)
    x = with_rank(x, len(batch_shape(x=x, folds=labels, knots=widest))) if x.ndim else x
    task = measure_data(x, y, weights)
    data = task.data
    batch_shape(y=data.y, folds=labels, knots=widest)

    members: dict[Hashable, list[int]] = {}
    for index, basis in enumerate(bases):
        members.setdefault(kind_of(basis), []).append(index)
    stacks = [stack([bases[i] for i in group], x, task) for group in members.values()]
    order = np.argsort(np.concatenate([*members.values()]))
    sizes = np.concatenate([each.sizes for each in stacks])[order]
    outside = any(basis.domain_offsets is not None for basis in bases)
    rule = _Rule(
        criterion,
        count,
        largest,
        bool(one_se),
        bool(shared),
        outside,
        sizes=tuple(sizes.tolist()),
        order=tuple(order.tolist()),
    )
    labels = None if labels is None else with_rank(labels, data.rank)
    selection, chosen = _select(rule, task, stacks, labels, key)
    if chosen is not None:
        basis, counts = chosen
        task = Task(
            data._replace(x=stacks[0].x),
            basis,
            stacks[0].rounded_from,
            task.level,
            outside,
            task.light_points,
        )
        estimate = fit_in_basis(task, knot_counts=counts)
        status = _merged(estimate.status, selection.status)
        selection = replace(
            selection, status=status, chosen_fit=Fit(replace(estimate, status=status))
        )
    report(selection.status)
    return selection


@dataclasses.dataclass(frozen=True)
class _Rule:
    """What is static about a selection."""

    criterion: SelectionCriterion
    folds: int
    largest_fold: int
    one_se: bool
    shared: bool
    points_outside: bool
    sizes: tuple[int, ...]
    order: tuple[int, ...]
    """Where each candidate stands when the stacks are laid end to end."""


def _as_candidates(candidates: Iterable[Basis]) -> list[Basis]:
    listed = not isinstance(candidates, Basis) and isinstance(candidates, Iterable)
    bases = list(candidates) if listed else []
    if not bases or not all(isinstance(basis, Basis) for basis in bases):
        raise (ValueError if listed and not bases else TypeError)(
            "candidates must be a list of at least one basis, such as "
            f"[js.ns(df=df) for df in range(1, 9)]; got {candidates!r}."
        )
    return bases


def _as_folds(
    folds: AnyArray, key: Array | None, x: AnyArray
) -> tuple[int, int, np.ndarray | None]:
    """The number of folds, a bound on their size, and each point's fold if it has a label."""
    if np.ndim(folds) == 0:
        length = max((*x.shape[-1:], 1))
        count = min(whole_number(folds, "folds", 2), length)
        return count, -(-length // count), None
    if is_traced(folds):
        raise TypeError(
            "The number of distinct fold labels sets array shapes, so they cannot be traced. "
            "Let the transformed function close over them."
        )
    if key is not None:
        raise ValueError("Pass either fold labels or a key, which deals out a count of folds.")
    labels = np.asarray(folds)
    if labels.shape[-1:] != x.shape[-1:]:
        raise ValueError(
            f"folds needs one label for each point, but has shape {labels.shape} "
            f"where x has shape {x.shape}."
        )
    distinct, codes = np.unique(labels, return_inverse=True)
    if len(distinct) < 2:
        raise ValueError("folds needs at least two distinct labels.")
    rows = codes.reshape(-1, codes.shape[-1])
    sizes = np.bincount((rows + len(distinct) * np.arange(len(rows))[:, None]).ravel())
    # A power of two, so that other labels of the same kind do not compile again.
    largest = 1 << int(sizes.max() - 1).bit_length()
    return len(distinct), min(largest, codes.shape[-1]), codes.astype(np.int32)


@functools.partial(jax.jit, static_argnums=0)
def _select(
    rule: _Rule, task: Task, stacks: list[Stack], labels: Array | None, key: Array | None
) -> tuple[Selection, tuple[Basis, Array] | None]:
    """Score and choose. If there is one stack, also return its chosen basis and knot counts."""
    data, rank, dtype = task.data, task.data.rank, task.data.y.dtype
    screening = map_series(screen, data.points, rank=rank, dtype=dtype)
    # Scores are squares, which must stay in range until the choice is made.
    sizes = jnp.where(screening.failed[..., None] | ~data.points.present, 0, jnp.abs(data.y))
    unit = unit_of(sizes.max(axis=None if rule.shared else -1, keepdims=True))
    data = data._replace(y=data.y / unit)
    lots = None if key is None else with_rank(jax.random.uniform(key, data.x.shape[-1:]), rank)
    parts = [_score(rule, data, each, labels, lots) for each in stacks]
    scores, of_basis = jax.tree.map(
        lambda *a: (
            jnp.stack([jnp.concatenate(a, axis=-1)[..., i] for i in rule.order], axis=-1)
            if len(a) > 1
            else a[0]
        ),
        *parts,
    )
    values = jnp.where(has(of_basis, Status.INVALID_BASIS), jnp.inf, scores.values)
    failed = screening.failed[..., None]
    values, errors = (jnp.where(failed, jnp.nan, a) for a in (values, scores.standard_errors))

    pooled = _pool(rule, values, errors, screening) if rule.shared else None
    counts = screening.n_points[..., None]
    total = counts.sum() if rule.shared else counts
    best, scored = _choose(rule, total, *jax.lax.stop_gradient(pooled or (values, errors)))
    chosen = with_rank(jnp.arange(len(rule.sizes)), rank) == best[..., None]
    flags = flag(~scored, Status.UNSCORED)
    if len(stacks) > 1:
        flags |= flag((scores.deficient & chosen).any(axis=-1), Status.RANK_DEFICIENT)
        flags |= flag_rounded_x(task.data, task.basis, task.rounded_from, None, link=False)
    status = merge(screening.status, jnp.where(chosen, of_basis, 0).max(axis=-1), flags)
    if pooled is not None:
        counted = jnp.isfinite(values).any(axis=-1, keepdims=True)
        pooled = _in_units(rule, *pooled, unit, jnp.where(counted, counts, 0).sum())
    values, errors = _in_units(rule, values, errors, unit, counts)
    selection = Selection(values, errors, status, best, pooled, None, rule.criterion, rule.sizes)
    return selection, stacks[0].pick(chosen) if len(stacks) == 1 else None


def _score(
    rule: _Rule, data: Data, candidates: Stack, labels: Array | None, lots: Array | None
) -> tuple[Scores, Array]:
    dtype, length = data.y.dtype, data.x.shape[-1]
    space = dataclasses.replace(candidates.basis.space, points_outside=rule.points_outside)
    rounding, folds = max(2 * float(jnp.finfo(dtype).eps), 1e-13), rule.folds
    scorer = Scorer(space, rule.criterion, folds, rule.largest_fold, rounding)

    def kernel(
        points: Points, breaks: Array, labels: Array | None, x: Array, lots: Array | None
    ) -> Scores:
        if labels is None and folds:
            labels = deal(points._replace(x=x), folds, lots)
        return scorer(points, labels, breaks)

    breaks, status = candidates.breaks()
    points = data.points._replace(x=candidates.x)
    shared = all(math.prod(a.shape[: data.rank]) == 1 for a in (points.x, points.weights, breaks))
    footprint = tile_footprint(space, length, shared)
    if folds and not (shared and scorer.suits_grid(length, data.y.size // length)):
        footprint = max(length, folds * space.size * (space.width + 1))
    arrays = points, breaks, labels, data.x, lots
    scores = map_series(kernel, *arrays, rank=data.rank, dtype=dtype, footprint=footprint)
    return scores, status + jnp.zeros_like(scores.values, jnp.int32)


def _in_units(
    rule: _Rule, scores: Array, errors: Array, unit: Array, n_points: Array
) -> tuple[Array, Array]:
    """The scores of y, from those of `y / unit`."""
    if rule.criterion in ("aic", "bic"):
        return scores + 2 * n_points * jnp.log(unit), errors
    return scores * unit * unit, errors * unit * unit


def _pool(rule: _Rule, scores: Array, errors: Array, screening: Screening) -> tuple[Array, Array]:
    """Combine the series that can score some candidate, as independent samples."""
    axes = tuple(range(scores.ndim - 1))
    counted = jnp.isfinite(scores).any(axis=-1, keepdims=True)
    share = counted.astype(scores.dtype)
    if rule.criterion not in ("aic", "bic"):
        share *= screening.n_points[..., None]
        share = divide_or_zero(share, share.sum(axes, keepdims=True))
    total = (share * jnp.where(counted, scores, 0)).sum(axes, keepdims=True)
    parts = share * jnp.where(counted, errors, 0)
    # Squares of mean squared errors would soon overflow float32.
    unit = jax.lax.stop_gradient(parts.max(axes, keepdims=True))
    spread = unit * safe_sqrt((divide_or_zero(parts, unit) ** 2).sum(axes, keepdims=True))
    return jnp.where(counted.any(), total, jnp.inf), spread


def _choose(rule: _Rule, n_points: Array, scores: Array, errors: Array) -> tuple[Array, Array]:
    """The index of the smallest basis that qualifies, and whether any had a finite score."""
    scored = jnp.isfinite(scores)
    scores = jnp.where(scored, scores, jnp.finfo(scores.dtype).max)
    bound = lowest = scores.min(axis=-1, keepdims=True)
    # Bases that make the same fit, as happens on few distinct x, differ only by rounding.
    size = jnp.abs(lowest) + n_points.astype(scores.dtype) * (rule.criterion in ("aic", "bic"))
    slack = max(2 * float(jnp.finfo(scores.dtype).eps), _LEAST_DIFFERENCE) * size
    if rule.one_se:
        bound += jnp.where(scored & (scores == lowest), errors, 0).max(axis=-1, keepdims=True)
    sizes = with_rank(np.array(rule.sizes), scores.ndim - 1)
    sizes = jnp.where(scores - slack <= bound, sizes, max(rule.sizes) + 1)
    scores = jnp.where(sizes == sizes.min(axis=-1, keepdims=True), scores, jnp.inf)
    best = (scores - slack <= scores.min(axis=-1, keepdims=True)).argmax(axis=-1)
    return best.astype(jnp.int32), scored.any(axis=-1)
