"""Put the samples of labelled arrays, such as xarray's and pandas', on the last axis.

By its shape alone, a square array with its samples in columns cannot be told from one with them
in rows. Its labels can tell, so they are read before it is used as a plain array.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsplines._data.arrays import AnyArray, as_array, is_traced

_NAMES_OF_X = ("x", "t", "time", "date")
# The kinds of label, from the least likely to belong to x to the most.
_TEXT, _BARE, _NUMBERS, _TIMES = range(4)


class _Dimension(NamedTuple):
    name: Hashable | None
    """xarray's name for it."""
    labels: Any
    """Its index or the names of its columns, if it has any."""

    @property
    def is_bare(self) -> bool:
        """Whether it has no labels but the numbers that pandas gives by default."""
        settings = [getattr(self.labels, key, None) for key in ("start", "step", "name")]
        return self.labels is None or settings == [0, 1, None]

    @property
    def positions(self) -> np.ndarray | None:
        """The labels as numbers or dates, if they are such."""
        try:
            return None if self.is_bare else as_array(self.labels, "labels", dates=True)
        except TypeError:
            return None

    @property
    def likeness_to_x(self) -> int:
        if self.name in _NAMES_OF_X:
            return _TIMES
        if (positions := self.positions) is None:
            return _BARE if self.is_bare else _TEXT
        return _TIMES if _is_dates(positions) else _NUMBERS

    def is_same(self, other: "_Dimension") -> bool:
        if self.name is not None and other.name is not None:
            return self.name == other.name
        if not (hasattr(self.labels, "is_") and hasattr(other.labels, "is_")):
            return False
        return (self.labels.is_ if self.is_bare else self.labels.equals)(other.labels)


def is_labelled(values: object) -> bool:
    """Whether `values` is a `DataArray`, a table, or a series of pandas."""
    return _has_names(values) or hasattr(values, "columns") or hasattr(values, "iloc")


def _has_names(values: object) -> bool:
    # An HDF5 dataset has `dims` too, but they are no names.
    return isinstance(getattr(values, "dims", None), tuple)


def along_x(given: dict[str, Any], arrays: dict[str, AnyArray]) -> dict[str, AnyArray]:
    """Arrange the `arrays`, converted from those `given`, with the samples of "x" last.

    The first labelled one sets the order of the batch axes, and the other labelled ones follow it.
    """
    x = arrays["x"]
    labelled = [name for name in arrays if is_labelled(given[name]) and arrays[name].ndim]
    if x.ndim == 0 or all(arrays[name].ndim == 1 for name in labelled):
        return arrays
    of_x = _dimensions(given["x"])[-1] if "x" in labelled else _Dimension(None, given["x"])
    if "x" in labelled and _is_dates(x):
        _refuse_times_in_columns(_dimensions(given["x"]))
    plain = {name: array for name, array in arrays.items() if name not in labelled}
    arranged, order = dict(arrays), list[_Dimension]()
    for name in sorted(labelled, key=lambda name: (-arrays[name].ndim, name == "x")):
        array, own = arrays[name], _dimensions(given[name])
        places = [_place_among(dimension, order) for dimension in own]
        if len(set(places) - {-1}) == len(own) and (name != "x" or places[-1] == len(order) - 1):
            added = tuple(set(range(len(order))) - set(places))
            array = np.expand_dims(array.transpose(np.argsort(places)), added)
            # A shared row stays a row.
            arranged[name] = array.reshape(array.shape[min(places) :])
        elif name != "x":
            axis = _sample_axis(name, array.shape, own, x, of_x)
            arranged[name] = np.moveaxis(array, axis, -1)
            order = order or [*own[:axis], *own[axis + 1 :], own[axis]]
            if axis < array.ndim - 1:
                _refuse_plain_like(name, array, plain)
        else:
            order = order or own
    return arranged


def _dimensions(values: Any) -> list[_Dimension]:
    if _has_names(values):
        return [_Dimension(name, getattr(values, "indexes", {}).get(name)) for name in values.dims]
    rows = [_Dimension(None, getattr(values, "index", None))]
    if len(values.shape) == 1:
        return rows
    return [*rows, _Dimension(None, getattr(values, "column_names", values.columns))]


def _is_dates(positions: AnyArray) -> bool:
    return positions.dtype.kind == "M"


def _place_among(dimension: _Dimension, order: Sequence[_Dimension]) -> int:
    return max((i for i, other in enumerate(order) if dimension.is_same(other)), default=-1)


def _sample_axis(
    name: str, shape: tuple[int, ...], own: Sequence[_Dimension], x: AnyArray, of_x: _Dimension
) -> int:
    """The axis that the labels give to x; failing that, the last, unless that is in doubt."""
    last = len(shape) - 1
    axes = [axis for axis, length in enumerate(shape) if length == x.shape[-1]]
    if axes in ([], [last]):
        return last

    def holds_x(dimension: _Dimension) -> bool:
        labels = None if is_traced(x) else dimension.positions
        return (
            labels is not None and _is_dates(labels) == _is_dates(x) and bool((labels == x).all())
        )

    for test in (of_x.is_same, holds_x):
        if len(found := [axis for axis in axes if test(own[axis])]) == 1:
            return found[0]
    unlabelled = all(d.is_bare and d.name in (None, f"dim_{i}") for i, d in enumerate(own))
    if unlabelled or last not in axes or shape == x.shape:
        return last
    if all(own[axis].likeness_to_x < own[last].likeness_to_x for axis in axes[:-1]):
        return last
    raise ValueError(
        f"{name} has shape {shape}, so x could run along more than one of its axes, and its labels "
        f"do not tell which. Take x from those labels, or pass {name} as a plain array with its "
        "samples on the last axis."
    )


def _refuse_times_in_columns(of_x: Sequence[_Dimension]) -> None:
    if of_x[-1].likeness_to_x < max(dimension.likeness_to_x for dimension in of_x) == _TIMES:
        raise ValueError(
            "x holds times, but by its labels time does not run along its last axis. Transpose it, "
            "or if its samples do lie on that axis, pass it as a plain array."
        )


def _refuse_plain_like(name: str, moved: AnyArray, plain: dict[str, AnyArray]) -> None:
    """Raise if an array without labels may be laid out like one whose axes had to be moved."""
    for other, array in plain.items():
        pairs = zip(array.shape[::-1], moved.shape[::-1], strict=False)
        if array.ndim > 1 and array.size > 1 and all(a in (1, b) for a, b in pairs):
            raise ValueError(
                f"By its labels, {name} does not have its samples on the last axis, but {other} "
                f"has no labels to tell its own order. Give it those of {name}, or transpose both."
            )
