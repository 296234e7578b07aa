"""The criteria by which lam is chosen, and what they need to know of a smoother.

With D the least value of deviance plus penalty, m the dimension of the unpenalised fit, and
`L = log|B'WB + lam S| - rank(S) log(lam)`, the criteria are:

    reml     (n - m) log(D) + L, or for a known scale D + L
    gcv      deviance / (n - edf)**2, or for a known scale deviance + 2 edf
    loocv    sum(w * (r / (1 - leverage))**2)

See Wood (2011), Fast stable restricted maximum likelihood and marginal likelihood estimation of
semiparametric generalized linear models; and Craven and Wahba (1979), Smoothing noisy data with
spline functions.
"""

import abc
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._optimise.line_search import Score

Criterion = Literal["reml", "gcv", "loocv"]

# A misfit is what remains of y's sum of squares, and shares its rounding.
LEAST_RELATIVE_MISFIT = 1e-13


class Evidence(NamedTuple):
    """D and L for each series. Their slopes in `log(lam)` are the penalty and `m - edf`."""

    misfit: Array
    log_determinant: Array


class Smoother(abc.ABC):
    """The smoothing problems of a tile, as a function of the lams that are to be chosen.

    Methods take a `(penalties, series)` strength, which is lam in the smoother's own unit. The
    bounds and the unit have that shape too, and other arrays are `(series,)`. Failed series stay
    finite.
    """

    failed: Array
    n_points: Array
    nullity: Array
    """m: the edf at infinite lam."""
    capacity: Array
    """The edf at which a curve would pass through every point."""
    least_misfit: Array
    """Below this, a sum of squares is rounding error."""
    log_unit: Array
    """`log(lam / strength)`."""
    lower: Array
    """The `log(strength)` below which the fit no longer changes."""
    upper: Array
    """The `log(strength)` above which it no longer does."""
    known_scale = False
    has_several_terms = False

    @abc.abstractmethod
    def evidence(self, strength: Array) -> Evidence:
        """D and L."""

    @abc.abstractmethod
    def leave_one_out(self, strength: Array) -> Array:
        """`sum(w * (r / (1 - leverage))**2)`."""

    def evidence_and_slopes(self, strength: Array) -> tuple[Evidence, Evidence]:
        """The evidence, and its slopes as all lams grow together."""
        return jax.jvp(self.evidence, (strength,), (strength,))

    def for_search(self) -> "Smoother":
        """The same problems, perhaps with an `evidence` that is faster to ask for many times.

        That need only hold from `lower` to `upper`, and have no derivative but in `strength`.
        """
        return self

    def approximation(self, strength: Array) -> tuple["Smoother", Array]:
        """A smoother that matches this one at `strength`, and takes no pass over the points.

        The second result marks the series that have no optimum there.
        """
        return self, jnp.zeros_like(self.failed)

    @property
    def freedom(self) -> Array:
        """`n - m`, or 0 for a series that failed."""
        return jnp.where(self.failed, 0, jnp.maximum(self.n_points - self.nullity, 0))

    def edf(self, strength: Array) -> Array:
        """The trace of the hat matrix."""
        return self.nullity - self.evidence_and_slopes(strength)[1].log_determinant

    def score(self, criterion: Criterion, strength: Array) -> Score:
        """A criterion for each degree of freedom, on the scale of the logarithm of a variance."""
        freedom = self.freedom

        def log(squares: Array) -> Array:
            return jnp.log(jnp.maximum(squares, self.least_misfit + 1e-150))

        if criterion == "gcv":
            evidence, slopes = self.evidence_and_slopes(strength)
            deviance, spent = evidence.misfit - slopes.misfit, -slopes.log_determinant
            if self.known_scale:
                value = divide_or_zero(deviance + 2 * spent, freedom)
            else:
                value = log(deviance) - 2 * jnp.log(jnp.where(freedom > 0, freedom - spent, 1))
        elif criterion == "loocv":
            evidence, value = self.evidence(strength), log(self.leave_one_out(strength))
        else:
            evidence = self.evidence(strength)
            misfit = evidence.misfit
            value = divide_or_zero(misfit, freedom) if self.known_scale else log(misfit)
            value += divide_or_zero(evidence.log_determinant, freedom)
        complexity = divide_or_zero(evidence.log_determinant, self.capacity - self.nullity)
        return Score(jnp.where(freedom > 0, value, 0), complexity)
