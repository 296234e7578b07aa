"""Find the *span*, the interval between neighbouring knots, that holds each point."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._backend.compiled_code import make_room_to_compile
from jaxsplines._backend.loops import scan

# Comparing with every knot vectorises, so it beats bisection up to about this many.
_MOST_KNOTS_TO_COUNT = 32


def find_span(breaks: Array, x: Array) -> Array:
    """Find the index s of the span `[breaks[s], breaks[s + 1])` that holds each x.

    The answer is never an empty span: points on or beyond the ends get the outermost
    span of positive width.

    Args:
        breaks: `(..., spans + 1)`, sorted.
        x: `(..., m)`, with as many axes.
    """
    make_room_to_compile()
    breaks, x = lax.stop_gradient((breaks, x))
    knots = _thresholds(breaks)
    # Count among every stride-th knot, then bisect what lies between those.
    levels = (knots.shape[-1] // (_MOST_KNOTS_TO_COUNT + 1)).bit_length()
    stride = 2**levels
    span = jnp.zeros_like(x + breaks[..., :1], jnp.int32)
    for k in range(stride - 1, knots.shape[-1], stride):
        span += jnp.where(x >= knots[..., k : k + 1], jnp.int32(stride), jnp.int32(0))
    if levels == 0:
        return span
    padded = jnp.pad(knots, [(0, 0)] * (x.ndim - 1) + [(1, stride)], constant_values=jnp.nan)

    def bisect(span: Array, step: Array) -> tuple[Array, None]:
        return jnp.where(x >= lookup(padded, span + step), span + step, span), None

    return scan(
        bisect, span, jnp.array([2**level for level in reversed(range(levels))], jnp.int32)
    )[0]


def _thresholds(breaks: Array) -> Array:
    """Return the interior knots, with -inf for those on the left end and NaN on the right.

    Every x then passes the former and none the latter, which skips the empty spans at the ends.
    """
    knots = breaks[..., 1:-1]
    knots = jnp.where(knots >= breaks[..., -1:], jnp.nan, knots)
    return jnp.where(knots <= breaks[..., :1], -jnp.inf, knots)
