"""What a `Fit` needs to know about how it was estimated.

Both classes are pytrees whose leaves have the fit's batch axes. They describe plain least
squares; other fitters subclass them and override what differs.
"""

import abc
import functools
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import is_traced, with_rank
from jaxsplines._data.pytrees import pytree
from jaxsplines._data.status import Status, has
from jaxsplines._results.statistics import Statistics, leverage, statistics_of
from jaxsplines._results.task import map_over_design
from jaxsplines._solve.families import LikelihoodSums
from jaxsplines._solve.sums import Sums, sum_over_points
from jaxsplines._solve.variance import coefficient_covariance, gram_root, variance_at

if TYPE_CHECKING:
    from jaxsplines._results.fit import Fit


class Posterior(abc.ABC):
    """A fit's uncertainty in units of sigma**2. It holds no data, and failed series are finite."""

    @abc.abstractmethod
    def variance(self, fit: "Fit", x: Array, derivative: int) -> Array:
        """Of the curve's derivative at `(..., m)` offsets; differentiable in x, NaN where x is."""

    @abc.abstractmethod
    def covariance(self, fit: "Fit") -> Array:
        """Of the B-spline coefficients, as a dense matrix."""

    def knot_variance(self, fit: "Fit") -> Array:
        """Of the knots, `(..., K)`."""
        return jnp.zeros_like(fit._coefficients[..., : fit._basis.n_knots])

    def jumps(self, fit: "Fit") -> Array | int:
        """At how many places the errors of a continuous curve may jump."""
        return 0


@pytree
class BandPosterior(Posterior):
    """The inverse of a banded precision matrix of the solver's unknowns."""

    root: Array
    """Its Cholesky factor, `(..., size, width + 1)`."""

    def variance(self, fit: "Fit", x: Array, derivative: int) -> Array:
        basis, rank = fit._basis, max(x.ndim - 1, fit.status.ndim)
        kernel = functools.partial(variance_at, basis.space, basis.tails, derivative)
        arrays = (with_rank(self.root, rank + 1), with_rank(fit._breaks, rank), with_rank(x, rank))
        return map_series(kernel, *arrays, rank=rank, dtype=x.dtype)

    def covariance(self, fit: "Fit") -> Array:
        space = fit._basis.space
        return map_series(
            functools.partial(coefficient_covariance, space),
            self.root,
            fit._breaks,
            rank=fit.status.ndim,
            dtype=self.root.dtype,
            footprint=space.size**2,
        )


@pytree
class Estimator:
    """Least squares in a fixed basis. The methods from `sums` on run under `jit`, with the data."""

    family = "gaussian"

    def lam(self, fit: "Fit") -> Any:
        """The weight of the penalty in the caller's units: NumPy float64, unless traced."""
        return jnp.zeros_like(fit.edf) if is_traced(fit.edf) else np.zeros(fit.batch_shape)

    def history(self, fit: "Fit") -> Any:
        """What `Fit.history` returns."""
        return None

    def evaluate(self, fit: "Fit", x: Array, derivative: int, scalar: bool) -> Array:
        """A derivative of the spline at `(..., m)` offsets, without the last axis if `scalar`."""
        return fit.spline.at_offsets(x, derivative, scalar)

    def statistics(self, fit: "Fit") -> Statistics:
        """The scalar statistics."""
        return statistics_of(fit._sums, fit.n_points, fit.edf)

    def sums(self, fit: "Fit") -> Sums | LikelihoodSums:
        """The sums from which the scalar statistics follow."""
        return self._over_points(sum_over_points, fit, fit._coefficients, fit._failed)

    def posterior(self, fit: "Fit") -> Posterior:
        """The uncertainty of the curve."""
        bridged = has(fit.status, Status.RANK_DEFICIENT)
        return BandPosterior(self._over_points(gram_root, fit, fit._failed, bridged))

    def leverage(self, fit: "Fit") -> Array:
        """The diagonal of the hat matrix, `(..., n)`; 0 at absent points."""
        points = fit._points
        variance = fit._posterior.variance(fit, jnp.where(jnp.isinf(points.x), 0, points.x), 0)
        return leverage(jnp.where(points.present, points.weights, 0), variance, fit.status)

    def _over_points(self, kernel: Any, fit: "Fit", *arrays: Any) -> Any:
        return map_over_design(kernel, fit._basis.space, fit._points, fit._breaks, *arrays)
