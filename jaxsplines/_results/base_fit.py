"""What univariate and additive fits have in common."""

import abc
from collections.abc import Callable
from typing import Self

import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import along_series
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import AnyArray, BatchIndex, is_traced, to_device
from jaxsplines._data.level import with_level
from jaxsplines._data.pytrees import select_series
from jaxsplines._data.status import Status
from jaxsplines._results import response, statistics
from jaxsplines._results.estimate import Estimate
from jaxsplines._results.statistics import Statistics
from jaxsplines._solve.sums import Sums


@own_settings
class BaseFit(abc.ABC):
    """The flags, statistics and residuals of a batch of fits, and indexing it."""

    estimate: Estimate

    @property
    @abc.abstractmethod
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, `(..., n)`; 0 at absent points."""

    @property
    @abc.abstractmethod
    def _sums(self) -> Sums: ...

    @property
    @abc.abstractmethod
    def _statistics(self) -> Statistics: ...

    @property
    @abc.abstractmethod
    def _kept_loocv(self) -> Array | None: ...

    @property
    def status(self) -> Array:
        """The `Status` flags of each series, as int32."""
        return self.estimate.status

    @property
    def edf(self) -> Array:
        """The effective degrees of freedom. For least squares they are the rank of the design."""
        return self.estimate.edf

    @property
    def n_points(self) -> Array:
        """The number of present points."""
        return self.estimate.n_points

    @property
    def family(self) -> str:
        """The distribution of y: `"gaussian"`, `"binomial"` or `"poisson"`."""
        return self.estimate.family.name

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes, which index series."""
        return self.status.shape

    @property
    def ok(self) -> Array:
        """True for the series that have no flag."""
        return self.status == 0

    @property
    def rss(self) -> Array:
        """The weighted residual sum of squares, `sum(w * r**2)`."""
        return self._statistics.rss

    @property
    def deviance(self) -> Array:
        """The deviance, which for Gaussian errors is `rss`."""
        return self._statistics.deviance

    @property
    def dispersion(self) -> Array:
        """Pearson's statistic over `n - edf`. Counts that vary as their family says give 1."""
        return self._statistics.dispersion

    @property
    def sigma(self) -> Array:
        """The noise level at weight 1, `sqrt(rss / (n - edf))`; NaN if `edf` is n.

        It is 1 for the binomial and Poisson families.
        """
        return self._statistics.sigma

    @property
    def gcv(self) -> Array:
        """Generalised cross-validation, `n * rss / (n - edf)**2`; NaN if `edf` is n.

        For the binomial and Poisson families it is UBRE, `(deviance + 2 * edf) / n - 1`.
        """
        return self._statistics.gcv

    @property
    def aic(self) -> Array:
        """Akaike's criterion as R defines it, with a Gaussian sigma counted as a parameter."""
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
    def fitted(self) -> Array:
        """The mean of y at the data, `(..., n)`, with its offset; gaps in y are filled."""
        _, link, shift = self.estimate.at_data("fitted values")
        return response.expected(
            self.estimate.family, with_level(response.shifted(link, shift), self.estimate.level)
        )

    @property
    def residuals(self) -> Array:
        """`y - fitted`, unweighted; NaN where a value is missing."""
        y, link, _ = self.estimate.at_data("residuals")
        return statistics.difference(y, response.expected(self.estimate.family, link))

    @property
    def loocv(self) -> Array:
        """The leave-one-out error, `mean(w * (r / (1 - leverage))**2)`, with any lam held fixed.

        It is infinite if some point alone determines a part of the curve. For the binomial
        and Poisson families it is the mean deviance, one Newton step from leaving each point out.
        """
        if self._kept_loocv is not None:
            return self._kept_loocv
        estimate, link = self.estimate, self.estimate.at_data("loocv").link
        points, leverage = estimate.points, self.leverage

        def left_out(y: Array, link: Array) -> Array:
            return response.left_out_deviance(estimate.family, points._replace(y=y), link, leverage)

        return self._squared(left_out, points.y, link)

    @property
    def _loocv_to_keep(self) -> Array:
        return to_device(self.loocv, self.edf.dtype)

    def _squared(self, statistic: Callable[..., Array], *arrays: Array) -> AnyArray:
        """A statistic in y's squared units, of arrays that are in y's units."""
        unit = statistics.unit_beyond_float32(self._sums, self.estimate.family.known_scale)
        if unit is None:
            return statistic(*arrays)
        scaled = (a / along_series(unit, a) for a in arrays)
        return statistics.times_square(statistic(*scaled), unit)

    def __getitem__(self, index: BatchIndex) -> Self:
        return select_series(self, self.batch_shape, index)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This fit is a single series, so it has no length.")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def _outcome(self) -> str:
        """The end of a `repr`."""
        if not isinstance(self.status, Array | np.ndarray) or is_traced(self.status, self.edf):
            return ""
        status, edf = np.asarray(self.status), np.asarray(self.edf)
        if status.ndim == 0:
            return f", edf={edf:.4g}, status={Status(int(status)).name}"
        return f", {status.shape} series, {np.count_nonzero(status)} flagged"
