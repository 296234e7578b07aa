"""The flags that say what went wrong with a series."""

import enum
import functools

import jax.numpy as jnp
from jax import Array


class Status(enum.IntFlag):
    """Trouble with one series, as bits of `Fit.status`; 0 means none.

    Test for a flag with `(fit.status & Status.RANK_DEFICIENT) != 0`. A series with any flag
    in `Status.FAILED` is NaN; the other flags qualify a fit that does exist.
    """

    OK = 0
    RANK_DEFICIENT = enum.auto()
    ILL_CONDITIONED = enum.auto()
    KNOT_OUTSIDE = enum.auto()
    COARSE_X = enum.auto()
    NOT_CONVERGED = enum.auto()
    INTERPOLATES = enum.auto()
    SEPARATED = enum.auto()
    UNSCORED = enum.auto()
    NO_DATA = enum.auto()
    CONSTANT_X = enum.auto()
    NEGATIVE_WEIGHT = enum.auto()
    INFINITE_VALUE = enum.auto()
    INVALID_BASIS = enum.auto()
    INVALID_SETTING = enum.auto()
    INVALID_RESPONSE = enum.auto()
    TIED_X = enum.auto()
    FAILED = (
        NO_DATA
        | CONSTANT_X
        | NEGATIVE_WEIGHT
        | INFINITE_VALUE
        | INVALID_BASIS
        | INVALID_SETTING
        | INVALID_RESPONSE
        | TIED_X
    )


def flag(condition: Array, status: Status) -> Array:
    """Return `status` where `condition` holds and 0 elsewhere, as int32."""
    return jnp.where(condition, jnp.int32(status), jnp.int32(0))


def has(bits: Array, status: Status) -> Array:
    """Return a mask of the series whose `bits` include any flag of `status`."""
    return bits & int(status) != 0


def merge(*stages: Array) -> Array:
    """Combine the flags of successive stages. A failed series keeps only its first cause."""
    status = functools.reduce(jnp.bitwise_or, stages)
    for stage in reversed(stages):
        status = jnp.where(has(stage, Status.FAILED), stage, status)
    return status


def edf_unless_failed(edf: Array, status: Array) -> Array:
    """Set the edf of failed series to NaN, which makes their other statistics NaN too."""
    return jnp.where(has(status, Status.FAILED), jnp.nan, edf)
