"""Turn lists, pandas objects and masked arrays into arrays, without narrowing them."""

import datetime
import operator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

# A NumPy or JAX array. Their stubs share no type that has both indexing and arithmetic.
AnyArray: TypeAlias = Any
_ALIGNMENT = 64
# Passing a small array through a compiled function takes a fifth of the time of `device_put`.
_MOST_ELEMENTS_TO_PASS = 2**14
_passed = jax.jit(lambda array: array)


def is_traced(*values: Any) -> bool:
    """Whether any of `values` belongs to a JAX transformation in progress."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


def as_array(values: Any, name: str, *, dates: bool = False) -> AnyArray:
    """A JAX array as it is, or else a NumPy array with NaN or NaT for what is missing.

    Args:
        values: Anything array-like.
        name: What to call it in an error.
        dates: Whether `datetime64` is allowed. Durations become seconds.
    """
    array = values if isinstance(values, Array) else _from_host(values, name)
    if dates and array.dtype.kind == "m":
        return np.asarray(array) / np.timedelta64(1, "s")
    if array.dtype.kind in ("fiubM" if dates else "fiub") or array.dtype == jnp.bfloat16:
        return array
    allowed = "real numbers or dates" if dates else "real numbers"
    raise TypeError(f"{name} must hold {allowed}, but has dtype {array.dtype}.")


def _from_host(values: Any, name: str) -> AnyArray:
    if isinstance(values, np.ma.MaskedArray):
        if values.dtype.kind in "Mm":
            return values.filled(values.dtype.type("NaT", "s"))
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    if getattr(getattr(values, "dtype", None), "tz", None) is not None:
        return np.asarray(values, dtype=f"datetime64[{values.dtype.unit}]")
    try:
        array = np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"{name} is not rectangular. Pad series of unequal length with NaN."
        ) from error
    if array.dtype.kind != "O":
        return array
    if hasattr(values, "isna"):
        array = np.where(values.isna(), np.array(None), array)
    return _from_objects(array, name)


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    sample = next((item for item in array.flat if item is not None), None)
    if isinstance(sample, datetime.date | np.datetime64):
        return np.array([_utc(item) for item in array.flat], "datetime64").reshape(array.shape)
    try:
        return array.astype("timedelta64[us]" if isinstance(sample, datetime.timedelta) else float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers only: {error}.") from error


def _utc(moment: Any) -> Any:
    if getattr(moment, "tzinfo", None) is None:
        return moment
    return moment.astimezone(datetime.UTC).replace(tzinfo=None)


def float_dtype(*arrays: Any) -> np.dtype:
    """JAX's dtype for results: that of the floating arrays, and at least float32."""
    sizes = [
        array.dtype.itemsize
        for array in arrays
        if array is not None
        and jnp.issubdtype(array.dtype, jnp.floating)
        and not getattr(array, "weak_type", False)
    ]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


def to_device(array: AnyArray, dtype: DTypeLike) -> Array:
    """A JAX array of `dtype`, which later changes to a NumPy array cannot reach."""
    if not isinstance(array, np.ndarray):
        return array if array.dtype == dtype else array.astype(dtype)
    with np.errstate(over="ignore"):
        if array.size <= _MOST_ELEMENTS_TO_PASS:
            return _passed(array.astype(dtype))
        return jax.device_put(_aligned_copy(array, dtype))


def _aligned_copy(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """JAX adopts this as it is. NumPy's huge pages make it five times as fast as JAX's copy."""
    size = array.size * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    copy = buffer[start : start + size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def with_rank(array: Any, rank: int) -> Any:
    """Put axes of length 1 in front, until `rank` batch axes precede the last axis."""
    missing = rank + 1 - array.ndim
    return array.reshape((1,) * missing + array.shape) if missing > 0 else array


def batch_shape(**arrays: Any) -> tuple[int, ...]:
    """The broadcast shape of all but the last axes, or an error that names the arrays."""
    shapes = {name: array.shape for name, array in arrays.items() if array is not None}
    try:
        return np.broadcast_shapes(*(shape[:-1] for shape in shapes.values()))
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"The leading axes, which index series, do not broadcast: {listed}."
        ) from None


def whole_number(value: Any, name: str, lowest: int = 0, highest: int | None = None) -> int:
    """Check a static integer argument."""
    try:
        number = operator.index(value)
    except TypeError:
        hint = " It sets array shapes, so it cannot be traced." if is_traced(value) else ""
        raise TypeError(f"{name} must be an integer, got {value!r}.{hint}") from None
    if number < lowest or (highest is not None and number > highest):
        bounds = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, got {number}.")
    return number


def one_of(value: Any, name: str, choices: tuple[str, ...]) -> str:
    """Check a static argument that names a choice."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value
