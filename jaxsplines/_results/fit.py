"""The result of every univariate fitter."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.settings import own_settings
from jaxsplines._data import repairs
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    BatchIndex,
    PyTree,
    array_module,
    is_traced,
    whole_number,
)
from jaxsplines._data.points import may_have_light_points
from jaxsplines._data.pytrees import pytree, remembered, select_series, without_shared_axes
from jaxsplines._data.samples import as_offset
from jaxsplines._results import response, statistics
from jaxsplines._results.base_fit import BaseFit
from jaxsplines._results.estimate import CurveEstimate
from jaxsplines._results.intervals import BandKind, band, check_level, checked_kind, tube_of
from jaxsplines._results.knot_errors import FreeKnots, knot_ends, profiled_errors
from jaxsplines._results.summary import flag_lines, statistics_lines
from jaxsplines._solve.sums import Sums, unit_of
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.query import as_query
from jaxsplines._splines.spline import Spline


class CompactStatistics(NamedTuple):
    """What a compact fit keeps in place of its data."""

    sums: Sums
    loocv: Array
    posterior: PyTree
    knot_profile: Array | None


@own_settings
@pytree
class Fit(BaseFit):
    """Fitted splines and their statistics, one for each series of a batch.

    Statistics have the batch's shape and are NaN where a series failed. They are computed
    when asked for, from the data that the fit refers to. `fit[i]` picks series.
    """

    estimate: CurveEstimate
    kept: CompactStatistics | None = None

    def __call__(
        self, x: ArrayInput, derivative: int = 0, *, offset: ArrayInput | None = None
    ) -> Array:
        """The curve or a derivative at `(m,)` or `(..., m)` points, as `(..., m)`.

        It is on y's scale: a probability or an expected count for those families, once
        `offset` has been added to the spline.
        """
        offsets, scalar = self._query(x)
        derivative = whole_number(derivative, "derivative")
        estimate = self.estimate
        if estimate.family.is_quadratic and offset is None:
            return estimate.evaluate(offsets, derivative, scalar)
        offset = as_offset(x, offset)
        link, *slopes = (estimate.evaluate(offsets, order) for order in range(derivative + 1))
        values = response.expected(estimate.family, response.shifted(link, offset), *slopes)
        return values[..., 0] if scalar and values.shape[-1] == 1 else values

    @property
    def basis(self) -> Basis:
        """The placed basis. It has no batch axes if all series share it."""
        return without_shared_axes(self.estimate.basis, self.batch_shape)

    @property
    def knots(self) -> AnyArray:
        """The interior knots in the caller's units: `(K,)` if shared, else `(..., K)`.

        Where their number varies by series, they are padded with NaN (NaT for dates).
        """
        basis, counts = self.estimate.basis, self.estimate.knot_counts
        if counts is None:
            return self.basis.knots
        module = array_module(basis.knot_offsets, counts)
        used = module.asarray(self.estimate.knots_in_use)
        return basis.known_axis.restore(module.where(used, basis.knot_offsets, np.nan))

    @property
    def n_knots(self) -> Array:
        """The number of interior knots of each series."""
        return self.estimate.n_knots

    @property
    def spline(self) -> Spline:
        """The fitted curves, on the link scale."""
        return self.estimate.spline

    @property
    def coefficients(self) -> Array:
        """`(..., basis.size)`: what multiplies the columns of `basis(x)`."""
        return self.estimate.without_data.own_coefficients()

    @property
    def lam(self) -> AnyArray:
        """The weight of the penalty, in x's own units; 0 for least squares."""
        if self.estimate.lam is not None:
            return self.estimate.lam.restore(self.estimate.failed)
        return jnp.zeros_like(self.edf) if is_traced(self.edf) else np.zeros(self.batch_shape)

    @property
    def covariance(self) -> Array:
        """The covariance of `coefficients`, `(..., size, size)`; Bayesian for smoothers."""
        covariance = functools.partial(self.estimate.without_data.own_covariance, self._posterior)
        return self._squared(covariance, self.sigma)

    @property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, `(..., n)`; 0 at absent points."""
        self.estimate.require_data("leverages")
        return _from_data(_leverage, self.estimate, self._posterior)

    @property
    def knot_standard_errors(self) -> Array:
        """The standard errors of `knots`, `(..., K)`; 0 unless the knots were estimated.

        They are those of nonlinear least squares, raised where two of them would not reach
        across `knot_interval()`.
        """
        if self._knot_profile is None:
            return self._knot_errors
        return profiled_errors(self.estimate.without_data, self._knot_errors, self._knot_profile)

    def knot_interval(self, level: float = 0.95) -> tuple[AnyArray, AnyArray]:
        """The `(lower, upper)` ends of a confidence interval for each knot, shaped like `knots`.

        It spans every position at which an F test would not reject the knot, once the other
        knots and the coefficients have been refitted. A knot that was given has no width.

        Example:
            >>> import jaxsplines as js, numpy as np
            >>> x = np.linspace(0, 10, 41)
            >>> y = np.abs(x - 3.1) + 0.2 * np.cos(40 * x)
            >>> lower, upper = js.fit_free_knots(x, y, js.BSplineBasis(1, 1)).knot_interval()
            >>> bool(2.9 < lower[0] < 3.1 < upper[0] < 3.3)
            True
        """
        check_level(level)
        estimate, axis = self.estimate.without_data, self.estimate.basis.known_axis
        lower, upper = knot_ends(estimate, self._knot_errors, self._knot_profile, level)
        return without_shared_axes((axis.restore(lower), axis.restore(upper)), self.batch_shape)

    @property
    def history(self) -> PyTree:
        """The course of the search that led to this fit, if one was asked for; else None."""
        return self.estimate.history()

    def standard_error(self, x: ArrayInput, derivative: int = 0) -> Array:
        """The standard error of `spline` or a derivative at x, shaped like `fit(x)`."""
        offsets, scalar = self._query(x)
        derivative = whole_number(derivative, "derivative")
        variance = _variance(self.estimate.without_data, self._posterior, offsets, derivative)
        errors = statistics.standard_errors(self.sigma, variance)
        return errors[..., 0] if scalar else errors

    def interval(
        self,
        x: ArrayInput,
        level: float = 0.95,
        kind: BandKind = "confidence",
        *,
        offset: ArrayInput | None = None,
    ) -> tuple[Array, Array]:
        """The `(lower, upper)` ends of a band at x, from Student's t on `n - edf` degrees.

        For the binomial and Poisson families, a normal band around the spline is taken to
        y's scale, so it never leaves y's range. Where free knots are loosely placed, the band is
        wider than `standard_error` alone would make it.

        Args:
            x: `(m,)` or `(..., m)`.
            level: The nominal coverage, between 0 and 1.
            kind: `"confidence"` covers the curve at each x separately, `"prediction"` a new
                observation of weight 1, and `"simultaneous"` the curve on its whole domain.
            offset: Added to the spline at x.
        """
        estimate = self.estimate.without_data
        kind = checked_kind(kind, ("confidence", "prediction", "simultaneous"), level, estimate)
        offsets, scalar = self._query(x)
        variance, whole = _variance(estimate, self._posterior, offsets, 0), kind == "simultaneous"
        if isinstance(estimate, FreeKnots):
            variance = estimate.band_variance(
                variance, self._knot_errors, self.sigma, offsets, whole
            )
        errors = statistics.standard_errors(self.sigma, variance, added=float(kind == "prediction"))
        tube = tube_of(estimate, self._posterior) if whole else None
        offset = as_offset(x, offset)
        lower, upper = (
            response.expected(estimate.family, response.shifted(end, offset))
            for end in band(estimate, self.estimate.evaluate(offsets), errors, level, tube)
        )
        return (lower[..., 0], upper[..., 0]) if scalar and lower.shape[-1] == 1 else (lower, upper)

    def summary(self) -> str:
        """A table of the statistics, and the flags with their causes. Not for use under `jit`."""
        basis = self.estimate.basis
        name = f"{type(basis).__name__} of degree {basis.degree}"
        return "\n".join(statistics_lines(self, name, ("n_knots", "edf", "lam")) + flag_lines(self))

    def compact(self) -> "Fit":
        """The fit without its data. It keeps the curve, the scalar statistics and the intervals."""
        return Fit(self.estimate.without_data, self._kept)

    def __getitem__(self, index: BatchIndex) -> "Fit":
        pooled = isinstance(self.estimate, FreeKnots) and self.estimate.pools_series
        # A part of the batch could not profile the knots that all of it shares.
        whole = Fit(self.estimate, self._kept) if pooled else self
        return select_series(whole, self.batch_shape, index)

    def __repr__(self) -> str:
        return f"Fit({self.estimate.basis!r}{self._outcome()})"

    def _query(self, x: ArrayInput) -> tuple[Array, bool]:
        points, dtype, scalar = as_query(x, self.batch_shape, self.estimate.coefficients)
        return self.estimate.basis.measure(points, dtype), scalar

    @property
    def _kept(self) -> CompactStatistics:
        return CompactStatistics(
            self._sums, self._loocv_to_keep, self._posterior, self._knot_profile
        )

    @property
    def _kept_loocv(self) -> Array | None:
        return None if self.kept is None else self.kept.loocv

    # Each costly step is compiled apart and remembered, so that eager statistics share it.

    @remembered
    def _sums(self) -> Sums:
        return _from_data(_sums, self.estimate) if self.kept is None else self.kept.sums

    @remembered
    def _posterior(self) -> PyTree:
        return _from_data(_posterior, self.estimate) if self.kept is None else self.kept.posterior

    @remembered
    def _knot_errors(self) -> Array:
        return _knot_errors(self.estimate.without_data, self._posterior, self.sigma)

    @remembered
    def _knot_profile(self) -> Array | None:
        if self.kept is not None:
            return self.kept.knot_profile
        estimate = self.estimate
        return estimate.profile(self._knot_errors) if isinstance(estimate, FreeKnots) else None

    @remembered
    def _statistics(self) -> statistics.Statistics:
        known_scale = self.estimate.family.known_scale
        return statistics.statistics_of(self._sums, self.n_points, self.edf, known_scale)


def _from_data(statistic: Callable[..., PyTree], estimate: CurveEstimate, *more: PyTree) -> PyTree:
    """Compute a statistic, with the repairs for stiff series only if there may be some."""
    mild = may_have_light_points(estimate.require_data("statistics").weights) is False
    with repairs.skipped(mild):
        return statistic(estimate, *more)


@jax.jit
def _sums(estimate: CurveEstimate) -> Sums:
    return estimate.sums()


@jax.jit
def _posterior(estimate: CurveEstimate) -> PyTree:
    return estimate.posterior()


@functools.partial(jax.jit, static_argnums=3)
def _variance(estimate: CurveEstimate, posterior: PyTree, x: Array, derivative: int) -> Array:
    return estimate.variance(posterior, x, derivative)


@jax.jit
def _leverage(estimate: CurveEstimate, posterior: PyTree) -> Array:
    return estimate.masked(estimate.leverage(posterior))


@jax.jit
def _knot_errors(estimate: CurveEstimate, posterior: PyTree, sigma: Array) -> Array:
    # A knot's variance over sigma**2 might leave float32's range.
    unit = unit_of(jnp.nan_to_num(sigma))
    variance = jnp.where(estimate.knots_in_use, estimate.knot_variance(posterior, unit), jnp.nan)
    return statistics.standard_errors(sigma / unit, variance)
