"""Critical values of Student's t, at one point or along a whole curve.

See Hotelling (1939), Tubes and spheres in n-spaces, and a class of statistical problems.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betainc, erfc, gammaln

_NEWTON_STEPS = 8


def critical_t(level: Array, freedom: Array, length: Array, pieces: Array) -> Array:
    """The c that `|T|` stays under with probability `level`, everywhere on a curve.

    By Hotelling's tube formula, the chance of exceeding c is very nearly
    `pieces * P(|T| > c) + length / pi * (1 + c**2 / freedom)**(-freedom / 2)`, where `length`
    is that of the path which the normalised estimator traces on the unit sphere. One piece
    of no length gives the ordinary two-sided quantile.
    """

    def excess(log_c: Array) -> Array:
        """The logarithm of that chance, over the chance allowed. It is concave in log c."""
        ratio = jnp.exp(2 * log_c) / freedom
        along = length / math.pi * jnp.exp(-freedom / 2 * jnp.log1p(ratio))
        return jnp.log(pieces * _two_tails(freedom, ratio) + along) - jnp.log1p(-level)

    # The second term's factor bounds the tails too, which gives a start above the root.
    exponent = 2 / freedom * (jnp.log(pieces + length / math.pi) - jnp.log1p(-level))
    start = jnp.log(freedom * jnp.expm1(exponent)) / 2
    return jnp.exp(_root(excess, start))


def critical_z(level: Array, length: Array, pieces: Array) -> Array:
    """`critical_t` on infinitely many degrees of freedom."""

    def excess(c: Array) -> Array:
        chance = pieces * erfc(c / math.sqrt(2)) + length / math.pi * jnp.exp(-(c**2) / 2)
        return jnp.log(chance) - jnp.log1p(-level)

    return _root(excess, jnp.sqrt(2 * (jnp.log(pieces + length / math.pi) - jnp.log1p(-level))))


def _root(function: Callable[[Array], Array], start: Array) -> Array:
    def newton_step(_: int, at: Array) -> Array:
        value, slope = jax.jvp(function, (at,), (jnp.ones_like(at),))
        return at - value / slope

    return lax.fori_loop(0, _NEWTON_STEPS, newton_step, start)


@jax.custom_jvp
def _two_tails(freedom: Array, ratio: Array) -> Array:
    """`P(T**2 > ratio * freedom)`."""
    return betainc(freedom / 2, 0.5, 1 / (1 + ratio))


def _two_tails_in_freedom(change: Array, _: Array, freedom: Array, ratio: Array) -> Array:
    # JAX has no derivative of betainc in its parameters; this is good to about 1e-8.
    step = 1e-4 * freedom
    return (
        change
        * (_two_tails(freedom + step, ratio) - _two_tails(freedom - step, ratio))
        / (2 * step)
    )


def _two_tails_in_ratio(change: Array, _: Array, freedom: Array, ratio: Array) -> Array:
    log_scale = gammaln((freedom + 1) / 2) - gammaln(freedom / 2)
    density = jnp.exp(log_scale - (freedom + 1) / 2 * jnp.log1p(ratio))
    return -change * density / jnp.sqrt(math.pi * ratio)


_two_tails.defjvps(_two_tails_in_freedom, _two_tails_in_ratio)
