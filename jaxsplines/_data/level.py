"""Take a large level off y before float32 rounds it, as `Axis` takes the origin off x.

Near a pressure of 101325 or a map coordinate of 5e6, float32 has too few digits left for the signal
and the noise. A fit to `y - level` has the same slopes, residuals and errors.
"""

import functools

import jax
import numpy as np
from jax import Array

from jaxsplines._backend.residue import has_more_digits
from jaxsplines._data.arrays import AnyArray, is_traced
from jaxsplines._data.axis import Axis

# A level below this many times y's range costs too few digits to repay a pass over y.
_FAR = 16
# How many points of a series are looked at, to rule that out.
_GLANCE = 8


def no_level(rank: int) -> Axis:
    """The level of series that keep their y as it is."""
    return Axis.zero().with_rank(rank)


def split_level(
    x: AnyArray, y: AnyArray, weights: AnyArray | None, dtype: np.dtype, *, free: bool
) -> tuple[Axis, AnyArray]:
    """Return the level of each `(..., n)` series, as the origin of an axis, and y less that.

    Args:
        free: Whether a constant added to y would only add that constant to the fit.
    """
    if not (free and has_more_digits(y, dtype)):
        return no_level(y.ndim - 1), y

    def present(stride: int) -> np.ndarray:
        """Where every stride-th point counts, as far as the host can tell."""
        few = x[..., ::stride] if isinstance(x, np.ndarray) else np.zeros(1)
        if weights is None or is_traced(weights):
            return few == few
        return (few == few) & (np.asarray(weights)[..., ::stride] > 0)

    stride = max(y.shape[-1] // _GLANCE, 1)
    if _may_be_far(np.where(present(stride), y[..., ::stride], np.nan)):
        level = Axis.for_points(y, None, present(1), dtype)
        return level, level.offsets(y, dtype)
    # The shape is that of a level, so that the values of y never cause a compilation.
    return Axis(np.zeros((*y.shape[:-1], 3), np.float32)), y


def with_level(values: Array, level: Axis, scalar: bool = False) -> Array:
    """Add each series' level to `(..., m)` values, which lack their last axis if `scalar`."""
    if not is_traced(level.origin) and not np.asarray(level.origin).any():
        return values
    return _add(values, level, scalar)


@functools.partial(jax.jit, static_argnums=2)
def _add(values: Array, level: Axis, scalar: bool) -> Array:
    return level.absolute(values[..., None])[..., 0] if scalar else level.absolute(values)


def _may_be_far(few: np.ndarray) -> bool:
    """Whether these few values of some series lie close together, and far from zero."""
    # NumPy reduces a short last axis slowly.
    few = few.T.astype(np.float64, order="C")
    lowest, highest = np.fmin.reduce(few), np.fmax.reduce(few)
    return not (lowest * (1 + np.sign(lowest) / _FAR) <= highest).all()
