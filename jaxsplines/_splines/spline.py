"""A spline, or a batch of them, as a small immutable value.

The representation, and the rules for derivatives and integrals, are those of de Boor (1978), A
Practical Guide to Splines.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._backend.residue import Split, joined, split_on_host
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._bspline import calculus
from jaxsplines._bspline.evaluation import (
    domain_of,
    evaluate,
    in_float64,
    span_polynomials,
    without_nan,
)
from jaxsplines._bspline.recursion import differentiate, domain_breaks
from jaxsplines._bspline.roots import find_roots
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    BatchIndex,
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
from jaxsplines._splines import scipy_forms
from jaxsplines._splines.knots import stored_offsets
from jaxsplines._splines.query import as_query, measure

if TYPE_CHECKING:
    from scipy.interpolate import BPoly, BSpline, PPoly, UnivariateSpline

    ScipySpline: TypeAlias = (
        BSpline | PPoly | BPoly | UnivariateSpline | tuple[ArrayInput, ArrayInput, int]
    )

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
    residue: Array | None
    """What float32 lost of the coefficients. Derivatives need it beside a large level or between
    close knots."""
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
        coefficients, residue = jax.tree.map(
            lambda part: jnp.broadcast_to(jnp.array(part), (*batch, part.shape[-1])),
            split_on_host(values, float_dtype(values)),
        )
        vars(self).update(
            coefficients=coefficients,
            residue=residue,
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
        arrays = jax.tree.map(
            lambda array: with_rank(array.astype(offsets.dtype), rank),
            (self.knot_offsets, self.coefficients, self.residue, offsets),
        )
        values = with_inferred_sharding(
            lambda t, c, r, x: evaluate(t, c, self.degree, self.tails, x, derivative, r), *arrays
        )
        return values[..., 0] if scalar else values

    def derivative(self, n: int = 1) -> "Spline":
        """The n-th derivative, exact on the whole line. Jumps are ignored."""
        return self._calculus(-whole_number(n, "n"))

    def antiderivative(self, n: int = 1) -> "Spline":
        """The n-fold integral from the left end of the domain, exact on the whole line."""
        return self._calculus(whole_number(n, "n"))

    def _calculus(self, times: int) -> "Spline":
        """Integrate `times` times, or differentiate if that is negative."""
        result = self._derived(times)
        if not isinstance(self.knot_offsets, np.ndarray):
            return result
        # Knots on the host keep their digits, which a period needs after many repeats.
        added, length = result.degree - self.degree, self.knot_offsets.shape[-1]
        index = np.arange(-added, length + added).clip(0, length - 1)
        return replace(result, knot_offsets=self.knot_offsets[..., index])

    @functools.partial(jax.jit, static_argnums=1)
    def _derived(self, times: int) -> "Spline":
        operation = calculus.antidifferentiate if times > 0 else differentiate
        result = self._transformed(functools.partial(operation, times=abs(times)))
        degree, tails = max(self.degree + times, 0), self.tails.integrated(times)
        return replace(result, degree=degree, tails=tails)

    def _transformed(self, operation: Callable[..., tuple[Array, Array]], *args: Array) -> "Spline":
        """Apply an operation of `calculus`. Failed series stay NaN, but keep gradients finite."""
        given = self.knot_offsets.astype(self.coefficients.dtype)
        knot_vector, coefficients, missing = without_nan(given, self.coefficients)
        residue = None if self.residue is None else jnp.where(missing, 0, self.residue)
        operation = functools.partial(operation, degree=self.degree)
        knot_vector, coefficients, residue = in_float64(
            operation, knot_vector, coefficients, residue, *args
        )
        return replace(
            self,
            knot_offsets=jnp.where(
                jnp.isnan(given).any(axis=-1, keepdims=True), jnp.nan, knot_vector
            ),
            coefficients=jnp.where(missing, jnp.nan, coefficients),
            residue=residue,
        )

    def integrate(self, a: ArrayInput, b: ArrayInput) -> Array:
        """The integral from `a` to `b`, which are scalars or are shaped like points."""
        lower, lower_dtype, lower_scalar = as_query(a, self.batch_shape, self.coefficients, "a")
        upper, upper_dtype, upper_scalar = as_query(b, self.batch_shape, self.coefficients, "b")
        dtype = np.promote_types(lower_dtype, upper_dtype)
        # The limits may be close together for their distance, so they keep all their digits.
        limits = (
            measure(limit, self.axis, np.float64 if self._is_on_host(limit) else dtype)
            for limit in (lower, upper)
        )
        positions = [split_on_host(array, dtype) for array in (self.knot_offsets, *limits)]
        return self._integrate(positions, lower_scalar and upper_scalar)

    def _is_on_host(self, points: AnyArray) -> bool:
        return isinstance(points, np.ndarray) and not is_traced(self.axis.origin)

    @functools.partial(jax.jit, static_argnums=2)
    def _integrate(self, positions: list[Split], scalar: bool) -> Array:
        degree, tails = self.degree, self.tails
        # A Taylor tail of the same degree is the same curve, and has a limit at infinity.
        tails = (Tails("taylor", degree) if tails.kind == "polynomial" else tails).integrated(1)

        def kernel(*parts: Split) -> Array:
            coefficients, knot_vector, a, b = (joined(*part) for part in parts)
            knot_vector, coefficients, missing = without_nan(knot_vector, coefficients)
            integral = calculus.antidifferentiate(knot_vector, coefficients, degree)
            start, end = (evaluate(*integral, degree + 1, tails, x) for x in (a, b))
            return jnp.where(missing, jnp.nan, end - start)

        parts = (self.coefficients, self.residue), *positions
        rank = max(leaf.ndim for leaf in jax.tree.leaves(parts)) - 1
        parts = jax.tree.map(lambda leaf: with_rank(leaf, rank), parts)
        integrals = map_series(kernel, *parts, rank=rank, dtype=positions[0][0].dtype)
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

        def kernel(knot_vector: Array, coefficients: Array, missing: Array) -> Array:
            return find_roots(self.degree, float(jnp.finfo(dtype).eps), knot_vector, coefficients)

        return self._map(kernel, footprint=4 * self.coefficients.shape[-1] * self.degree)

    def _map(self, kernel: Callable[..., Array], footprint: int | None = None) -> Array:
        """Map a kernel of what `without_nan` returns, with all the coefficients' digits."""

        def on_tile(knot_vector: Array, coefficients: Split) -> Array:
            return kernel(*without_nan(knot_vector, joined(*coefficients)))

        arrays = self.knot_offsets, (self.coefficients, self.residue)
        rank, dtype = len(self.batch_shape), self.coefficients.dtype
        return map_series(on_tile, *arrays, rank=rank, dtype=dtype, footprint=footprint)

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
        result = self._transformed(calculus.insert_knot, knot)
        coefficients = jnp.where(outside, jnp.nan, result.coefficients)
        return replace(result, coefficients=coefficients), outside.any()

    def pieces(self) -> Pieces:
        """The breakpoints, and each span's polynomial about its left end."""
        breaks = domain_breaks(self.knot_offsets, self.degree)
        return Pieces(self._restore(breaks), self._power_coefficients())

    @jax.jit
    def _power_coefficients(self) -> Array:
        degree = self.degree

        def kernel(knot_vector: Array, coefficients: Array, missing: Array) -> Array:
            powers, left, width = span_polynomials(knot_vector, coefficients, degree, about=0)
            scaled = [divide_or_zero(p * (width > 0), width**k) for k, p in enumerate(powers)]
            # The table is expanded about a fixed point, so shift it along with the knot.
            moved = domain_breaks(knot_vector, degree)[:, :-1] - left
            shifted = [
                sum(math.comb(j, k) * scaled[j] * moved ** (j - k) for j in range(k, degree + 1))
                for k in range(degree + 1)
            ]
            return jnp.where(missing[..., None], jnp.nan, jnp.stack(shifted, axis=-1))

        return self._map(kernel)

    def to_scipy(self) -> "BSpline":
        """A `scipy.interpolate.BSpline` that is the same curve on the domain.

        The series must share their knots, and follow the points' axis in SciPy's results.
        SciPy has no linear or constant tails, so those become NaN. Dates become seconds.
        """
        knot_vector = Axis(self.axis.origin).restore(self.knot_offsets)
        rows = knot_vector.reshape(-1, knot_vector.shape[-1])
        if not (rows == rows[0]).all():
            raise ValueError(
                "SciPy needs one knot vector for all series. Pick one: spline[i].to_scipy()."
            )
        parts = jax.tree.leaves((self.coefficients, self.residue))
        coefficients = np.array(parts, np.float64).sum(axis=0)
        offsets = np.asarray(self.knot_offsets).reshape(rows.shape)[0]
        rounding = (
            np.spacing(np.abs(offsets)).astype(np.float64) / 2 * (offsets.dtype == np.float32)
        )
        form = scipy_forms.BSplineForm(rows[0], coefficients, self.degree, self.tails)
        return scipy_forms.to_scipy(form, rounding)

    @classmethod
    def from_scipy(cls, spline: "ScipySpline") -> "Spline":
        """Convert a spline of one variable from `scipy.interpolate`, or FITPACK's `(t, c, k)`.

        The pieces of a `PPoly` or a `BPoly` may jump, so each of its breaks becomes a knot that
        stands `degree + 1` times.
        """
        knot_vector, coefficients, degree, tails = scipy_forms.from_scipy(spline)
        return replace(cls(knot_vector, coefficients, degree), tails=tails)

    def __getitem__(self, index: BatchIndex) -> "Spline":
        return select_series(self, self.batch_shape, index)

    def __repr__(self) -> str:
        return (
            f"Spline(degree={self.degree}, extrapolate={self.extrapolate!r}, "
            f"coefficients of shape {getattr(self.coefficients, 'shape', None)})"
        )

    def _restore(self, offsets: AnyArray) -> AnyArray:
        axis, offsets = without_shared_axes((self.axis, offsets), self.batch_shape)
        return axis.restore(offsets)


@jax.jit
def raised(spline: Spline, level: Axis) -> Spline:
    """Add each series' level to a spline. Its residue keeps the digits that this would cost."""

    def add_level(knots: Array, coefficients: Array, origin: Array) -> tuple[Array, Array]:
        return knots, Axis(origin).absolute(coefficients)

    arrays = spline.knot_offsets, spline.coefficients, spline.residue, level.origin
    _, coefficients, residue = in_float64(add_level, *arrays)
    return replace(spline, coefficients=coefficients, residue=residue)


def with_exact_domain(spline: Spline, domain: AnyArray) -> Spline:
    """Give a spline the ends that its domain had before JAX rounded them, as a period needs."""
    knots = np.asarray(spline.knot_offsets)
    for end in np.split(domain, 2, axis=-1):
        knots = np.where(knots == end.astype(spline.knot_offsets.dtype), end, knots)
    return replace(spline, knot_offsets=knots)


def spline_on_axis(
    axis: Axis,
    knot_vector: Array,
    coefficients: Array,
    degree: int,
    tails: Tails,
    residue: Array | None = None,
) -> Spline:
    """Build a spline, unchecked, from offsets on `axis` and coefficients of the same rank."""
    return assemble(
        Spline,
        coefficients=coefficients,
        residue=residue,
        knot_offsets=knot_vector,
        axis=axis,
        degree=degree,
        tails=tails,
    )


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
