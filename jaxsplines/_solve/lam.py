"""Carry lam through JAX, and choose it for any `Smoother`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._backend.series_map import derivative_on_tile, map_series, no_change
from jaxsplines._data.arrays import AnyArray, as_array, is_traced, one_of, with_rank
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.status import Status, flag
from jaxsplines._optimise.line_search import Score, find_root, minimise
from jaxsplines._solve.criteria import CRITERIA, Smoother

# A target edf may lie this far beyond the ends of the search, in log(lam).
_TARGET_MARGIN = 12.0
_EDF_TOLERANCE = 1e-3
_LARGEST_LOG = 300.0


class Lam(NamedTuple):
    """`mantissa * 2**exponent`, for each series. The exponent takes the size of x's unit,
    whose cube would overflow float32. Zero and infinity are in the mantissa."""

    mantissa: AnyArray
    exponent: AnyArray

    @property
    def valid(self) -> Array:
        return self.mantissa >= 0

    def strength(self, log_unit: Array) -> Array:
        """In a kernel: lam over `exp(log_unit)`, and finite whatever lam is."""
        log_factor = jnp.clip(self.exponent * math.log(2) - log_unit, -_LARGEST_LOG, _LARGEST_LOG)
        usual = self.valid & (self.mantissa < math.exp(_LARGEST_LOG))
        strength = jnp.where(usual, self.mantissa, 1) * jnp.exp(log_factor)
        return jnp.where(usual, strength, math.exp(2 * _LARGEST_LOG))

    def restore(self, failed: Array) -> Any:
        """In the caller's units, with NaN where `failed`: NumPy float64, unless traced."""
        if is_traced(*self, failed):
            return jnp.where(failed, jnp.nan, jnp.ldexp(*self))
        lam = np.ldexp(np.asarray(self.mantissa, np.float64), np.asarray(self.exponent))
        return np.where(failed, np.nan, lam)[()]


@pytree
class Smoothness:
    """How the caller wants lam to be set. At most one of `lam` and `edf` is given."""

    lam: Lam | None
    edf: AnyArray | None
    criterion: str = static()
    shared: bool = static()

    @classmethod
    def checked(cls, lam: Any, edf: Any, criterion: str, shared: bool) -> "Smoothness":
        criterion = one_of(criterion, "criterion", CRITERIA)
        if lam is not None and edf is not None:
            raise ValueError("lam and edf each set the smoothness. Pass one of them, not both.")
        if edf is not None:
            edf = as_array(edf, "edf")
            if shared and edf.size > 1:
                raise ValueError(
                    f"shared=True aims the mean edf at one target, but edf has shape {edf.shape}."
                )
        if lam is not None:
            lam = as_array(lam, "lam")
            if isinstance(lam, np.ndarray):
                lam = Lam(*np.frexp(lam.astype(np.float64)))
            else:
                lam = Lam(lam, np.zeros(lam.shape, np.int32))
        return cls(lam, edf, criterion, bool(shared))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(np.shape(leaf) for leaf in jax.tree.leaves(self)))

    @property
    def by_evidence(self) -> bool:
        """Whether lam minimises a criterion that needs only the evidence."""
        return self.lam is None and self.edf is None and self.criterion != "loocv"

    def settle(
        self,
        build: Callable[..., Smoother],
        *operands: Any,
        rank: int,
        dtype: DTypeLike,
        footprint: int,
    ) -> tuple[Lam, Array]:
        """Each series' lam and its flags. A chosen lam is differentiated implicitly.

        Args:
            build: Makes the smoother from a tile of the `operands`. The other arguments
                are those of `map_series`, too.
        """

        def per_series(values: AnyArray, dtype: DTypeLike) -> Array:
            return with_rank(jnp.asarray(values, dtype)[..., None], rank)[..., 0]

        if self.lam is not None:
            lam = Lam(*map(per_series, self.lam, (dtype, jnp.int32)))
            return lam, flag(~lam.valid, Status.INVALID_SETTING)
        target = None if self.edf is None else per_series(self.edf, dtype)
        search = _Search(build, self.criterion, self.shared, rank, dtype, footprint)
        choice = _choose(search, target, operands)
        return choice.lam, choice.status


class _Choice(NamedTuple):
    lam: Lam
    interior: Array
    """Whether lam solves an equation, and so moves with the data."""
    status: Array


class _Problem:
    """A smoother's criterion as a function of `log(lam)`, pooled over `group` series in a row."""

    def __init__(self, smoother: Smoother, criterion: str, group: int) -> None:
        self.smoother, self.criterion, self.group = smoother, criterion, group
        lower, upper = (end + smoother.log_unit for end in (smoother.lower, smoother.upper))
        if group > 1:
            counts = self._grouped(smoother.freedom > 0)
            counts |= ~counts.any(axis=1, keepdims=True)
            lower = jnp.where(counts, self._grouped(lower), jnp.inf).min(axis=1)
            upper = jnp.where(counts, self._grouped(upper), -jnp.inf).max(axis=1)
        self.lower, self.upper = lower, upper

    def score(self, log_lam: Array) -> Score:
        score = self.smoother.score(self.criterion, self._strength(log_lam))
        return Score(*(self._mean(part, self.smoother.freedom) for part in score))

    def edf(self, log_lam: Array) -> Array:
        return self._mean(self.smoother.edf(self._strength(log_lam)), ~self.smoother.failed)

    def condition(self, log_lam: Array, target: Array | None) -> Array:
        """What is zero at an interior choice."""
        if target is not None:
            return self.edf(log_lam) - target
        return jax.jvp(self.score, (log_lam,), (jnp.ones_like(log_lam),))[1].value

    def choose(self, target: Array | None) -> _Choice:
        if target is None:
            log_lam, interior, infinite, interpolates = minimise(self.score, self.lower, self.upper)
            zero, status = jnp.zeros_like(infinite), flag(interpolates, Status.INTERPOLATES)
        else:
            ends = self.lower - _TARGET_MARGIN / 3, self.upper + _TARGET_MARGIN
            log_lam, most, least = find_root(lambda at: self.condition(at, target), *ends)
            infinite, zero = ~(least < 0), ~(most > 0)
            interior = ~infinite & ~zero
            status = flag(~(least < _EDF_TOLERANCE), Status.INVALID_SETTING)
            status |= flag(most < -_EDF_TOLERANCE, Status.NOT_CONVERGED)
        exponent = jnp.round(log_lam / math.log(2))
        mantissa = jnp.where(zero, 0, jnp.exp(log_lam - exponent * math.log(2)))
        lam = Lam(jnp.where(infinite, jnp.inf, mantissa), exponent.astype(jnp.int32))
        return _Choice(lam, interior, status)

    def _strength(self, log_lam: Array) -> Array:
        smoother = self.smoother
        if self.group == 1:
            return jnp.exp(log_lam - smoother.log_unit)
        # Far below its own range, a series' criterion would be rounding error.
        relative = jnp.repeat(log_lam, self.group) - smoother.log_unit
        return jnp.exp(jnp.clip(relative, smoother.lower - _TARGET_MARGIN / 3, _LARGEST_LOG / 3))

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
    build: Callable[..., Smoother]
    criterion: str
    shared: bool
    rank: int
    dtype: DTypeLike
    footprint: int

    def map(self, kernel: Callable[..., Any], settings: Any, operands: Any) -> Any:
        """Map `kernel(group, settings, operands)`, whose settings and results are one a choice."""
        if not self.shared or self.rank == 0:
            each = functools.partial(kernel, 1)
            return map_series(
                each, settings, operands, rank=self.rank, dtype=self.dtype, footprint=self.footprint
            )
        batch = jnp.broadcast_shapes(*(a.shape[: self.rank] for a in jax.tree.leaves(operands)))

        # The whole batch is one item of the map, so that its sum is in float64 too.
        def together(settings: Any, operands: Any) -> Any:
            items = max(len(leaf) for leaf in jax.tree.leaves((settings, operands)))

            def flatten(leaf: Array) -> Array:
                core = leaf.shape[1 + self.rank :]
                if math.prod(leaf.shape[: 1 + self.rank]) == 1:
                    return leaf.reshape(1, *core)
                every = jnp.broadcast_to(leaf, (items, *batch, *core))
                return every.reshape(items * math.prod(batch), *core)

            settings = jax.tree.map(lambda a: jnp.broadcast_to(a.ravel(), items), settings)
            return kernel(math.prod(batch), settings, jax.tree.map(flatten, operands))

        results = map_series(together, settings, operands, rank=0, dtype=self.dtype)
        return jax.tree.map(lambda a: a.reshape((1,) * self.rank), results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _choose(search: _Search, target: Array | None, operands: Any) -> _Choice:
    def kernel(group: int, target: Array | None, operands: Any) -> _Choice:
        smoother = search.build(*operands).for_search()
        return _Problem(smoother, search.criterion, group).choose(target)

    return search.map(kernel, target, operands)


@functools.partial(_choose.defjvp, symbolic_zeros=True)
def _choose_jvp(search: _Search, primals: Any, tangents: Any) -> tuple[_Choice, _Choice]:
    choice = _choose(search, *primals)
    leaves, tree = jax.tree.flatten(primals[1])
    moving = {
        index: change for index, change in enumerate(jax.tree.leaves(tangents[1])) if _moves(change)
    }
    target_change = tangents[0] if _moves(tangents[0]) else None

    def kernel(group: int, settings: Any, operands: Any) -> Array:
        (lam, interior, _), target, target_change = settings
        leaves, changes = operands
        mantissa = jnp.where(interior, lam.mantissa, 1)

        def problem(values: dict[int, Array]) -> _Problem:
            arguments = jax.tree.unflatten(tree, [values.get(i, a) for i, a in enumerate(leaves)])
            return _Problem(search.build(*arguments), search.criterion, group)

        def condition(*values: Array) -> Array:
            return problem(dict(zip(changes, values, strict=True))).condition(log_lam, aim)

        fixed, aim = problem({}), None if target is None else jnp.zeros_like(target)
        harmless = lax.stop_gradient(fixed.upper)
        log_lam = jnp.where(interior, jnp.log(mantissa) + lam.exponent * math.log(2), harmless)
        slope = jax.jvp(lambda at: fixed.condition(at, aim), (log_lam,), (jnp.ones_like(log_lam),))
        pull = 0 if target_change is None else -target_change
        if changes:
            pull += derivative_on_tile(condition, [leaves[i] for i in changes], [*changes.values()])
        return -mantissa * divide_or_zero(1, jnp.where(interior, slope[1], 0)) * pull

    change = search.map(kernel, (choice, primals[0], target_change), (leaves, moving))
    constant = no_change(choice)
    return choice, constant._replace(lam=constant.lam._replace(mantissa=change))


def _moves(tangent: Any) -> bool:
    return isinstance(tangent, Array) and tangent.dtype != jax.dtypes.float0
