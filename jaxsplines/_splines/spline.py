"""A spline, or a batch of them, as a small immutable value.

The representation, and the rules for derivatives and integrals, are those of de Boor (1978), A
Practical Guide to Splines.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._bspline import calculus
from jaxsplines._bspline.evaluation import domain_of, evaluate, span_polynomials, without_nan
from jaxsplines._bspline.recursion import differentiate, domain_breaks
from jaxsplines._bspline.roots import find_roots
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    batch_shape,
    float_dtype,
    is_traced,
    one_of,
    whole_number,
    with_rank,
)
from jaxsplines._data.axis import Axis
from jaxsplines._data.pytrees import (
    assemble,
    pytree,
    replace,
    select_series,
    static,
    without_shared_axes,
)
from jaxsplines._splines.knots import stored_offsets
from jaxsplines._splines.query import as_query, measure

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

Extrapolation: TypeAlias = Literal["polynomial", "linear", "constant", "periodic", "nan"]
MAX_DEGREE = 15
TAILS = {
    "polynomial": Tails("polynomial"),
    "linear": Tails("taylor", 1),
    "constant": Tails("taylor", 0),
    "periodic": Tails("periodic"),
    "nan": Tails("nan"),
}


class Pieces(NamedTuple):
    """A spline span by span: `sum(coefficients[..., s, k] * (x - breakpoints[..., s])**k)`."""

    breakpoints: AnyArray
    """`(..., spans + 1)`. A repeated knot gives a span of no width, whose row is zero."""
    coefficients: Array
    """`(..., spans, degree + 1)`, lowest power first."""


@pytree
class Spline:
    """The curve `sum(coefficients[..., j] * B_j(x))`, where B_j are B-splines.

    Args:
        knot_vector: `(..., n + degree + 1)`, ascending. The domain runs from
            `knot_vector[degree]` to `knot_vector[n]`, as in SciPy.
        coefficients: `(..., n)`. Leading axes index series; SciPy puts them last.
        degree: From 0 to 15.
        extrapolate: Beyond the domain, `"polynomial"` continues the end pieces, `"linear"`
            their tangents and `"constant"` their values; `"periodic"` repeats the domain,
            and `"nan"` gives NaN.

    Example:
        >>> hat = Spline([0, 0, 1, 2, 2], [0, 1, 0], degree=1)
        >>> hat([0.5, 1.0]).tolist(), float(hat.integrate(0, 2))
        ([0.5, 1.0], 1.0)
    """

    coefficients: Array
    knot_offsets: AnyArray
    axis: Axis
    degree: int = static()
    tails: Tails = static()

    def __init__(
        self,
        knot_vector: ArrayInput,
        coefficients: ArrayInput,
        degree: int = 3,
        *,
        extrapolate: Extrapolation = "polynomial",
    ) -> None:
        degree = whole_number(degree, "degree", 0, MAX_DEGREE)
        tails = TAILS[one_of(extrapolate, "extrapolate", get_args(Extrapolation))]
        positions = as_array(knot_vector, "knot_vector", dates=True)
        values = as_array(coefficients, "coefficients")
        _check_lengths(positions, values, degree)
        batch = batch_shape(knot_vector=positions, coefficients=values)
        positions = with_rank(positions, len(batch))
        axis = Axis.near(positions)
        offsets = stored_offsets(axis, positions)
        if not is_traced(offsets):
            _check_order(offsets, degree)
        values = jnp.array(values, float_dtype(values))
        vars(self).update(
            coefficients=jnp.broadcast_to(values, (*batch, values.shape[-1])),
            knot_offsets=offsets,
            axis=axis.with_rank(len(batch)),
            degree=degree,
            tails=tails,
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes, which index series."""
        return self.coefficients.shape[:-1]

    @property
    def knot_vector(self) -> AnyArray:
        """The padded knots, in the caller's units."""
        return self._restore(self.knot_offsets)

    @property
    def domain(self) -> AnyArray:
        """The ends of the domain, `(..., 2)`, in the caller's units."""
        return self._restore(domain_of(self.knot_offsets, self.degree))

    @property
    def extrapolate(self) -> str:
        """The extrapolation mode; derivatives and antiderivatives may have further ones."""
        for name, tails in TAILS.items():
            if tails == self.tails:
                return name
        if self.tails.kind == "periodic":
            return "periodic with drift"
        return "zero" if self.tails.order < 0 else f"degree {self.tails.order}"

    def __call__(self, x: ArrayInput, derivative: int = 0) -> Array:
        """The value or a derivative at `(m,)` or `(..., m)` points, as `(..., m)`.

        At a knot this is the limit from the right, except at the end of the domain.
        """
        points, dtype, scalar = as_query(x, self.batch_shape, self.coefficients)
        periodic = self.tails == TAILS["periodic"]
        period = domain_of(self.knot_offsets, self.degree) if periodic else None
        offsets = measure(points, self.axis, dtype, period)
        return self.at_offsets(offsets, whole_number(derivative, "derivative"), scalar)

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def at_offsets(self, offsets: Array, derivative: int = 0, scalar: bool = False) -> Array:
        """Evaluate at `(..., m)` offsets on `axis`. With `scalar`, the last axis is dropped."""
        rank = max(offsets.ndim - 1, len(self.batch_shape))
        knot_vector, coefficients, offsets = (
            with_rank(array.astype(offsets.dtype), rank)
            for array in (self.knot_offsets, self.coefficients, offsets)
        )
        values = with_inferred_sharding(
            lambda t, c, x: evaluate(t, c, self.degree, self.tails, x, derivative),
            knot_vector,
            coefficients,
            offsets,
        )
        return values[..., 0] if scalar else values

    def derivative(self, n: int = 1) -> "Spline":
        """The n-th derivative, exact on the whole line. Jumps are ignored."""
        return self._calculus(-whole_number(n, "n"))

    def antiderivative(self, n: int = 1) -> "Spline":
        """The n-fold integral from the left end of the domain, exact on the whole line."""
        return self._calculus(whole_number(n, "n"))

    @functools.partial(jax.jit, static_argnums=1)
    def _calculus(self, times: int) -> "Spline":
        """Integrate `times` times, or differentiate if that is negative."""
        spline = self
        for _ in range(abs(times)):
            operation = calculus.antidifferentiate if times > 0 else differentiate
            knot_vector, coefficients = spline._transformed(operation)
            spline = replace(
                spline,
                knot_offsets=knot_vector,
                coefficients=coefficients,
                degree=max(spline.degree + (1 if times > 0 else -1), 0),
            )
        return replace(spline, tails=self.tails.integrated(times))

    def _transformed(
        self, operation: Callable[..., tuple[Array, Array]], *args: Array
    ) -> tuple[Array, Array]:
        """Apply an operation of `calculus`. Failed series stay NaN, but keep gradients finite."""
        given = self.knot_offsets.astype(self.coefficients.dtype)
        knot_vector, coefficients, missing = without_nan(given, self.coefficients)
        knot_vector, coefficients = operation(knot_vector, coefficients, self.degree, *args)
        no_knots = jnp.isnan(given).any(axis=-1, keepdims=True)
        return jnp.where(no_knots, jnp.nan, knot_vector), jnp.where(missing, jnp.nan, coefficients)

    def integrate(self, a: ArrayInput, b: ArrayInput) -> Array:
        """The integral from `a` to `b`, which are scalars or are shaped like points."""
        lower, lower_dtype, lower_scalar = as_query(a, self.batch_shape, self.coefficients, "a")
        upper, upper_dtype, upper_scalar = as_query(b, self.batch_shape, self.coefficients, "b")
        dtype = np.promote_types(lower_dtype, upper_dtype)
        limits = (measure(limit, self.axis, dtype) for limit in (lower, upper))
        return self._integrate(*limits, lower_scalar and upper_scalar)

    @functools.partial(jax.jit, static_argnums=3)
    def _integrate(self, a: Array, b: Array, scalar: bool) -> Array:
        degree, tails = self.degree, self.tails.integrated(1)

        def kernel(knot_vector: Array, coefficients: Array, a: Array, b: Array) -> Array:
            knot_vector, coefficients, missing = without_nan(knot_vector, coefficients)
            integral = calculus.antidifferentiate(knot_vector, coefficients, degree)
            start, end = (evaluate(*integral, degree + 1, tails, x) for x in (a, b))
            return jnp.where(missing, jnp.nan, end - start)

        rank = max(a.ndim, b.ndim, self.coefficients.ndim) - 1
        arrays = [with_rank(v, rank) for v in (self.knot_offsets, self.coefficients, a, b)]
        integrals = map_series(kernel, *arrays, rank=rank, dtype=a.dtype)
        return integrals[..., 0] if scalar else integrals

    def roots(self) -> AnyArray:
        """The distinct zeros in the domain, ascending, in the caller's units.

        Returns:
            `(..., spans * degree)`, padded with NaN (NaT for dates). A jump across zero is
            no root, and neither is a span on which the spline is zero throughout.
        """
        return self.axis.restore(self._roots())

    @jax.jit
    def _roots(self) -> Array:
        dtype = self.coefficients.dtype
        if self.degree == 0:
            return self.coefficients[..., :0]
        knot_vector, coefficients, _ = without_nan(self.knot_offsets, self.coefficients)
        kernel = functools.partial(find_roots, self.degree, float(jnp.finfo(dtype).eps))
        footprint = 4 * coefficients.shape[-1] * self.degree
        rank = len(self.batch_shape)
        return map_series(
            kernel, knot_vector, coefficients, rank=rank, dtype=dtype, footprint=footprint
        )

    def insert_knot(self, x: ArrayInput) -> "Spline":
        """The same curve with one more knot, a scalar or one per series, in the domain.

        A traced knot outside the domain turns its series into NaN.
        """
        knot = as_array(x, "x", dates=True)[..., None]
        if batch_shape(x=knot, coefficients=self.coefficients) != self.batch_shape:
            raise ValueError(
                f"insert_knot takes one knot per series, but x has shape {knot.shape[:-1]} "
                f"and the batch has shape {self.batch_shape}. Call it once for each knot."
            )
        spline, outside = self._insert(measure(knot, self.axis, self.coefficients.dtype))
        if not is_traced(outside) and outside:
            raise ValueError(f"The new knot {x} lies outside the domain {self.domain}.")
        return spline

    @jax.jit
    def _insert(self, knot: Array) -> tuple["Spline", Array]:
        knot = with_rank(knot, len(self.batch_shape))
        domain = domain_of(self.knot_offsets, self.degree).astype(knot.dtype)
        outside = (knot < domain[..., :1]) | (knot > domain[..., 1:]) | jnp.isnan(knot)
        knot_vector, coefficients = self._transformed(calculus.insert_knot, knot)
        coefficients = jnp.where(outside, jnp.nan, coefficients)
        return replace(self, knot_offsets=knot_vector, coefficients=coefficients), outside.any()

    def pieces(self) -> Pieces:
        """The breakpoints, and each span's polynomial about its left end."""
        breaks = domain_breaks(self.knot_offsets, self.degree)
        return Pieces(self._restore(breaks), self._power_coefficients())

    @jax.jit
    def _power_coefficients(self) -> Array:
        degree = self.degree

        def kernel(knot_vector: Array, coefficients: Array) -> Array:
            knot_vector, coefficients, missing = without_nan(knot_vector, coefficients)
            powers, left, width = span_polynomials(knot_vector, coefficients, degree, about=0)
            scaled = [divide_or_zero(p * (width > 0), width**k) for k, p in enumerate(powers)]
            # The table is expanded about a fixed point, so shift it along with the knot.
            moved = domain_breaks(knot_vector, degree)[:, :-1] - left
            shifted = [
                sum(math.comb(j, k) * scaled[j] * moved ** (j - k) for j in range(k, degree + 1))
                for k in range(degree + 1)
            ]
            return jnp.where(missing[..., None], jnp.nan, jnp.stack(shifted, axis=-1))

        rank, dtype = len(self.batch_shape), self.coefficients.dtype
        return map_series(kernel, self.knot_offsets, self.coefficients, rank=rank, dtype=dtype)

    def to_scipy(self) -> "BSpline":
        """A `scipy.interpolate.BSpline` that is the same curve on the domain.

        The series must share their knots, and follow the points' axis in SciPy's results.
        SciPy has no linear or constant tails, so those become NaN. Dates become seconds.
        """
        from scipy.interpolate import BSpline

        knot_vector = Axis(self.axis.origin).restore(self.knot_offsets)
        rows = knot_vector.reshape(-1, knot_vector.shape[-1])
        if not (rows == rows[0]).all():
            raise ValueError(
                "SciPy needs one knot vector for all series. Pick one: spline[i].to_scipy()."
            )
        coefficients = np.moveaxis(np.array(self.coefficients, np.float64), -1, 0)
        mode = {"polynomial": True, "periodic": "periodic"}.get(self.extrapolate, False)
        knot_vector, coefficients = _without_empty_ends(rows[0], coefficients, self.degree)
        return BSpline(knot_vector, coefficients, self.degree, extrapolate=mode)

    @classmethod
    def from_scipy(cls, spline: "BSpline | tuple[ArrayInput, ArrayInput, int]") -> "Spline":
        """Convert a `scipy.interpolate.BSpline`, or a `(t, c, k)` tuple from FITPACK."""
        tck: Any = getattr(spline, "tck", spline)
        knot_vector, coefficients, degree = tck
        # splprep lists one array per coordinate, where BSpline puts such axes last.
        listed = isinstance(coefficients, list)
        coefficients = np.asarray(coefficients) if listed else np.moveaxis(coefficients, 0, -1)
        mode = getattr(spline, "extrapolate", True)
        return cls(
            knot_vector,
            coefficients[..., : len(knot_vector) - degree - 1],
            degree,
            extrapolate="periodic" if mode == "periodic" else "polynomial" if mode else "nan",
        )

    def __getitem__(self, index: Any) -> "Spline":
        return select_series(self, self.batch_shape, index)

    def __repr__(self) -> str:
        return (
            f"Spline(degree={self.degree}, extrapolate={self.extrapolate!r}, "
            f"coefficients of shape {getattr(self.coefficients, 'shape', None)})"
        )

    def _restore(self, offsets: AnyArray) -> AnyArray:
        axis, offsets = without_shared_axes((self.axis, offsets), self.batch_shape)
        return axis.restore(offsets)


def spline_on_axis(
    axis: Axis, knot_vector: Array, coefficients: Array, degree: int, tails: Tails
) -> Spline:
    """Build a spline, unchecked, from offsets on `axis` and coefficients of the same rank."""
    return assemble(
        Spline,
        coefficients=coefficients,
        knot_offsets=knot_vector,
        axis=axis,
        degree=degree,
        tails=tails,
    )


def _without_empty_ends(
    knot_vector: np.ndarray, coefficients: np.ndarray, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """Drop empty spans at the ends of the domain, on which SciPy would evaluate to zero."""
    breaks = knot_vector[degree : len(knot_vector) - degree]
    first, last = (int((breaks == end).sum()) - 1 for end in (breaks[0], breaks[-1]))
    end = -last or None
    return knot_vector[first:end], coefficients[first:end]


def _check_lengths(knot_vector: AnyArray, coefficients: AnyArray, degree: int) -> None:
    count = coefficients.shape[-1] if coefficients.ndim else 0
    if count <= degree:
        raise ValueError(
            f"A spline of degree {degree} needs at least {degree + 1} coefficients on the "
            f"last axis, but they have shape {coefficients.shape}."
        )
    if knot_vector.shape[-1:] != (count + degree + 1,):
        raise ValueError(
            f"{count} coefficients of degree {degree} need a knot_vector of length "
            f"{count + degree + 1}, but it has shape {knot_vector.shape}. It includes the "
            f"padding: usually each end of the domain, {degree + 1} times."
        )


def _check_order(knot_vector: np.ndarray, degree: int) -> None:
    # A row of NaN is how a batch marks a failed series.
    rows = knot_vector[~np.isnan(knot_vector).all(axis=-1)]
    if not np.isfinite(rows).all() or (np.diff(rows) < 0).any():
        raise ValueError("knot_vector must be finite and in ascending order.")
    if (np.diff(domain_of(rows, degree)) <= 0).any():
        raise ValueError(
            f"The domain is empty: knot_vector[{degree}] must be below knot_vector[{-degree - 1}]."
        )
