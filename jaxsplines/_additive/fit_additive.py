"""Additive models: a sum of curves, lines and factor effects in the columns of a table."""

import functools
import operator
from collections.abc import Hashable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplines._additive.estimate import Rows, solve_additive
from jaxsplines._additive.model import Table
from jaxsplines._additive.result import AdditiveFit
from jaxsplines._additive.terms import Factor, Label, Linear, Penalized, TermSpec, basis_of
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import (
    AnyArray,
    array_module,
    batch_shape,
    float_dtype,
    is_traced,
    one_of,
    to_device,
    with_rank,
)
from jaxsplines._data.columns import (
    Column,
    Columns,
    column_of,
    find_levels,
    is_missing,
    value_or_column,
)
from jaxsplines._data.level import split_level
from jaxsplines._data.points import may_have_light_points
from jaxsplines._data.report import report
from jaxsplines._data.samples import as_samples, read_for_rows
from jaxsplines._fit.task import prepare
from jaxsplines._results.response import as_response
from jaxsplines._solve.families import FamilyName, as_family
from jaxsplines._splines.basis import Basis


@own_settings
def fit_additive(
    table: Columns,
    y: Column,
    terms: Mapping[Hashable, TermSpec],
    *,
    weights: Column = None,
    criterion: Literal["reml", "gcv"] = "reml",
    family: FamilyName = "gaussian",
    offset: Column = None,
) -> AdditiveFit:
    """For each response, fit `y = intercept + f1(column 1) + f2(column 2) + ...`.

    It minimises `sum(w * r**2)`, or the family's deviance, plus the penalties of the
    `Penalized` terms. A row with a missing value or a zero weight is left out.

    Args:
        table: A pandas or Polars DataFrame, or a dict of `(n,)` columns.
        y: `(..., n)`, so that many responses share the table. It may be a column's name,
            and so may `weights` and `offset`.
        terms: For each column that enters, a basis, `Penalized(basis)`, `Linear()` or `Factor()`.
        weights: `(n,)` or `(..., n)`.
        criterion: `"reml"` or `"gcv"`, by which each response gets the lams that are not given.
        family: `"gaussian"`, `"binomial"` or `"poisson"`, as in `fit`.
        offset: `(n,)` or `(..., n)`: added to the terms. If it is a column's name, predictions
            take their offset from that column of their own table.

    Raises:
        ValueError: In an eager call, if no response could be fitted. If only some could
            not, those are NaN and flagged in `status`, and a `FitWarning` counts them.

    Example:
        >>> import jaxsplines as js
        >>> table = {"dose": [0, 1, 2, 0, 1, 2], "site": list("aaabbb")}
        >>> terms = {"dose": js.Linear(), "site": js.Factor()}
        >>> fit = js.fit_additive(table, [1, 3, 5, 2, 4, 6], terms)
        >>> dict(zip(fit.coefficient_names, fit.coefficients.round(3).tolist()))
        {'intercept': 1.0, 'dose': 2.0, 'site[b]': 1.0}
    """
    criterion = one_of(criterion, "criterion", ("reml", "gcv"))
    columns = _read_columns(table, terms)
    offset_column = offset if isinstance(offset, str) else None
    y, weights, offset = (value_or_column(table, value) for value in (y, weights, offset))
    distribution = as_family(family)
    first = column_of(table, next(iter(terms)))
    y, weights, offset = read_for_rows(
        first, y, binary=family == "binomial", weights=weights, offset=offset
    )
    y, offset = as_response(y, distribution, offset)
    complete = _complete_rows(columns, terms)
    y, weights = _as_responses(len(complete), y, weights)
    counted = complete
    if weights is not None:
        counted = complete & (weights > 0).reshape(-1, weights.shape[-1]).any(axis=0)
    if not is_traced(counted) and not counted.any():
        raise ValueError("No row of the table has a positive weight and a value for every term.")

    labels = tuple(_label(name, terms[name], columns[name], counted) for name in terms)
    positions = [label.convert(columns[label.name], counted) for label in labels]
    numbers = [x for x, label in zip(positions, labels, strict=True) if label.levels is None]
    dtype = float_dtype(y, weights, *numbers)
    lams = {name: term.lam for name, term in terms.items() if isinstance(term, Penalized)}
    settings = {
        f"lam of {name!r}": np.empty((*lam.mantissa.shape, 0)) for name, lam in lams.items() if lam
    }
    rank = len(batch_shape(y=y, weights=weights, **settings))

    def on_device(array: AnyArray | None) -> AnyArray:
        return None if array is None else to_device(with_rank(array, rank), dtype)

    placed = [
        _place(label, basis_of(terms[label.name], label.levels), x, on_device(counted))
        for label, x in zip(labels, positions, strict=True)
    ]
    xs, bases, rounded_from = zip(*placed, strict=True)
    usable = array_module(complete).where(complete, 0, np.nan)
    level, y = split_level(
        usable, with_rank(y, rank), weights, dtype, free=distribution.is_quadratic
    )
    rows = Rows(xs, on_device(y), on_device(weights), on_device(offset))
    given = tuple(lam.for_batch(rank, dtype) if (lam := lams.get(name)) else None for name in terms)
    layout = Table(bases, xs, on_device(counted))
    estimate = solve_additive(
        distribution,
        criterion,
        labels,
        layout,
        rows,
        given,
        rounded_from,
        level,
        may_have_light_points(weights),
    )
    report(estimate.status)
    return AdditiveFit(estimate, offset_column)


def _read_columns(table: Columns, terms: Mapping[Hashable, TermSpec]) -> dict[Hashable, Column]:
    """The terms' columns. All but those of factors are converted."""
    if not isinstance(terms, Mapping) or not terms:
        raise TypeError(
            'terms must map column names to terms, such as {"age": js.Penalized('
            f'js.BSplineBasis(8)), "sex": js.Factor()}}; got {terms!r}.'
        )
    columns = {}
    for name, term in terms.items():
        if not isinstance(term, TermSpec):
            raise TypeError(
                f"The term for {name!r} must be a basis, js.Penalized(basis), js.Linear() or "
                f"js.Factor(); got {term!r}."
            )
        column = column_of(table, name)
        try:
            columns[name] = (
                column if isinstance(term, Factor) else Label(name, "spline").convert(column)
            )
        except TypeError as error:
            raise TypeError(f"{error} For categories, use js.Factor().") from None
    return columns


def _complete_rows(columns: dict[Hashable, Column], terms: Mapping[Hashable, TermSpec]) -> AnyArray:
    missing = {
        name: is_missing(column) if isinstance(terms[name], Factor) else column != column
        for name, column in columns.items()
    }
    shapes = {mask.shape for mask in missing.values()}
    if len(shapes) > 1 or len(shapes.pop()) != 1:
        listed = ", ".join(f"{name!r} {mask.shape}" for name, mask in missing.items())
        raise ValueError(f"The columns must all have one shape (n,), but are {listed}.")
    complete = ~functools.reduce(operator.or_, missing.values())
    return complete if is_traced(complete) else np.asarray(complete)


def _as_responses(count: int, y: AnyArray, weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    if y.shape[-1:] != (count,):
        hint = " Transpose it." if count in y.shape else ""
        raise ValueError(
            f"The table has {count} rows, so y needs shape (..., {count}); got {y.shape}.{hint}"
        )
    _, y, weights = as_samples(np.empty(count), y, weights)
    return y, weights


def _label(name: Hashable, term: TermSpec, column: Column, counted: AnyArray) -> Label:
    if isinstance(term, Factor):
        levels = find_levels(column, counted, name) if term.levels is None else term.levels
        if len(levels) < 2:
            raise ValueError(f"Factor {name!r} needs two levels or more, but has {list(levels)}.")
        return Label(name, "factor", levels)
    if isinstance(term, Linear):
        return Label(name, "linear")
    return Label(name, "spline", None, term.roughness if isinstance(term, Penalized) else None)


def _place(
    label: Label, basis: Basis, x: AnyArray, counted: jax.Array
) -> tuple[jax.Array, Basis, jax.Array]:
    """The column on its basis' axis, the placed basis, and what `flag_rounded_x` needs."""
    if basis.batch_shape:
        raise ValueError(
            f"The basis for {label.name!r} has batch axes {basis.batch_shape}, but all "
            "responses share one design. To give each its own knots, use jax.vmap."
        )
    try:
        task = prepare(x, counted, counted, basis)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Column {label.name!r}: {error}") from None
    domain = task.basis.domain_offsets
    if not is_traced(domain) and np.ptp(np.asarray(domain)) == 0:
        raise ValueError(f"Column {label.name!r} is constant, so it cannot be a term.")
    return task.data.x, jax.tree.map(jnp.asarray, task.basis), task.rounded_from
