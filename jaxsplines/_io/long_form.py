"""Reshape a table with one row per observation into arrays with one row per series."""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Sequence

import numpy as np

from jaxsplines._data.arrays import ArrayInput
from jaxsplines._io import columns

# Padded arrays are refused if they are both this large and this many times their data.
_MOST_CELLS, _MOST_PADDING = 2**25, 10
# Each part of `by_length` compiles its own fit, so a smaller one would cost more than it saves.
_SMALL_PART = 2**18
# Within a larger part, the longest series is less than this many times as long as the shortest.
_LENGTH_RATIO = 4


@dataclasses.dataclass(frozen=True)
class SourceColumns:
    """The columns read from a table. x, y and weights each end in one extra, missing, value."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    rows: np.ndarray
    """The numbers of the table's rows, series after series."""
    x_like: columns.Column
    """The column of x without its rows: its name and dtype."""
    y_name: Hashable | Sequence[Hashable]
    """The name of the column of y, or a list of such names."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PaddedSeries:
    """The series of a long table, one a row, sorted by x and padded with NaN (NaT for dates).

    `from_long` makes one. The arrays are NumPy's, and are built when first asked for.
    """

    lengths: np.ndarray
    """The number of the table's rows in each series, `(series,)`."""
    _starts: np.ndarray
    id_table: columns.Frame
    """The columns that name the series, as a narwhals table with one row for each."""
    source: SourceColumns

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """The ids in ascending order: `(series,)`, or `(series, k)` if k columns name a series."""
        keys = [self.id_table.get_column(name).to_numpy() for name in self.id_table.columns]
        return keys[0] if len(keys) == 1 else np.stack([key.astype(object) for key in keys], -1)

    @functools.cached_property
    def x(self) -> np.ndarray:
        """The positions as `(series, n)` floats or `datetime64`, where n is the longest length."""
        return self.source.x.take(self._rows)

    @functools.cached_property
    def y(self) -> np.ndarray:
        """The responses, `(series, n)`; for a list of k columns, `(k, series, n)`."""
        return self.source.y.take(self._rows, axis=-1)

    @functools.cached_property
    def weights(self) -> np.ndarray | None:
        """The weights, `(series, n)`, or None if the table has none."""
        return None if self.source.weights is None else self.source.weights.take(self._rows)

    def by_length(self) -> list["PaddedSeries"]:
        """Split the series into a few parts of similar length, longest first.

        Padding then takes at most about three times the memory of the data.
        """
        remaining, parts = np.argsort(-self.lengths, kind="stable"), []
        while len(remaining):
            lengths = self.lengths[remaining]
            count = max((lengths * _LENGTH_RATIO > lengths[0]).sum(), _SMALL_PART // lengths[0])
            chosen, remaining = np.sort(remaining[:count]), remaining[count:]
            keys = columns.narwhals().maybe_reset_index(self.id_table[chosen])
            parts.append(
                PaddedSeries(self.lengths[chosen], self._starts[chosen], keys, self.source)
            )
        return parts

    def per_row(self, values: ArrayInput) -> np.ndarray:
        """Put `(..., series, n)` values, such as `fit.residuals`, in the table's row order.

        In a part from `by_length`, the rows of the other parts' series are NaN.
        """
        values, rows = np.asarray(values), self._rows
        if values.shape[-2:] != rows.shape:
            raise ValueError(
                f"values has shape {values.shape}, but needs one value for each point of x, "
                f"which has shape {rows.shape}."
            )
        dtype = np.result_type(values, np.float32)
        result = np.full((*values.shape[:-2], len(self.source.x)), np.nan, dtype)
        result[..., rows] = values
        return result[..., :-1]

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return (
            f"PaddedSeries({len(self)} series of {self.lengths.min()} to "
            f"{self.lengths.max()} points)"
        )

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """The table's row for each point; -1, which reads the missing value, for padding."""
        self._check_padding()
        steps = np.arange(self.lengths.max())
        rows = self.source.rows.take(self._starts[:, None] + steps, mode="clip")
        rows[steps >= self.lengths[:, None]] = -1
        x = self.source.x.take(rows)
        if (np.isnan(x[:, 1:]) | (x[:, :-1] <= x[:, 1:])).all():
            return rows
        order = np.argsort(x, kind="stable")
        order += len(steps) * np.arange(len(self))[:, None]
        return rows.take(order)

    def _check_padding(self) -> None:
        longest, total = self.lengths.argmax(), self.lengths.sum()
        cells = len(self) * int(self.lengths[longest])
        if cells > max(_MOST_CELLS, _MOST_PADDING * total):
            raise ValueError(
                f"Series {self.ids.tolist()[longest]!r} has {self.lengths[longest]:,} points, but "
                f"the median is {np.median(self.lengths):,.0f}. Padding all to that length would "
                f"turn {total:,} values into {cells:,}. Fit series of similar length together: "
                "for part in data.by_length(): js.fit(part.x, part.y, ...)"
            )


def from_long(
    table: object,
    *,
    series: Hashable | Sequence[Hashable],
    x: Hashable,
    y: Hashable | Sequence[Hashable],
    weights: Hashable | None = None,
) -> PaddedSeries:
    """Turn a table with one row an observation into the padded arrays that fitters take.

    Rows may come in any order, repeat an x, and lack an x, y or weight.

    Args:
        table: A pandas or Polars DataFrame, or an Arrow table.
        series: The column, or a list of the columns, whose values name a series.
        x: A column of numbers, dates or durations. Dates may be periods or ISO 8601 text.
        y: A column of numbers, or a list of them.
        weights: A column of weights.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"id": ["b", "a", "b"], "day": [7, 1, 2], "kg": [3, 5, 4]})
        >>> data = from_long(table, series="id", x="day", y="kg")
        >>> data.ids.tolist(), data.x.tolist(), data.y.tolist()
        (['a', 'b'], [[1.0, nan], [2.0, 7.0]], [[5.0, nan], [4.0, 3.0]])
    """
    frame = columns.as_frame(table)

    def read(name: Hashable, dates: bool = False) -> np.ndarray:
        values = columns.numbers(columns.column(frame, name), dates=dates)
        return np.append(values, np.array(None).astype(values.dtype))

    if any(isinstance(names, list) and not names for names in (series, y)):
        raise ValueError("series and y each need at least one column.")
    arrays = (
        read(x, dates=True),
        np.stack([read(name) for name in y]) if isinstance(y, list) else read(y),
        None if weights is None else read(weights),
    )
    keys, rows, lengths = columns.group_rows(
        frame, series if isinstance(series, list) else [series]
    )
    source = SourceColumns(*arrays, rows, columns.column(frame, x).head(0), copy.copy(y))
    return PaddedSeries(lengths, np.cumsum(lengths) - lengths, keys, source)
