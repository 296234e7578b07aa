"""One term of a fitted additive model."""

import dataclasses
from collections.abc import Hashable

from jax import Array

from jaxsplines._additive import rows
from jaxsplines._additive.estimate import AdditiveEstimate
from jaxsplines._additive.terms import Label, TermKind
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import AnyArray, array_module, whole_number
from jaxsplines._data.columns import Column, Level
from jaxsplines._data.pytrees import without_shared_axes
from jaxsplines._results import statistics
from jaxsplines._results.intervals import band, checked_kind
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.spline import Spline


@own_settings
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Term:
    """One term of an `AdditiveFit`, on the link scale.

    A spline or linear term averages zero over the table. A factor is zero at its first level.
    """

    _estimate: AdditiveEstimate
    _index: int

    def __call__(self, x: Column) -> Array:
        """The term at `(m,)` or `(..., m)` values of its column, as `(..., m)`."""
        fit, (offsets, scalar) = self._estimate, self._query(x)
        values = rows.values((self._basis,), (offsets,), self._own(fit.coefficients), fit.failed)
        return values[..., 0] if scalar else values

    @property
    def name(self) -> Hashable:
        """The name of the column."""
        return self._label.name

    @property
    def kind(self) -> TermKind:
        """`"spline"`, `"linear"` or `"factor"`."""
        return self._label.kind

    @property
    def levels(self) -> tuple[Level, ...] | None:
        """A factor's levels; None for the other kinds."""
        return self._label.levels

    @property
    def edf(self) -> Array:
        """The term's share of the effective degrees of freedom."""
        return self._estimate.masked(self._estimate.term_edf[..., self._index])

    @property
    def lam(self) -> AnyArray:
        """The weight of the penalty, in the column's own units; 0 if there is none."""
        lam = self._estimate.lams[self._index]
        return 0 * self.edf if lam is None else lam.restore(self._estimate.failed)

    @property
    def basis(self) -> Basis:
        """The placed basis of a spline or linear term."""
        self._require_numbers("basis")
        return without_shared_axes(self._basis, self._estimate.status.shape)

    @property
    def spline(self) -> Spline:
        """A spline or linear term as a `Spline`, for its derivatives, integrals and roots."""
        self._require_numbers("spline")
        coefficients = self._own(self._estimate.coefficients)[..., 1:]
        return self._basis.from_bsplines(self._estimate.masked(coefficients))

    def grid(self, count: int = 200) -> AnyArray:
        """Where to plot the term: `count` values across its domain, or a factor's levels."""
        if self.levels is not None:
            return list(self.levels)
        basis = self.basis
        module = array_module(basis.domain_offsets)
        lower, upper = module.moveaxis(module.asarray(basis.domain_offsets), -1, 0)
        offsets = module.linspace(lower, upper, whole_number(count, "count", 2), axis=-1)
        return basis.known_axis.restore(offsets)

    def standard_error(self, x: Column) -> Array:
        """The standard error of `term(x)`."""
        offsets, scalar = self._query(x)
        variance = rows.variance((self._basis,), (offsets,), self._own(self._estimate.spread))
        errors = statistics.standard_errors(self._estimate.statistics.sigma, variance)
        return errors[..., 0] if scalar else errors

    def interval(self, x: Column, level: float = 0.95) -> tuple[Array, Array]:
        """The `(lower, upper)` ends of a pointwise confidence band around `term(x)`."""
        checked_kind("confidence", ("confidence",), level, self._estimate)
        centre, errors = self(x), self.standard_error(x)
        if centre.ndim > self._estimate.status.ndim:
            return band(self._estimate, centre, errors, level)
        lower, upper = band(self._estimate, centre[..., None], errors[..., None], level)
        return lower[..., 0], upper[..., 0]

    def __repr__(self) -> str:
        return f"Term({self.name!r}, {self.kind})"

    @property
    def _label(self) -> Label:
        return self._estimate.labels[self._index]

    @property
    def _basis(self) -> Basis:
        return self._estimate.bases[self._index]

    def _own(self, coefficients: Array) -> Array:
        return rows.term_alone(self._estimate.bases, coefficients, self._index)

    def _query(self, x: Column) -> tuple[AnyArray, bool]:
        return self._estimate.measure(self._label, self._basis, x)

    def _require_numbers(self, purpose: str) -> None:
        if self.levels is not None:
            raise ValueError(f"{self.name!r} is a factor, so it has no {purpose}.")
