"""A spline, or a batch of them, as a small immutable value.

The representation, and the rules for derivatives and integrals, are those of de Boor (1978), A
Practical Guide to Splines.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.residue import Split, split_on_host
from jaxsplines._backend.settings import own_settings
from jaxsplines._bspline.evaluation import domain_of, in_float64
from jaxsplines._bspline.recursion import domain_breaks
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
from jaxsplines._data.pytrees import assemble, pytree, replace, select_series, without_shared_axes
from jaxsplines._splines import operations, scipy_forms
from jaxsplines._splines.knots import check_lengths, check_order, stored_offsets
from jaxsplines._splines.query import as_query, measure
from jaxsplines._splines.training import refuse_whole_gradient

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


@own_settings
@pytree
class Spline(operations.SplineFields):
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
        check_lengths(positions, values, degree)
        batch = batch_shape(knot_vector=positions, coefficients=values)
        positions = with_rank(positions, len(batch))
        axis = Axis.near(positions)
        offsets = stored_offsets(axis, positions)
        if not is_traced(offsets):
            check_order(offsets, degree)
        coefficients, residue = _stored(values, batch)
        vars(self).update(
            coefficients=coefficients,
            residue=residue,
            knot_offsets=offsets,
            axis=axis.with_rank(len(batch)),
            degree=degree,
            tails=tails,
        )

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

    def with_coefficients(self, coefficients: ArrayInput) -> "Spline":
        """The spline with other `(..., n)` coefficients. This is how an optimiser trains one."""
        values = as_array(coefficients, "coefficients")
        check_lengths(self.knot_offsets, values, self.degree)
        frame = without_shared_axes((self.knot_offsets, self.axis), self.batch_shape)
        batch = batch_shape(knot_vector=frame[0], origin=frame[1].origin, coefficients=values)
        knots, axis = jax.tree.map(lambda leaf: with_rank(leaf, len(batch)), frame)
        values, residue = _stored(values, batch)
        if residue is None and self.residue is not None:
            residue = jnp.zeros_like(values)  # A loop's carry must keep its structure.
        return replace(self, coefficients=values, residue=residue, knot_offsets=knots, axis=axis)

    def __call__(self, x: ArrayInput, derivative: int = 0) -> Array:
        """The value or a derivative at `(m,)` or `(..., m)` points, as `(..., m)`.

        At a knot this is the limit from the right, except at the end of the domain. At an infinite
        x it is the limit too, or NaN if the spline is periodic.
        """
        points, dtype, scalar = as_query(x, self.batch_shape, self.coefficients)
        periodic = self.tails == TAILS["periodic"]
        period = domain_of(self.knot_offsets, self.degree) if periodic else None
        offsets = measure(points, self.axis, dtype, period)
        return self.at_offsets(offsets, whole_number(derivative, "derivative"), scalar)

    def at_offsets(self, offsets: AnyArray, derivative: int = 0, scalar: bool = False) -> Array:
        """Evaluate at `(..., m)` offsets on `axis`. With `scalar`, the last axis is dropped."""
        return operations.values_at(self, offsets, derivative, scalar)

    def derivative(self, n: int = 1) -> "Spline":
        """The n-th derivative, exact on the whole line. Jumps are ignored."""
        return self._calculus(-whole_number(n, "n"))

    def antiderivative(self, n: int = 1) -> "Spline":
        """The n-fold integral from the left end of the domain, exact on the whole line."""
        return self._calculus(whole_number(n, "n"))

    def _calculus(self, times: int) -> "Spline":
        """Integrate `times` times, or differentiate if that is negative."""
        result = operations.derived(self, times)
        if not isinstance(self.knot_offsets, np.ndarray):
            return result
        # Knots on the host keep their digits, which a period needs after many repeats.
        added, length = result.degree - self.degree, self.knot_offsets.shape[-1]
        index = np.arange(-added, length + added).clip(0, length - 1)
        return replace(result, knot_offsets=self.knot_offsets[..., index])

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
        return operations.integrals(self, positions, lower_scalar and upper_scalar)

    def _is_on_host(self, points: AnyArray) -> bool:
        return isinstance(points, np.ndarray) and not is_traced(self.axis.origin)

    def roots(self) -> AnyArray:
        """The distinct zeros in the domain, ascending, in the caller's units.

        Returns:
            `(..., spans * degree)`, padded with NaN (NaT for dates). A jump across zero is
            no root, and neither is a span on which the spline is zero throughout.
        """
        return self.axis.restore(operations.root_offsets(self))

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
        spline, outside = operations.with_knot(
            self, measure(knot, self.axis, self.coefficients.dtype)
        )
        if not is_traced(outside) and outside:
            raise ValueError(f"The new knot {x} lies outside the domain {self.domain}.")
        return spline

    def pieces(self) -> Pieces:
        """The breakpoints, and each span's polynomial about its left end."""
        breaks = domain_breaks(self.knot_offsets, self.degree)
        return Pieces(self._restore(breaks), operations.span_powers(self))

    def to_scipy(self) -> "BSpline":
        """A `scipy.interpolate.BSpline` that is the same curve on the domain.

        The series must share their knots, and follow the points' axis in SciPy's results.
        SciPy has no linear or constant tails, so those become NaN. Dates become seconds.
        """
        knot_vector = Axis(self.axis.origin).restore(self.knot_offsets)
        coefficients = np.array(jax.tree.leaves(operations.parts_of(self)), np.float64).sum(axis=0)
        form = scipy_forms.BSplineForm(knot_vector, coefficients, self.degree, self.tails)
        return scipy_forms.to_scipy(form, np.asarray(self.knot_offsets))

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

    def __post_unflatten__(self) -> None:
        refuse_whole_gradient(self.axis, "Spline")

    def _restore(self, offsets: AnyArray) -> AnyArray:
        axis, offsets = without_shared_axes((self.axis, offsets), self.batch_shape)
        return axis.restore(offsets)


def _stored(coefficients: AnyArray, batch: tuple[int, ...]) -> Split:
    return jax.tree.map(
        lambda part: jnp.broadcast_to(jnp.array(part), (*batch, part.shape[-1])),
        split_on_host(coefficients, float_dtype(coefficients)),
    )


@jax.jit
def raised(spline: Spline, level: Axis) -> Spline:
    """Add each series' level to a spline. Its residue keeps the digits that this would cost."""

    def add_level(knots: Array, coefficients: Array, origin: Array) -> tuple[Array, Array]:
        return knots, Axis(origin).absolute(coefficients)

    arrays = spline.knot_offsets, *operations.parts_of(spline), level.origin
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
