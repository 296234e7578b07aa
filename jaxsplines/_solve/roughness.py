"""The kinds of roughness that a smoother can penalise, each as a `Penalty` on a spline space.

    derivative   the integral of the squared m-th derivative (O'Sullivan 1986)
    difference   the squared m-th differences of the coefficients (Eilers and Marx 1996)
    ridge        the squared coefficients, but for their level (Ruppert, Wand and Carroll 2003)

References:
    O'Sullivan (1986), A statistical perspective on ill-posed inverse problems.
    Eilers and Marx (1996), Flexible smoothing with B-splines and penalties.
    Ruppert, Wand and Carroll (2003), Semiparametric Regression.
"""

import dataclasses
import math
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, pad_axis, safe_sqrt
from jaxsplines._bspline.powers import power_coefficients
from jaxsplines._bspline.recursion import cox_de_boor
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import one_of, whole_number
from jaxsplines._solve.penalty import Penalty
from jaxsplines._solve.ragged_penalty import wrapped_penalty
from jaxsplines._solve.ragged_periodic import RaggedPeriodicSpace

PenaltyKind = Literal["derivative", "difference", "ridge"]


class Knots(NamedTuple):
    """The positions that, with a `Space`, determine a design and its penalties."""

    breaks: Array
    """`(..., spans + 1)`: the ends of the domain, and the knots between them."""
    origin: Array | None = None
    """`(..., 3)`: the parts of x's origin, only if the coefficients are those of powers of x."""


@dataclasses.dataclass(frozen=True)
class Roughness:
    """A kind of penalty and its order."""

    kind: PenaltyKind
    order: int

    @classmethod
    def checked(cls, space: Space, kind: PenaltyKind, order: int) -> "Roughness":
        """The caller's choice, or an error if it makes no sense on `space`."""
        kind, order = one_of(kind, "penalty", get_args(PenaltyKind)), whole_number(order, "order")
        if kind == "ridge":
            return cls(kind, 0)
        if order > space.degree:
            if kind == "derivative" or space.ends == "natural" or space.multiplicity > 1:
                remedy = ', or penalty="difference"' if kind == "derivative" else ""
                raise ValueError(
                    f"A {kind} penalty of order {order} is zero on pieces of degree "
                    f"{space.degree}. Use order={space.degree} or less, a higher degree{remedy}."
                )
            if order >= space.size:
                raise ValueError(
                    f"Differences of order {order} need more than {order} coefficients, but "
                    f"the basis has {space.size}. Use a lower order or more knots."
                )
        return cls(kind, order)

    @property
    def shrinks_level(self) -> bool:
        """Whether even a constant is penalised."""
        return self.kind != "ridge" and self.order == 0

    def on(self, space: Space, knots: Knots) -> Penalty:
        """In a kernel: the penalty of a tile."""
        if isinstance(space, RaggedPeriodicSpace):
            return wrapped_penalty(
                lambda line, breaks: self.on(line, Knots(breaks)),
                self.order,
                self.kind == "difference",
                space,
                knots.breaks,
            )
        if self.kind == "derivative":
            return _derivative_penalty(space, knots.breaks, self.order)
        if self.kind == "difference":
            return _difference_penalty(space, knots.breaks, self.order)
        if knots.origin is None:
            return _ridge_penalty(space, knots.breaks)
        return _power_ridge_penalty(space, knots.breaks, knots.origin)


def _derivative_penalty(space: Space, breaks: Array, order: int) -> Penalty:
    """The integral over the domain of the squared derivative, span by span."""
    length, unit = _on_unit_domain(breaks)
    window, coefficients = _derivative_coefficients(space, unit, order)
    degree = space.degree - order
    nodes, weights = (a[:, None, None] for a in np.polynomial.legendre.leggauss(degree + 1))
    left, half = unit.T[None, :-1], jnp.diff(unit).T[None] / 2
    x = left + half * (1 + nodes)
    values = cox_de_boor(window[:, None], jnp.broadcast_to(x, (degree, *x.shape)))[0]
    rows = _combine(values * safe_sqrt(half * weights)[None], coefficients)
    log_unit = (2 * order - 1) * jnp.log(length)
    return _polynomial_penalty(space, unit, order, rows, space.columns, log_unit, 0)


def _difference_penalty(space: Space, breaks: Array, order: int) -> Penalty:
    """The squared B-spline coefficients of a derivative, with the mean span as x's unit.

    On evenly spaced knots that continue beyond the domain, those are plain differences.
    """
    length, unit = _on_unit_domain(breaks)
    if order > space.degree:
        rows, columns = _high_differences(space, unit, order)
    else:
        rows, columns = _coefficient_rows(space, unit, order, unclamp=True), space.columns
    rows *= float(space.spans) ** -order
    log_scale = (1 - 2 * order) * math.log(space.spans)
    return _polynomial_penalty(space, unit, order, rows, columns, 0 * length, log_scale)


def _ridge_penalty(space: Space, breaks: Array) -> Penalty:
    """The squared distance of the B-spline coefficients from their mean."""
    length, unit = _on_unit_domain(breaks)
    rows = _coefficient_rows(space, unit, 0, unclamp=False)
    free, zeros = ~space.idle(breaks), 0 * length
    constant = free[None].astype(unit.dtype)
    return Penalty(rows, space.columns, constant, free, zeros, zeros, zeros, centred=True)


def _power_ridge_penalty(space: Space, breaks: Array, origin: Array) -> Penalty:
    """The squared coefficients of the truncated power basis, but for the intercept."""
    units = jnp.broadcast_to(jnp.eye(space.size)[:, None], (space.size, len(breaks), space.size))
    convert = jax.vmap(lambda unit: power_coefficients(space, breaks, origin, unit))
    to_powers = convert(units).transpose(2, 0, 1)
    reach = min(space.size, 2 * space.degree + 2)
    index = np.arange(space.size)[:, None]
    columns = np.clip(index - space.degree - 1, 0, space.size - reach) + np.arange(reach)
    rows = jnp.where(index[None] > 0, to_powers[index.T, columns.T], 0)[None]
    extent = jnp.abs(breaks + origin.sum(axis=1, keepdims=True)).max(axis=1) + (
        breaks[:, -1] - breaks[:, 0]
    )
    softest = -2 * jnp.maximum(jnp.log(extent), space.degree * jnp.log(extent))
    null, zeros = ~space.idle(breaks)[None], 0 * extent
    free = _free_unknowns(space, breaks, 1)
    return Penalty(rows, columns, null.astype(rows.dtype), free, zeros, zeros, softest)


def _on_unit_domain(breaks: Array) -> tuple[Array, Array]:
    length = breaks[:, -1] - breaks[:, 0]
    return length, (breaks - breaks[:, :1]) / length[:, None]


def _combine(weights: Array, rows: Array) -> Array:
    """Mix `(j, k, spans, series)` rows by `(j, i, spans, series)` weights."""
    return add_rows(weights[:, :, None] * rows[:, None])


def _derivative_coefficients(space: Space, breaks: Array, order: int) -> tuple[Array, Array]:
    """A derivative's knot windows, and its coefficients on each span in terms of the unknowns."""
    window, count = space.windows(breaks), space.degree + 1
    identity = jnp.broadcast_to(
        np.eye(count)[..., None, None], (count, count, space.spans, len(breaks))
    )
    coefficients = space.with_end_conditions(identity, breaks)
    for degree in range(space.degree, space.degree - order, -1):
        rate = divide_or_zero(degree, window[degree:] - window[:degree])
        coefficients, window = jnp.diff(coefficients, axis=0) * rate[:, None], window[1:-1]
    return window, coefficients


def _coefficient_rows(space: Space, breaks: Array, order: int, *, unclamp: bool) -> Array:
    """Each B-spline coefficient of a derivative, as a row of one span on which it acts."""
    window, rows = _derivative_coefficients(space, breaks, order)
    degree, knots = space.degree - order, space.knot_vector(breaks).T
    span, local = np.arange(space.spans)[None], np.arange(degree + 1)[:, None]
    index = space.multiplicity * span + local
    owner = np.clip((index - degree // 2) // space.multiplicity, 0, space.spans - 1)
    owned = (local == 0) | (span < 0) if space.ends == "periodic" else owner == span
    if unclamp and degree > 1 and space.ends != "periodic":
        # A coefficient is the blossom of any of its pieces at the knots inside its support.
        widths = jnp.diff(breaks).T
        beyond = np.arange(len(knots))[:, None]
        extended = knots + widths[:1] * np.minimum(beyond - space.degree, 0)
        extended += widths[-1:] * np.maximum(beyond - space.bspline_count, 0)
        inner = order + 1 + np.arange(degree)[:, None, None] + index[None]
        weights = cox_de_boor(window[:, None], extended[inner])[0]
        moved = (extended != knots)[inner].any(axis=0) & (widths > 0)[None]
        rows = jnp.where(moved[:, None], _combine(weights, rows), rows)
    supported = knots[index + space.degree + 1] > knots[index + order]
    return jnp.where((owned[..., None] & supported)[:, None], rows, 0)


def _spacings(space: Space, breaks: Array, order: int) -> list[Array]:
    """What the coefficients' differences are divided by, at each order up to `order`.

    Beyond the degree there is no derivative, and the last spacings are averaged instead.
    """
    knots, degree = space.knot_vector(breaks).T, space.degree
    spacings = [
        (knots[degree + 1 : len(knots) - k] - knots[k : -degree - 1]) / (degree + 1 - k)
        for k in range(min(order, degree) + 1)
    ]
    for _ in range(degree, order):
        left, right = _neighbours(space, spacings[-1], axis=0)
        spacings.append(jnp.where((left > 0) & (right > 0), (left + right) / 2, 0))
    return spacings


def _neighbours(space: Space, values: Array, axis: int) -> tuple[Array, Array]:
    """Each entry that has a successor, and that successor. In a cycle, all have one."""
    if space.ends == "periodic":
        cycle = lax.slice_in_dim(values, 0, space.size, axis=axis)
        return cycle, jnp.roll(cycle, -1, axis)
    return pad_axis(values, 0, -1, axis), pad_axis(values, -1, 0, axis)


def _high_differences(space: Space, breaks: Array, order: int) -> tuple[Array, np.ndarray]:
    """Rows and columns of the divided differences of an order above the degree."""
    rows = jnp.ones((1, space.size, len(breaks)))
    for spacing in _spacings(space, breaks, order)[1:]:
        left, right = _neighbours(space, rows, axis=1)
        differences = pad_axis(right, 1, 0) - pad_axis(left, 0, 1)
        rows = divide_or_zero(differences, spacing[None, : left.shape[1]])
    columns = (np.arange(rows.shape[1])[:, None] + np.arange(order + 1)) % space.size
    return rows[None], space.unknown_of[columns]


def _polynomial_penalty(
    space: Space,
    breaks: Array,
    order: int,
    rows: Array,
    columns: np.ndarray,
    log_unit: Array,
    log_scale: float,
) -> Penalty:
    """Complete a penalty that is zero on the space's polynomials of degree below `order`."""
    nullity = min(order, {"free": order, "natural": 2, "periodic": 1}[space.ends])
    spacings, idle = _spacings(space, breaks, order), space.idle(breaks)
    null = jnp.ones((min(nullity, 1), space.bspline_count - max(nullity - 1, 0), len(breaks)))
    for level in range(nullity - 1, 0, -1):
        sums = jnp.cumsum(pad_axis(null * spacings[level][None], 1, 0, axis=1), axis=1)
        centred = sums - lax.stop_gradient(sums.mean(axis=1, keepdims=True))
        null = jnp.concatenate([jnp.ones_like(sums[:1]), centred])
    null = jnp.where(idle[None], 0, space.unknowns(null.swapaxes(0, 1)).swapaxes(0, 1))

    if space.ends == "periodic":
        hidden = (spacings[order][: space.size] == 0).sum(axis=0) - nullity
    else:
        hidden = (spacings[order] == 0).sum(axis=0) - idle.sum(axis=0)
    hidden = jnp.maximum(hidden, 0).astype(rows.dtype)
    softest = jnp.full_like(log_unit, 2 * order * math.log(math.pi) + log_scale)
    free = _free_unknowns(space, breaks, nullity)
    return Penalty(rows, columns, null, free, hidden, log_unit, softest)


def _free_unknowns(space: Space, breaks: Array, pins: int) -> Array:
    """All but `pins` evenly spread unknowns, whose values the null space takes over."""
    free = ~space.idle(breaks)
    position, count = jnp.cumsum(free, axis=0) - 1, free.sum(axis=0, keepdims=True)
    for pin in range(pins):
        free &= position != pin * (count - 1) // max(pins - 1, 1)
    return free
