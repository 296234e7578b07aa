"""Convert and check the `knots` and `domain` arguments of a basis, and a spline's knot vector."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxsplines._bspline.evaluation import domain_of
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    array_module,
    as_array,
    as_interval,
    batch_shape,
    float_dtype,
    is_traced,
    whole_number,
    with_rank,
)
from jaxsplines._data.axis import Axis
from jaxsplines._data.times import all_zoned

# As a share of the period. It covers knots that were typed or computed in float32.
_SAME_PHASE = 1e-6


def convert_positions(
    knots: ArrayInput,
    domain: ArrayInput | None,
    settled: Callable[[AnyArray, AnyArray, Axis], AnyArray],
) -> tuple[int, AnyArray, AnyArray, Axis | None]:
    """Return the count of knots, the knots and the domain as offsets, and their axis.

    Each of the last three is None if the arguments do not determine it. Concrete offsets
    stay NumPy float64, so a basis serves either precision. If both knots and a domain are
    given, `settled` makes the final knots from them.
    """
    given, ends = _as_knots(knots), as_domain(domain)
    count = given if isinstance(given, int) else given.shape[-1]
    positions = None if isinstance(given, int) or count == 0 else given
    rank = len(batch_shape(knots=positions, domain=ends))
    concrete = [a for a in (ends, positions) if isinstance(a, np.ndarray)]
    if len({a.dtype.kind == "M" for a in concrete}) > 1:
        raise TypeError("Give knots and domain both as dates, or both as numbers.")
    all_zoned(concrete, "A basis, in its knots and domain,")
    if not concrete and ends is None:
        if positions is not None:
            positions = jnp.sort(positions.astype(float_dtype(positions)))
        return count, positions, None, None

    axis = (Axis.near(concrete[0]) if concrete else Axis.zero()).with_rank(rank)
    positions, ends = (None if a is None else stored_offsets(axis, a) for a in (positions, ends))
    if isinstance(ends, np.ndarray):
        check_domain(ends, domain)
    if isinstance(positions, np.ndarray):
        if not np.isfinite(positions).all():
            raise ValueError("knots must be finite, but some are NaN or infinite.")
        positions = np.sort(positions)
    elif positions is not None:
        positions = jnp.sort(positions)
    if positions is not None and ends is not None:
        positions = settled(positions, ends, axis)
    return count if positions is None else positions.shape[-1], positions, ends, axis


def checked_knots(knots: np.ndarray, domain: np.ndarray, axis: Axis) -> np.ndarray:
    """Drop the sorted knots that lie on an end of one domain, and raise if any lies outside it."""
    # Knots typed as the ends of x must not fall outside by the rounding of either.
    slack = np.finfo(domain.dtype).eps * np.abs(domain + axis.origin[..., :1]).max()
    lower, upper = domain.ravel()
    slack = min(slack, 1e-5 * (upper - lower))
    outside = (knots < lower - slack) | (knots > upper + slack)
    if outside.any():
        start, end = axis.restore(domain).reshape(-1, 2)[0]
        raise ValueError(
            f"The knot {axis.restore(knots)[outside][0]} lies outside the domain "
            f"[{start}, {end}]. Drop that knot, or pass a wider `domain`."
        )
    on_ends = (knots <= lower + slack) | (knots >= upper - slack)
    return knots[..., ~on_ends.all(axis=tuple(range(knots.ndim - 1)))]


def knots_in_period(knots: AnyArray, domain: AnyArray) -> AnyArray:
    """Wrap sorted knots into a period, where those that add nothing are parked on its right end.

    The ends of the period are a knot already, and a phase that several periods give counts in
    one of them. Concrete knots lose the places that are parked in every series.
    """
    module = array_module(knots, domain)
    lower, upper = domain[..., :1], domain[..., 1:]
    period = upper - lower
    dtype = float_dtype(knots, domain) if module is jnp else np.float64
    slack = _SAME_PHASE * period + 2 * np.finfo(dtype).eps * abs(knots)
    turns = module.floor((knots - lower + slack) / period)
    phases = knots - turns * period
    order = module.argsort(phases, axis=-1, stable=True)
    phases, turns, slack = (module.take_along_axis(a, order, -1) for a in (phases, turns, slack))
    index = with_rank(np.arange(phases.shape[-1], dtype=np.int32), phases.ndim - 1)
    gaps = module.diff(phases, prepend=phases[..., :1])
    is_new = gaps > slack + module.roll(slack, 1, axis=-1)
    first = module.maximum.accumulate(module.where(is_new, index, 0), axis=phases.ndim - 1)
    spare = (phases <= lower + slack) | (turns != module.take_along_axis(turns, first, -1))
    phases = module.sort(module.where(spare & ~module.isnan(phases), upper, phases), axis=-1)
    return phases if module is jnp else phases[..., : (~spare).sum(axis=-1).max(initial=0)]


def check_domain(ends: np.ndarray, given: ArrayInput | None) -> None:
    """Raise unless the `(..., 2)` ends, converted from the `given` domain, enclose an interval."""
    if not (np.isfinite(ends).all() and (np.diff(ends) > 0).all()):
        raise ValueError(f"domain must be finite, with lower < upper; got {given}.")


def stored_offsets(axis: Axis, positions: AnyArray) -> AnyArray:
    """Measure positions for a basis or spline to keep: as a NumPy float64 copy, unless traced."""
    if is_traced(positions):
        return axis.offsets(positions, float_dtype(positions))
    return axis.offsets(np.asanyarray(positions), np.float64).copy()


def _concrete_on_host(array: AnyArray) -> AnyArray:
    return array if is_traced(array) else np.asanyarray(array)


def _as_knots(knots: ArrayInput) -> int | AnyArray:
    array = as_array(knots, "knots", dates=True)
    if array.ndim:
        return _concrete_on_host(array)
    if array.dtype.kind not in "iu":
        raise TypeError(
            f"knots is a count or a list of positions, but got the scalar {knots}. "
            "For one knot at that position, put it in a list."
        )
    return whole_number(array, "The count of knots")


def as_domain(domain: ArrayInput | None) -> AnyArray | None:
    """Convert `(lower, upper)` or an array to a `(..., 2)` array, on the host unless traced."""
    if domain is None:
        return None
    if isinstance(domain, tuple) and len(domain) == 2:
        ends = [_concrete_on_host(end) for end in as_interval(*domain, "domain")]
        module = array_module(*ends)
        return module.stack(module.broadcast_arrays(*ends), axis=-1)
    array = as_array(domain, "domain", dates=True)
    if array.shape[-1:] != (2,):
        raise ValueError(
            f"domain must be (lower, upper) or an array of shape (..., 2); got shape {array.shape}."
        )
    return _concrete_on_host(array)


def check_lengths(knot_vector: AnyArray, coefficients: AnyArray, degree: int) -> None:
    """Raise unless a spline of this degree can have both."""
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


def check_order(knot_vector: np.ndarray, degree: int) -> None:
    """Raise unless each knot vector ascends and has a domain."""
    # A row of NaN is how a batch marks a failed series.
    rows = knot_vector[~np.isnan(knot_vector).all(axis=-1)]
    if not np.isfinite(rows).all() or (np.diff(rows) < 0).any():
        raise ValueError("knot_vector must be finite and in ascending order.")
    if (np.diff(domain_of(rows, degree)) <= 0).any():
        raise ValueError(
            f"The domain is empty: knot_vector[{degree}] must be below knot_vector[{-degree - 1}]."
        )
