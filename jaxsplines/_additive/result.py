"""The result of `fit_additive`, and a view of one of its terms."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._additive.design import side_by_side
from jaxsplines._additive.model import Rows
from jaxsplines._additive.summary import Comparison, compare, summarise
from jaxsplines._additive.terms import Label, bspline_values, by_term, without_intercept
from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import AnyArray, is_traced, whole_number, with_rank
from jaxsplines._data.columns import Level, column_of, value_or_column
from jaxsplines._data.pytrees import pytree, remembered, replace, static, without_shared_axes
from jaxsplines._linalg import dense
from jaxsplines._results import response, statistics
from jaxsplines._results.base_fit import AtData, BaseFit
from jaxsplines._results.intervals import checked_kind, critical_value
from jaxsplines._solve.families import LikelihoodSums
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.query import as_query
from jaxsplines._splines.spline import Spline


@pytree
class AdditiveFit(BaseFit):
    """Fitted additive models and their statistics, one for each response of a batch.

    The scalar statistics are those of `Fit`. `fit[i]` picks responses.
    """

    status: Array
    """The `Status` flags of each response, as int32."""
    edf: Array
    """Effective degrees of freedom, with the intercept; without penalties, the rank."""
    n_points: Array
    """The number of rows that were used."""
    _coefficients: Array
    """The intercept, then each term's B-spline coefficients. Failed series hold stand-ins."""
    _spread: Array
    """`(..., unknowns, coefficients)`: its Gram matrix is their covariance over sigma**2."""
    _term_edf: Array
    _lams: tuple[Lam | None, ...]
    _sums: Sums | LikelihoodSums
    _bases: tuple[Basis, ...]
    _labels: tuple[Label, ...] = static()
    family: str = static()
    """The distribution of y: `"gaussian"`, `"binomial"` or `"poisson"`."""
    _rows: Rows | None
    _kept_loocv: Array | None = None

    def __call__(self, table: Any, *, offset: Any = None) -> Array:
        """The mean of y for each of a table's m rows, `(..., m)`; NaN where a value is missing.

        A dict may give one value in place of a column. `offset` is added on the link scale.
        """
        return response.expected(self.family, self.link(table, offset=offset))

    def link(self, table: Any, *, offset: Any = None) -> Array:
        """The sum of the intercept, the terms and `offset`, shaped like `fit(table)`."""
        link = self._values(self._query(table))
        return response.shifted(link, value_or_column(table, offset))

    @property
    def terms(self) -> dict[Any, "Term"]:
        """Each column's `Term`, in the order that they were given."""
        return {label.name: Term(self, index) for index, label in enumerate(self._labels)}

    @property
    def intercept(self) -> Array:
        """What the `terms` are added to."""
        return self._masked(self._coefficients[..., 0])

    @property
    def lam(self) -> dict[Any, Any]:
        """The lam of each penalised term, in its column's own units."""
        pairs = zip(self._labels, self._lams, strict=True)
        return {label.name: lam.restore(self._failed) for label, lam in pairs if lam is not None}

    @property
    def coefficients(self) -> Array:
        """`(..., size)`: what multiplies the columns of `design(table)`."""
        return self._masked(_own_coefficients(self._bases, self._coefficients))

    @property
    def coefficient_names(self) -> tuple[str, ...]:
        """A name for each of the `coefficients`."""
        names = ["intercept"]
        for label, basis in zip(self._labels, self._bases, strict=True):
            parts = range(1, basis.size) if label.levels is None else label.levels[1:]
            linear = label.kind == "linear"
            names += [f"{label.name}" if linear else f"{label.name}[{part}]" for part in parts]
        return tuple(names)

    @property
    def covariance(self) -> Array:
        """The covariance of `coefficients`, `(..., size, size)`; Bayesian under a penalty."""
        return _covariance(self._bases, self._spread, self.sigma)

    def design(self, table: Any) -> Array:
        """R's model matrix, `(m, size)`: ones, then each term's columns without an intercept."""
        bases = without_shared_axes(self._bases, self.batch_shape)
        return _design(bases, self._query(table, bases))

    @remembered
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, `(..., n)`; 0 at the rows that were left out."""
        rows = self._require_rows("leverages")
        weights = response.working_weights(
            self.family, rows.points, self._at_data("leverages").link
        )
        variance = _variance(self._bases, rows.columns, self._spread)
        return statistics.leverage(weights, variance, self.status)

    def standard_error(self, table: Any) -> Array:
        """The standard error of `link(table)`."""
        variance = _variance(self._bases, self._query(table), self._spread)
        return statistics.standard_errors(self.sigma, variance)

    def interval(
        self, table: Any, level: float = 0.95, kind: str = "confidence", *, offset: Any = None
    ) -> tuple[Array, Array]:
        """The `(lower, upper)` ends of a band around `fit(table)`, as in `Fit.interval`.

        `kind` is `"confidence"`, or for Gaussian errors `"prediction"`.
        """
        kind = checked_kind(kind, ("confidence", "prediction"), level, self.family)
        columns = self._query(table)
        variance = _variance(self._bases, columns, self._spread)
        errors = statistics.standard_errors(self.sigma, variance, added=float(kind == "prediction"))
        link = response.shifted(self._values(columns), value_or_column(table, offset))
        lower, upper = self._band(link, errors, level)
        return response.expected(self.family, lower), response.expected(self.family, upper)

    def compare(self, smaller: "AdditiveFit") -> Comparison:
        """Test whether this unpenalised model improves on a `smaller` one nested within it.

        For Gaussian errors it is the F test, and otherwise the likelihood-ratio test.
        """
        return compare(self, smaller)

    def summary(self) -> str:
        """Tables of the statistics and the terms, and the flags. Not for use under `jit`."""
        return summarise(self)

    def compact(self) -> "AdditiveFit":
        """The fit without its data. It keeps the terms, the scalar statistics and the bands."""
        return replace(self, _rows=None, _kept_loocv=self.loocv)

    def __repr__(self) -> str:
        name = " + ".join(str(label.name) for label in self._labels)
        return f"AdditiveFit({name}{self._outcome()})"

    @remembered
    def _statistics(self) -> statistics.Statistics:
        return statistics.statistics_of(self._sums, self.n_points, self.edf)

    def _require_rows(self, purpose: str) -> Rows:
        if self._rows is None:
            raise ValueError(
                f"A compact fit has no data, so it has no {purpose}. Call it with a table instead."
            )
        return self._rows

    def _at_data(self, purpose: str) -> AtData:
        rows = self._require_rows(purpose)
        return AtData(rows, self._values(rows.columns), rows.offset)

    def _values(self, columns: Sequence[AnyArray]) -> Array:
        return _values(self._bases, columns, self._coefficients, self._failed)

    def _band(self, centre: Array, errors: Array, level: float) -> tuple[Array, Array]:
        factor = critical_value(level, self.n_points, self.edf, None, self.family != "gaussian")
        return statistics.band(centre, errors, factor)

    def _measure(self, label: Label, basis: Basis, column: Any) -> tuple[AnyArray, bool]:
        name = f"Column {label.name!r}"
        x, dtype, scalar = as_query(label.convert(column), self.batch_shape, self.edf, name)
        return basis.measure(x, dtype), scalar

    def _query(self, table: Any, bases: Sequence[Basis] | None = None) -> tuple[AnyArray, ...]:
        columns = {
            label.name: self._measure(label, basis, column_of(table, label.name))[0]
            for label, basis in zip(self._labels, bases or self._bases, strict=True)
        }
        if len({x.shape[-1] for x in columns.values()} - {1}) > 1:
            listed = ", ".join(f"{name!r} {x.shape[-1]}" for name, x in columns.items())
            raise ValueError(f"The columns must have one length, but have {listed}.")
        return tuple(columns.values())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Term:
    """One term of an `AdditiveFit`, on the link scale.

    A spline or linear term averages zero over the table. A factor is zero at its first level.
    """

    _fit: AdditiveFit
    _index: int

    def __call__(self, x: Any) -> Array:
        """The term at `(m,)` or `(..., m)` values of its column, as `(..., m)`."""
        fit, (offsets, scalar) = self._fit, self._query(x)
        values = _values((self._basis,), (offsets,), self._own(fit._coefficients), fit._failed)
        return values[..., 0] if scalar else values

    @property
    def name(self) -> Any:
        """The name of the column."""
        return self._label.name

    @property
    def kind(self) -> str:
        """`"spline"`, `"linear"` or `"factor"`."""
        return self._label.kind

    @property
    def levels(self) -> tuple[Level, ...] | None:
        """A factor's levels; None for the other kinds."""
        return self._label.levels

    @property
    def edf(self) -> Array:
        """The term's share of the effective degrees of freedom."""
        return self._fit._masked(self._fit._term_edf[..., self._index])

    @property
    def lam(self) -> Any:
        """The weight of the penalty, in the column's own units; 0 if there is none."""
        return self._fit.lam.get(self.name, 0 * self.edf)

    @property
    def basis(self) -> Basis:
        """The placed basis of a spline or linear term."""
        self._require_numbers("basis")
        return without_shared_axes(self._basis, self._fit.batch_shape)

    @property
    def spline(self) -> Spline:
        """A spline or linear term as a `Spline`, for its derivatives, integrals and roots."""
        self._require_numbers("spline")
        return self._basis.from_bsplines(
            self._fit._masked(self._own(self._fit._coefficients)[..., 1:])
        )

    def grid(self, count: int = 200) -> Any:
        """Where to plot the term: `count` values across its domain, or a factor's levels."""
        if self.levels is not None:
            return list(self.levels)
        basis = self.basis
        module: Any = jnp if is_traced(basis.domain_offsets) else np
        lower, upper = module.moveaxis(module.asarray(basis.domain_offsets), -1, 0)
        offsets = module.linspace(lower, upper, whole_number(count, "count", 2), axis=-1)
        return basis.known_axis.restore(offsets)

    def standard_error(self, x: Any) -> Array:
        """The standard error of `term(x)`."""
        offsets, scalar = self._query(x)
        variance = _variance((self._basis,), (offsets,), self._own(self._fit._spread))
        errors = statistics.standard_errors(self._fit.sigma, variance)
        return errors[..., 0] if scalar else errors

    def interval(self, x: Any, level: float = 0.95) -> tuple[Array, Array]:
        """The `(lower, upper)` ends of a pointwise confidence band around `term(x)`."""
        checked_kind("confidence", ("confidence",), level, self._fit.family)
        centre, errors = self(x), self.standard_error(x)
        if centre.ndim > self._fit.status.ndim:
            return self._fit._band(centre, errors, level)
        lower, upper = self._fit._band(centre[..., None], errors[..., None], level)
        return lower[..., 0], upper[..., 0]

    def __repr__(self) -> str:
        return f"Term({self.name!r}, {self.kind})"

    @property
    def _label(self) -> Label:
        return self._fit._labels[self._index]

    @property
    def _basis(self) -> Basis:
        return self._fit._bases[self._index]

    def _own(self, coefficients: Array) -> Array:
        """This term's coefficients, after an intercept of zero."""
        return _term_alone(self._fit._bases, coefficients, self._index)

    def _query(self, x: Any) -> tuple[AnyArray, bool]:
        return self._fit._measure(self._label, self._basis, x)

    def _require_numbers(self, purpose: str) -> None:
        if self.levels is not None:
            raise ValueError(f"{self.name!r} is a factor, so it has no {purpose}.")


@functools.partial(jax.jit, static_argnums=2)
def _term_alone(bases: Sequence[Basis], coefficients: Array, index: int) -> Array:
    intercept, *parts = by_term(bases, coefficients)
    return jnp.concatenate([jnp.zeros_like(intercept), parts[index]], axis=-1)


def _at_rows(kernel: Any, bases: Sequence[Basis], columns: Sequence[Array], matrix: Array) -> Array:
    """Map `kernel(B-spline design, matrix)`, for a `(..., k, coefficients)` matrix."""

    def on_tile(bases: Sequence[Basis], columns: Sequence[Array], matrix: Array) -> Array:
        values = kernel(side_by_side(list(map(bspline_values, bases, columns))), matrix)
        undefined = functools.reduce(jnp.logical_or, [~jnp.isfinite(x) for x in columns])
        return jnp.where(undefined, jnp.nan, values)

    rank = max(matrix.ndim - 2, *(x.ndim - 1 for x in columns))
    bases, columns = jax.tree.map(lambda a: with_rank(a, rank), (bases, columns))
    length, (count, size) = max(x.shape[-1] for x in columns), matrix.shape[-2:]
    shared = all(a.size == a.shape[-1] for a in jax.tree.leaves((bases, columns)))
    # A tile that shares its design takes many series, since it forms that anew.
    footprint = length * count // 32 if shared else length * size
    operands, dtype = (bases, columns, with_rank(matrix, rank + 1)), jnp.result_type(*columns)
    return map_series(on_tile, *operands, rank=rank, dtype=dtype, footprint=footprint)


@jax.jit
def _values(
    bases: Sequence[Basis], columns: Sequence[Array], coefficients: Array, failed: Array
) -> Array:
    def kernel(design: Array, matrix: Array) -> Array:
        return dense.multiply(design, matrix[:, 0].T).T

    values = _at_rows(kernel, bases, columns, coefficients[..., None, :])
    return jnp.where(with_rank(failed[..., None], values.ndim - 1), jnp.nan, values)


@jax.jit
def _variance(bases: Sequence[Basis], columns: Sequence[Array], spread: Array) -> Array:
    def kernel(design: Array, spread: Array) -> Array:
        return (einsum("snb,skb->skn", design, spread) ** 2).sum(axis=1)

    return _at_rows(kernel, bases, columns, spread)


@jax.jit
def _design(bases: Sequence[Basis], columns: Sequence[Array]) -> Array:
    pairs = zip(bases, columns, strict=True)
    return side_by_side([basis.design_at(x, 0, False, True, False) for basis, x in pairs])


@jax.jit
def _own_coefficients(bases: Sequence[Basis], coefficients: Array) -> Array:
    intercept, *parts = by_term(bases, coefficients)
    constants, others = zip(*map(without_intercept, bases, parts), strict=True)
    return jnp.concatenate([intercept + sum(constants), *others], axis=-1)


@jax.jit
def _covariance(bases: Sequence[Basis], spread: Array, sigma: Array) -> Array:
    own = jax.vmap(_own_coefficients, (None, -2), -2)(bases, spread)
    undefined = jnp.isnan(sigma)[..., None, None]
    own *= jnp.where(undefined, 0, sigma[..., None, None])
    return jnp.where(undefined, jnp.nan, einsum("...ki,...kj->...ij", own, own))
