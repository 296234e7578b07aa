"""The spline s with `s(x[i]) = y[i]` at every point.

The knots and end conditions follow de Boor (1978), A Practical Guide to Splines. Degrees 0 and 1
need no solve; `cubic` handles nonperiodic cubics, and `collocation` all the rest.
"""

import dataclasses
import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import ends_of
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.residue import Split, has_more_digits, split
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.settings import own_settings
from jaxsplines._backend.tuning import size_to_tune_for
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.accuracy import largest_overshoot
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    batch_shape,
    float_dtype,
    is_traced,
    one_of,
    to_device,
    whole_number,
    with_rank,
)
from jaxsplines._data.axis import Axis
from jaxsplines._data.report import report
from jaxsplines._data.samples import as_samples
from jaxsplines._data.status import Status, flag, has
from jaxsplines._fit.rounding import flag_coarse_x, flag_crowded_x
from jaxsplines._interpolate import collocation
from jaxsplines._interpolate.cubic import cubic_coefficients
from jaxsplines._interpolate.nodes import Boundary, Nodes, Tolerance, as_nodes, differ
from jaxsplines._solve.ragged_periodic import RaggedPeriodicSpace
from jaxsplines._splines.spline import MAX_DEGREE, TAILS, Spline, spline_on_axis

# Two y count as one if they differ by less than so many roundings of y's range and of its level.
_ROUNDINGS, _ROUNDINGS_OF_LEVEL = 64, 4


@own_settings
def interpolate(
    x: ArrayInput, y: ArrayInput, *, degree: int = 3, boundary: Boundary = "not-a-knot"
) -> Spline:
    """For each series, the spline through its points, as SciPy's `make_interp_spline` has it.

    Points may be unsorted, and may repeat. A point with NaN or a mask is absent. Too few
    points for the degree get the polynomial of the lowest degree that passes through them.

    Args:
        x: `(n,)` or `(..., n)`: numbers, timestamps or dates.
        y: `(..., n)`. The leading axes of both index series, and broadcast.
        degree: From 0, which holds each value until the next point, to 15.
        boundary: `"not-a-knot"` leaves out the outermost knots. At the ends, `"natural"` makes
            the highest `degree // 2` continuous derivatives zero (a cubic's second) and
            `"clamped"` the lowest (its slope). With `"periodic"`, the last point closes the
            period and must repeat the first y.

    Raises:
        ValueError: In an eager call, if no series could be interpolated. If only some could
            not, those are NaN, and a `FitWarning` gives their count and the cause.

    Example:
        >>> import jaxsplines as js
        >>> y = [[0, 1, 8, 27], [0, 1, 4, float("nan")]]
        >>> js.interpolate([0, 1, 2, 3], y)([1.5]).round(4).tolist()
        [[3.375], [2.25]]
    """
    degree = whole_number(degree, "degree", 0, MAX_DEGREE)
    boundary = one_of(boundary, "boundary", get_args(Boundary))
    positions, values, _ = as_samples(x, y, None)
    rank, dtype = len(batch_shape(x=positions, y=values)), float_dtype(positions, values)
    positions, values = with_rank(positions, rank), with_rank(values, rank)
    axis = Axis.for_points(positions, values, None, dtype).with_rank(rank)
    offsets = axis.offsets(positions, np.float64 if has_more_digits(positions, dtype) else dtype)
    shared = positions.size == positions.shape[-1] < size_to_tune_for(values.size) and _is_complete(
        values
    )
    method = _Interpolation(degree, boundary, shared, dtype)
    packed = (_pack(array, dtype) for array in (offsets, values))
    knot_vector, (coefficients, residue), status = _interpolate(
        method, rank, is_traced(values), *packed
    )
    report(status, where="")
    return spline_on_axis(axis, knot_vector, coefficients, degree, method.tails, residue)


def _is_complete(y: AnyArray) -> bool:
    """Return whether y is known to hold no NaN. That is never known of a traced y."""
    lowest = y.min()
    return not is_traced(lowest) and not np.isnan(lowest)


def _pack(array: AnyArray, dtype: np.dtype) -> Array:
    """Move an array to the device, as `(..., 2 * n)` halves of float64 if `dtype` would round it.

    The slope between two close points magnifies their rounding, and spreads it to the curve.
    """
    if not has_more_digits(array, dtype):
        return to_device(array, dtype)
    return to_device(np.ascontiguousarray(array, np.float64).view(np.uint32), np.uint32)


def _unpack(array: Array) -> Array:
    if array.dtype != jnp.uint32:
        return array
    return lax.bitcast_convert_type(array.reshape(len(array), -1, 2), jnp.float64)


@dataclasses.dataclass(frozen=True)
class _Interpolation:
    """The kernel that interpolates one tile, with its static settings."""

    degree: int
    boundary: Boundary
    shared: bool
    """Whether all series have the same nodes, and so one knot vector."""
    dtype: np.dtype

    @property
    def tails(self) -> Tails:
        if self.boundary == "natural" and self.degree > 1:
            return Tails("taylor", self.degree // 2)
        return TAILS["periodic" if self.boundary == "periodic" else "polynomial"]

    def __call__(self, x: Array, y: Array) -> tuple[Array, Split, Array]:
        """Compute the knot vectors, coefficients and flags of a tile of packed x and y."""
        was_rounded = self.dtype == np.float32 and x.dtype != jnp.uint32
        given = jnp.finfo(jnp.float64 if y.dtype == jnp.uint32 else self.dtype)
        x, y, limits = _unpack(x), _unpack(y), jnp.finfo(self.dtype)
        if (missing := max(self.degree, 1) + 1 - x.shape[1]) > 0:
            x, y = (jnp.pad(a, ((0, 0), (0, missing)), constant_values=jnp.nan) for a in (x, y))
        tolerance = Tolerance(
            _ROUNDINGS * float(limits.eps), _ROUNDINGS_OF_LEVEL * float(given.eps)
        )
        nodes = as_nodes(x, y, shared=self.shared, tolerance=tolerance)
        knot_vector, coefficients = self._solve(nodes)
        coefficients = materialise(coefficients)

        first, last, ends = nodes.y[:, :1], nodes.y[:, -1:], ends_of(nodes.x)
        variance = ((nodes.y - first) ** 2).mean(axis=1, keepdims=True)
        # Coefficients far larger than the spread of y cancel when the curve is evaluated.
        growth = largest_overshoot(self.degree, self.dtype)
        bounded = jnp.abs(coefficients - first) <= growth * jnp.sqrt(lax.stop_gradient(variance))
        status = flag(~bounded.all(axis=1), Status.ILL_CONDITIONED)
        if self.dtype == np.float32:
            status |= flag_crowded_x(nodes.x)
        if was_rounded:
            status |= flag_coarse_x(
                *lax.stop_gradient((nodes.x, jnp.ones((1, 1)), jnp.zeros(1), ends))
            )
        if self.boundary == "periodic":
            open_ended = differ(first, last, nodes.y, tolerance)[:, 0]
            status = jnp.where(open_ended, jnp.int32(Status.TIED_X), status)
        largest = jnp.maximum(
            jnp.abs(ends).max(axis=1), jnp.abs(first[:, 0]) + variance[:, 0] ** 0.5
        )
        status = jnp.where(largest > limits.max, jnp.int32(Status.INFINITE_VALUE), status)
        status = jnp.where(nodes.status != 0, nodes.status, status)
        failed = has(status, Status.FAILED)[:, None]
        # Only a y with more digits than the results has any to keep.
        residue = split(coefficients, self.dtype)[1] if given.bits == 64 else None
        if not self.shared:
            knot_vector = jnp.where(failed, jnp.nan, knot_vector)
        return knot_vector, (jnp.where(failed, jnp.nan, coefficients), residue), status

    def on_any_tile(self, x: Array, y: Array) -> tuple[Array, Split, Array]:
        """Interpolate traced y, solving once for the whole tile if it turns out to hold no NaN."""
        if not len(x) == 1 < len(y):
            return self(x, y)

        def together() -> tuple[Array, Split, Array]:
            knot_vector, coefficients, status = dataclasses.replace(self, shared=True)(x, y)
            failed = has(status, Status.FAILED)[:, None]
            return jnp.where(failed, jnp.nan, knot_vector), coefficients, status

        return lax.cond(jnp.isnan(y.sum()), lambda: self(x, y), together)

    def _solve(self, nodes: Nodes) -> tuple[Array, Array]:
        degree, boundary = self.degree, self.boundary
        breaks = collocation.interpolation_breaks(nodes, degree, boundary)
        if boundary == "periodic":
            space = RaggedPeriodicSpace(degree, breaks.shape[1] - 1, ends="periodic")
            knot_vector = space.knot_vector(breaks)
            return knot_vector, collocation.periodic_coefficients(nodes, space, breaks)
        knot_vector = jnp.pad(breaks, ((0, 0), (degree, degree)), mode="edge")
        if degree <= 1:
            return knot_vector, nodes.y
        if degree == 3:
            return knot_vector, cubic_coefficients(nodes, knot_vector, boundary)
        return knot_vector, collocation.coefficients_with_ends(nodes, knot_vector, degree, boundary)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _interpolate(
    method: _Interpolation, rank: int, traced: bool, x: Array, y: Array
) -> tuple[Array, Split, Array]:
    length = y.shape[-1] // (2 if y.dtype == jnp.uint32 else 1)
    footprint = length // 2 if method.shared else 2 * length
    over_series = functools.partial(map_series, rank=rank, dtype=method.dtype, footprint=footprint)
    if not method.shared:
        return over_series(method.on_any_tile if traced else method, x, y)
    knot_vector = over_series(lambda x: method(x, jnp.zeros((1, length)))[0], x)
    return knot_vector, *over_series(lambda x, y: method(x, y)[1:], x, y)
