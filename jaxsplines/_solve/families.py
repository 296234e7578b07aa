"""Distributions of y whose scale is known, each with its canonical link.

A point of weight w has the log-likelihood `w * (y * link - cumulant(link))`, plus a constant.
"""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxsplines._data.points import Points, Screening, screen
from jaxsplines._data.status import Status, flag
from jaxsplines._solve.sums import sums_of

_LEAST_VARIANCE = 1e-100


class Moments(NamedTuple):
    """The cumulant function and its first two derivatives."""

    cumulant: Array
    mean: Array
    variance: Array


class LikelihoodSums(NamedTuple):
    """Over the present points of each series; zero where it failed."""

    residual_squares: Array
    total_squares: Array
    deviance: Array
    pearson: Array
    best_log_likelihood: Array
    """That of a curve through every point."""


class Family(abc.ABC):
    """The formulas of one distribution. All act elementwise."""

    largest: float
    """y lies between 0 and this."""

    @abc.abstractmethod
    def moments(self, link: Array) -> Moments: ...

    @abc.abstractmethod
    def first_guess(self, y: Array, weights: Array) -> Array:
        """A finite link close to y's own."""

    @abc.abstractmethod
    def conjugate(self, y: Array) -> Array:
        """The largest `y * link - cumulant(link)`."""

    @abc.abstractmethod
    def log_constant(self, y: Array, weights: Array) -> Array:
        """The part of the log-likelihood that no link changes."""

    def deviances(self, y: Array, link: Array) -> Array:
        """Of each point, at weight 1."""
        return 2 * (self.moments(link).cumulant - y * link + self.conjugate(y))

    def screen(self, points: Points, series: int) -> Screening:
        """The usual screening, which also fails a series with y out of range."""
        screening = screen(points, series)
        outside = points.present & ((points.y < 0) | (points.y > self.largest))
        invalid = flag(outside.any(axis=1) & ~screening.failed, Status.INVALID_RESPONSE)
        return screening._replace(status=screening.status | invalid)

    def sums(self, y: Array, weights: Array, link: Array) -> LikelihoodSums:
        """For `(series, n)` arrays, with finite y and no weight on absent points."""
        link = jnp.where(weights > 0, link, 0)
        _, mean, variance = self.moments(link)
        squares = sums_of(y, y - mean, weights)
        return LikelihoodSums(
            squares.rss,
            squares.total_squares * squares.unit**2,
            jnp.maximum((weights * self.deviances(y, link)).sum(axis=1), 0),
            (weights * (y - mean) ** 2 / jnp.maximum(variance, _LEAST_VARIANCE)).sum(axis=1),
            (weights * self.conjugate(y) + self.log_constant(y, weights)).sum(axis=1),
        )


class Binomial(Family):
    """y is the share of successes in as many trials as its weight; the link is the logit."""

    largest = 1.0

    def moments(self, link: Array) -> Moments:
        positive = link > 0
        odds = jnp.exp(jnp.where(positive, -link, link))
        likelier = 1 / (1 + odds)
        return Moments(
            jnp.where(positive, link, 0) + jnp.log1p(odds),
            jnp.where(positive, 1, odds) * likelier,
            odds * likelier**2,
        )

    def first_guess(self, y: Array, weights: Array) -> Array:
        return jnp.log((weights * y + 0.5) / (weights * (1 - y) + 0.5))

    def conjugate(self, y: Array) -> Array:
        return _times_log(y) + _times_log(1 - y)

    def log_constant(self, y: Array, weights: Array) -> Array:
        return gammaln(weights + 1) - gammaln(weights * y + 1) - gammaln(weights * (1 - y) + 1)


class Poisson(Family):
    """y is a count; the link is the logarithm."""

    largest = float("inf")

    def moments(self, link: Array) -> Moments:
        mean = jnp.exp(link)
        return Moments(mean, mean, mean)

    def first_guess(self, y: Array, weights: Array) -> Array:
        # A rate that is weighted by its exposure may be on any scale.
        return jnp.log(y + 0.3 / jnp.maximum(weights, 1))

    def conjugate(self, y: Array) -> Array:
        return _times_log(y) - y

    def log_constant(self, y: Array, weights: Array) -> Array:
        return -weights * gammaln(y + 1)


FAMILIES: dict[str, Family] = {"binomial": Binomial(), "poisson": Poisson()}


def _times_log(value: Array) -> Array:
    """`value * log(value)`, with a value and a gradient of 0 at 0."""
    return value * jnp.log(jnp.where(value > 0, value, 1))
