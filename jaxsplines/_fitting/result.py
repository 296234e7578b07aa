"""The result of every univariate fitter."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._fitting import statistics
from jaxsplines._fitting.data import Data
from jaxsplines._fitting.estimator import Estimator, Posterior
from jaxsplines._fitting.intervals import critical_value, tube_of
from jaxsplines._fitting.summary import summarise
from jaxsplines._inputs.arrays import is_traced, one_of, whole_number, with_rank
from jaxsplines._inputs.pytrees import (
    pytree,
    remembered,
    replace,
    select_series,
    without_shared_axes,
)
from jaxsplines._kernels.residuals import Sums
from jaxsplines._kernels.screening import Points
from jaxsplines._kernels.sharding import with_inferred_sharding
from jaxsplines._kernels.status import Status, has
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.query import as_query
from jaxsplines._splines.spline import Spline


class _Kept(NamedTuple):
    """What a compact fit keeps in place of its data."""

    sums: Sums
    loocv: Array
    posterior: Posterior


@pytree
class Fit:
    """Fitted splines and their statistics, one for each series of a batch.

    Statistics have the batch's shape and are NaN where a series failed. They are computed
    when asked for, from the data that the fit refers to. `fit[i]` picks series.
    """

    status: Array
    """The `Status` flags of each series, as int32."""
    edf: Array
    """Effective degrees of freedom; for least squares, the rank of the design."""
    n_points: Array
    """The number of present points."""
    _coefficients: Array
    """Of the B-splines. Failed series hold finite stand-ins, masked on the way out."""
    _basis: Basis
    _estimator: Estimator
    _data: Data | None
    _knot_counts: Array | None = None
    """Where series differ in their number of knots; the spare ones lie on the right end."""
    _kept: _Kept | None = None

    def __call__(self, x: Any, derivative: int = 0) -> Array:
        """The curve or a derivative at `(m,)` or `(..., m)` points, as `(..., m)`."""
        offsets, scalar = self._query(x)
        return self._at(offsets, whole_number(derivative, "derivative"), scalar)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes, which index series."""
        return self.status.shape

    @property
    def ok(self) -> Array:
        """True for the series that have no flag."""
        return self.status == 0

    @property
    def basis(self) -> Basis:
        """The placed basis. It has no batch axes if all series share it."""
        return without_shared_axes(self._basis, self.batch_shape)

    @property
    def knots(self) -> Any:
        """The interior knots in the caller's units: `(K,)` if shared, else `(..., K)`.

        Where their number varies by series, they are padded with NaN (NaT for dates).
        """
        if self._knot_counts is None:
            return self.basis.knots
        basis = self._basis
        module: Any = jnp if is_traced(basis._knots, self._knot_counts) else np
        index = with_rank(np.arange(basis.n_knots), self.status.ndim)
        used = index < module.asarray(self._knot_counts)[..., None]
        return basis._known_axis.restore(module.where(used, basis._knots, np.nan))

    @property
    def n_knots(self) -> Array:
        """The number of interior knots of each series."""
        counts = self._basis.n_knots if self._knot_counts is None else self._knot_counts
        return jnp.zeros_like(self.status) + counts

    @remembered
    def spline(self) -> Spline:
        """The fitted curves."""
        return self._curve._spline()

    @property
    def coefficients(self) -> Array:
        """`(..., basis.size)`: what multiplies the columns of `basis(x)`."""
        return self._curve._own_coefficients()

    @property
    def fitted(self) -> Array:
        """The curve at the data's x, `(..., n)`, in the caller's order, gaps in y included."""
        return self._at(self._require_data("fitted values").x)

    @property
    def residuals(self) -> Array:
        """`y - fitted`, unweighted; NaN where x or y is missing."""
        return statistics.difference(self._require_data("residuals").y, self.fitted)

    @property
    def rss(self) -> Array:
        """The weighted residual sum of squares, `sum(w * r**2)`."""
        return self._statistics.rss

    @property
    def deviance(self) -> Array:
        """The deviance, which for Gaussian errors is `rss`."""
        return self.rss

    @property
    def sigma(self) -> Array:
        """The noise level at weight 1, `sqrt(rss / (n - edf))`; NaN if `edf` is n."""
        return self._statistics.sigma

    @property
    def gcv(self) -> Array:
        """Generalised cross-validation, `n * rss / (n - edf)**2`; NaN if `edf` is n."""
        return self._statistics.gcv

    @property
    def aic(self) -> Array:
        """Akaike's criterion as R defines it, with sigma counted as a parameter."""
        return self._statistics.aic

    @property
    def bic(self) -> Array:
        """The Bayesian information criterion as R defines it."""
        return self._statistics.bic

    @property
    def r_squared(self) -> Array:
        """The share of y's weighted variance that the curve explains; 1 for constant y."""
        return self._statistics.r_squared

    @property
    def lam(self) -> Any:
        """The weight of the penalty, in x's own units; 0 for least squares."""
        return self._estimator.lam(self)

    @property
    def covariance(self) -> Array:
        """The covariance of `coefficients`, `(..., size, size)`; Bayesian for smoothers."""
        return self._curve._covariance(self._posterior, self.sigma)

    @property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, `(..., n)`; 0 at absent points."""
        self._require_data("leverages")
        return self._leverage(self._posterior)

    @property
    def loocv(self) -> Array:
        """The leave-one-out error, `mean(w * (r / (1 - leverage))**2)`.

        It is infinite if some point alone determines a part of the curve.
        """
        if self._kept is not None:
            return self._kept.loocv
        return statistics.leave_one_out_error(self._points, self.residuals, self.leverage)

    @property
    def knot_standard_errors(self) -> Array:
        """The standard errors of `knots`, `(..., K)`; 0 unless the knots were estimated."""
        return statistics.standard_errors(self.sigma, self._curve._knot_variance(self._posterior))

    @property
    def history(self) -> Any:
        """The course of the search that led to this fit, if one was asked for; else None."""
        return self._estimator.history(self)

    def standard_error(self, x: Any, derivative: int = 0) -> Array:
        """The standard error of the curve or a derivative at x, shaped like `fit(x)`."""
        offsets, scalar = self._query(x)
        variance = self._curve._variance(
            self._posterior, offsets, whole_number(derivative, "derivative")
        )
        errors = statistics.standard_errors(self.sigma, variance)
        return errors[..., 0] if scalar else errors

    def interval(
        self, x: Any, level: float = 0.95, kind: str = "confidence"
    ) -> tuple[Array, Array]:
        """The `(lower, upper)` ends of a band at x, from Student's t on `n - edf` degrees.

        Args:
            x: `(m,)` or `(..., m)`.
            level: The nominal coverage, between 0 and 1.
            kind: `"confidence"` covers the curve at each x separately, `"prediction"` a new
                observation of weight 1, and `"simultaneous"` the curve on its whole domain.
        """
        kind = one_of(kind, "kind", ("confidence", "prediction", "simultaneous"))
        if not is_traced(level) and not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}.")
        offsets, scalar = self._query(x)
        variance = self._curve._variance(self._posterior, offsets, 0)
        errors = statistics.standard_errors(self.sigma, variance, added=float(kind == "prediction"))
        tube = tube_of(self._curve, self._posterior) if kind == "simultaneous" else None
        factor = critical_value(level, self.n_points, self.edf, tube)
        lower, upper = statistics.band(self._at(offsets), errors, factor)
        return (lower[..., 0], upper[..., 0]) if scalar else (lower, upper)

    def summary(self) -> str:
        """A table of the statistics, and the flags with their causes. Not for use under `jit`."""
        return summarise(self)

    def compact(self) -> "Fit":
        """The fit without its data. It keeps the curve, the scalar statistics and the bands."""
        return replace(self, _data=None, _kept=_Kept(self._sums, self.loocv, self._posterior))

    def __getitem__(self, index: Any) -> "Fit":
        return select_series(self, self.batch_shape, index)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This fit is a single series, so it has no length.")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        if not isinstance(self.status, Array | np.ndarray) or is_traced(self.status, self.edf):
            return f"Fit({self._basis!r})"
        status, edf = np.asarray(self.status), np.asarray(self.edf)
        if status.ndim == 0:
            return f"Fit({self._basis!r}, edf={edf:.4g}, status={Status(int(status)).name})"
        return f"Fit({self._basis!r}, {status.shape} series, {np.count_nonzero(status)} flagged)"

    @property
    def _failed(self) -> Array:
        return has(self.status, Status.FAILED)

    @property
    def _curve(self) -> "Fit":
        """Just the curves, so that compiled code does not depend on the data's length."""
        return replace(self, _data=None, _kept=None)

    def _query(self, x: Any) -> tuple[Array, bool]:
        points, dtype, scalar = as_query(x, self.batch_shape, self._coefficients)
        return self._basis._measure(points, dtype), scalar

    def _at(self, offsets: Array, derivative: int = 0, scalar: bool = False) -> Array:
        return self._estimator.evaluate(self, offsets, derivative, scalar)

    def _masked(self, values: Array) -> Array:
        failed = self._failed.reshape(self.batch_shape + (1,) * (values.ndim - self.status.ndim))
        return jnp.where(failed, jnp.nan, values)

    def _require_data(self, purpose: str) -> Data:
        if self._data is None:
            raise ValueError(
                f"A compact fit has no data, so it has no {purpose}. Call it with x instead."
            )
        return self._data

    @jax.jit
    def _spline(self) -> Spline:
        return self._basis._spline(self._masked(self._coefficients))

    @jax.jit
    def _own_coefficients(self) -> Array:
        own = with_inferred_sharding(
            type(self._basis)._own_coefficients, self._basis, self._coefficients
        )
        return self._masked(self._padded(own))

    # Each costly step is compiled apart and remembered, so that eager statistics share it.

    @remembered
    def _sums(self) -> Sums:
        return self._measure_sums() if self._kept is None else self._kept.sums

    @remembered
    def _posterior(self) -> Posterior:
        return self._form_posterior() if self._kept is None else self._kept.posterior

    @remembered
    def _statistics(self) -> statistics.Statistics:
        return self._estimator.statistics(self)

    @jax.jit
    def _measure_sums(self) -> Sums:
        return self._estimator.sums(self)

    @jax.jit
    def _form_posterior(self) -> Posterior:
        return self._estimator.posterior(self)

    @functools.partial(jax.jit, static_argnums=3)
    def _variance(self, posterior: Posterior, offsets: Array, derivative: int) -> Array:
        return posterior.variance(self, offsets, derivative)

    @jax.jit
    def _leverage(self, posterior: Posterior) -> Array:
        known = replace(self, _posterior=posterior)
        return self._masked(self._estimator.leverage(known))

    @jax.jit
    def _knot_variance(self, posterior: Posterior) -> Array:
        index = with_rank(jnp.arange(self._basis.n_knots), self.status.ndim)
        return jnp.where(index < self.n_knots[..., None], posterior.knot_variance(self), jnp.nan)

    @jax.jit
    def _covariance(self, posterior: Posterior, sigma: Array) -> Array:
        def to_own(matrix: Array) -> Array:
            return jax.vmap(self._basis._own_coefficients, -1, -1)(matrix).mT

        unscaled = to_own(to_own(posterior.covariance(self)))
        sigma = sigma[..., None, None]
        used = ~jnp.isnan(self._padded(jnp.zeros_like(unscaled[..., 0])))
        defined = used[..., None] & used[..., None, :] & ~jnp.isnan(sigma)
        return jnp.where(defined, jnp.where(defined, sigma, 0) ** 2 * unscaled, jnp.nan)

    @property
    def _breaks(self) -> Array:
        return self._basis._breaks(self._coefficients.dtype)[0]

    @property
    def _points(self) -> Points:
        return self._require_data("points").points

    @property
    def _spare_knots(self) -> Array:
        """`(..., 1)`: how many of the basis' knots each series leaves unused."""
        return (self._basis.n_knots - self.n_knots)[..., None]

    def _padded(self, values: Array) -> Array:
        """`(..., basis.size)` values, with NaN for the functions of spare knots."""
        size = self._basis.size
        used = size - self._basis._space.multiplicity * self._spare_knots
        return jnp.where(with_rank(jnp.arange(size), self.status.ndim) < used, values, jnp.nan)
