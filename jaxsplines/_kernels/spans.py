"""Find the span that holds each point."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._kernels.arithmetic import lookup, pad_axis

# Comparing with every knot vectorises, so it beats bisection up to about this many.
_MOST_KNOTS_TO_COUNT = 32


def find_span(breaks: Array, x: Array) -> Array:
    """The index of the span `[breaks[s], breaks[s + 1])` that holds each x.

    The answer is never an empty span: points on or beyond the ends get the outermost
    span of positive width.

    Args:
        breaks: `(..., spans + 1)`, sorted.
        x: `(..., m)`, with as many axes.
    """
    breaks, x = lax.stop_gradient((breaks, x))
    knots = _thresholds(breaks)
    count = knots.shape[-1]
    shape = jnp.broadcast_shapes(x.shape, (*breaks.shape[:-1], 1))
    span = jnp.zeros(shape, jnp.int32)
    if count <= _MOST_KNOTS_TO_COUNT:
        for k in range(count):
            span += x >= knots[..., k : k + 1]
        return span

    levels = count.bit_length()
    padded = pad_axis(knots, 1, 2**levels - 1 - count, axis=-1)
    padded = jnp.where(jnp.arange(2**levels)[(None,) * (x.ndim - 1)] > count, jnp.nan, padded)
    for level in reversed(range(levels)):
        probe = span + 2**level
        span = jnp.where(x >= lookup(padded, probe), probe, span)
    return span


def locate(breaks: Array, x: Array) -> tuple[Array, Array]:
    """Each point's span, and its coordinate there: 0 at the left end, 1 at the right."""
    span = find_span(breaks, x)
    left, right = lookup(breaks[..., :-1], span), lookup(breaks[..., 1:], span)
    return span, (x - left) / (right - left)


def _thresholds(breaks: Array) -> Array:
    """The knots, changed so that x passes all on the left end and none on the right."""
    knots = breaks[..., 1:-1]
    knots = jnp.where(knots >= breaks[..., -1:], jnp.nan, knots)
    return jnp.where(knots <= breaks[..., :1], -jnp.inf, knots)
