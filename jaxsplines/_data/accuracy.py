"""The accuracy that is promised of fitted values, and how far a fit may go before it is at risk."""

import jax.numpy as jnp
from jax.typing import DTypeLike

# An error that shows, in standard deviations of y. A flag marks the fits that may exceed it.
VISIBLE_ERROR = 1e-4
# What stands for the standard deviation of y on a link's scale.
SPREAD_OF_A_LINK = 0.25


def promised_accuracy(dtype: DTypeLike) -> float:
    """The largest error of results that are stored in `dtype`, in standard deviations of y."""
    return VISIBLE_ERROR if jnp.dtype(dtype) == jnp.float32 else 1e-9


def largest_condition(dtype: DTypeLike) -> float:
    """The largest condition of normal equations that one solve in float64 is good enough for."""
    return promised_accuracy(dtype) / float(jnp.finfo(jnp.float64).eps)


def largest_overshoot(degree: int, dtype: DTypeLike) -> float:
    """How many standard deviations of y a coefficient may lie from y's mean.

    Beyond that, storing and evaluating the spline in `dtype` loses too much to cancellation.
    """
    return promised_accuracy(dtype) / (float(jnp.finfo(dtype).eps) * (1 + degree / 4))
