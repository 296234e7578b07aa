"""Read the columns of a pandas, Polars or Arrow table, through narwhals."""

import difflib
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from jaxsplines._data.arrays import as_array
from jaxsplines._data.times import is_time, is_zoned
from jaxsplines._io.extras import require

if TYPE_CHECKING:
    from narwhals import DataFrame, Series

Frame: TypeAlias = "DataFrame[Any]"
Column: TypeAlias = "Series[Any]"

# A row's group and its number are packed into one int64, with the number in this many low bits.
_ROW_BITS = 32


def narwhals() -> ModuleType:
    return require("narwhals", extra="tables", purpose="Working with tables")


def as_frame(table: object) -> Frame:
    """Wrap a table as a narwhals DataFrame, and check that it has rows."""
    nw = narwhals()
    frame = nw.from_native(table, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        remedy = " Collect it first." if isinstance(frame, nw.LazyFrame) else ""
        raise TypeError(
            f"table must be a pandas, Polars or Arrow table, got {type(table).__name__}.{remedy}"
        )
    if not len(frame):
        raise ValueError("The table has no rows.")
    return frame


def column(frame: Frame, name: Hashable) -> Column:
    """Return one column, or raise an error that helps to find it."""
    if not isinstance(name, Hashable):
        raise TypeError(f"Expected the name of a column, got a {type(name).__name__}.")
    if name in frame.columns:
        return frame.get_column(cast(str, name))  # pandas allows names that are not strings.
    if name in getattr(narwhals().maybe_get_index(frame), "names", ()):
        raise ValueError(
            f"{name!r} is in the table's index. Call reset_index() to make it a column."
        )
    names = [str(other) for other in frame.columns]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(names[:20])}."
    raise ValueError(f"The table has no column {name!r}. {hint}")


def numbers(values: Column, *, dates: bool = False) -> np.ndarray:
    """Read a column as floats with NaN. With `dates`, allow dates and durations too."""
    nw, dtype = narwhals(), values.dtype
    if dtype.is_integer():
        # Arrow refuses a cast that rounds.
        return as_array(values.to_numpy(), "x").astype(np.float64)
    if dtype.is_numeric() or dtype == nw.Boolean:
        return (values if dtype == nw.Float32 else values.cast(nw.Float64)).to_numpy()
    present = values.drop_nulls()
    sample = present[:1].to_list()
    if (dates and (dtype.is_temporal() or any(map(is_time, sample)))) or (
        dtype == nw.Object and not any(isinstance(value, str) for value in present.to_list())
    ):
        array = as_array(values.to_native(), f"Column {values.name!r}", dates=dates)
        return array if array.dtype.kind == "M" else array.astype(np.float64)
    if not len(present):
        return np.full(len(values), np.nan)
    distinct = present.unique(maintain_order=True).to_list()
    shown = next((value for value in distinct if not _reads_as_number(value)), distinct[0])
    wanted = "numbers or dates" if dates else "numbers"
    raise TypeError(
        f"Column {values.name!r} must hold {wanted}, but holds the {type(shown).__name__} "
        f"{shown!r}. Convert it first."
    )


def in_zone_of(times: Column, like: "Column | None") -> Column:
    """Give times in UTC the zone of the column `like` if it has one, and otherwise UTC's."""
    times = times.dt.replace_time_zone("UTC")
    if like is None or not is_zoned(like.to_native()):
        return times
    if like.implementation.is_pandas() and times.implementation.is_pandas():
        # pandas also has zones without a name, such as dateutil's.
        native = times.to_native().dt.tz_convert(like.to_native().dt.tz)
        return narwhals().from_native(native, series_only=True)
    return times.dt.convert_time_zone(getattr(like.dtype, "time_zone", "UTC"))


def group_rows(frame: Frame, names: Sequence[Hashable]) -> tuple[Frame, np.ndarray, np.ndarray]:
    """Group a table's rows by the values in some columns.

    Returns:
        The distinct values in ascending order, as a table; the numbers of the rows, group
        after group and otherwise in their own order; and the size of each group.
    """
    nw, keys = narwhals(), {f"key{i}": column(frame, name) for i, name in enumerate(names)}
    for values in keys.values():
        missing = values.null_count() or (values.dtype.is_float() and values.is_nan().sum())
        if missing:
            raise ValueError(
                f"Column {values.name!r} is missing in {missing} of {len(frame)} rows, which "
                "then belong to no series. Drop those rows or give them an id."
            )
    ids = nw.maybe_reset_index(frame.with_columns(**keys).select(*keys))
    distinct, groups = _number_groups(ids)
    # Sorting both numbers as one is several times as fast as a stable argsort.
    order = groups << _ROW_BITS
    order |= np.arange(len(ids))
    order.sort()
    order &= (1 << _ROW_BITS) - 1
    original_names: dict[str, Any] = dict(zip(keys, names, strict=True))
    return distinct.rename(original_names), order, np.bincount(groups)


def _number_groups(ids: Frame) -> tuple[Frame, np.ndarray]:
    """Return a table's distinct rows in ascending order, and each row's index among them."""
    nw, keys = narwhals(), ids.columns
    if ids.implementation.is_pandas():
        # pandas takes four times as long to join on text as to group by it.
        groups = ids.to_native().groupby(keys, observed=True).ngroup().to_numpy(np.int64)
        members = np.empty(groups.max() + 1, np.int64)
        members[groups] = np.arange(len(ids))
        return nw.maybe_reset_index(ids[members]), groups
    distinct = ids.unique().sort(keys)
    joined = ids.with_row_index("row").join(distinct.with_row_index("group"), on=keys)
    groups = np.empty(len(ids), np.int64)
    groups[joined["row"].to_numpy()] = joined["group"].to_numpy()
    return distinct, groups


def _reads_as_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True
