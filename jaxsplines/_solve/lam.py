"""lam, the weight of a penalty, in a form that float32 can hold whatever the unit of x."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array, is_traced, with_rank

# Twice this is still far from the end of float64's range.
LARGEST_LOG = 300.0


class Lam(NamedTuple):
    """`mantissa * 2**exponent`, for each series.

    The exponent takes the size of x's unit, whose cube would overflow float32. Zero and infinity
    are in the mantissa.
    """

    mantissa: AnyArray
    exponent: AnyArray

    @classmethod
    def of(cls, lam: ArrayInput) -> "Lam":
        """A caller's lam."""
        values = as_array(lam, "lam")
        if isinstance(values, np.ndarray):
            return cls(*np.frexp(values.astype(np.float64)))
        return cls(values, np.zeros(values.shape, np.int32))

    @classmethod
    def from_log(cls, log_lam: Array, zero: Array, infinite: Array) -> "Lam":
        """In a kernel: `exp(log_lam)`, except where it is to be zero or infinite."""
        exponent = jnp.round(log_lam / math.log(2))
        mantissa = jnp.where(zero, 0, jnp.exp(log_lam - exponent * math.log(2)))
        return cls(jnp.where(infinite, jnp.inf, mantissa), exponent.astype(jnp.int32))

    @classmethod
    def stack(cls, lams: Sequence["Lam"]) -> "Lam":
        """The lams of several penalties, along a new last axis."""
        parts = zip(*lams, strict=True)
        return cls(*(jnp.stack(jnp.broadcast_arrays(*part), axis=-1) for part in parts))

    def of_penalty(self, index: int) -> "Lam":
        """The inverse of `stack`."""
        return Lam(self.mantissa[..., index], self.exponent[..., index])

    def for_batch(self, rank: int, dtype: DTypeLike) -> "Lam":
        """As JAX arrays with this many batch axes."""
        mantissa, exponent = (
            jnp.asarray(self.mantissa, dtype),
            jnp.asarray(self.exponent, jnp.int32),
        )
        return Lam(with_rank(mantissa, rank - 1), with_rank(exponent, rank - 1))

    @property
    def valid(self) -> Array:
        """False where lam is negative or NaN."""
        return self.mantissa >= 0

    def strength(self, log_unit: Array) -> Array:
        """In a kernel: lam over `exp(log_unit)`, and finite whatever lam is."""
        log_factor = jnp.clip(self.exponent * math.log(2) - log_unit, -LARGEST_LOG, LARGEST_LOG)
        usual = self.valid & (self.mantissa < math.exp(LARGEST_LOG))
        strength = jnp.where(usual, self.mantissa, 1) * jnp.exp(log_factor)
        return jnp.where(usual, strength, math.exp(2 * LARGEST_LOG))

    def restore(self, failed: Array) -> AnyArray:
        """In the caller's units, with NaN where `failed`: NumPy float64, unless traced."""
        if is_traced(*self, failed):
            return jnp.where(failed, jnp.nan, jnp.ldexp(*self))
        lam = np.ldexp(np.asarray(self.mantissa, np.float64), np.asarray(self.exponent))
        return np.where(failed, np.nan, lam)[()]
