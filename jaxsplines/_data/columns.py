"""Read the columns of a dict or a DataFrame, without importing the package that made it."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplines._data.arrays import AnyArray, as_array, is_traced
from jaxsplines._data.times import is_zoned, read_time

Level: TypeAlias = str | int | float | bool
Columns: TypeAlias = Any
"""A DataFrame of any table library, or a dict of columns."""
Column: TypeAlias = Any
"""A list, an array, or a series of any table library. These share no static type."""


def column_of(table: Columns, name: Hashable) -> Column:
    """Return a column of a DataFrame or a dict, or raise an error that lists the columns."""
    if not isinstance(table, Mapping) and not hasattr(table, "columns"):
        raise TypeError(
            f"table must be a DataFrame or a dict of columns, got {type(table).__name__}."
        )
    names = list(
        table if isinstance(table, Mapping) else getattr(table, "column_names", table.columns)
    )
    if name not in names:
        raise ValueError(f"The table has no column {name!r}. It has {_listed(names)}.")
    return table[name]


def value_or_column(table: object, value: str | Column) -> Column:
    """Return the column that `value` names if it is a string, and otherwise `value` itself."""
    return column_of(table, value) if isinstance(value, str) else value


def find_levels(column: Column, counted: AnyArray, name: Hashable) -> tuple[Level, ...]:
    """List the values in the `counted` rows, in a categorical column's own order or else sorted."""
    if is_traced(column):
        raise TypeError(
            f"Column {name!r} is traced, so its levels are unknown. Pass them to js.Factor."
        )
    distinct, codes = _distinct(column)
    used = np.unique(codes if is_traced(counted) else codes[counted])
    found = {level for code in used if (level := distinct[code]) is not None}
    if categories := _categories(column):
        return tuple(sorted(found, key=categories.index))
    return tuple(sorted(found, key=lambda level: (isinstance(level, str), level)))


def as_outcomes(y: Column) -> Column:
    """Turn two levels of text into 0 and 1, in the order of `find_levels`, as R does."""
    if (
        is_traced(*jax.tree.leaves(y))
        or getattr(getattr(y, "dtype", None), "kind", "O") not in "OUT"
    ):
        return y
    try:
        as_array(y, "y")
    except TypeError:
        levels = find_levels(y, ..., "y")
        levels = levels if len(levels) > 1 else (*_categories(y),) or levels
        if len(levels) != 2:
            raise ValueError(
                f"A binomial y of text needs two levels, but has {len(levels)}: {_listed(levels)}. "
                "Compare it with the level that counts as a success."
            ) from None
        return level_codes(y, levels, "y").astype(float)
    return y


def is_missing(column: Column) -> AnyArray:
    """Return a mask of the entries in a column of levels that are missing."""
    if is_traced(column):
        return jnp.isnan(column)
    distinct, codes = _distinct(column)
    return np.array([level is None for level in distinct], bool)[codes]


def level_codes(
    column: Column, levels: tuple[Level, ...], name: Hashable, counted: AnyArray | bool = True
) -> AnyArray:
    """Return the index of each entry among `levels`, as a float that is NaN where it is missing.

    An unknown level is an error in a `counted` row. In other rows, or if traced, it gives NaN.
    """
    if is_traced(column):
        if any(isinstance(level, str) for level in levels):
            raise TypeError(f"Column {name!r} holds numbers, but has levels {_listed(levels)}.")
        matches = column[..., None] == np.reshape(levels, (1,) * column.ndim + (-1,))
        return jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), jnp.nan)
    distinct, codes = _distinct(column)
    places: dict[Level | None, float] = {level: place for place, level in enumerate(levels)}
    # One date has many spellings.
    moments = {read_time(level): place for level, place in places.items() if _is_date(level)}
    for level in distinct if moments else ():
        if level not in places and _is_date(level) and read_time(level) in moments:
            places[level] = moments[read_time(level)]
    for code in np.unique(codes[np.broadcast_to(not is_traced(counted) and counted, codes.shape)]):
        if distinct[code] is not None and distinct[code] not in places:
            raise ValueError(
                f"Column {name!r} has the unknown level {distinct[code]!r}. "
                f"The levels are {_listed(levels)}."
            )
    return np.array([places.get(level, np.nan) for level in distinct], np.float32)[codes]


def as_level(value: object) -> Level | None:
    """Convert to a plain Python value, or to None if it is missing. Dates become their text."""
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    if isinstance(value, Level):
        return None if value != value else value
    return None if value is None or str(value) in ("<NA>", "NaT") else str(value)


def _is_date(level: Level | None) -> bool:
    try:
        return bool(read_time(level))
    except ValueError:
        return False


def _categories(column: Column) -> list[Any]:
    """pandas' categories, or those of a Polars Enum, which unlike its Categorical has an order."""
    dtype: Any = next(iter(column.dtypes)) if hasattr(column, "columns") else None
    dtype = getattr(column, "dtype", dtype)
    if type(dtype).__name__ not in ("CategoricalDtype", "Enum"):
        return []
    return [*map(as_level, np.asarray(dtype.categories))]


def _distinct(column: Column) -> tuple[list[Level | None], np.ndarray]:
    """Return the distinct values, and the index of each entry among them."""
    # NumPy would turn a NaN among strings into text.
    values = np.asarray(column, object if isinstance(column, list | tuple) else None)
    in_utc = values.dtype.kind == "M" and is_zoned(column)
    if values.dtype.kind == "O":
        seen: dict[Hashable, int] = {}
        codes = np.array([seen.setdefault(value, len(seen)) for value in values.flat], int)
        distinct = list(seen)
    else:
        unique, codes = np.unique(values, return_inverse=True)
        distinct = [f"{a}Z" if in_utc and a == a else a for a in unique]
    codes = np.where(np.ma.getmask(column), -1, codes.reshape(values.shape))
    return [*map(as_level, distinct), None], codes


def _listed(values: Collection[object]) -> str:
    shown = ", ".join(map(repr, list(values)[:12]))
    return shown + (f" and {len(values) - 12} more" if len(values) > 12 else "")
