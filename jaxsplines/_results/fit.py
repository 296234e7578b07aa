"""The result of every univariate fitter."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._data.arrays import is_traced, whole_number, with_rank
from jaxsplines._data.points import Points
from jaxsplines._data.pytrees import (
    pytree,
    remembered,
    replace,
    without_shared_axes,
)
from jaxsplines._results import response, statistics
from jaxsplines._results.base_fit import AtData, BaseFit
from jaxsplines._results.estimator import Estimator, Posterior
from jaxsplines._results.intervals import checked_kind, critical_value, tube_of
from jaxsplines._results.summary import summarise
from jaxsplines._results.task import Data, Outcome, Task
from jaxsplines._solve.families import LikelihoodSums
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.query import as_query
from jaxsplines._splines.spline import Spline


class _Kept(NamedTuple):
    """What a compact fit keeps in place of its data."""

    sums: Sums | LikelihoodSums
    loocv: Array
    posterior: Posterior


@pytree
class Fit(BaseFit):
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
    _offset: Array | None = None
    """Added to the spline at the data. A Gaussian fit's y has had it taken off."""

    @classmethod
    def _of(
        cls, task: Task, outcome: Outcome, estimator: Estimator, knot_counts: Array | None = None
    ) -> "Fit":
        return cls(*outcome, task.basis, estimator, task.data, knot_counts)

    def __call__(self, x: Any, derivative: int = 0, *, offset: Any = None) -> Array:
        """The curve or a derivative at `(m,)` or `(..., m)` points, as `(..., m)`.

        It is on y's scale: a probability or an expected count for those families, once
        `offset` has been added to the spline.
        """
        offsets, scalar = self._query(x)
        derivative = whole_number(derivative, "derivative")
        if self.family == "gaussian" and offset is None:
            return self._at(offsets, derivative, scalar)
        link, *slopes = (self._at(offsets, order) for order in range(derivative + 1))
        values = response.expected(self.family, response.shifted(link, offset), *slopes)
        return values[..., 0] if scalar and values.shape[-1] == 1 else values

    @property
    def family(self) -> str:
        """The distribution of y: `"gaussian"`, `"binomial"` or `"poisson"`."""
        return self._estimator.family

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
        module: Any = jnp if is_traced(basis.knot_offsets, self._knot_counts) else np
        index = with_rank(np.arange(basis.n_knots), self.status.ndim)
        used = index < module.asarray(self._knot_counts)[..., None]
        return basis.known_axis.restore(module.where(used, basis.knot_offsets, np.nan))

    @property
    def n_knots(self) -> Array:
        """The number of interior knots of each series."""
        counts = self._basis.n_knots if self._knot_counts is None else self._knot_counts
        return jnp.zeros_like(self.status) + counts

    @remembered
    def spline(self) -> Spline:
        """The fitted curves, on the link scale."""
        return self._curve._spline()

    @property
    def coefficients(self) -> Array:
        """`(..., basis.size)`: what multiplies the columns of `basis(x)`."""
        return self._curve._own_coefficients()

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
    def knot_standard_errors(self) -> Array:
        """The standard errors of `knots`, `(..., K)`; 0 unless the knots were estimated."""
        return statistics.standard_errors(self.sigma, self._curve._knot_variance(self._posterior))

    @property
    def history(self) -> Any:
        """The course of the search that led to this fit, if one was asked for; else None."""
        return self._estimator.history(self)

    def standard_error(self, x: Any, derivative: int = 0) -> Array:
        """The standard error of `spline` or a derivative at x, shaped like `fit(x)`."""
        offsets, scalar = self._query(x)
        variance = self._curve._variance(
            self._posterior, offsets, whole_number(derivative, "derivative")
        )
        errors = statistics.standard_errors(self.sigma, variance)
        return errors[..., 0] if scalar else errors

    def interval(
        self, x: Any, level: float = 0.95, kind: str = "confidence", *, offset: Any = None
    ) -> tuple[Array, Array]:
        """The `(lower, upper)` ends of a band at x, from Student's t on `n - edf` degrees.

        For the binomial and Poisson families, a normal band around the spline is taken to
        y's scale, so it never leaves y's range.

        Args:
            x: `(m,)` or `(..., m)`.
            level: The nominal coverage, between 0 and 1.
            kind: `"confidence"` covers the curve at each x separately, `"prediction"` a new
                observation of weight 1, and `"simultaneous"` the curve on its whole domain.
            offset: Added to the spline at x.
        """
        kind = checked_kind(kind, ("confidence", "prediction", "simultaneous"), level, self.family)
        offsets, scalar = self._query(x)
        variance = self._curve._variance(self._posterior, offsets, 0)
        errors = statistics.standard_errors(self.sigma, variance, added=float(kind == "prediction"))
        tube = tube_of(self._curve, self._posterior) if kind == "simultaneous" else None
        factor = critical_value(level, self.n_points, self.edf, tube, self.family != "gaussian")
        lower, upper = (
            response.expected(self.family, response.shifted(end, offset))
            for end in statistics.band(self._at(offsets), errors, factor)
        )
        return (lower[..., 0], upper[..., 0]) if scalar and lower.shape[-1] == 1 else (lower, upper)

    def summary(self) -> str:
        """A table of the statistics, and the flags with their causes. Not for use under `jit`."""
        return summarise(self)

    def compact(self) -> "Fit":
        """The fit without its data. It keeps the curve, the scalar statistics and the bands."""
        return replace(self._curve, _kept=_Kept(self._sums, self.loocv, self._posterior))

    def __repr__(self) -> str:
        return f"Fit({self._basis!r}{self._outcome()})"

    @property
    def _curve(self) -> "Fit":
        """Just the curves, so that compiled code does not depend on the data's length."""
        return replace(self, _data=None, _kept=None, _offset=None)

    @property
    def _kept_loocv(self) -> Array | None:
        return None if self._kept is None else self._kept.loocv

    def _at_data(self, purpose: str) -> AtData:
        data = self._require_data(purpose)
        return AtData(data, self._at(data.x), self._offset)

    def _query(self, x: Any) -> tuple[Array, bool]:
        points, dtype, scalar = as_query(x, self.batch_shape, self._coefficients)
        return self._basis.measure(points, dtype), scalar

    def _at(self, offsets: Array, derivative: int = 0, scalar: bool = False) -> Array:
        return self._estimator.evaluate(self, offsets, derivative, scalar)

    def _require_data(self, purpose: str) -> Data:
        if self._data is None:
            raise ValueError(
                f"A compact fit has no data, so it has no {purpose}. Call it with x instead."
            )
        return self._data

    @jax.jit
    def _spline(self) -> Spline:
        return self._basis.from_bsplines(self._masked(self._coefficients))

    @jax.jit
    def _own_coefficients(self) -> Array:
        own = with_inferred_sharding(
            type(self._basis).own_coefficients, self._basis, self._coefficients
        )
        return self._masked(self._padded(own))

    # Each costly step is compiled apart and remembered, so that eager statistics share it.

    @remembered
    def _sums(self) -> Sums | LikelihoodSums:
        return self._measure_sums() if self._kept is None else self._kept.sums

    @remembered
    def _posterior(self) -> Posterior:
        return self._form_posterior() if self._kept is None else self._kept.posterior

    @remembered
    def _statistics(self) -> statistics.Statistics:
        return self._estimator.statistics(self)

    @jax.jit
    def _measure_sums(self) -> Sums | LikelihoodSums:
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
            return jax.vmap(self._basis.own_coefficients, -1, -1)(matrix).mT

        unscaled = to_own(to_own(posterior.covariance(self)))
        sigma = sigma[..., None, None]
        used = ~jnp.isnan(self._padded(jnp.zeros_like(unscaled[..., 0])))
        defined = used[..., None] & used[..., None, :] & ~jnp.isnan(sigma)
        return jnp.where(defined, jnp.where(defined, sigma, 0) ** 2 * unscaled, jnp.nan)

    @property
    def _breaks(self) -> Array:
        return self._basis.breaks(self._coefficients.dtype)[0]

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
        used = size - self._basis.space.multiplicity * self._spare_knots
        return jnp.where(with_rank(jnp.arange(size), self.status.ndim) < used, values, jnp.nan)
