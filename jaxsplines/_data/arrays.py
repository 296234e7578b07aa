"""Convert what callers pass to arrays, without narrowing it, and check static arguments."""

import contextlib
import datetime
import operator
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsplines._data import times


class SupportsArray(Protocol):
    """An object that NumPy can convert to an array, such as a pandas Series."""

    def __array__(self) -> np.ndarray: ...


ArrayInput: TypeAlias = (
    SupportsArray | float | str | datetime.date | datetime.timedelta | Sequence["ArrayInput | None"]
)
"""Whatever a caller may pass as an array. Inside a sequence, None marks a missing value."""
AnyArray: TypeAlias = Any
"""A NumPy or JAX array. Their stubs share no type that has both indexing and arithmetic."""
PyTree: TypeAlias = Any
"""A nest of containers with arrays as its leaves, which no static type can express."""
BatchIndex: TypeAlias = Any
"""Anything by which NumPy can index the leading axes of an array."""
Choice = TypeVar("Choice", bound=str)

# On a CPU, JAX adopts a buffer without a copy only if it starts at a multiple of this many bytes.
_ALIGNMENT = 64
# Passing a small array through a compiled function takes a fifth of the time of `device_put`.
_MOST_ELEMENTS_TO_PASS = 2**14
_passed = jax.jit(lambda array: array)
_PLAIN = (np.generic, Array, jax.core.Tracer)


def is_traced(*values: object) -> bool:
    """Return whether any of `values` belongs to a JAX transformation in progress."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


def array_module(*values: object) -> ModuleType:
    """Return `jax.numpy` if any of `values` is traced, and otherwise `numpy`."""
    return jnp if is_traced(*values) else np


def as_array(values: ArrayInput | None, name: str, *, dates: bool = False) -> AnyArray:
    """Convert `values` to a NumPy array with NaN or NaT for missing entries.

    JAX arrays are returned as they are. With `dates`, times become `datetime64`, which is a
    `ZonedTimes` if they had a zone, and durations seconds. Errors call the argument `name`.
    """
    array = values if isinstance(values, Array) else _from_host(values, name)
    if dates and array.dtype.kind == "m":
        return times.in_seconds(array)
    if dates and array.dtype.kind in "UT":
        return times.as_times(_with_none_for_gaps(np.asarray(array, object)), name)
    if array.dtype.kind in ("fiubM" if dates else "fiub") or array.dtype == jnp.bfloat16:
        return array
    allowed = "real numbers or dates" if dates else "real numbers"
    raise TypeError(f"{name} must hold {allowed}, but has dtype {array.dtype}.")


def as_interval(start: Any, end: Any, name: str) -> tuple[AnyArray, AnyArray]:
    """Convert the two ends of an interval. After a date, a duration is the interval's length."""
    lower = as_array(start, name, dates=True)
    if lower.dtype.kind == "M" and times.is_duration(end):
        return lower, lower + times.as_duration(end)
    upper = as_array(end, name, dates=True)
    if (lower.dtype.kind == "M") != (upper.dtype.kind == "M"):
        raise TypeError(f"{name} must be two numbers, two dates, or a date and a duration.")
    times.all_zoned((lower, upper), name)
    return lower, upper


def _from_host(values: Any, name: str) -> AnyArray:
    if isinstance(values, np.ma.MaskedArray):
        if values.dtype.kind in "Mm":
            return values.filled(values.dtype.type("NaT", "s"))
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    if _holds_more_than_values(values):
        parts = [None if item is None else _from_host(item, name) for item in values]
        plain = [np.asarray(a)[()] if isinstance(a, np.ndarray) else a for a in parts]
        return times.zoned(_from_host(plain, name), times.all_zoned(parts, name))
    dtype: Any = getattr(values, "dtype", None)
    # These two would otherwise go through a Python object for each entry.
    if getattr(dtype, "tz", None) is not None:
        return times.zoned(np.asarray(values, dtype=f"datetime64[{dtype.unit}]"))
    if hasattr(dtype, "freq") and hasattr(values, "array"):
        return np.asarray(values.array.start_time)
    try:
        array = np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"{name} is not rectangular. Pad series of unequal length with NaN."
        ) from error
    if array.dtype.kind == "M":
        return times.zoned(array, times.is_zoned(values))
    if array.dtype.kind != "O":
        return array
    if hasattr(values, "isna"):
        array = np.where(values.isna(), np.array(None), array)
    return _from_objects(array, name)


def _holds_more_than_values(values: object) -> bool:
    """Whether a nest of lists and tuples holds arrays whose masks or zones NumPy would drop."""
    if not isinstance(values, list | tuple):
        return False
    kinds = set(map(type, values)) - {np.ndarray}
    if any(hasattr(k, "__array__") and not issubclass(k, _PLAIN) for k in kinds):
        return True
    return not kinds.isdisjoint((list, tuple)) and any(map(_holds_more_than_values, values))


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Convert an array of Python objects to the type that its first present entry suggests."""
    sample = next((item for item in array.flat if not _is_gap(item)), None)
    if times.is_time(sample):
        return times.as_times(_with_none_for_gaps(array), name)
    if times.is_duration(sample):
        return _with_none_for_gaps(array).astype("timedelta64[us]")
    with contextlib.suppress(TypeError, ValueError):
        return array.astype(float)
    try:
        return _with_none_for_gaps(array).astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers only: {error}.") from error


def _is_gap(item: object) -> bool:
    """Whether an object is None, or the missing value of NumPy or pandas, or the text of one."""
    if isinstance(item, datetime.date | datetime.timedelta):
        return item != item
    return item is None or str(item) in ("", "nan", "NaT", "<NA>")


def _with_none_for_gaps(items: np.ndarray) -> np.ndarray:
    gaps = np.reshape([_is_gap(item) for item in items.flat], items.shape)
    return np.where(gaps, np.array(None), items)


def float_dtype(*arrays: AnyArray | None) -> np.dtype:
    """Return the dtype for results: the widest of the floating arrays, and at least float32."""
    sizes = [
        array.dtype.itemsize
        for array in arrays
        if array is not None
        and jnp.issubdtype(array.dtype, jnp.floating)
        and not getattr(array, "weak_type", False)
    ]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


def to_device(array: AnyArray, dtype: DTypeLike) -> Array:
    """Convert to a JAX array of `dtype`, which later changes to a NumPy input cannot reach."""
    if not isinstance(array, np.ndarray):
        return array if array.dtype == dtype else array.astype(dtype)
    with np.errstate(over="ignore"):
        if array.size <= _MOST_ELEMENTS_TO_PASS:
            return _passed(array.astype(dtype))
        return jax.device_put(_aligned_copy(array, dtype))


def _aligned_copy(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Make a copy that JAX can adopt. Huge pages make this five times as fast as JAX's own."""
    size = array.size * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    copy = buffer[start : start + size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def with_rank(array: AnyArray, rank: int) -> AnyArray:
    """Put axes of length 1 in front, until `rank` batch axes precede the last axis."""
    missing = rank + 1 - array.ndim
    return array.reshape((1,) * missing + array.shape) if missing > 0 else array


def batch_shape(**arrays: AnyArray | None) -> tuple[int, ...]:
    """Broadcast the shapes of all but the last axes, or raise an error that names the arrays."""
    shapes = {name: array.shape for name, array in arrays.items() if array is not None}
    batches = {shape[:-1] for shape in shapes.values()}
    try:
        return batches.pop() if len(batches) == 1 else jnp.broadcast_shapes(*batches)
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"The leading axes, which index series, do not broadcast: {listed}."
        ) from None


def whole_number(
    value: SupportsIndex, name: str, lowest: int = 0, highest: int | None = None
) -> int:
    """Check that a static argument is an integer within inclusive bounds, and return it."""
    try:
        number = operator.index(value)
    except TypeError:
        hint = " It sets array shapes, so it cannot be traced." if is_traced(value) else ""
        raise TypeError(f"{name} must be an integer, got {value!r}.{hint}") from None
    if number < lowest or (highest is not None and number > highest):
        bounds = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, got {number}.")
    return number


def one_of(value: Choice, name: str, choices: Collection[Choice]) -> Choice:
    """Check that a static argument is one of the strings in `choices`, and return it."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value
