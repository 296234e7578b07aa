"""Convert and check the x, y and weights that a fitter is given."""

from typing import Any

import numpy as np

from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array, batch_shape, with_rank
from jaxsplines._data.columns import Column, as_outcomes
from jaxsplines._data.labelled import along_x


def read_samples(
    x: ArrayInput, y: ArrayInput, *, binary: bool = False, **others: ArrayInput | None
) -> tuple[AnyArray, ...]:
    """Convert x, y and the `others` to arrays with their samples last. Only those may be None.

    If y is `binary`, it may hold two levels in place of 0 and 1.
    """
    return _read(x, as_array(x, "x", dates=True), y, binary=binary, **others)


def _read(
    x: Column, positions: AnyArray, y: Column, *, binary: bool = False, **others: Column
) -> tuple[AnyArray, ...]:
    if y is None:
        raise TypeError("y is None, but a fit needs a response for each x.")
    given = {"x": x, "y": y, **others}
    arrays = {"x": positions, "y": as_array(as_outcomes(y) if binary else y, "y")}
    arrays |= {name: as_array(array, name) for name, array in others.items() if array is not None}
    return tuple(map(along_x(given, arrays).get, given))


def read_for_rows(column: Column, y: ArrayInput, **options: Any) -> tuple[AnyArray, ...]:
    """Convert y and the others as `read_samples` does, for the rows of a table's `column`."""
    rows = np.broadcast_to(np.nan, np.shape(column))
    return _read(column, rows, y, **options)[1:]


def as_offset(x: ArrayInput, offset: ArrayInput | None) -> AnyArray | None:
    """Convert the offset of a prediction at x, with its samples last."""
    return None if offset is None else read_samples(x, 0, offset=offset)[2]


def as_samples(
    x: ArrayInput, y: ArrayInput, weights: ArrayInput | None
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Convert the arguments to `(..., n)` arrays whose batch axes broadcast. None stays None."""
    return _checked(*read_samples(x, y, weights=weights))


def as_positions(x: ArrayInput, weights: ArrayInput | None) -> tuple[AnyArray, AnyArray]:
    """Convert x and its weights as `as_samples` does."""
    positions, _, converted = read_samples(x, 0, weights=weights)
    return _checked(positions, None, converted)[::2]


def _checked(x: AnyArray, y: AnyArray, weights: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    weights = None if weights is None else with_rank(weights, 0)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs samples on its last axis, but has shape {x.shape}.")
    count = x.shape[-1]
    for name, array, lengths in (("y", y, [count]), ("weights", weights, [count, 1])):
        if array is not None and (array.ndim == 0 or array.shape[-1] not in lengths):
            transposed = count in array.shape or array.shape[-1:] == x.shape[:1]
            raise ValueError(
                f"x has shape {x.shape} and {name} has shape {array.shape}, but both need "
                "their samples on the last axis. "
                + (
                    "Transpose or flatten the one that has them in columns."
                    if transposed
                    else "Give them one length; pad short series with NaN."
                )
            )
    batch_shape(x=x, y=y, weights=weights)
    return x, y, weights
