"""The result of `fit_additive`."""

import functools
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxsplines._additive import rows
from jaxsplines._additive.estimate import AdditiveEstimate
from jaxsplines._additive.fitted_term import Term
from jaxsplines._additive.inference import Comparison, compare, term_lines
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import AnyArray
from jaxsplines._data.columns import Column, Columns, column_of, value_or_column
from jaxsplines._data.level import with_level
from jaxsplines._data.pytrees import pytree, remembered, replace, static, without_shared_axes
from jaxsplines._data.samples import read_for_rows
from jaxsplines._results import response, statistics
from jaxsplines._results.base_fit import BaseFit
from jaxsplines._results.intervals import BandKind, band, checked_kind
from jaxsplines._results.summary import flag_lines, statistics_lines
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.basis import Basis


@own_settings
@pytree
class AdditiveFit(BaseFit):
    """Fitted additive models and their statistics, one for each response of a batch.

    The scalar statistics are those of `Fit`. `fit[i]` picks responses.
    """

    estimate: AdditiveEstimate
    offset_column: str | None = static()
    """The name of the column that held the offset, if it was given by name."""
    kept_loocv: Array | None = None

    def __call__(self, table: Columns, *, offset: Column = None) -> Array:
        """The mean of y for each of a table's m rows, `(..., m)`; NaN where a value is missing.

        A dict may give one value in place of a column. `offset` is added on the link scale; by
        default it is the table's `offset_column`, if the fit has one.
        """
        return response.expected(self.estimate.family, self.link(table, offset=offset))

    def link(self, table: Columns, *, offset: Column = None) -> Array:
        """The sum of the intercept, the terms and `offset`, shaped like `fit(table)`."""
        link = self._values(self._query(table))
        return response.shifted(link, self._offset(table, offset))

    @property
    def terms(self) -> dict[Hashable, Term]:
        """Each column's `Term`, in the order that they were given."""
        return {
            label.name: Term(self.estimate, index)
            for index, label in enumerate(self.estimate.labels)
        }

    @property
    def intercept(self) -> Array:
        """What the `terms` are added to."""
        estimate = self.estimate
        return with_level(estimate.masked(estimate.coefficients[..., 0]), estimate.level, True)

    @property
    def lam(self) -> dict[Hashable, AnyArray]:
        """The lam of each penalised term, in its column's own units."""
        pairs = zip(self.estimate.labels, self.estimate.lams, strict=True)
        return {
            label.name: lam.restore(self.estimate.failed) for label, lam in pairs if lam is not None
        }

    @property
    def coefficients(self) -> Array:
        """`(..., size)`: what multiplies the columns of `design(table)`."""
        estimate = self.estimate
        own = estimate.masked(rows.own_coefficients(estimate.bases, estimate.coefficients))
        return jnp.concatenate([with_level(own[..., :1], estimate.level), own[..., 1:]], axis=-1)

    @property
    def coefficient_names(self) -> tuple[str, ...]:
        """A name for each of the `coefficients`."""
        names = ["intercept"]
        for label, basis in zip(self.estimate.labels, self.estimate.bases, strict=True):
            parts = range(1, basis.size) if label.levels is None else label.levels[1:]
            linear = label.kind == "linear"
            names += [f"{label.name}" if linear else f"{label.name}[{part}]" for part in parts]
        return tuple(names)

    @property
    def covariance(self) -> Array:
        """The covariance of `coefficients`, `(..., size, size)`; Bayesian under a penalty."""
        return self._squared(
            functools.partial(rows.covariance, self.estimate.bases, self.estimate.spread),
            self.sigma,
        )

    def design(self, table: Columns) -> Array:
        """R's model matrix, `(m, size)`: ones, then each term's columns without an intercept."""
        bases = without_shared_axes(self.estimate.bases, self.batch_shape)
        return rows.design(bases, self._query(table, bases))

    @remembered
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, `(..., n)`; 0 at the rows that were left out."""
        return self.estimate.leverage_of(
            self._variance(self.estimate.require_data("leverages").columns)
        )

    def standard_error(self, table: Columns) -> Array:
        """The standard error of `link(table)`."""
        variance = self._variance(self._query(table))
        return statistics.standard_errors(self.sigma, variance)

    def interval(
        self,
        table: Columns,
        level: float = 0.95,
        kind: BandKind = "confidence",
        *,
        offset: Column = None,
    ) -> tuple[Array, Array]:
        """The `(lower, upper)` ends of a band around `fit(table)`, as in `Fit.interval`.

        `kind` is `"confidence"`, or for Gaussian errors `"prediction"`.
        """
        kind = checked_kind(kind, ("confidence", "prediction"), level, self.estimate)
        columns = self._query(table)
        variance = self._variance(columns)
        errors = statistics.standard_errors(self.sigma, variance, added=float(kind == "prediction"))
        link = response.shifted(self._values(columns), self._offset(table, offset))
        lower, upper = band(self.estimate, link, errors, level)
        family = self.estimate.family
        return response.expected(family, lower), response.expected(family, upper)

    def compare(self, smaller: "AdditiveFit") -> Comparison:
        """Test whether this unpenalised model improves on a `smaller` one nested within it.

        For Gaussian errors it is the F test, and otherwise the likelihood-ratio test.
        """
        if not isinstance(smaller, AdditiveFit):
            raise TypeError(f"compare needs another result of fit_additive, got {smaller!r}.")
        return compare(self.estimate, smaller.estimate)

    def summary(self) -> str:
        """Tables of the statistics and the terms, and the flags. Not for use under `jit`."""
        lines = statistics_lines(self, "model of additive terms", ("edf",))
        return "\n".join([*lines, "", *term_lines(self.estimate), *flag_lines(self)])

    def compact(self) -> "AdditiveFit":
        """The fit without its data. It keeps the terms, the scalar statistics and the bands."""
        return AdditiveFit(
            replace(self.estimate, data=None), self.offset_column, self._loocv_to_keep
        )

    def __repr__(self) -> str:
        name = " + ".join(str(label.name) for label in self.estimate.labels)
        return f"AdditiveFit({name}{self._outcome()})"

    @property
    def _sums(self) -> Sums:
        return self.estimate.sums

    @property
    def _statistics(self) -> statistics.Statistics:
        return self.estimate.statistics

    @property
    def _kept_loocv(self) -> Array | None:
        return self.kept_loocv

    def _offset(self, table: Columns, offset: Column) -> AnyArray | None:
        if offset is None and self.offset_column is not None:
            try:
                offset = column_of(table, self.offset_column)
            except ValueError as error:
                raise ValueError(
                    f"{error} That column was the fit's offset. To do without, pass offset=0."
                ) from None
        if offset is None:
            return None
        rows = column_of(table, self.estimate.labels[0].name)
        return read_for_rows(rows, 0, offset=value_or_column(table, offset))[1]

    def _values(self, columns: Sequence[AnyArray]) -> Array:
        estimate = self.estimate
        values = rows.values(estimate.bases, columns, estimate.coefficients, estimate.failed)
        return with_level(values, estimate.level)

    def _variance(self, columns: Sequence[AnyArray]) -> Array:
        return rows.variance(self.estimate.bases, columns, self.estimate.spread)

    def _query(self, table: Columns, bases: Sequence[Basis] | None = None) -> tuple[AnyArray, ...]:
        columns = {
            label.name: self.estimate.measure(label, basis, column_of(table, label.name))[0]
            for label, basis in zip(self.estimate.labels, bases or self.estimate.bases, strict=True)
        }
        if len({x.shape[-1] for x in columns.values()} - {1}) > 1:
            listed = ", ".join(f"{name!r} {x.shape[-1]}" for name, x in columns.items())
            raise ValueError(f"The columns must have one length, but have {listed}.")
        return tuple(columns.values())
