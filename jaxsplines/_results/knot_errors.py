"""The intervals and standard errors of estimated knots, from their profile."""

import abc

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._data.arrays import with_rank
from jaxsplines._results.estimate import CurveEstimate
from jaxsplines._results.intervals import critical_value

LEVELS = (0.5, 0.68, 0.8, 0.9, 0.95, 0.99, 0.999)
"""The levels of confidence at which a profile is kept, in memory and in files."""
# The linearised error stands if its interval falls short of the profile's by less than the first
# of these factors. It has given way entirely at the second.
_AGREES, _DISAGREES = 1.2, 1.4


class FreeKnots(abc.ABC):
    """What an estimate can tell if it chose its own knots."""

    @property
    @abc.abstractmethod
    def pools_series(self) -> bool:
        """Whether a series' profile takes the data of the others too."""

    @abc.abstractmethod
    def profile(self, errors: Array) -> Array:
        """The distances from each knot to the ends of its intervals, `(..., K, 2, levels)`.

        `errors` are the knots' linearised standard errors.
        """

    @abc.abstractmethod
    def band_variance(
        self, variance: Array, errors: Array, sigma: Array, x: Array, simultaneous: bool
    ) -> Array:
        """The linearised `variance` at x, with an allowance for what linearising leaves out."""


@jax.jit
def knot_ends(
    estimate: CurveEstimate, errors: Array, profile: Array | None, level: Array
) -> tuple[Array, Array]:
    """The ends of each knot's interval, as offsets. With no profile, `errors` decide them."""
    breaks, defined = estimate.breaks, ~jnp.isnan(errors)
    errors = jnp.where(defined, errors, 0)
    if profile is None:
        below = above = critical_value(estimate, level)[..., None] * errors
    else:
        # A profile is nearly straight in the normal quantile, and starts at the knot.
        nodes, at = (_normal_quantiles(p, errors) for p in ((0, *LEVELS), level))
        shares = jax.vmap(lambda row: jnp.interp(at, nodes, row))(
            jnp.eye(len(nodes), dtype=at.dtype)
        )
        shares = with_rank(shares[1:] * jnp.maximum(at / nodes[-1], 1), profile.ndim - 1)
        below, above = jnp.unstack((_following(errors, profile) * shares).sum(axis=-1), axis=-1)
    lower = jnp.maximum(breaks[..., 1:-1] - below, breaks[..., :1])
    upper = jnp.minimum(breaks[..., 1:-1] + above, breaks[..., -1:])
    lower, upper = jnp.where(defined, lower, jnp.nan), jnp.where(defined, upper, jnp.nan)
    shared = tuple(axis for axis, length in enumerate(breaks.shape[:-1]) if length == 1)
    return jnp.nanmin(lower, shared, keepdims=True), jnp.nanmax(upper, shared, keepdims=True)


@jax.jit
def profiled_errors(estimate: CurveEstimate, errors: Array, profile: Array) -> Array:
    """The linearised `errors`, raised where they would not reach across the intervals.

    The 99% interval counts too, since the F test is a little too quick to reject a faint break.
    """
    defined = ~jnp.isnan(errors)
    errors = jnp.where(defined, errors, 0)
    critical = critical_values(estimate)[..., None, :]
    if isinstance(estimate, FreeKnots) and estimate.pools_series:
        # The whole batch has far more freedom than one of its series.
        critical = with_rank(_normal_quantiles(LEVELS, errors), errors.ndim)
    farthest = _following(errors, profile).max(axis=-2) / critical
    needed = jnp.maximum(*(farthest[..., LEVELS.index(level)] for level in (0.95, 0.99)))
    blend = errors + (needed - _AGREES * errors) * (_DISAGREES - 1) / (_DISAGREES - _AGREES)
    return jnp.where(defined, jnp.maximum(errors, jnp.minimum(needed, blend)), jnp.nan)


def critical_values(estimate: CurveEstimate) -> Array:
    """Student's t at each of the `LEVELS`, `(..., levels)`."""
    return jax.vmap(lambda level: critical_value(estimate, level), out_axes=-1)(jnp.array(LEVELS))


def _normal_quantiles(levels: Array | tuple[float, ...], like: Array) -> Array:
    return ndtri((1 + jnp.array(levels, like.dtype)) / 2)


def _following(errors: Array, profile: Array) -> Array:
    """The profile, with the derivative of one that scales with the linearised errors."""
    fixed = lax.stop_gradient(errors)
    return profile * (1 + divide_or_zero(errors - fixed, fixed))[..., None, None]
