"""The equations of one spline, whose matrices are bands, for lam from 0 to infinity.

The unknowns are split as `c = null a + d`, where the columns of `null` cost no penalty and d is
zero at as many pinned unknowns. Then d has a banded matrix, and the few entries of a are
eliminated after it. Added to one matrix, a large lam would round the data's part in a away.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, largest_row, pad_axis
from jaxsplines._bspline.space import Space
from jaxsplines._linalg import banded
from jaxsplines._solve.bridge import bridge_penalty, bridge_width
from jaxsplines._solve.equations import CONDITION_PER_INFLATION, Equations, Prior
from jaxsplines._solve.penalty import Penalty, StrengthRange

_LEAST_RELATIVE_PIVOT = 1e-15
# A span below this share of the domain is too short for a penalty's band.
_CROWDED = 1e-8


class NullPart(NamedTuple):
    """What the directions that cost no penalty add to an inverse: `spread' spread`."""

    free: Array
    """`(size, series)`: the unknowns that are not pinned."""
    spread: Array
    """`(nullity, size, series)`."""
    unpenalised: Array
    """The part of `spread` that lies in the null space."""
    condition: Array
    """`(series,)`: the most by which the pivot of one of these directions cancelled."""


class BandedInverse(NamedTuple):
    """The inverse of a band, plus a `NullPart` if there is a penalty."""

    factor: banded.Factor
    null: NullPart | None
    log_determinant: Array
    dimension: Array
    held: None = None

    @property
    def status(self) -> Array:
        return jnp.int32(0)

    def corrected(self, state: Array, residual: Array) -> Array:
        if self.null is None:
            return state + banded.solve(self.factor, residual)[None]
        free, spread, unpenalised, _ = self.null
        shares = (spread * residual[None]).sum(axis=1, keepdims=True)
        penalised = banded.solve(self.factor, jnp.where(free, residual, 0))
        penalised = sum(shares * (spread - unpenalised), penalised)
        return state + jnp.stack([sum(shares * unpenalised, penalised), penalised])

    def explained(self, score: Array) -> Array:
        return (self.corrected(jnp.zeros((1, 1, 1)), score)[0] * score).sum(axis=0)

    def band(self) -> Array:
        """The entries of the inverse that lie within the band."""
        band = banded.inverse_band(self.factor)
        if self.null is None:
            return band
        products = (_shifted(row, band.shape[1]) * row[:, None] for row in self.null.spread)
        return sum(products, jnp.where(self.null.free[:, None], band, 0))

    def trace(self, matrix: Array) -> Array:
        return banded.trace_of_product(self.band(), matrix)

    def edf(self, gram: Array) -> Array:
        return self.trace(gram)

    def conditions(self, gram: Array) -> tuple[Array, Array]:
        if self.null is None:
            return self.factor.condition, self.factor.condition
        inflation = largest_row(self.band()[:, 0] * gram[:, 0])
        whole = jnp.maximum(self.factor.condition, jnp.maximum(self.null.condition, inflation))
        return whole, CONDITION_PER_INFLATION * inflation


class BandedEquations(Equations):
    """The equations of a spline space with `(series, spans + 1)` breaks, and any penalty."""

    terms = 1

    def __init__(self, space: Space, breaks: Array, penalty: Penalty | None) -> None:
        self.space, self.breaks, self.penalty = space, breaks, penalty
        self.idle = space.idle(breaks)
        self.dimension = (~self.idle).sum(axis=0, dtype=jnp.int32)
        self.moves_with_knots = penalty is not None
        if penalty is None:
            self.log_unit = self.ranks = jnp.zeros((0, 1))
            self.parts = self.solves = 1
        else:
            self.log_unit = penalty.log_unit[None]
            self.ranks = (self.dimension - penalty.nullity)[None]
            # A stiff band is badly conditioned, but the penalty's own rows are not.
            self.parts, self.solves = 2, 3

    def multiply(self, matrix: Array, unknowns: Array) -> Array:
        return banded.multiply(matrix, unknowns)

    def add(self, first: Array, second: Array) -> Array:
        return banded.add(first, second)

    def inflated(self, gram: Array, share: float) -> Array:
        return banded.add(gram, share * gram[:, :1])

    def diagonal(self, gram: Array) -> Array:
        return gram[:, 0]

    def scales(self, gram: Array) -> Array:
        return largest_row(gram[:, :1])

    def bridge(self, weights: Array) -> Array:
        return weights[None] * bridge_penalty(self.space, self.breaks)

    def pull(self, strength: Array, state: Array) -> Array:
        if self.penalty is None:
            return jnp.zeros_like(state[0])
        return strength * self.penalty.multiply(state[-1])

    def penalty_roots(self) -> list[Array]:
        return [] if self.penalty is None else [self.penalty.root_of(self.identity())]

    def has_crowded_knots(self) -> Array:
        if self.penalty is None:
            return super().has_crowded_knots()
        spans = jnp.diff(self.breaks)
        return ((spans > 0) & (spans < _CROWDED * spans.sum(axis=1, keepdims=True))).any(axis=1)

    def directions(self) -> tuple[Array, Array]:
        penalty = self.penalty
        if penalty is None:
            return super().directions()
        directions = self.identity() * penalty.free[None]
        for pin, null in zip(penalty.pins(self.idle), penalty.null, strict=True):
            directions += pin[:, None] * divide_or_zero(null, largest_row(abs(null))[None])[None]
        return directions, ~self.idle & ~penalty.free

    def strength_range(self, gram: Array, known_scale: bool) -> StrengthRange:
        penalties = [] if self.penalty is None else [self.penalty]
        return StrengthRange.stack([p.strength_range(gram[:, 0], known_scale) for p in penalties])

    def completed(self, gram: Array, prior: Prior) -> Array:
        """`B'WB + P`, with ones on the diagonal where that would otherwise say nothing.

        Idle unknowns then come out as zero, and so do series that failed and have no weight.
        """
        void = self.idle | (self.scales(gram) == 0)
        matrix = banded.add(gram, void[:, None].astype(gram.dtype))
        # A matrix has one shape with the bridge and without it.
        matrix = banded.widen(matrix, bridge_width(self.space))
        return matrix if prior.bridge is None else banded.add(matrix, self.bridge(prior.bridge))

    def invert(self, gram: Array, prior: Prior) -> BandedInverse:
        matrix, penalty = self.completed(gram, prior), self.penalty
        if penalty is None:
            factor = banded.factorise(matrix)
            return BandedInverse(factor, None, jnp.log(factor.pivots).sum(axis=0), self.dimension)
        free, strength = penalty.free, prior.strength
        of_data = banded.add(_restricted(matrix, free), (~free[:, None]).astype(gram.dtype))
        stiffness = _restricted(penalty.band(), free)
        factor = banded.factorise(banded.add(of_data, strength[None] * stiffness))
        null, log_pivots = _eliminate_null_space(penalty, matrix, factor)
        rank = free.sum(axis=0) - penalty.hidden
        log_pivots += jnp.log(factor.pivots).sum(axis=0)
        log_strength = jnp.log(jnp.where(strength > 0, strength, 1))[0]
        return BandedInverse(factor, null, log_pivots - rank * log_strength, self.dimension)


def _eliminate_null_space(
    penalty: Penalty, matrix: Array, factor: banded.Factor
) -> tuple[NullPart, Array]:
    """Gram-Schmidt on the null directions, once the free unknowns have taken their share.

    Returns:
        The directions, and the sum of the logarithms of their pivots.
    """
    null = penalty.null
    loads = jax.vmap(banded.multiply, (None, 0))(matrix, null)
    taken = jax.vmap(banded.solve, (None, 0))(factor, jnp.where(penalty.free[None], loads, 0))
    # Each direction travels with its part in the null space, and with its load.
    rest = jnp.stack(jnp.broadcast_arrays(null - taken, null, loads), axis=1)
    log_pivots = condition = jnp.zeros_like(factor.condition)
    done = []
    for size in lax.stop_gradient(jnp.abs(null * loads).sum(axis=1)):
        first, rest = rest[0], rest[1:]
        floor = _LEAST_RELATIVE_PIVOT * size + 1e-100
        pivot = jnp.maximum((first[0] * first[2]).sum(axis=0), floor)
        first *= lax.rsqrt(pivot)[None, None]
        overlaps = (rest[:, 2] * first[None, 0]).sum(axis=1)
        rest -= overlaps[:, None, None] * first[None]
        log_pivots += jnp.log(pivot)
        # A centred penalty has one direction too many, whose pivot vanishes harmlessly with lam.
        if not penalty.centred:
            condition = jnp.maximum(condition, size / pivot)
        done.append(first)
    directions = jnp.stack(done) if done else rest
    return NullPart(penalty.free, directions[:, 0], directions[:, 1], condition), log_pivots


def _shifted(values: Array, count: int) -> Array:
    """`(size, count, ...)`, holding `values[j + k]` or zero at `[j, k]`."""
    padded = pad_axis(values, 0, count)
    return jnp.stack([padded[k : k + len(values)] for k in range(count)], axis=1)


def _restricted(band: Array, free: Array) -> Array:
    """The band, with zeros in the rows and columns that are not free."""
    return jnp.where(free[:, None] & _shifted(free, band.shape[1]), band, 0)
