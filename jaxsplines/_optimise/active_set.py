"""Minimise a banded quadratic over a cone, exactly.

A *face* of the cone holds some inequalities as equalities. Banded elimination finds the
minimum on a face in linear time: where it would solve for an unknown in terms of the next
few, it substitutes that unknown's equality instead. The search moves between faces.

References:
    Lawson and Hanson (1974), Solving Least Squares Problems, for the descent within the cone.
    Judice and Pires (1994), A block principal pivoting algorithm for large-scale strictly monotone
    linear complementarity problems, for exchanging many inequalities at once.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, largest_row, pad_axis
from jaxsplines._data.arrays import PyTree
from jaxsplines._linalg import banded

T = TypeVar("T")

_LEAST_RELATIVE_PIVOT = 2.0**-52
# Relative to the largest coordinate: a pull that is rounding, and a move that is no progress.
_LEAST_PULL = 1e-15
_LEAST_PROGRESS = 1e-12
_EXCHANGES = 12
_MOST_STEPS_PER_UNKNOWN = 20


class BandedQuadratic(NamedTuple):
    """The matrix `band - discount discount'` of a quadratic in v, and the inequalities on v.

    They are `side * (v[j] - mix[j] @ v[j + 1 : j + 1 + k]) >= 0`.
    """

    band: Array
    discount: Array | None
    side: int
    mix: Array
    """`(size, k, series)`."""


class Face(NamedTuple):
    """The inverse of the matrix where the `(size, series)` mask `bound` holds equalities."""

    bound: Array
    factor: banded.Factor
    spread: Array | None
    """`(size, series)`: by Sherman and Morrison's formula, the discount adds its outer product."""

    @classmethod
    def of(cls, problem: BandedQuadratic, bound: Array) -> "Face":
        return _factorise(problem, bound, [])[0]

    def solve(self, load: Array) -> Array:
        """The minimum of `v' matrix v / 2 - load' v` on the face."""
        minimum = banded.solve(self.factor, load)
        if self.spread is None:
            return minimum
        return minimum + (self.spread * load).sum(axis=0, keepdims=True) * self.spread

    def trace(self, band: Array) -> Array:
        """The trace of this inverse times a band."""
        trace = banded.trace_of_product(banded.inverse_band(self.factor), band)
        if self.spread is None:
            return trace
        return trace + (self.spread * banded.multiply(band, self.spread)).sum(axis=0)


def _remainder(discount: Array, response: Array) -> Array:
    """The denominator of Sherman and Morrison's formula."""
    remainder = 1 - (discount * response).sum(axis=0, keepdims=True)
    return jnp.where(remainder > 0, remainder, 1)


def _factorise(
    problem: BandedQuadratic, bound: Array, loads: list[Array]
) -> tuple[Face, list[tuple[Array, Array]]]:
    """The face, and for each load the minimum on it with the *room* that it leaves.

    The room is how far inside its inequality each coordinate would go alone. That is the slack
    where it is free, and a negative multiple of the Lagrange multiplier where it is bound.
    """
    band, discount, side, mix = problem
    if discount is None:
        factor, minima = _sweep(band, mix, bound, loads)
        return Face(bound, factor, None), [(minimum, side * room) for minimum, room in minima]
    factor, (*minima, (response, more_room)) = _sweep(band, mix, bound, [*loads, discount])
    remainder = _remainder(discount, response)

    def discounted(minimum: Array, room: Array) -> tuple[Array, Array]:
        share = (discount * minimum).sum(axis=0, keepdims=True) / remainder
        return minimum + share * response, side * (room + share * more_room)

    face = Face(bound, factor, response * lax.rsqrt(remainder))
    return face, [discounted(*pair) for pair in minima]


class _Search(NamedTuple):
    steps: Array
    bound: Array
    done: Array
    slack: Array
    """Of a point of the cone that lies on the face. The descent starts from zero slack."""
    best: Array
    """The descent's last minimum on a face that lay in the cone."""


def optimal_face(problem: BandedQuadratic, load: Array, applies: Array) -> tuple[Face, Array]:
    """The face that holds the minimum over the cone, with no gradient; and whether it was found.

    Args:
        applies: `(size, series)`: which of the inequalities the cone has.
    """
    problem, load = lax.stop_gradient((problem, load))

    def minimise(bound: Array) -> tuple[Face, Array, Array]:
        face, [(minimum, room)] = _factorise(problem, bound, [load])
        return face, minimum, room

    shape = jnp.broadcast_shapes(load.shape, problem.band[:, 0].shape)
    return search_faces(minimise, jnp.broadcast_to(applies, shape))


def search_faces(
    minimise: Callable[[Array], tuple[T, Array, Array]], applies: Array
) -> tuple[T, Array]:
    """`optimal_face` for any solver that maps a mask to its face, its minimum and the room there.

    The first steps exchange every inequality that is wrong, which nearly always ends the
    search but may cycle. The later ones descend within the cone, which cannot.
    """
    zeros = jnp.zeros(applies.shape)
    limit = _EXCHANGES + _MOST_STEPS_PER_UNKNOWN * len(zeros)

    def step(carry: tuple[_Search, T | None]) -> tuple[_Search, T]:
        search = carry[0]._replace(steps=carry[0].steps + 1)
        face, *found = minimise(search.bound)
        exchanging = search.steps <= _EXCHANGES
        return lax.cond(exchanging, _exchange, _descend, search, applies, *found), face

    start = _Search(jnp.int32(0), zeros > 0, zeros[0] > 0, zeros, zeros + jnp.inf)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, (start, None))[1])
    search, face = lax.while_loop(
        lambda carry: ~carry[0].done.all() & (carry[0].steps < limit), step, (start, blank)
    )
    return face, search.done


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

    def eliminate(carry: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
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

    def substitute(later: list[Array], row: PyTree) -> tuple[list[Array], tuple[Array, Array]]:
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
