"""The distributions of y, each as a loss in the *link*, which is the spline's value at a point.

A point of weight w adds `w * loss(y, link)` to the negative log-likelihood, and twice its excess
over the least possible loss to the deviance. The solver needs nothing else from a family.
See McCullagh and Nelder (1989), Generalized Linear Models.
"""

import abc
import dataclasses
import math
from typing import ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxsplines._data.arrays import one_of
from jaxsplines._data.points import Points, Screening, screen
from jaxsplines._data.status import Status, flag

FamilyName = Literal["gaussian", "binomial", "poisson"]


class Expansion(NamedTuple):
    """The loss of each point near one link, at weight 1."""

    loss: Array
    residual: Array
    """Minus the first derivative. With a canonical link it is y less its mean."""
    curvature: Array
    """The second derivative, which may not be negative."""


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    """The formulas of one distribution. They act elementwise, on NumPy or JAX arrays."""

    name: ClassVar[str]
    support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The least and the greatest y."""
    known_scale = True
    """Whether the mean fixes the variance, so that there is no noise level to estimate."""
    is_quadratic = False
    """Whether the loss is half the square of `y - link`, so that one solve is exact."""

    @abc.abstractmethod
    def mean(self, link: Array) -> Array:
        """The mean of y."""

    @abc.abstractmethod
    def link(self, mean: Array) -> Array:
        """The inverse of `mean`."""

    @abc.abstractmethod
    def expand(self, y: Array, link: Array) -> Expansion:
        """The loss and its first two derivatives. Absent points have a y and a link of 0."""

    @abc.abstractmethod
    def least_loss(self, y: Array) -> Array:
        """The loss at the link that suits y best."""

    @abc.abstractmethod
    def log_constant(self, y: Array, weights: Array) -> Array:
        """The log-likelihood at that link, less any part that depends on an unknown scale."""

    @abc.abstractmethod
    def first_guess(self, y: Array, weights: Array) -> Array:
        """A finite link about which to expand the loss first."""

    def deviances(self, y: Array, link: Array) -> Array:
        """The deviance of each point, at weight 1."""
        return 2 * (self.expand(y, link).loss - self.least_loss(y))

    def screen(self, points: Points, series: int) -> Screening:
        """The usual screening, which also fails a series that has a y outside the support."""
        screening, (lowest, highest) = screen(points, series), self.support
        if self.support == Family.support:
            return screening
        outside = points.present & ((points.y < lowest) | (points.y > highest))
        invalid = flag(outside.any(axis=1) & ~screening.failed, Status.INVALID_RESPONSE)
        return screening._replace(status=screening.status | invalid)


class Gaussian(Family):
    """y is the curve plus noise, whose variance is an unknown scale over the weight."""

    name, known_scale, is_quadratic = "gaussian", False, True

    def mean(self, link: Array) -> Array:
        return link

    def link(self, mean: Array) -> Array:
        return mean

    def expand(self, y: Array, link: Array) -> Expansion:
        return Expansion((y - link) ** 2 / 2, y - link, jnp.ones(y.shape, y.dtype))

    def least_loss(self, y: Array) -> Array:
        return jnp.zeros_like(y)

    def log_constant(self, y: Array, weights: Array) -> Array:
        return jnp.log(jnp.where(weights > 0, weights, 1)) / 2

    def first_guess(self, y: Array, weights: Array) -> Array:
        return jnp.zeros_like(y)


class Binomial(Family):
    """y is the share of successes in as many trials as its weight. The link is the logit."""

    name, support = "binomial", (0, 1)

    def mean(self, link: Array) -> Array:
        return -self.expand(jnp.zeros_like(link), link).residual

    def link(self, mean: Array) -> Array:
        return jnp.log(mean / (1 - mean))

    def expand(self, y: Array, link: Array) -> Expansion:
        # The odds of the less likely outcome cannot overflow.
        positive = link > 0
        odds = jnp.exp(jnp.where(positive, -link, link))
        likelier = 1 / (1 + odds)
        loss = jnp.where(positive, link, 0) + jnp.log1p(odds) - y * link
        return Expansion(loss, y - jnp.where(positive, 1, odds) * likelier, odds * likelier**2)

    def least_loss(self, y: Array) -> Array:
        return -_times_log(y) - _times_log(1 - y)

    def log_constant(self, y: Array, weights: Array) -> Array:
        ways = gammaln(weights + 1) - gammaln(weights * y + 1) - gammaln(weights * (1 - y) + 1)
        return ways - weights * self.least_loss(y)

    def first_guess(self, y: Array, weights: Array) -> Array:
        return jnp.log((weights * y + 0.5) / (weights * (1 - y) + 0.5))


class Poisson(Family):
    """y is a count. The link is the logarithm."""

    name, support = "poisson", (0, math.inf)

    def mean(self, link: Array) -> Array:
        return jnp.exp(link)

    def link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def expand(self, y: Array, link: Array) -> Expansion:
        mean = jnp.exp(link)
        return Expansion(mean - y * link, y - mean, mean)

    def least_loss(self, y: Array) -> Array:
        return y - _times_log(y)

    def log_constant(self, y: Array, weights: Array) -> Array:
        return -weights * (self.least_loss(y) + gammaln(y + 1))

    def first_guess(self, y: Array, weights: Array) -> Array:
        # A rate that is weighted by its exposure may be on any scale.
        return jnp.log(y + 0.3 / jnp.maximum(weights, 1))


GAUSSIAN = Gaussian()
FAMILIES = {family.name: family for family in (GAUSSIAN, Binomial(), Poisson())}


def as_family(name: FamilyName) -> Family:
    """The family that a caller names, or an error that lists them."""
    return FAMILIES[one_of(name, "family", FAMILIES)]


def _times_log(value: Array) -> Array:
    """`value * log(value)`, with a value and a gradient of 0 at 0."""
    return value * jnp.log(jnp.where(value > 0, value, 1))
