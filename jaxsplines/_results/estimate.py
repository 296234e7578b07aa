"""What a fitter found, as the arrays behind a `Fit` or an `AdditiveFit`.

Estimates are pytrees whose leaves all lead with the batch axes. The public classes check their
callers' arguments, and leave the arithmetic to these.
"""

import abc
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import along_series
from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._data.arrays import PyTree, is_traced, with_rank
from jaxsplines._data.axis import Axis
from jaxsplines._data.level import with_level
from jaxsplines._data.points import Data, Points
from jaxsplines._data.pytrees import pytree, remembered, replace, static
from jaxsplines._data.status import Status, has
from jaxsplines._results import response, statistics
from jaxsplines._solve.families import Family
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.spline import Spline, raised, with_exact_domain


class AtData(NamedTuple):
    """A fit at its own points, as `(..., n)` arrays."""

    y: Array
    link: Array
    """What y is compared with."""
    shift: Array | None
    """The offset, if it was taken off y and so is not in `link`."""


@pytree
class Estimate(abc.ABC):
    """What every kind of fit has."""

    status: Array
    edf: Array
    """NaN where the series failed."""
    n_points: Array
    coefficients: Array
    """Of the B-splines. Failed series hold finite stand-ins, which are masked on the way out."""
    level: Axis
    """Its origin was taken off y, so the data and the coefficients are without it."""
    family: Family = static()

    @abc.abstractmethod
    def at_data(self, purpose: str) -> AtData:
        """Return y and the curve at the data. A compact fit raises an error naming `purpose`."""

    @property
    @abc.abstractmethod
    def points(self) -> Points:
        """The data, as the solver takes them."""

    @property
    def failed(self) -> Array:
        return has(self.status, Status.FAILED)

    def masked(self, values: Array) -> Array:
        """Put NaN in the series that failed."""
        return jnp.where(along_series(self.failed, values), jnp.nan, values)

    def pair_with_y(self, y: Array, curve: Array, offset: Array | None) -> AtData:
        """Pair the stored y with the curve at its points."""
        if self.family.is_quadratic:
            return AtData(y, curve, offset)
        return AtData(y, response.shifted(curve, offset), None)

    def leverage_of(self, variance: Array) -> Array:
        """The diagonal of the hat matrix, from the curve's variance at the data over sigma**2."""
        link = None if self.family.is_quadratic else self.at_data("leverages").link
        weights = response.working_weights(self.family, self.points, link)
        return statistics.leverage(weights, variance, self.status)


@pytree
class CurveEstimate(Estimate):
    """One spline for each series. Each method of fitting says what its uncertainty is.

    That is a *posterior*: a pytree of the method's own, in units of sigma**2, which needs the data
    to be formed but not to be used. Failed series stay finite in it.
    """

    basis: Basis
    data: Data | None
    knot_counts: Array | None
    """Given if series differ in their number of knots. The spare ones lie on the right end."""
    lam: Lam | None
    residue: Array | None
    """What rounding lost of the coefficients, if the knots may be close enough to need it."""

    @abc.abstractmethod
    def sums(self) -> Sums:
        """The sums from which the scalar statistics follow."""

    @abc.abstractmethod
    def posterior(self) -> PyTree:
        """The uncertainty of the curve."""

    @abc.abstractmethod
    def variance(self, posterior: PyTree, x: Array, derivative: int) -> Array:
        """The variance of a derivative at `(..., m)` offsets; NaN where x is, and smooth in x."""

    @abc.abstractmethod
    def covariance(self, posterior: PyTree) -> Array:
        """The covariance of the B-spline coefficients, as a dense matrix."""

    def knot_variance(self, posterior: PyTree, sigma: Array) -> Array:
        """The variance of each knot at a `(...)` noise level, `(..., K)`."""
        return jnp.zeros_like(self.coefficients[..., : self.basis.n_knots])

    def error_jumps(self) -> Array | int:
        """At how many places the errors of a continuous curve may jump."""
        return 0

    def history(self) -> PyTree:
        """What `Fit.history` returns."""
        return None

    def evaluate(self, x: Array, derivative: int = 0, scalar: bool = False) -> Array:
        """A derivative of the spline at `(..., m)` offsets, without the last axis if `scalar`."""
        values = self.less_level(x, derivative, scalar)
        return values if derivative else with_level(values, self.level, scalar)

    def less_level(self, x: Array, derivative: int = 0, scalar: bool = False) -> Array:
        """`evaluate` without y's level."""
        return self._centred_spline.at_offsets(x, derivative, scalar)

    def leverage(self, posterior: PyTree) -> Array:
        """The diagonal of the hat matrix, `(..., n)`."""
        x = self.points.x
        return self.leverage_of(self.variance(posterior, jnp.where(jnp.isinf(x), 0, x), 0))

    def at_data(self, purpose: str) -> AtData:
        x, y, _, offset = self.require_data(purpose)
        return self.pair_with_y(y, self.less_level(x), offset)

    def require_data(self, purpose: str) -> Data:
        if self.data is None:
            raise ValueError(
                f"A compact fit has no data, so it has no {purpose}. Call it with x instead."
            )
        return self.data

    @property
    def points(self) -> Points:
        return self.require_data("points").points

    @property
    def without_data(self) -> Self:
        """Just the curves, so that compiled code does not depend on the data's length."""
        return replace(self, data=None)

    @property
    def breaks(self) -> Array:
        return self.basis.breaks(self.coefficients.dtype)[0]

    @property
    def n_knots(self) -> Array:
        counts = self.basis.n_knots if self.knot_counts is None else self.knot_counts
        return jnp.zeros_like(self.status) + counts

    @property
    def knots_in_use(self) -> Array:
        """`(..., K)`: false for the spare knots."""
        return with_rank(jnp.arange(self.basis.n_knots), self.status.ndim) < self.n_knots[..., None]

    @remembered
    def spline(self) -> Spline:
        spline, basis = raised(self._centred_spline, self.level), self.basis
        on_host = isinstance(basis.domain_offsets, np.ndarray) and not is_traced(
            spline.knot_offsets
        )
        periodic = basis.space.ends == "periodic"
        return with_exact_domain(spline, basis.domain_offsets) if on_host and periodic else spline

    @remembered
    def _centred_spline(self) -> Spline:
        return _spline_of(self.without_data)

    @jax.jit
    def own_coefficients(self) -> Array:
        """The coefficients of the basis' own functions, with NaN for those of spare knots."""

        def convert(basis: Basis, level: Axis, coefficients: Array) -> Array:
            # Added first, the level would round away the differences that some bases take.
            of_level = basis.own_coefficients(level.absolute(jnp.zeros_like(coefficients)))
            return basis.own_coefficients(coefficients) + of_level

        own = with_inferred_sharding(convert, self.basis, self.level, self.coefficients)
        return self.masked(jnp.where(self._in_use, own, jnp.nan))

    @jax.jit
    def own_covariance(self, posterior: PyTree, sigma: Array) -> Array:
        """The covariance of `own_coefficients`."""

        def to_own(matrix: Array) -> Array:
            return jax.vmap(self.basis.own_coefficients, -1, -1)(matrix).mT

        unscaled, sigma = to_own(to_own(self.covariance(posterior))), sigma[..., None, None]
        defined = self._in_use[..., None] & self._in_use[..., None, :] & ~jnp.isnan(sigma)
        return jnp.where(defined, jnp.where(defined, sigma, 0) ** 2 * unscaled, jnp.nan)

    @property
    def _in_use(self) -> Array:
        """`(..., basis.size)`: the functions that do not belong to spare knots."""
        basis = self.basis
        spare = basis.space.multiplicity * (basis.n_knots - self.n_knots)
        return with_rank(jnp.arange(basis.size), self.status.ndim) < (basis.size - spare)[..., None]


@jax.jit
def _spline_of(estimate: CurveEstimate) -> Spline:
    spline = estimate.basis.from_bsplines(estimate.masked(estimate.coefficients))
    return replace(spline, residue=estimate.residue)
