"""What a smoother tells the search for lam, and the criteria that follow from it."""

import abc
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._optimise.line_search import Score

CRITERIA = ("reml", "gcv", "loocv")
# The search starts where the softest penalised direction keeps exp(-7) of its size.
STIFF_MARGIN = 7.0
# A misfit is what remains of y's sum of squares, and shares its rounding.
LEAST_RELATIVE_MISFIT = 1e-13


class Evidence(NamedTuple):
    """Two numbers for each series, from which all but leave-one-out follows."""

    misfit: Array
    """The least value of `sum(w * r**2) + lam * penalty`. Its slope in `log(lam)` is the
    second term."""
    log_determinant: Array
    """`log|B'WB + lam S| - rank(S) log(lam)`, up to a constant. Its slope in `log(lam)` is
    `nullity - edf`."""


class Smoother(abc.ABC):
    """The smoothing problems of a tile. Arrays are `(series,)`, or `(1,)` if shared.

    Methods take a `strength`, which is lam in the smoother's own unit. Failed series
    stay finite.
    """

    failed: Array
    n_points: Array
    nullity: Array
    """The edf at infinite lam."""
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

    @abc.abstractmethod
    def evidence(self, strength: Array) -> Evidence: ...

    @abc.abstractmethod
    def leave_one_out(self, strength: Array) -> Array:
        """`sum(w * (r / (1 - leverage))**2)`."""

    def for_search(self) -> "Smoother":
        """The same problems, perhaps with an `evidence` that is faster to ask for many times.

        That need only hold from `lower` to `upper`, and have no derivative but in `strength`.
        """
        return self

    @property
    def freedom(self) -> Array:
        """What each series counts for in a choice that all share."""
        return jnp.where(self.failed, 0, jnp.maximum(self.n_points - self.nullity, 0))

    def edf(self, strength: Array) -> Array:
        """The trace of the hat matrix."""
        return self.nullity - self._with_slopes(strength)[1].log_determinant

    def score(self, criterion: str, strength: Array) -> Score:
        """One of `CRITERIA`, as the logarithm of a variance."""
        floored = functools.partial(jnp.maximum, self.least_misfit + 1e-150)
        if criterion == "gcv":
            evidence, slopes = self._with_slopes(strength)
            spare = jnp.where(self.freedom > 0, self.freedom + slopes.log_determinant, 1)
            value = jnp.log(floored(evidence.misfit - slopes.misfit)) - 2 * jnp.log(spare)
        elif criterion == "loocv":
            evidence = self.evidence(strength)
            value = jnp.log(floored(self.leave_one_out(strength)))
        else:
            evidence = self.evidence(strength)
            value = jnp.log(floored(evidence.misfit))
            value += divide_or_zero(evidence.log_determinant, self.freedom)
        complexity = divide_or_zero(evidence.log_determinant, self.capacity - self.nullity)
        return Score(jnp.where(self.freedom > 0, value, 0), complexity)

    def _with_slopes(self, strength: Array) -> tuple[Evidence, Evidence]:
        return jax.jvp(self.evidence, (strength,), (strength,))
