"""The arrays of a `Spline`, and the compiled part of its methods. Positions here are offsets."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.residue import Split, has_more_digits, joined, split_on_host
from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._bspline import calculus
from jaxsplines._bspline.evaluation import domain_of, evaluate, in_float64, without_nan
from jaxsplines._bspline.limits import evaluate_to_infinity
from jaxsplines._bspline.recursion import differentiate
from jaxsplines._bspline.roots import find_roots
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.arrays import AnyArray, with_rank
from jaxsplines._data.axis import Axis
from jaxsplines._data.pytrees import pytree, replace, static

S = TypeVar("S", bound="SplineFields")


@pytree
class SplineFields:
    """What a `Spline` holds."""

    coefficients: Array
    residue: Array | None
    """What float32 lost of the coefficients. Derivatives need it beside a large level or between
    close knots."""
    knot_offsets: AnyArray
    axis: Axis
    degree: int = static()
    tails: Tails = static()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes, which index series."""
        return self.coefficients.shape[:-1]


def parts_of(spline: SplineFields) -> Split:
    """The coefficients, and any residue that can be theirs, in case a caller replaced them."""
    if spline.residue is None:
        return spline.coefficients, None
    own = abs(spline.residue) <= np.finfo(np.float32).eps * abs(spline.coefficients)
    return spline.coefficients, jnp.where(own, spline.residue, 0)


def values_at(spline: SplineFields, offsets: AnyArray, derivative: int, scalar: bool) -> Array:
    """A derivative at `(..., m)` points. Points that are known to be finite need no limits."""
    finite = isinstance(offsets, np.ndarray) and not np.isinf(offsets).any()
    limits = spline.tails.kind == "polynomial" and not finite
    knots = spline.knot_offsets
    rounded = limits and has_more_digits(knots, offsets.dtype)
    knot_residue = split_on_host(knots, offsets.dtype)[1] if rounded else None
    return _values_at(spline, knot_residue, offsets, derivative, scalar, limits)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _values_at(
    spline: SplineFields,
    knot_residue: Array | None,
    offsets: Array,
    derivative: int,
    scalar: bool,
    limits: bool,
) -> Array:
    def at(knots: Split, parts: Split, x: Array) -> Array:
        given = knots[0], parts[0], spline.degree, spline.tails, x, derivative, parts[1]
        if not limits:
            return evaluate(*given)
        return evaluate_to_infinity(*given, dtype=spline.coefficients.dtype, knot_residue=knots[1])

    rank = max(offsets.ndim - 1, len(spline.batch_shape))
    arrays = jax.tree.map(
        lambda array: with_rank(array.astype(offsets.dtype), rank),
        ((spline.knot_offsets, knot_residue), parts_of(spline), offsets),
    )
    values = with_inferred_sharding(at, *arrays)
    return values[..., 0] if scalar else values


@functools.partial(jax.jit, static_argnums=1)
def derived(spline: S, times: int) -> S:
    """Integrate `times` times, or differentiate if that is negative."""
    operation = calculus.antidifferentiate if times > 0 else differentiate
    result = _transformed(spline, functools.partial(operation, times=abs(times)))
    degree, tails = max(spline.degree + times, 0), spline.tails.integrated(times)
    return replace(result, degree=degree, tails=tails)


def _transformed(spline: S, operation: Callable[..., tuple[Array, Array]], *args: Array) -> S:
    """Apply an operation of `calculus`. Failed series stay NaN, but keep gradients finite."""
    given = spline.knot_offsets.astype(spline.coefficients.dtype)
    coefficients, residue = parts_of(spline)
    knot_vector, coefficients, missing = without_nan(given, coefficients)
    residue = None if residue is None else jnp.where(missing, 0, residue)
    operation = functools.partial(operation, degree=spline.degree)
    knot_vector, coefficients, residue = in_float64(
        operation, knot_vector, coefficients, residue, *args
    )
    return replace(
        spline,
        knot_offsets=jnp.where(jnp.isnan(given).any(axis=-1, keepdims=True), jnp.nan, knot_vector),
        coefficients=jnp.where(missing, jnp.nan, coefficients),
        residue=residue,
    )


@functools.partial(jax.jit, static_argnums=2)
def integrals(spline: SplineFields, positions: list[Split], scalar: bool) -> Array:
    """Integrate, given the knot vector and the two limits with their residues."""
    dtype = spline.coefficients.dtype

    def kernel(*parts: Split) -> Array:
        coefficients, knot_vector, a, b = (joined(*part) for part in parts)
        return calculus.integrate(
            knot_vector, coefficients, spline.degree, spline.tails, a, b, dtype
        )

    parts = parts_of(spline), *positions
    rank = max(leaf.ndim for leaf in jax.tree.leaves(parts)) - 1
    parts = jax.tree.map(lambda leaf: with_rank(leaf, rank), parts)
    areas = map_series(kernel, *parts, rank=rank, dtype=positions[0][0].dtype)
    return areas[..., 0] if scalar else areas


@jax.jit
def root_offsets(spline: SplineFields) -> Array:
    """The zeros, padded with NaN."""
    dtype = spline.coefficients.dtype
    if spline.degree == 0:
        return spline.coefficients[..., :0]

    def kernel(knot_vector: Array, coefficients: Array, missing: Array) -> Array:
        return find_roots(spline.degree, float(jnp.finfo(dtype).eps), knot_vector, coefficients)

    return _map(spline, kernel, footprint=4 * spline.coefficients.shape[-1] * spline.degree)


def _map(spline: SplineFields, kernel: Callable[..., Array], footprint: int | None = None) -> Array:
    """Map a kernel of what `without_nan` returns, with all the coefficients' digits."""

    def on_tile(knot_vector: Array, coefficients: Split) -> Array:
        return kernel(*without_nan(knot_vector, joined(*coefficients)))

    arrays = spline.knot_offsets, parts_of(spline)
    rank, dtype = len(spline.batch_shape), spline.coefficients.dtype
    return map_series(on_tile, *arrays, rank=rank, dtype=dtype, footprint=footprint)


@jax.jit
def with_knot(spline: S, knot: Array) -> tuple[S, Array]:
    """Insert a `(..., 1)` knot, and say whether any lay outside its domain."""
    knot = with_rank(knot, len(spline.batch_shape))
    domain = domain_of(spline.knot_offsets, spline.degree).astype(knot.dtype)
    outside = (knot < domain[..., :1]) | (knot > domain[..., 1:]) | jnp.isnan(knot)
    result = _transformed(spline, calculus.insert_knot, knot)
    coefficients = jnp.where(outside, jnp.nan, result.coefficients)
    return replace(result, coefficients=coefficients), outside.any()


@jax.jit
def span_powers(spline: SplineFields) -> Array:
    """The coefficients of `Pieces`."""

    def kernel(knot_vector: Array, coefficients: Array, missing: Array) -> Array:
        powers = calculus.powers_by_span(knot_vector, coefficients, spline.degree)
        return jnp.where(missing[..., None], jnp.nan, powers)

    return _map(spline, kernel)
