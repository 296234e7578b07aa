"""Knots as a function of free parameters, so that no update can put them out of order."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import pad_axis
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    batch_shape,
    float_dtype,
    is_traced,
    with_rank,
)
from jaxsplines._splines.knots import as_domain, check_domain


@own_settings
def ordered_knots(params: ArrayInput, domain: ArrayInput = (0.0, 1.0)) -> Array:
    """Sorted knots within the domain, from any `(..., K)` real parameters.

    The K + 1 spans are the shares `softmax([0, *params])` of the domain, so zeros give uniform
    knots. The result is a JAX array: in float32, measure timestamps from a nearby origin first.

    Args:
        params: `(..., K)`.
        domain: `(lower, upper)` or an array `(..., 2)`.

    Example:
        >>> ordered_knots([0.0, 0.0, 0.0], (0, 8)).tolist()
        [2.0, 4.0, 6.0]
    """
    arrays = _with_ends(params, "params", domain)
    return _ordered(*(jnp.asarray(array, float_dtype(arrays[0])) for array in arrays))


@own_settings
def unconstrained_knots(knots: ArrayInput, domain: ArrayInput = (0.0, 1.0)) -> Array:
    """The inverse of `ordered_knots`: the parameters of `(..., K)` knots.

    Coincident knots, and knots on an end, get finite parameters that part them by a rounding.

    Example:
        >>> unconstrained_knots([2, 4, 6], (0, 8)).tolist()
        [0.0, 0.0, 0.0]
    """
    positions, lower, upper = _with_ends(knots, "knots", domain)
    if not is_traced(positions, lower, upper) and ((positions < lower) | (positions > upper)).any():
        raise ValueError(f"knots must lie within the domain {domain}; pass the right one.")
    shares = (positions - lower) / (upper - lower)
    return _unconstrained(jnp.asarray(shares, float_dtype(positions)))


def _with_ends(given: ArrayInput, name: str, domain: ArrayInput) -> tuple[AnyArray, ...]:
    """Return the `(..., K)` values and the domain's two `(..., 1)` ends, all of one rank."""
    values, ends = as_array(given, name), as_domain(domain)
    if values.ndim == 0 or ends is None or ends.dtype.kind == "M":
        raise ValueError(f"{name} must have shape (..., K), and domain must be two numbers.")
    if not is_traced(ends):
        check_domain(ends, domain)
    rank = len(batch_shape(**{name: values, "domain": ends}))
    ends = with_rank(ends, rank)
    return with_rank(values, rank), ends[..., :1], ends[..., 1:]


@jax.jit
def _ordered(params: Array, lower: Array, upper: Array) -> Array:
    shares = jax.nn.softmax(pad_axis(params, 1, 0, axis=-1))
    knots = lower + (upper - lower) * jnp.cumsum(shares, axis=-1)[..., :-1]
    # Rounding in a parallel sum could otherwise break the order.
    repaired = jnp.minimum(lax.cummax(lax.stop_gradient(knots), knots.ndim - 1), upper)
    return lax.stop_gradient(repaired) + (knots - lax.stop_gradient(knots))


@jax.jit
def _unconstrained(knots: Array) -> Array:
    spans = jnp.diff(jnp.sort(knots), prepend=0, append=1)
    logarithms = jnp.log(jnp.maximum(spans, jnp.finfo(knots.dtype).eps))
    return logarithms[..., 1:] - logarithms[..., :1]
