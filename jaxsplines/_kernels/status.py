"""The flags that say what went wrong with a series."""

import enum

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
    """`status` where `condition` holds and 0 elsewhere, as int32."""
    return jnp.where(condition, jnp.int32(status), jnp.int32(0))


def has(bits: Array, status: Status) -> Array:
    """Where `bits` hold any flag of `status`."""
    return bits & int(status) != 0


def merge(of_data: Array, of_basis: Array, others: Array) -> Array:
    """A series' flags. One that failed keeps only the first cause, not its consequences."""
    failed = has(of_data, Status.FAILED)
    invalid = has(of_basis, Status.INVALID_BASIS)
    return jnp.where(failed, of_data, jnp.where(invalid, of_basis, of_data | of_basis | others))
