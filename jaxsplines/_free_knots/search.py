"""Search for knots by inserting or removing one at a time, with a short descent after each move.

Descent cannot carry a knot past others to where it is needed, but these moves can. All rows
follow one schedule, and spare knots are parked, so the whole search is one loop of fixed shapes.

The moves are the stepwise addition and deletion of Stone, Hansen, Kooperberg and Truong (1997),
Polynomial splines and their tensor products in extended linear modeling.
"""

import enum
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup, pad_axis, where_rows
from jaxsplines._free_knots.changes import SPIKING, trial_knots
from jaxsplines._free_knots.descent import (
    NEGLIGIBLE_RSS,
    DescentResult,
    ScoredKnots,
    in_order,
    settle,
)
from jaxsplines._free_knots.objective import Objective

SURPLUS = 4
"""How many knots too many a search may use on its way."""
DEFAULT_ROUNDS = 6
SPIKE_HANDICAP = 2.0
"""An unstable curve must fit this many times better than a tame one to be preferred."""
# The weights of the ridge under which a search is run, in turn, while its curve spikes.
_RIDGES = (0, 1e-5, 1e-3, 3e-2)
_STEPS_PER_MOVE = 4
# Each round passes through these numbers of surplus knots, from the best knots so far.
_ROUNDS = ((-1, 1), (1, -1), (-2, 2), (-1, 1), (1, -1), (3,))
# Rounds perturb their scores by log-normal factors of this spread, so as not to repeat.
_TEMPERATURE = 1.5
# Scores that differ by less than this share are tied, as are all new knots that isolate one point.
_TIE = 1e-3
# The cells of the grid from which moves start, where points are sparse.
_CELLS = 2**13


class Start(enum.IntEnum):
    """The knots from which a move starts."""

    LATEST = 0
    BEST = 1
    NONE = 2


class Move(NamedTuple):
    """One step of a search's schedule."""

    change: int
    """The change in the number of knots: -1, 0 or 1."""
    origin: Start = Start.LATEST
    temperature: float = 0.0


def walk(origin: Start, *counts: int, temperature: float = 0.0) -> list[Move]:
    """List the moves that pass through these counts of knots, relative to that of the origin."""
    legs = itertools.pairwise((0, *counts))
    changes = [1 if end > start else -1 for start, end in legs for _ in range(abs(end - start))]
    origins = [origin] + [Start.LATEST] * (len(changes) - 1)
    return [Move(*pair, temperature) for pair in zip(changes, origins, strict=True)]


def relocations(rounds: int) -> list[Move]:
    """List `rounds` rounds of moves that try the least useful knots in other places."""
    detours = itertools.islice(itertools.cycle(_ROUNDS), rounds)
    return [m for d in detours for m in walk(Start.BEST, *d, 0, temperature=_TEMPERATURE)]


def search(
    objective: Objective,
    start: Array,
    moves: list[Move],
    choose: Callable[[ScoredKnots], Array | int],
    final_steps: int,
) -> DescentResult:
    """Follow a schedule, keep the best placement of every number of knots, and settle one.

    Args:
        objective: The RSS to lower.
        start: `(rows, K)` knots to descend from first. There is room for `SURPLUS` more.
        moves: The schedule, which all rows follow.
        choose: Maps the best placements, `(rows, counts)`, to the count that each row wants.
        final_steps: The length of the last descent, from the chosen placement.

    Returns:
        The final descent. Its path begins with the start and the choice after each move.
    """
    rows, wanted = start.shape
    capacity = wanted + SURPLUS
    slots, counts = jnp.arange(capacity)[None], jnp.arange(capacity + 1)[None]
    # The final descent is one more move, because a loop of its own would be compiled apart.
    moves = [Move(0), *moves, Move(0, Start.BEST)]
    steps = [_STEPS_PER_MOVE] * (len(moves) - 1) + [final_steps]

    def changed(knots: Array, change: Array, factors: Array) -> Array:
        count = (knots < 1).sum(axis=1, keepdims=True)
        costs, gains = objective.change_scores(knots, change > 0)
        costs = jnp.where(slots < count, (costs + NEGLIGIBLE_RSS) * factors, jnp.inf)
        kept = slots < _first_of_best(-costs)
        fewer = jnp.where(kept, knots, pad_axis(knots, -1, 1, axis=1))

        gains = jnp.nan_to_num(gains).reshape(rows, capacity, -1) * factors[..., None]
        gains = jnp.where((slots <= count)[..., None], gains, -1).reshape(rows, -1)
        new = lookup(trial_knots(knots), _first_of_best(gains))
        more = jnp.where(slots == count, new, knots)
        return in_order(lax.select_n(change + 1, fewer, knots, more), slots < count + change)

    def advance(carry: tuple, move: tuple) -> tuple[tuple, tuple]:
        (end, best, records), (change, origin, factors, limit) = carry, move
        knots = lax.select_n(origin, end.best.knots, best, jnp.ones_like(best))
        knots = jnp.where(change == 0, knots, _snapped(objective, knots))
        knots = changed(knots, change, factors[None])
        end = settle(objective, knots, max(steps), stop_after=limit)
        found = jax.tree.map(lambda a: a[:, None], end.best)
        better = counts == (knots < 1).sum(axis=1, keepdims=True)
        records = where_rows(better & (found.loss < records.loss - NEGLIGIBLE_RSS), found, records)
        chosen = jax.tree.map(lambda a: a[jnp.arange(rows), choose(records)], records)
        return (end, chosen.knots, records), (jax.tree.map(lambda a: a[0], end.path), chosen)

    changes, origins, temperatures = zip(*moves, strict=True)
    # NumPy keeps this generator's stream the same in every release.
    noise = np.random.RandomState(0).normal(size=(len(moves), capacity))
    factors = np.exp(np.array(temperatures)[:, None] * noise).astype(start.dtype)
    schedule = np.array(changes, np.int32), np.array(origins, np.int32), factors, np.array(steps)
    knots = jnp.pad(start, ((0, 0), (0, SURPLUS)), constant_values=1)
    records = ScoredKnots.untried(jnp.repeat(jnp.ones_like(knots)[:, None], capacity + 1, axis=1))
    carry = DescentResult.untried(knots, max(steps)), knots, records
    (end, _, _), (firsts, route) = lax.scan(advance, carry, schedule)

    def trimmed(placement: ScoredKnots) -> ScoredKnots:
        return placement._replace(knots=placement.knots[..., :wanted])

    path = jax.tree.map(
        lambda a, b, c: jnp.concatenate([a[:1], b[:-1], c[1 : final_steps + 1]]),
        firsts,
        route,
        end.path,
    )
    return DescentResult(trimmed(end.best), end.converged, trimmed(path))


def until_tame(
    objective: Objective, run: Callable[[Objective], DescentResult], untried: DescentResult
) -> DescentResult:
    """Run a search, and again under ever stronger ridges for the rows whose best curve spikes.

    Such a curve will be damped, and the ridge leads to knots at which that costs little.
    """
    ridges = jnp.array(_RIDGES, untried.best.rss.dtype)

    def again(carry: tuple) -> tuple:
        index, pending, before = carry
        after = run(objective.with_ridge(ridges[index]))
        path = jax.vmap(where_rows, (None, 0, 0))(pending, after.path, before.path)
        best, converged = where_rows(pending, after[:2], before[:2])
        return index + 1, best.unstable == SPIKING, DescentResult(best, converged, path)

    start = 0, jnp.ones_like(untried.converged), untried
    return lax.while_loop(lambda now: (now[0] < len(ridges)) & now[1].any(), again, start)[2]


def _first_of_best(scores: Array) -> Array:
    """The index of each row's highest score, `(rows, 1)`. Rounding does not decide a tie."""
    best = scores.max(axis=1, keepdims=True)
    return (scores >= best - _TIE * jnp.abs(best) - NEGLIGIBLE_RSS).argmax(axis=1, keepdims=True)


def _snapped(objective: Objective, knots: Array) -> Array:
    """Round knots to a grid that is finer than the points around them.

    Each short descent magnifies the rounding errors of its start, and a chain of them would end
    in another minimum if the points were merely added up in another order.
    """
    cells = _CELLS * jnp.maximum(jnp.round(objective.crowding(knots)), 1)
    # Knots are often inserted midway between two others, so cells are not divided there.
    return in_order(jnp.floor(knots * cells + 0.382) / cells, knots < 1)
