"""Solve an additive model for a batch of responses, choosing each lam that is not given."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._additive import rows
from jaxsplines._additive.model import AdditiveModel, Results, Table
from jaxsplines._additive.terms import Label, by_term
from jaxsplines._backend.arithmetic import add_rows
from jaxsplines._data import repairs
from jaxsplines._data.arrays import AnyArray
from jaxsplines._data.axis import Axis
from jaxsplines._data.columns import Column
from jaxsplines._data.points import Data, Points
from jaxsplines._data.pytrees import pytree, remembered, static
from jaxsplines._data.status import Status, edf_unless_failed, flag, merge
from jaxsplines._fit.rounding import flag_rounded_x
from jaxsplines._results.estimate import AtData, Estimate
from jaxsplines._results.statistics import Statistics, statistics_of
from jaxsplines._solve.criteria import Criterion
from jaxsplines._solve.families import Family
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.lam_search import Smoothness, flag_interpolation
from jaxsplines._solve.model import Inputs
from jaxsplines._solve.model_smoother import ModelSmoother
from jaxsplines._solve.solve import solve
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.query import as_query

Lams = tuple[Lam | None, ...]


class Rows(NamedTuple):
    """A table's columns, measured on their bases' axes, and the responses, as in `Data`."""

    columns: tuple[Array, ...]
    y: Array
    weights: Array | None
    offset: Array | None

    @property
    def points(self) -> Points:
        """Its x is the number of the row, or else the NaN or infinity that the row holds."""
        faults = add_rows(jnp.where(jnp.isfinite(x), 0, abs(x)) for x in self.columns)
        index = lax.broadcasted_iota(self.y.dtype, faults.shape, faults.ndim - 1)
        return Data(lax.stop_gradient(faults) + index, self.y, self.weights).points


@pytree
class AdditiveEstimate(Estimate):
    """The `Results` of an additive model, with what it takes to evaluate them."""

    spread: Array
    term_edf: Array
    sums: Sums
    lams: Lams
    bases: tuple[Basis, ...]
    labels: tuple[Label, ...] = static()
    data: Rows | None

    @remembered
    def statistics(self) -> Statistics:
        return statistics_of(self.sums, self.n_points, self.edf, self.family.known_scale)

    def at_data(self, purpose: str) -> AtData:
        columns, y, _, offset = self.require_data(purpose)
        return self.pair_with_y(
            y, rows.values(self.bases, columns, self.coefficients, self.failed), offset
        )

    @property
    def points(self) -> Points:
        return self.require_data("points").points

    def require_data(self, purpose: str) -> Rows:
        if self.data is None:
            raise ValueError(
                f"A compact fit has no data, so it has no {purpose}. Call it with a table instead."
            )
        return self.data

    def measure(self, label: Label, basis: Basis, column: Column) -> tuple[AnyArray, bool]:
        """A caller's column as offsets on its basis' axis, and whether it was a scalar."""
        name = f"Column {label.name!r}"
        x, dtype, scalar = as_query(label.convert(column), self.status.shape, self.edf, name)
        basis.known_axis.check(x, name)
        return basis.measure(x, dtype), scalar


def solve_additive(
    family: Family,
    criterion: Criterion,
    labels: tuple[Label, ...],
    table: Table,
    data: Rows,
    given: Lams,
    rounded_from: tuple[Array, ...],
    level: Axis,
    light_points: bool | None,
) -> AdditiveEstimate:
    """Fit the model, without reporting. The last three arguments are as in a `Task`."""
    model = AdditiveModel(
        family,
        degrees=tuple(basis.degree for basis in table.bases),
        factors=tuple(label.kind == "factor" for label in labels),
        roughness=tuple(label.roughness for label in labels),
        light_points=light_points,
    )
    arrays = table, data, given, rounded_from

    def run() -> AdditiveEstimate:
        status, edf, n_points, results, lams = _solve(model, criterion, *arrays)
        fields = results._asdict() | {
            "family": family,
            "lams": lams,
            "labels": labels,
            "data": data,
        }
        return AdditiveEstimate(status, edf, n_points, level=level, bases=table.bases, **fields)

    return repairs.when_needed(model, run, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    model: AdditiveModel,
    criterion: Criterion,
    table: Table,
    data: Rows,
    given: Lams,
    rounded_from: tuple[Array, ...],
) -> tuple[Array, Array, Array, Results, Lams]:
    """The status, the edf, the count of points, the results and each term's lam."""
    inputs = Inputs(data.points, table, None if model.family.is_quadratic else data.offset)
    lams, chosen, of_lams = _choose_lam(model, criterion, inputs, given)
    known = [lam for lam in lams if lam is not None]
    solution = solve(model, inputs._replace(lam=Lam.stack(known) if known else None))
    results, n_points, others = solution.results, solution.screening.n_points, solution.status
    edf = 1 + results.term_edf.sum(axis=-1)
    if chosen is not None:
        others |= flag_interpolation(chosen, n_points, edf, model.family.known_scale)

    of_bases = jnp.int32(0)
    for lam in known:
        of_lams |= flag(~lam.valid, Status.INVALID_SETTING)
    _, *splines = by_term(table.bases, results.coefficients)
    for j, (x, basis) in enumerate(zip(table.columns, table.bases, strict=True)):
        of_bases |= basis.breaks(x.dtype)[1]
        if not model.factors[j]:
            term = Data(x, data.y, table.counted), basis, rounded_from[j], splines[j]
            others |= flag_rounded_x(*term, link=not model.family.is_quadratic)
    status = merge(solution.screening.status, of_bases, of_lams, others)
    return status, edf_unless_failed(edf, status), n_points, results, lams


def _choose_lam(
    model: AdditiveModel, criterion: Criterion, inputs: Inputs, given: Lams
) -> tuple[Lams, Lam | None, Array]:
    """Each term's lam; any that had to be chosen, along a last axis; and the search's flags."""
    penalised = [j for j, roughness in enumerate(model.roughness) if roughness is not None]
    open_terms = [j for j in penalised if given[j] is None]
    if not open_terms:
        return given, None, jnp.int32(0)
    tiling = model.tiling(inputs)
    stand_in = Lam.of(1.0).for_batch(tiling["rank"], tiling["dtype"])
    inputs = inputs._replace(lam=Lam.stack([given[j] or stand_in for j in penalised]))
    build = functools.partial(ModelSmoother, model, [penalised.index(j) for j in open_terms])
    chosen, status = Smoothness(None, None, criterion, shared=False).choose(build, inputs, **tiling)
    found = {j: chosen.of_penalty(index) for index, j in enumerate(open_terms)}
    return tuple(found.get(j, lam) for j, lam in enumerate(given)), chosen, status
