"""Minimise a banded quadratic over a cone, exactly.

A *face* of the cone holds some inequalities as equalities. Banded elimination finds the
minimum on a face in linear time: where it would solve for an unknown in terms of the next
few, it substitutes that unknown's equality instead. The search moves between faces.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, largest_row, pad_axis
from jaxsplines._linalg import banded
from jaxsplines._solve.cones import Cone

_LEAST_RELATIVE_PIVOT = 2.0**-52
# Relative to the largest coordinate: a pull that is rounding, and a move that is no progress.
_LEAST_PULL = 1e-15
_LEAST_PROGRESS = 1e-12
_EXCHANGES = 12
_MOST_STEPS_PER_UNKNOWN = 20


class Quadratic(NamedTuple):
    """`v' (band - discount discount') v / 2 - load' v`, in a cone's coordinates."""

    band: Array
    load: Array
    discount: Array | None


class Face:
    """The minimum of a quadratic where the `(size, series)` mask `bound` holds equalities.

    Attributes:
        coordinates: The minimum.
        room: How far inside its inequality each coordinate would go if it alone were let go.
            That is the slack where it is free, and a negative multiple of the Lagrange
            multiplier where it is bound.
    """

    def __init__(self, quadratic: Quadratic, cone: Cone, bound: Array) -> None:
        self.bound, self.discount = bound, quadratic.discount
        loads = [quadratic.load] if self.discount is None else [quadratic.load, self.discount]
        self.factor, minima = _sweep(quadratic.band, cone.mix, bound, loads)
        self.coordinates, room = minima[0]
        if self.discount is not None:
            self.response, more_room = minima[1]
            remainder = 1 - (self.discount * self.response).sum(axis=0)
            self.remainder = jnp.where(remainder > 0, remainder, 1)
            share = self._share(self.coordinates)
            self.coordinates += share * self.response
            room += share * more_room
        self.room = cone.side * room

    def solve(self, load: Array) -> Array:
        """The minimum for another load."""
        minimum = banded.solve(self.factor, load)
        return minimum if self.discount is None else minimum + self._share(minimum) * self.response

    def trace(self, band: Array) -> Array:
        """Of the product of a band with the inverse of the matrix on the face."""
        trace = banded.trace_of_product(banded.inverse_band(self.factor), band)
        if self.discount is None:
            return trace
        extra = (self.response * banded.multiply(band, self.response)).sum(axis=0)
        return trace + extra / self.remainder

    def _share(self, minimum: Array) -> Array:
        """Sherman and Morrison's correction for the discount."""
        assert self.discount is not None
        return ((self.discount * minimum).sum(axis=0) / self.remainder)[None]


class _Search(NamedTuple):
    steps: Array
    bound: Array
    done: Array
    slack: Array
    """Of a point of the cone that lies on the face. The descent starts from zero slack."""
    best: Array
    """The descent's last minimum on a face that lay in the cone."""


def optimal_face(quadratic: Quadratic, cone: Cone) -> tuple[Array, Array]:
    """Which inequalities bind at the minimum over the cone, and whether the search ended.

    The first steps exchange every inequality that is wrong, which nearly always ends the
    search but may cycle. The later ones are Lawson and Hanson's, which descend within the cone.
    """
    quadratic = lax.stop_gradient(quadratic)
    cone = cone._replace(mix=lax.stop_gradient(cone.mix))
    zeros = jnp.zeros(jnp.broadcast_shapes(quadratic.load.shape, quadratic.band[:, 0].shape))
    limit = _EXCHANGES + _MOST_STEPS_PER_UNKNOWN * len(zeros)

    def step(search: _Search) -> _Search:
        face = Face(quadratic, cone, search.bound)
        search = search._replace(steps=search.steps + 1)
        arguments = search, cone.applies, face.coordinates, face.room
        return lax.cond(search.steps <= _EXCHANGES, _exchange, _descend, *arguments)

    start = _Search(jnp.int32(0), zeros > 0, zeros[0] > 0, zeros, zeros + jnp.inf)
    search = lax.while_loop(lambda search: ~search.done.all() & (search.steps < limit), step, start)
    return search.bound, search.done


def _exchange(search: _Search, applies: Array, minimum: Array, room: Array) -> _Search:
    bound = applies & (room < 0)
    return search._replace(bound=bound, done=(bound == search.bound).all(axis=0))


def _descend(search: _Search, applies: Array, minimum: Array, room: Array) -> _Search:
    """From a minimum inside the cone, release what holds it back. Towards one outside, go as
    far as the cone allows, and bind what blocks the way."""
    scale = largest_row(jnp.abs(minimum))
    target = jnp.where(applies & ~search.bound, room, 0)
    inside = (target >= 0).all(axis=0)
    released = inside[None] & search.bound & (room > _LEAST_PULL * scale[None])
    stalled = largest_row(jnp.abs(minimum - search.best)) <= _LEAST_PROGRESS * scale
    done = search.done | inside & (stalled | ~released.any(axis=0))

    reach = jnp.where(target < 0, divide_or_zero(search.slack, search.slack - target), 1)
    length = -largest_row(-reach)[None]
    blocking = (target < 0) & (reach <= length)
    slack = jnp.maximum(search.slack + length * (target - search.slack), 0)
    return search._replace(
        bound=jnp.where(done[None], search.bound, search.bound & ~released | blocking),
        done=done,
        slack=jnp.where(blocking, 0, slack),
        best=jnp.where(inside[None], minimum, search.best),
    )


def _sweep(
    band: Array, mix: Array, bound: Array, loads: list[Array]
) -> tuple[banded.Factor, list[tuple[Array, Array]]]:
    """Eliminate and substitute back. A bound coordinate gets an infinite pivot.

    The loops carry lists of `(series,)` vectors, which run three times as fast as one block.

    Returns:
        The factor; and for each load, the minimum on the face and how far each coordinate's
        free value lies above its bound.
    """
    width, zero = max(band.shape[1] - 1, mix.shape[1]), jnp.zeros(bound.shape[1])
    diagonals = list(banded.widen(band, width).swapaxes(0, 1))
    mixes = list(pad_axis(mix, 0, width - mix.shape[1], axis=1).swapaxes(0, 1))

    def eliminate(carry: Any, row: Any) -> tuple[Any, Any]:
        # What earlier rows took from the band's next rows, and from each load's.
        (taken, pushed), (entries, mix, bound, loads) = carry, row
        diagonal = lax.stop_gradient(entries[0])
        floor = jnp.where(diagonal > 0, _LEAST_RELATIVE_PIVOT * diagonal, 1)
        pivot, *beside = _added(entries, [-a for a in taken[0]])
        pivot = jnp.where(pivot > floor, pivot, floor)
        inverse = 1 / pivot
        ratios = [entry * inverse for entry in beside]
        factors = [jnp.where(bound, -m, ratio) for m, ratio in zip(mix, ratios, strict=True)]
        excess = [jnp.where(bound, b + pivot * m, 0) for b, m in zip(beside, mix, strict=True)]
        waiting: list[list[Array]] = [*taken[1:], []]
        taken = [
            _added([factors[i] * beside[k] - excess[i] * mix[k] for k in range(i, width)], earlier)
            for i, earlier in enumerate(waiting)
        ]
        loads = [load - earlier[0] for load, earlier in zip(loads, pushed, strict=True)]
        pushed = [
            _added([factor * load for factor in factors], earlier[1:])
            for load, earlier in zip(loads, pushed, strict=True)
        ]
        return (taken, pushed), (pivot, ratios, [load * inverse for load in loads])

    def substitute(later: list[Array], row: Any) -> tuple[list[Array], tuple[Array, Array]]:
        ratios, value, mix, bound = row
        free = value - sum(map(jnp.multiply, ratios, later))
        limit = sum(map(jnp.multiply, mix, later), start=zero)
        value = jnp.where(bound, limit, free)
        return [value, *later[:-1]], (value, free - limit)

    start = [[zero] * (width - i) for i in range(width)], [[zero] * width for _ in loads]
    pivots, ratios, halfway = lax.scan(eliminate, start, (diagonals, mixes, bound, loads))[1]
    multipliers = jnp.where(bound[:, None], -jnp.stack(mixes, axis=1), jnp.stack(ratios, axis=1))
    return banded.Factor(jnp.where(bound, jnp.inf, pivots), multipliers, zero), [
        lax.scan(substitute, [zero] * width, (ratios, values, mixes, bound), reverse=True)[1]
        for values in halfway
    ]


def _added(values: list[Array], fewer: list[Array]) -> list[Array]:
    return [*map(jnp.add, values, fewer), *values[len(fewer) :]]
