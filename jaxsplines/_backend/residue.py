"""Hold more digits than float32 has, as a rounded value and its *residue*: what the rounding lost.

The two together have 48 bits. An array whose dtype loses nothing has None as its residue.

See Dekker (1971), A floating-point technique for extending the available precision.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

Split = tuple[Array, Array | None]
"""Rounded values and their residue."""


def split(wide: Array, dtype: DTypeLike) -> Split:
    """In a kernel whose results will have `dtype`: round float64 values, and keep the residue."""
    if dtype == jnp.float64:
        return wide, None
    # XLA may skip a conversion to float32 and back, but not this.
    residue = lax.stop_gradient(wide) - lax.reduce_precision(lax.stop_gradient(wide), 8, 23)
    return wide, jnp.where(jnp.isfinite(residue), residue, 0)


def has_more_digits(values: object, dtype: DTypeLike) -> bool:
    """Whether these are NumPy values that `dtype` might round."""
    return isinstance(values, np.ndarray) and not np.can_cast(values.dtype, np.dtype(dtype))


def split_on_host(values: Any, dtype: DTypeLike) -> tuple[Any, Any]:
    """Convert values to `dtype`. Those that NumPy holds with more digits get a residue."""
    if not has_more_digits(values, dtype):
        return values.astype(dtype), None
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(dtype)
        return rounded, np.where(np.isfinite(rounded), values - rounded, 0).astype(dtype)


def joined(rounded: Array, residue: Array | None) -> Array:
    """In a kernel: the values with all their digits. Their gradient goes to `rounded` alone."""
    return rounded if residue is None else rounded + lax.stop_gradient(residue)
