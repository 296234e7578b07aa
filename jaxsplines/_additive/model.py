"""From an additive model's arrays to its fit, choosing each lam that is not given."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._additive.dense_model import AdditiveSmoother, AdditiveSolution
from jaxsplines._additive.design import make_block
from jaxsplines._additive.terms import bspline_values, by_term
from jaxsplines._backend.series_map import TILE, map_series, no_change
from jaxsplines._data.points import Points, equal_weights
from jaxsplines._data.status import Status, edf_unless_failed, flag, merge
from jaxsplines._optimise import joint_search
from jaxsplines._results.task import Data, Task
from jaxsplines._solve.families import FAMILIES
from jaxsplines._solve.lam import Lam
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.penalty import Roughness

# Each tile forms the design anew, so it takes at least this many series.
_FEWEST_IN_TILE = 32
# Where the search starts, between the faintest strength and the stiffest.
_START = 0.55
_MOST_APPROXIMATIONS = 4
_INTERPOLATING = 0.98


class Rows(NamedTuple):
    """A table's columns, measured on their bases' axes, and the responses; all `(..., n)`."""

    columns: tuple[Array, ...]
    y: Array
    weights: Array | None
    offset: Array | None

    @property
    def points(self) -> Points:
        """Its x is the number of the row, or else the NaN or infinity that the row holds."""
        faults = functools.reduce(
            jnp.add, [jnp.where(jnp.isfinite(x), 0, abs(x)) for x in self.columns]
        )
        index = lax.broadcasted_iota(self.y.dtype, faults.shape, faults.ndim - 1)
        weights = equal_weights(self.y) if self.weights is None else self.weights
        return Points(lax.stop_gradient(faults) + index, self.y, weights)


class Operands(NamedTuple):
    """Everything that has batch axes."""

    rows: Rows
    counted: Array
    """1 on the rows over which the terms are centred."""
    bases: tuple[Basis, ...]
    lams: tuple[Lam | None, ...]


class _Choice(NamedTuple):
    """Each field is `(..., chosen terms)`."""

    position: Array
    interior: Array
    infinite: Array


@dataclasses.dataclass(frozen=True)
class Structure:
    """What is static about a model, without the names, so that new ones never recompile."""

    factors: tuple[bool, ...]
    roughness: tuple[Roughness | None, ...]
    family: str
    criterion: str


class _Problem:
    """In a kernel: the smoother of a tile, as a function of the chosen `log(strength)`s."""

    def __init__(self, structure: Structure, operands: Operands) -> None:
        rows, blocks = operands.rows, []
        for x, basis, factor, roughness in zip(
            rows.columns, operands.bases, structure.factors, structure.roughness, strict=True
        ):
            penalty = None if roughness is None else roughness.on(basis)
            centre = None if factor else operands.counted
            breaks, bsplines = basis.breaks(x.dtype)[0], bspline_values(basis, x)
            blocks.append(make_block(basis.space, breaks, bsplines, penalty, centre))
        offset = jnp.zeros((1, 1)) if rows.offset is None else rows.offset
        smoother = AdditiveSmoother(blocks, FAMILIES.get(structure.family), rows.points, offset)

        self.smoother, self.criterion = smoother, structure.criterion
        self.chosen = _chosen_terms(structure, operands)
        self.lower, self.upper = smoother.lower[self.chosen], smoother.upper[self.chosen]
        self.given = jnp.zeros_like(smoother.most)
        for j, lam in enumerate(operands.lams):
            if lam is not None:
                strength, most = lam.strength(smoother.log_unit[j]), smoother.most[j]
                self.given = self.given.at[j].set(jnp.where(strength > most, most, strength))
        smoother.settle_rank(self.strength(self.upper))

    def strength(self, position: Array) -> Array:
        return self.given.at[self.chosen].set(jnp.exp(position))

    def objective(self, position: Array) -> Array:
        """The criterion, in units of deviance."""
        return self.smoother.score(self.criterion, self.strength(position)).value * (
            self.smoother.freedom
        )

    def choose(self) -> _Choice:
        bounds = self.lower, self.upper
        start = self.lower + _START * (self.upper - self.lower)
        smoother = self.smoother

        # Without an optimum the criterion has no exact slope, so such series sweep a few times.
        def sweep(carry: tuple) -> tuple:
            count, waiting, position, _ = carry
            quadratic, state, unsettled = smoother.approximated(self.strength(position))
            swept = joint_search.sweep(
                lambda at: quadratic.score(self.criterion, self.strength(at)), position, *bounds
            )
            state = jnp.where(waiting[None, None], state, carry[3])
            return count + 1, waiting & unsettled, jnp.where(waiting[None], swept, position), state

        _, unsettled, start, smoother.start = lax.while_loop(
            lambda carry: (carry[0] < _MOST_APPROXIMATIONS) & carry[1].any(),
            sweep,
            (0, ~smoother.failed, start, smoother.blank_state),
        )
        smoother.failed |= unsettled
        position = joint_search.polish(self.objective, start, *bounds, self.smoother.freedom > 0)
        at_lower, at_upper = joint_search.at_bounds(position, *bounds)
        return _Choice(position.T, (~at_lower & ~at_upper).T, at_upper.T)

    def solve(self, choice: _Choice | None) -> tuple[AdditiveSolution, Lam | None]:
        """The fit, and the chosen lams."""
        smoother = self.smoother
        if choice is None:
            return smoother.solve(self.given), None
        stiffest = jnp.log(smoother.most[self.chosen])
        solution = smoother.solve(
            self.strength(jnp.where(choice.infinite.T, stiffest, choice.position.T))
        )
        spent = 1 + solution.term_edf.sum(axis=1) - smoother.nullity
        exhausted = (spent > _INTERPOLATING * smoother.freedom) & (smoother.freedom > 0)
        status = solution.status | flag(exhausted, Status.INTERPOLATES)

        log_lam = choice.position + smoother.log_unit[self.chosen].T
        exponent = jnp.round(log_lam / math.log(2))
        mantissa = jnp.where(choice.infinite, jnp.inf, jnp.exp(log_lam - exponent * math.log(2)))
        return solution._replace(status=status), Lam(mantissa, exponent.astype(jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def solve_additive(
    structure: Structure, operands: Operands, rounded_from: tuple[Array, ...]
) -> tuple[AdditiveSolution, Array, Array, tuple[Lam | None, ...]]:
    """The solution with all its flags, the edf, the count of points, and each term's lam."""
    chosen, rows = _chosen_terms(structure, operands).tolist(), operands.rows

    def kernel(problem: _Problem, choice: _Choice | None) -> tuple:
        return problem.smoother.screening, *problem.solve(choice)

    choice = _choose(structure, operands) if chosen else None
    screening, solution, found = _map(kernel, structure, operands, choice)

    _, *splines = by_term(operands.bases, solution.coefficients)
    of_bases = of_lams = jnp.int32(0)
    others, lams = solution.status, list(operands.lams)
    for j, (x, basis) in enumerate(zip(rows.columns, operands.bases, strict=True)):
        of_bases |= basis.breaks(x.dtype)[1]
        if not structure.factors[j]:
            task = Task(Data(x, rows.y, operands.counted), basis, rounded_from[j], True)
            others |= task.coarse_x(splines[j], link=structure.family != "gaussian")
        if j in chosen:
            lams[j] = Lam(*(part[..., chosen.index(j)] for part in found))
        elif (lam := lams[j]) is not None:
            of_lams |= flag(~lam.valid, Status.INVALID_SETTING)
    status = merge(screening.status, of_bases, of_lams, others)
    edf = edf_unless_failed(1 + solution.term_edf.sum(axis=-1), status)
    return solution._replace(status=status), edf, screening.n_points, tuple(lams)


def _chosen_terms(structure: Structure, operands: Operands) -> np.ndarray:
    pairs = zip(structure.roughness, operands.lams, strict=True)
    return np.flatnonzero([roughness is not None and lam is None for roughness, lam in pairs])


def _map(kernel: Callable[..., Any], structure: Structure, operands: Operands, *rest: Any) -> Any:
    """Map `kernel(problem, *rest)` over the batch."""
    y, size = operands.rows.y, sum(basis.size for basis in operands.bases)
    footprint = max(y.shape[-1] // 4, size**2)
    if all(math.prod(a.shape[:-1]) == 1 for a in (*operands.rows.columns, operands.counted)):
        footprint = min(footprint, max(TILE.cpu // _FEWEST_IN_TILE, size**2 // 8))
    else:
        footprint = max(footprint, y.shape[-1] * size // 4)
    return map_series(
        lambda operands, *rest: kernel(_Problem(structure, operands), *rest),
        operands,
        *rest,
        rank=y.ndim - 1,
        dtype=y.dtype,
        footprint=footprint,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _choose(structure: Structure, operands: Operands) -> _Choice:
    return _map(_Problem.choose, structure, operands)


@_choose.defjvp
def _choose_jvp(structure: Structure, primals: Any, tangents: Any) -> tuple[_Choice, _Choice]:
    """The criterion's slopes stay zero, which says how its minimum moves."""
    choice = _choose(structure, *primals)

    def slopes(problem: _Problem, choice: _Choice) -> Array:
        return joint_search.gradient(problem.objective, choice.position.T)[1].T

    def sensitivity(problem: _Problem, choice: _Choice) -> Array:
        return joint_search.sensitivity(problem.objective, choice.position.T, choice.interior.T)

    _, pull = jax.jvp(lambda moved: _map(slopes, structure, moved, choice), primals, tangents)
    change = (_map(sensitivity, structure, *primals, choice) * pull[..., None, :]).sum(axis=-1)
    constant = no_change(choice)
    return choice, constant._replace(position=change)
