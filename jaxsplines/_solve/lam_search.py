"""Choose the lams of any `Smoother`, and differentiate the choice implicitly.

One lam comes from a global search along `log(lam)`. With several terms, such a search along each
in turn finds the right valley, and Newton's method finds its floor. A chosen lam keeps the slope
of the criterion at zero, or the edf at its target, which says how it moves with the data.

Positions are `log(lam)`, shaped `(penalties, choices)`. A choice serves one series, or all.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.tangents import change_in, changing, no_change
from jaxsplines._data.arrays import AnyArray, ArrayInput, PyTree, as_array, one_of, with_rank
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import dense
from jaxsplines._optimise import joint_search
from jaxsplines._optimise.line_search import Score, find_root, minimise
from jaxsplines._solve.criteria import Criterion, Smoother
from jaxsplines._solve.lam import LARGEST_LOG, Lam

Result = TypeVar("Result")

# A target edf may lie this far beyond the ends of the search, in log(lam).
_MARGIN_BELOW, _MARGIN_ABOVE = 4.0, 12.0
_EDF_TOLERANCE = 1e-3
# Where a search over several terms starts, between the faintest strength and the stiffest.
_START = 0.55
_MOST_APPROXIMATIONS = 4
# A fit that leaves less than this share of the points' degrees of freedom interpolates them.
_LEAST_SPARE_SHARE = 0.02


@pytree
class Smoothness:
    """How the caller wants lam to be set. At most one of `lam` and `edf` is given."""

    lam: Lam | None
    edf: AnyArray | None
    criterion: Criterion = static()
    shared: bool = static()

    @classmethod
    def checked(
        cls, lam: ArrayInput | None, edf: ArrayInput | None, criterion: Criterion, shared: bool
    ) -> "Smoothness":
        criterion = one_of(criterion, "criterion", get_args(Criterion))
        if lam is not None and edf is not None:
            raise ValueError("lam and edf each set the smoothness. Pass one of them, not both.")
        target = None if edf is None else as_array(edf, "edf")
        if shared and target is not None and target.size > 1:
            raise ValueError(
                f"shared=True aims the mean edf at one target, but edf has shape {target.shape}."
            )
        return cls(None if lam is None else Lam.of(lam), target, criterion, bool(shared))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(np.shape(leaf) for leaf in jax.tree.leaves(self)))

    @property
    def by_criterion(self) -> bool:
        """Whether lam minimises the criterion."""
        return self.lam is None and self.edf is None

    @property
    def for_each_series(self) -> bool:
        """Whether it does so for each series alone."""
        return self.by_criterion and not self.shared

    @property
    def by_evidence(self) -> bool:
        """Whether lam minimises a criterion that needs only a smoother's `evidence`."""
        return self.by_criterion and self.criterion != "loocv"

    def choose(
        self,
        build: Callable[..., Smoother],
        *operands: PyTree,
        rank: int,
        dtype: DTypeLike,
        footprint: int,
    ) -> tuple[Lam, Array]:
        """Each series' lams, `(..., penalties)`, and the flags of the choice.

        Args:
            build: Makes the smoother from a tile of the `operands`. The other arguments
                are those of `map_series`, too.
        """
        if self.lam is not None:
            lam = self.lam.for_batch(rank, dtype)
            return Lam.stack([lam]), flag(~lam.valid, Status.INVALID_SETTING)
        target = None if self.edf is None else with_rank(jnp.asarray(self.edf, dtype), rank - 1)
        search = _Search(build, self.criterion, self.shared, rank, dtype, footprint)
        choice = _choose(search, target, operands)
        return choice.lam, choice.status


def flag_interpolation(lam: Lam, n_points: Array, edf: Array, known_scale: bool) -> Array:
    """Flag chosen `(..., penalties)` lams that leave no freedom to tell signal from noise.

    On a few points, even an interior minimum of the criterion may do that, and on two any lam does.
    """
    least = jnp.maximum(_LEAST_SPARE_SHARE * n_points, 0 if known_scale else 1)
    least = jnp.where((lam.mantissa < jnp.inf).any(axis=-1), least, 0 if known_scale else 0.5)
    return flag((least > 0) & (n_points - edf < least), Status.INTERPOLATES)


class _Choice(NamedTuple):
    lam: Lam
    interior: Array
    """Whether each lam solves an equation, and so moves with the data."""
    status: Array


class _Objective:
    """A smoother's criterion as a function of position, pooled over `group` series in a row."""

    def __init__(self, smoother: Smoother, criterion: Criterion, group: int) -> None:
        self.smoother, self.criterion, self.group = smoother, criterion, group
        lower, upper = (end + smoother.log_unit for end in (smoother.lower, smoother.upper))
        if group > 1:
            counts = self._grouped(smoother.freedom > 0)
            counts |= ~counts.any(axis=1, keepdims=True)
            lower = jnp.where(counts, self._grouped(lower[0]), jnp.inf).min(axis=1)[None]
            upper = jnp.where(counts, self._grouped(upper[0]), -jnp.inf).max(axis=1)[None]
        self.lower, self.upper = lower, upper

    def score(self, position: Array) -> Score:
        score = self.smoother.score(self.criterion, self._strength(position))
        return Score(*(self._mean(part, self.smoother.freedom) for part in score))

    def in_deviance(self, position: Array) -> Array:
        """The criterion for all degrees of freedom together."""
        return self.score(position).value * self.smoother.freedom

    def condition(self, position: Array, target: Array | None) -> Array:
        """What is zero at an interior choice, and rises with the position there."""
        if target is not None:
            edf = self._mean(self.smoother.edf(self._strength(position)), ~self.smoother.failed)
            return (target - edf)[None]
        if len(position) > 1:
            return joint_search.gradient(self.in_deviance, position)[0]
        return jax.jvp(self.score, (position,), (jnp.ones_like(position),))[1].value[None]

    def choose(self, target: Array | None) -> _Choice:
        if target is not None:
            return self._reach(target)
        if self.smoother.has_several_terms:
            position = self._minimise_jointly()
            at_lower, infinite = joint_search.at_bounds(position, self.lower, self.upper)
            interior, status = ~at_lower & ~infinite, jnp.zeros(position.shape[1], jnp.int32)
        else:
            best = minimise(lambda at: self.score(at[None]), self.lower[0], self.upper[0])
            position, interior, infinite = (a[None] for a in best[:3])
            status = flag(best.interpolates, Status.INTERPOLATES)
        lam = Lam.from_log(position.T, jnp.zeros_like(infinite.T), infinite.T)
        return _Choice(lam, interior.T, status)

    def _reach(self, target: Array) -> _Choice:
        """The lam that gives a target edf."""
        ends = self.lower[0] - _MARGIN_BELOW, self.upper[0] + _MARGIN_ABOVE
        position, most, least = find_root(lambda at: -self.condition(at[None], target)[0], *ends)
        zero, infinite = ~(most > 0)[:, None], ~(least < 0)[:, None]
        status = flag(~(least < _EDF_TOLERANCE), Status.INVALID_SETTING)
        status |= flag(most < -_EDF_TOLERANCE, Status.NOT_CONVERGED)
        return _Choice(Lam.from_log(position[:, None], zero, infinite), ~zero & ~infinite, status)

    def _minimise_jointly(self) -> Array:
        smoother, bounds = self.smoother, (self.lower, self.upper)

        # Without an optimum the criterion has no exact slope, so such series sweep a few times.
        def sweep(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
            count, waiting, position = carry
            approximation, unsettled = smoother.approximation(self._strength(position))
            score = _Objective(approximation, self.criterion, self.group).score
            swept = joint_search.sweep(score, position, *bounds)
            return count + 1, waiting & unsettled, jnp.where(waiting[None], swept, position)

        _, unsettled, position = lax.while_loop(
            lambda carry: (carry[0] < _MOST_APPROXIMATIONS) & carry[1].any(),
            sweep,
            (0, ~smoother.failed, self.lower + _START * (self.upper - self.lower)),
        )
        waiting = ~unsettled & (smoother.freedom > 0)
        return joint_search.polish(self.in_deviance, position, *bounds, waiting)

    def _strength(self, position: Array) -> Array:
        smoother = self.smoother
        if self.group == 1:
            return jnp.exp(position - smoother.log_unit)
        # Far below its own range, a series' criterion would be rounding error.
        relative = jnp.repeat(position, self.group, axis=1) - smoother.log_unit
        return jnp.exp(jnp.clip(relative, smoother.lower - _MARGIN_BELOW, LARGEST_LOG / 3))

    def _grouped(self, values: Array) -> Array:
        return jnp.broadcast_to(values, self.smoother.failed.shape).reshape(-1, self.group)

    def _mean(self, values: Array, weights: Array) -> Array:
        if self.group == 1:
            return values
        values, weights = self._grouped(values), self._grouped(weights.astype(values.dtype))
        total = (weights * jnp.where(weights > 0, values, 0)).sum(axis=1)
        return divide_or_zero(total, weights.sum(axis=1))


@dataclasses.dataclass(frozen=True)
class _Search:
    """What is static about a search over a batch."""

    build: Callable[..., Smoother]
    criterion: Criterion
    shared: bool
    rank: int
    dtype: DTypeLike
    footprint: int

    def map(self, kernel: Callable[..., Result], settings: PyTree, operands: PyTree) -> Result:
        """Map `kernel(group, settings, operands)`, whose settings and results are one a choice."""
        rank, dtype = self.rank, self.dtype
        if not self.shared or rank == 0:
            each = functools.partial(kernel, 1)
            return map_series(
                each, settings, operands, rank=rank, dtype=dtype, footprint=self.footprint
            )
        batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in jax.tree.leaves(operands)))

        # The whole batch is one item of the map, so that its sum is in float64 too.
        def together(settings: PyTree, operands: PyTree) -> Result:
            items = max(len(leaf) for leaf in jax.tree.leaves((settings, operands)))

            def flatten(batch: tuple[int, ...], leaf: Array) -> Array:
                core = leaf.shape[1 + rank :]
                every = jnp.broadcast_to(leaf, (items, *batch, *core))
                return every.reshape(items * math.prod(batch), *core)

            def flatten_unless_shared(leaf: Array) -> Array:
                shared = math.prod(leaf.shape[: 1 + rank]) == 1
                return leaf.reshape(1, *leaf.shape[1 + rank :]) if shared else flatten(batch, leaf)

            settings = jax.tree.map(functools.partial(flatten, (1,) * rank), settings)
            return kernel(math.prod(batch), settings, jax.tree.map(flatten_unless_shared, operands))

        results = map_series(together, settings, operands, rank=0, dtype=dtype)
        return jax.tree.map(lambda a: a.reshape((1,) * rank + a.shape), results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _choose(search: _Search, target: Array | None, operands: PyTree) -> _Choice:
    def kernel(group: int, target: Array | None, operands: PyTree) -> _Choice:
        smoother = search.build(*operands).for_search()
        return _Objective(smoother, search.criterion, group).choose(target)

    return search.map(kernel, target, operands)


@functools.partial(_choose.defjvp, symbolic_zeros=True)
def _choose_jvp(search: _Search, primals: PyTree, tangents: PyTree) -> tuple[_Choice, _Choice]:
    choice = _choose(search, *primals)

    def kernel(group: int, settings: PyTree, arguments: PyTree) -> Array:
        (lam, interior, _), target, target_change = settings
        operands, changes = arguments

        def objective(operands: PyTree) -> _Objective:
            return _Objective(search.build(*operands), search.criterion, group)

        fixed, mantissa = objective(operands), jnp.where(interior, lam.mantissa, 1)
        position = (jnp.log(mantissa) + lam.exponent * math.log(2)).T
        # A lam at an end of its range stays there, and its position is only a stand-in.
        at_end = lax.stop_gradient(jnp.where(jnp.inf > lam.mantissa.T, fixed.lower, fixed.upper))
        position = jnp.where(interior.T, position, at_end)
        slopes = joint_search.jacobian(lambda at: (fixed.condition(at, target), None), position)[1]
        push = change_in(
            lambda moved: objective(moved).condition(position, target), operands, changes
        )
        if target_change is not None:
            push += target_change[None]
        inverse = dense.invert(dense.without(slopes, ~interior.T)).matrix
        return -mantissa * dense.multiply(inverse, jnp.where(interior.T, push, 0)).T

    target_change, changes = changing(tangents)
    change = search.map(kernel, (choice, primals[0], target_change), (primals[1], changes))
    constant = no_change(choice)
    return choice, constant._replace(lam=constant.lam._replace(mantissa=change))
