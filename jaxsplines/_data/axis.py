"""Measure positions from an origin near the data, so that float32 keeps their digits.

Near a present-day Unix timestamp, float32 numbers are two minutes apart. The library therefore
computes with the *offsets* `x - origin`, which are rounded only after the subtraction.
"""

import dataclasses
import functools
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._data.arrays import AnyArray, is_traced, with_rank
from jaxsplines._data.times import is_zoned, zoned

AxisKind: TypeAlias = Literal["number", "naive", "zoned", "date", "cycle"]
"""What positions are. A file of format 1 has "date", since it does not say whether its times had a
zone. A period given only by its length is a "cycle" until it is placed on x of any kind."""

# Numbers in place of dates are taken as Unix seconds only between these sizes. Below them lie years
# and counts of days, and above them milliseconds. Far from 1970, the larger lower bound holds.
_FEWEST_SECONDS, _MOST_SECONDS = (1e5, 1e8), 3e11
_MISMATCHES = {
    ("zoned", "naive"): "holds naive times, but the spline or basis is defined on times with a "
    "time zone. Say which zone they are in, as by tz_localize.",
    ("naive", "zoned"): "holds times with a time zone, but the spline or basis is defined on naive "
    "ones. Give x, knots and domain a zone too, or drop this one, as by tz_localize(None).",
} | {
    ("number", kind): "holds dates, but the spline or basis is defined on numbers. "
    "Give x, knots and domain all as dates, or all as numbers."
    for kind in ("naive", "zoned")
}
_SECOND = np.timedelta64(1, "s")
# With its lowest 12 bits split off, a 64-bit integer converts to float64 exactly.
_LOW_BITS = 0xFFF


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """The x axis of a batch of series: internally, positions are offsets from `origin`."""

    origin: AnyArray
    """The origin as `(..., 3)` float32 parts that add up to a float64, even when x64 is off."""
    kind: AxisKind = dataclasses.field(metadata={"static": True}, default="number")

    @property
    def dates(self) -> bool:
        """Whether positions are dates, counted in seconds from 1970."""
        return self.kind not in ("number", "cycle")

    @classmethod
    def zero(cls) -> "Axis":
        return cls(np.zeros(3, np.float32))

    @classmethod
    def near(cls, positions: AnyArray, present: np.ndarray | None = None) -> "Axis":
        """Choose an axis for each row of `(..., m)` positions, from those that are `present`.

        The origin is the end of the row nearest to zero, or zero if that is about as
        close. Either way no position loses digits by being measured from it.
        """
        if is_traced(positions):
            return cls(_integer_origin(positions)) if positions.dtype.kind in "iu" else cls.zero()
        values = _exact_sum(np.asarray(positions), 0.0)
        if present is not None:
            values = np.where(_any_over_shared_axes(present, values), values, np.nan)
        lowest = np.fmin.reduce(values, axis=-1, initial=np.inf)
        highest = np.fmax.reduce(values, axis=-1, initial=-np.inf)
        nearest = np.minimum(np.maximum(lowest, 0), highest)
        distance = np.abs(nearest)
        with np.errstate(invalid="ignore"):
            useful = (distance > highest - lowest) & (distance < np.finfo(np.float32).max)
        parts = _float32_parts(np.where(useful, nearest, 0))
        return cls(np.stack(parts, axis=-1), kind_of(positions))

    @classmethod
    def for_points(
        cls, x: AnyArray, y: AnyArray | None, weights: AnyArray | None, dtype: np.dtype
    ) -> "Axis":
        """Choose an axis near the present points, or zero if `dtype` holds x without rounding."""
        if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= dtype.itemsize:
            return cls.zero()
        present = None if weights is None or is_traced(weights) else np.asarray(weights) > 0
        if isinstance(y, np.ndarray) and np.isnan(y.min(initial=0)):
            present = ~np.isnan(y) & (True if present is None else present)
        return cls.near(x, present)

    def with_rank(self, rank: int) -> "Axis":
        """Return the same axis with `rank` batch axes."""
        return Axis(with_rank(self.origin, rank), self.kind)

    def as_cycle(self) -> "Axis":
        """Let an axis of durations take dates too, by their time since 1970."""
        return self if self.dates else Axis(self.origin, "cycle")

    def settled_on(self, x: AnyArray) -> "Axis":
        """Return the same axis, of x's kind if it is a cycle."""
        return Axis(self.origin, kind_of(x)) if self.kind == "cycle" else self

    def require(self, kind: AxisKind, name: str = "x") -> None:
        """Raise if positions of this `kind` cannot be compared with those of the axis."""
        if cause := _MISMATCHES.get((self.kind, kind)):
            raise TypeError(f"{name} {cause}")

    def check(self, positions: AnyArray, name: str = "x") -> None:
        """Raise unless `positions` have one meaning on this axis. Traced numbers are trusted."""
        if positions.dtype.kind == "M":
            if not (self.dates and np.isnat(positions).all()):
                self.require(kind_of(positions), name)
        elif self.dates and not is_traced(positions):
            sizes = np.abs(np.asarray(jax.device_get(positions), np.float64))
            largest = sizes.max(where=np.isfinite(sizes), initial=-1)
            distance = 0 if is_traced(self.origin) else np.abs(_total(self.origin)).min()
            if 0 <= largest < np.clip(distance / 2, *_FEWEST_SECONDS) or largest > _MOST_SECONDS:
                raise TypeError(
                    f"{name} holds numbers or durations of size up to {largest:g}, but the spline "
                    "or basis is defined on dates, where a number could only be Unix seconds. "
                    "Pass dates."
                )

    def offsets(self, positions: AnyArray, dtype: DTypeLike, name: str = "x") -> AnyArray:
        """Measure `(..., m)` positions from the origin. NumPy arrays stay on the host."""
        self.check(positions, name)
        rank = max(positions.ndim, self.origin.ndim) - 1
        positions, origin = with_rank(positions, rank), with_rank(self.origin, rank)
        if isinstance(positions, np.ndarray):
            if not is_traced(origin):
                return _exact_sum(positions, -_total(origin)).astype(dtype, copy=False)
            parts = _float32_parts(_exact_sum(positions, 0.0))
            return _subtract(parts, origin, np.dtype(dtype))
        if positions.dtype == dtype and not is_traced(origin) and not np.any(np.asarray(origin)):
            return positions
        return _subtract([positions], origin, np.dtype(dtype))

    def restore(self, offsets: AnyArray) -> AnyArray:
        """Convert `(..., m)` offsets back to positions: NumPy float64 or dates, unless traced."""
        origin = with_rank(self.origin, offsets.ndim - 1)
        if is_traced(offsets, origin):
            return self.absolute(offsets)
        seconds = _total(origin)
        offsets = np.asarray(offsets, np.float64)
        if not self.dates:
            return seconds + offsets
        whole = np.floor(seconds)
        rest = (seconds - whole) + offsets
        # Nanoseconds reach from 1678 to 2262 only.
        unit, rate = ("us", 1e6) if (np.abs(whole) + np.abs(rest) > 9e9).any() else ("ns", 1e9)
        ticks = np.round(rest * rate).astype(f"timedelta64[{unit}]")
        return zoned(whole.astype("datetime64[s]") + ticks, self.kind == "zoned")

    def absolute(self, offsets: AnyArray) -> Array:
        """Add the origin to `(..., m)` offsets in their own dtype, which may round them."""
        offsets = jnp.asarray(offsets)
        origin = lax.stop_gradient(with_rank(self.origin, offsets.ndim - 1))
        first, second, third = jnp.split(origin.astype(offsets.dtype), 3, axis=-1)
        return first + (offsets + (second + third))


def kind_of(positions: AnyArray) -> AxisKind:
    """Return what converted positions are."""
    return "number" if positions.dtype.kind != "M" else "zoned" if is_zoned(positions) else "naive"


def _total(origin: AnyArray) -> np.ndarray:
    return np.asarray(origin).sum(axis=-1, keepdims=True, dtype=np.float64)


def _float32_parts(values: np.ndarray) -> list[np.ndarray]:
    parts = []
    for _ in range(3):
        parts.append(values.astype(np.float32))
        values = np.subtract(
            values, parts[-1], out=np.zeros_like(values), where=np.isfinite(values)
        )
    return parts


def _exact_sum(positions: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
    """Compute `positions + shift` as floats, rounding only after the two have cancelled."""
    if positions.dtype.kind == "M":
        positions = np.asarray(positions)
        whole = positions.astype("datetime64[s]")
        return (whole.astype(np.float64) + shift) + (positions - whole) / _SECOND
    if positions.dtype.kind in "iu" and positions.dtype.itemsize == 8:
        low = positions & _LOW_BITS
        return ((positions - low) + shift) + low
    broadcasts = np.size(shift) > 1 and np.shape(shift)[:-1] != positions.shape[:-1]
    if positions.dtype.kind == "f" and not broadcasts and not np.any(shift):
        return positions
    return positions.astype(np.float64, copy=False) + shift


def _any_over_shared_axes(mask: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Reduce a mask over the batch axes along which `positions` are shared."""
    extra = tuple(range(max(0, mask.ndim - positions.ndim)))
    mask = with_rank(mask.any(axis=extra), positions.ndim - 1)
    shared = tuple(axis for axis, length in enumerate(positions.shape) if length == 1)
    return mask.any(axis=shared, keepdims=True)


def _split_integers(values: Array, dtype: DTypeLike) -> list[Array]:
    low = values.astype(jnp.promote_types(values.dtype, jnp.uint16)) & _LOW_BITS
    return [(values.astype(low.dtype) - low).astype(dtype), low.astype(dtype)]


def _integer_origin(positions: Array) -> Array:
    """Choose the origin of traced integers: the point of each row's range nearest to zero."""
    nearest = jnp.clip(0, positions.min(axis=-1), positions.max(axis=-1))
    high, low = _split_integers(nearest, float)
    first = high.astype(jnp.float32)
    rest = (high - first.astype(high.dtype), low)
    return jnp.stack([first, *(part.astype(jnp.float32) for part in rest)], axis=-1)


@functools.partial(jax.jit, static_argnums=2)
def _subtract(parts: list[Array], origin: Array, dtype: np.dtype) -> Array:
    """Compute `sum(parts) - sum(origin)` on the device, cancelling the leading parts first."""
    wide = jax.dtypes.canonicalize_dtype(np.float64)
    if parts[0].dtype.kind in "iu":
        parts = _split_integers(parts[0], wide)
    first, *rest = (part.astype(wide) for part in parts)
    origin = lax.stop_gradient(origin).astype(wide)
    # The barrier keeps XLA from adding up a constant origin first, which would round it.
    leading = lax.optimization_barrier(first - origin[..., :1])
    return (leading + (sum(rest) - origin[..., 1:2] - origin[..., 2:])).astype(dtype)
