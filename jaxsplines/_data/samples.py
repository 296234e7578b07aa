"""Convert and check the x, y and weights that a fitter is given."""

from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array, batch_shape, with_rank


def as_samples(
    x: ArrayInput, y: ArrayInput | None, weights: ArrayInput | None
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Convert the arguments to `(..., n)` arrays whose batch axes broadcast. None stays None."""
    arrays = (
        as_array(x, "x", dates=True),
        None if y is None else as_array(y, "y"),
        None if weights is None else with_rank(as_array(weights, "weights"), 0),
    )
    _check_shapes(*arrays)
    return arrays


def _check_shapes(x: AnyArray, y: AnyArray | None, weights: AnyArray | None) -> None:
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
