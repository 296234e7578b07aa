"""Read dates and times, and keep track of whether they have a time zone.

NumPy's `datetime64` has no zones. A time that has one is taken to UTC and held in a `ZonedTimes`
array, so that it is never mistaken for a naive time, which is a reading of some unknown clock.
"""

import datetime
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

_ISO_8601 = re.compile(
    r"(\d{4}-\d\d(?:-\d\d)?)"
    r"(?:([T ]\d\d(?::\d\d(?::\d\d(?:\.\d{1,9})?)?)?) ?(?:(Z)|([+-]\d\d):?(\d\d)?)?)?"
)


class ZonedTimes(np.ndarray):
    """An array of `datetime64` in UTC. Dates that are picked or computed from it are one too.

    A single entry is an array without axes, since a NumPy scalar cannot carry the mark.
    """

    def __getitem__(self, index: Any) -> Any:
        return zoned(np.asarray(self)[index])

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return zoned(np.asarray(array)[()] if return_scalar else np.asarray(array))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        # Naive times do not gain a zone by being joined to these.
        mark = False not in _marks(jax.tree.leaves(args))
        return (
            tuple(zoned(a, mark) for a in result) if type(result) is tuple else zoned(result, mark)
        )

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return zoned(np.asarray(self).astype(*args, **kwargs))

    @property
    def _data(self) -> np.ndarray:
        """What `np.ma.getdata` returns. Matplotlib looks there for a scalar that shows the type."""
        return np.asarray(self)

    def __repr__(self) -> str:
        return f"{np.asarray(self)!r} in UTC"


def zoned(values: Any, mark: bool = True) -> Any:
    """Mark NumPy dates as being in UTC, if `mark`. Anything else comes back unmarked."""
    values = np.asarray(values) if isinstance(values, ZonedTimes) else values
    return np.asarray(values).view(ZonedTimes) if mark and _is_dates(values) else values


def is_zoned(values: Any) -> bool:
    """Whether an array, a column or a table of NumPy, pandas, Polars or Arrow has zoned times."""
    if isinstance(values, np.ndarray):
        return isinstance(values, ZonedTimes) and values.dtype.kind == "M"
    if hasattr(values, "columns"):
        return any(map(_has_zone, getattr(values, "dtypes", ())))
    return _has_zone(getattr(values, "dtype", getattr(values, "type", None)))


def _has_zone(dtype: object) -> bool:
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    return getattr(dtype, "tz", getattr(dtype, "time_zone", None)) is not None


def all_zoned(parts: Iterable[Any], name: str) -> bool:
    """Whether the dates among these arrays have a zone. It is an error if only some have."""
    return _agreed(_marks(parts), name)


def _marks(parts: Iterable[Any]) -> set[bool]:
    return {is_zoned(a) for a in parts if _is_dates(a) and not np.isnat(a).all()}


def _is_dates(values: object) -> bool:
    return isinstance(values, np.ndarray | np.generic) and values.dtype.kind == "M"


def _agreed(marks: set[bool], name: str) -> bool:
    if len(marks) > 1:
        raise TypeError(
            f"{name} mixes times that have a time zone with naive ones. Give all of them a zone, "
            "as by tz_localize, or none."
        )
    return True in marks


def is_time(item: object) -> bool:
    """Whether an object is a date, a time, a pandas `Period`, or one of these in ISO 8601."""
    if isinstance(item, str):
        return _ISO_8601.fullmatch(item) is not None
    return isinstance(item, datetime.date | np.datetime64) or hasattr(item, "start_time")


def as_times(items: np.ndarray, name: str) -> np.ndarray:
    """Convert objects for which `is_time` holds, or None, to `datetime64`."""
    try:
        pairs = [(None, None) if item is None else read_time(item) for item in items.flat]
    except ValueError as error:
        raise TypeError(f"{name} must hold dates throughout: {error}.") from error
    times = np.array([time for time, _ in pairs], "datetime64").reshape(items.shape)
    return zoned(times, _agreed({mark for _, mark in pairs if mark is not None}, name))


def read_time(item: Any) -> tuple[np.datetime64, bool]:
    """One time as `datetime64`, and whether it had a zone. A period stands at its start."""
    if not is_time(item):
        raise ValueError(f"{item!r} is no date")
    if isinstance(item, str) and (parts := _ISO_8601.fullmatch(item)):
        day, clock, utc, hours, minutes = parts.groups("")
        time = np.datetime64(day + clock)
        if hours:
            time -= np.timedelta64(60 * int(hours) + int(hours[0] + (minutes or "0")), "m")
        return time, bool(utc or hours)
    item = getattr(item, "start_time", item)
    has_zone = getattr(item, "tzinfo", None) is not None
    if hasattr(item, "to_datetime64"):  # A pandas Timestamp may have nanoseconds.
        return item.to_datetime64(), has_zone
    if has_zone:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(item), has_zone


def is_duration(value: object) -> bool:
    """Whether a value is one length of time, of Python, NumPy or pandas."""
    return isinstance(value, datetime.timedelta | np.timedelta64)


def has_duration(domain: Any) -> bool:
    """Whether a domain is given as durations, or ends in one."""
    end = domain[-1] if isinstance(domain, tuple | list) and domain else domain
    return is_duration(end) or getattr(getattr(end, "dtype", None), "kind", None) == "m"


def as_duration(value: Any) -> np.timedelta64:
    """Convert a length of time to NumPy's, with all the digits that pandas gave it."""
    return _fixed(
        value.to_timedelta64() if hasattr(value, "to_timedelta64") else np.timedelta64(value)
    )


def in_seconds(durations: Any) -> np.ndarray:
    """Convert durations to floats."""
    return np.asarray(_fixed(durations) / np.timedelta64(1, "s"))


def _fixed(durations: Any) -> Any:
    """Give a month or a year its mean length in the Gregorian calendar."""
    varies = np.datetime_data(durations.dtype)[0] in ("Y", "M")
    return durations.astype("timedelta64[s]") if varies else durations
