"""The result of every univariate fitter."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._fitting.data import Data, map_over_design
from jaxsplines._inputs.arrays import whole_number
from jaxsplines._inputs.pytrees import pytree, replace, select_series, without_shared_axes
from jaxsplines._kernels.arithmetic import divide_or_zero
from jaxsplines._kernels.residuals import Sums, sum_over_points
from jaxsplines._kernels.sharding import with_inferred_sharding
from jaxsplines._kernels.status import Status, has
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.query import as_query
from jaxsplines._splines.spline import Spline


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
    _data: Data | None
    _stored_sums: Sums | None

    def __call__(self, x: Any, derivative: int = 0) -> Array:
        """The curve or a derivative at `(m,)` or `(..., m)` points, as `(..., m)`."""
        points, dtype, scalar = as_query(x, self.batch_shape, self._coefficients)
        offsets = self._basis._measure(points, dtype)
        return self._curve._at(offsets, whole_number(derivative, "derivative"), scalar)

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
        """The interior knots in the caller's units: `(K,)` if shared, else `(..., K)`."""
        return self.basis.knots

    @property
    def spline(self) -> Spline:
        """The fitted curves."""
        return self._curve._spline()

    @property
    def coefficients(self) -> Array:
        """`(..., basis.size)`: what multiplies the columns of `basis(x)`."""
        return self._curve._own_coefficients()

    @property
    @jax.jit
    def fitted(self) -> Array:
        """The curve at the data's x, `(..., n)`, in the caller's order, gaps in y included."""
        return self._at(self._require_data("fitted values").x, 0, False)

    @property
    @jax.jit
    def residuals(self) -> Array:
        """`y - fitted`, unweighted; NaN where x or y is missing."""
        y = self._require_data("residuals").y
        return jnp.where(jnp.isnan(y), jnp.nan, y - self.fitted)

    @property
    @jax.jit
    def rss(self) -> Array:
        """The weighted residual sum of squares, `sum(w * r**2)`."""
        return self._masked(self._sums.residual_squares)

    @property
    def deviance(self) -> Array:
        """The deviance, which for Gaussian errors is `rss`."""
        return self.rss

    @property
    def sigma(self) -> Array:
        """The noise level at weight 1, `sqrt(rss / (n - edf))`; NaN if `edf` is n."""
        return self._statistics()["sigma"]

    @property
    def gcv(self) -> Array:
        """Generalised cross-validation, `n * rss / (n - edf)**2`; NaN if `edf` is n."""
        return self._statistics()["gcv"]

    @property
    def aic(self) -> Array:
        """Akaike's criterion as R defines it, with sigma counted as a parameter."""
        return self._statistics()["aic"]

    @property
    def bic(self) -> Array:
        """The Bayesian information criterion as R defines it."""
        return self._statistics()["bic"]

    @property
    def r_squared(self) -> Array:
        """The share of y's weighted variance that the curve explains; 1 for constant y."""
        return self._statistics()["r_squared"]

    @property
    def lam(self) -> Any:
        """The weight of the penalty, in x's own units; 0 for least squares."""
        return jnp.zeros_like(self.edf)

    def compact(self) -> "Fit":
        """The fit without its data, and so without `fitted` and `residuals`."""
        return replace(self, _data=None, _stored_sums=self._sums)

    def __getitem__(self, index: Any) -> "Fit":
        return select_series(self, self.batch_shape, index)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This fit is a single series, so it has no length.")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Fit({self._basis!r}, batch_shape={getattr(self.status, 'shape', None)})"

    @property
    def _failed(self) -> Array:
        return has(self.status, Status.FAILED)

    @property
    def _curve(self) -> "Fit":
        """Just the curves, so that compiled code does not depend on the data's length."""
        return replace(self, _data=None, _stored_sums=None)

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
        return self._masked(own)

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def _at(self, offsets: Array, derivative: int, scalar: bool) -> Array:
        return self._spline()._at(offsets, derivative, scalar)

    @property
    @jax.jit
    def _sums(self) -> Sums:
        if self._stored_sums is not None:
            return self._stored_sums
        breaks, _ = self._basis._breaks(self._coefficients.dtype)
        points = self._require_data("sums").points
        return map_over_design(
            sum_over_points, self._basis._space, points, breaks, self._coefficients, self._failed
        )

    @jax.jit
    def _statistics(self) -> dict[str, Array]:
        rss, total, log_weights = self._sums
        n = jnp.where(self._failed, 1, self.n_points).astype(rss.dtype)
        edf = jnp.where(self._failed, 0, self.edf)
        saturated = edf >= n
        freedom = jnp.where(saturated, 1, n - edf)
        # Keeps the root and the logarithm of a perfect fit out of the gradient.
        exact, safe_rss = rss == 0, jnp.where(rss == 0, 1, rss)
        misfit = n * (jnp.log(2 * math.pi * safe_rss / n) + 1) - log_weights
        misfit = jnp.where(exact, -jnp.inf, misfit)
        sigma = jnp.where(exact, 0, jnp.sqrt(safe_rss / freedom))
        statistics = {
            "sigma": jnp.where(saturated, jnp.nan, sigma),
            "gcv": jnp.where(saturated, jnp.nan, n * rss / freedom**2),
            "aic": misfit + 2 * (edf + 1),
            "bic": misfit + jnp.log(n) * (edf + 1),
            "r_squared": 1 - divide_or_zero(rss, total),
        }
        return {name: self._masked(value) for name, value in statistics.items()}
