"""Convert and check the x, y and weights that a fitter is given."""

from typing import Any

from jaxsplines._data.arrays import as_array, batch_shape, with_rank


def as_samples(x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """The three as arrays with samples on the last axis; y and weights may be None."""
    x = as_array(x, "x", dates=True)
    y = None if y is None else as_array(y, "y")
    weights = None if weights is None else with_rank(as_array(weights, "weights"), 0)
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
