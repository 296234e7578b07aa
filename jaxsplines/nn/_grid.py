"""The knots and domain of a layer.

Layers compute in *standard* positions, in which each feature's domain is `(-1, 1)`. Training
then does not depend on the units of x, and no span is too narrow for a float32 gradient.
"""

from types import ModuleType
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import pad_axis
from jaxsplines._bspline.recursion import sliding_windows
from jaxsplines._bspline.space import Space
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    float_dtype,
    is_traced,
    whole_number,
    with_rank,
)
from jaxsplines._data.axis import Axis
from jaxsplines._data.pytrees import pytree, replace, static
from jaxsplines._splines.bsplines import BSplineBasis
from jaxsplines._splines.ordered_knots import ordered_knots, unconstrained_knots
from jaxsplines._splines.spline import MAX_DEGREE, Spline, spline_on_axis

NestedFloats: TypeAlias = tuple["float | NestedFloats", ...]
"""An array as nested tuples, which are hashable and so can be static."""

STANDARD = (-1.0, 1.0)


@pytree
class Grid:
    """A layer's knots and domain. What is not learned is static, safe from weight decay."""

    params: Array | None
    """The `(*shape, K)` arguments of `ordered_knots`, if the knots are learned."""
    fixed: NestedFloats | None = static()
    """The knots in standard positions, if they are not learned."""
    domain: NestedFloats = static()
    degree: int = static()
    shape: tuple[int, ...] = static()
    """`(features,)`, or `()` for one curve that takes x of any shape."""

    @classmethod
    def checked(
        cls, knots: int | ArrayInput, degree: int, domain: ArrayInput, shape: tuple[int, ...]
    ) -> "Grid":
        """Check a layer's arguments, and build a grid with fixed knots from them."""
        degree = whole_number(degree, "degree", 1, MAX_DEGREE)
        basis = BSplineBasis(knots, degree, domain=domain, placement="uniform")
        positions, ends = basis.knots, basis.domain
        if ends is None or is_traced(positions, ends) or ends.dtype.kind == "M":
            raise TypeError("A layer's knots and domain must be numbers, and cannot be traced.")
        if basis.batch_shape not in ((), shape):
            raise ValueError(
                f"knots and domain are given for {basis.batch_shape} features, but the layer has "
                f"{shape or 'a single curve'}. Give one row for each feature, or one for all."
            )
        if as_array(knots, "knots").ndim == 0:
            standard = np.linspace(*STANDARD, basis.n_knots + 2)[1:-1]
        else:
            standard = 2 * (positions - ends[..., :1]) / np.diff(ends) - 1
        if (np.abs(standard) > 1).any():
            raise ValueError("Each feature's knots must lie within its domain.")
        return cls(None, _as_tuples(standard), _as_tuples(ends), degree, shape)

    def learned(self) -> "Grid":
        """Turn the fixed knots into parameters that start at the same positions."""
        knots = np.array(self.fixed) + np.zeros((*self.shape, 1))
        return replace(self, params=unconstrained_knots(knots, STANDARD), fixed=None)

    @property
    def size(self) -> int:
        """The number of B-splines."""
        knots = np.array(self.fixed) if self.params is None else self.params
        return knots.shape[-1] + self.degree + 1

    @property
    def radius(self) -> np.ndarray:
        """Half the width of each feature's domain."""
        return np.diff(self.domain)[..., 0] / 2

    def interior_knots(self) -> AnyArray:
        """Return the `(*shape, K)` knots in the caller's units."""
        knots = self._standard_knots()
        return self.restore(knots + np.zeros((*self.shape, 1), knots.dtype))

    def knot_vector(self, dtype: DTypeLike, factor: int = 1) -> AnyArray:
        """Return the standard knot vector, with each span cut into `factor` equal ones.

        Unlike that of `refined(factor)`, it contains the present knots bit for bit.
        """
        breaks = _breaks(self._standard_knots().astype(dtype), factor)
        return Space(self.degree, breaks.shape[-1] - 1).knot_vector(breaks)

    def greville(self, dtype: DTypeLike) -> AnyArray:
        """Return the Greville abscissae, which are the B-spline coefficients of the identity."""
        windows = sliding_windows(self.knot_vector(dtype).T[1:], self.degree, self.size)
        return windows.mean(axis=0).T

    def refined(self, factor: int) -> "Grid":
        """Return the grid with each span cut into `factor` equal ones."""
        if self.params is not None:
            shares = jnp.repeat(pad_axis(self.params, 1, 0, axis=-1), factor, axis=-1)
            return replace(self, params=shares[..., 1:])
        return replace(self, fixed=_as_tuples(_breaks(np.array(self.fixed), factor)[..., 1:-1]))

    def as_input(self, values: ArrayInput, name: str, like: Array) -> tuple[AnyArray, np.dtype]:
        """Convert an argument with features on its last axis; also return the result's dtype."""
        array = as_array(values, name)
        if self.shape and array.shape[-1:] != self.shape:
            raise ValueError(
                f"The layer takes {self.shape[0]} features on the last axis, "
                f"but {name} has shape {array.shape}."
            )
        return array, float_dtype(like) if type(values) is float else float_dtype(like, array)

    def standardise(self, x: AnyArray, dtype: np.dtype) -> AnyArray:
        """Map `(..., *shape)` positions to standard ones. NumPy arrays stay on the host."""
        axis, centre, radius = self._frame()
        offsets = axis.offsets(x[..., None], dtype)
        centre, radius = (with_rank(a.astype(dtype), offsets.ndim - 1) for a in (centre, radius))
        return ((offsets - centre) / radius)[..., 0]

    def restore(self, standard: AnyArray) -> AnyArray:
        """Map `(*shape, m)` standard positions to the caller's units: float64, unless traced."""
        axis, offsets = self._on_axis(standard if is_traced(standard) else np.asarray(standard))
        return axis.restore(offsets)

    def absolute(self, standard: Array) -> Array:
        """Map `(*shape, m)` standard positions to the caller's units, in their own dtype."""
        axis, offsets = self._on_axis(standard)
        return axis.absolute(offsets)

    def spline(self, coefficients: Array, tails: Tails) -> Spline:
        """Build the `Spline` with `(*shape, ..., size)` coefficients, in the caller's units."""
        axis, offsets = self._on_axis(self.knot_vector(coefficients.dtype))
        further = tuple(range(len(self.shape), coefficients.ndim - 1))
        origin = np.expand_dims(with_rank(axis.origin, len(self.shape)), further)
        knot_vector = offsets.reshape(*offsets.shape[:-1], *[1] * len(further), -1)
        return spline_on_axis(Axis(origin), knot_vector, coefficients, self.degree, tails)

    def describe(self) -> str:
        kind = "fixed" if self.params is None else "learned"
        return f"{kind} knots, degree {self.degree}"

    def _standard_knots(self) -> AnyArray:
        if self.params is None:
            return with_rank(np.array(self.fixed), len(self.shape))
        return ordered_knots(self.params, STANDARD)

    def _frame(self) -> tuple[Axis, np.ndarray, np.ndarray]:
        """Return an axis near each domain, and the domain's `(..., 1)` centre and radius on it."""
        ends = np.array(self.domain)
        axis = Axis.near(ends)
        centre = axis.offsets(ends, np.float64).mean(axis=-1, keepdims=True)
        return axis, centre, self.radius[..., None]

    def _on_axis(self, standard: AnyArray) -> tuple[Axis, AnyArray]:
        axis, *frame = self._frame()
        dtype = np.float64 if isinstance(standard, np.ndarray) else standard.dtype
        centre, radius = (with_rank(a.astype(dtype), standard.ndim - 1) for a in frame)
        return axis, centre + radius * standard


def _breaks(knots: AnyArray, factor: int) -> AnyArray:
    """Add the ends of the standard domain to the knots, and cut each span into `factor` parts."""
    module: ModuleType = np if isinstance(knots, np.ndarray) else jnp
    end = module.ones((*knots.shape[:-1], 1), knots.dtype)
    left, right = (
        module.concatenate(parts, -1)[..., None] for parts in ([-end, knots], [knots, end])
    )
    steps = with_rank(np.arange(factor, dtype=knots.dtype) / factor, knots.ndim)
    cuts = left if factor == 1 else left + (right - left) * steps
    return module.concatenate([cuts.reshape(*knots.shape[:-1], -1), end], -1)


def _as_tuples(array: np.ndarray) -> NestedFloats:
    return tuple(array.tolist() if array.ndim == 1 else map(_as_tuples, array))
