"""The discrete search for knots: insert one or remove one, and descend a little each time.

Descent cannot carry a knot past others to where it is needed, but these moves can. All rows
follow one schedule, and spare knots are parked, so the whole search is one loop of fixed shapes.
"""

import enum
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._kernels.arithmetic import lookup, pad_axis
from jaxsplines._kernels.knot_changes import trial_knots
from jaxsplines._searches.gauss_newton import gauss_newton
from jaxsplines._searches.knot_descent import (
    NEGLIGIBLE_RSS,
    Descent,
    Placement,
    in_order,
    where_rows,
)
from jaxsplines._searches.landscape import Landscape

SURPLUS = 4
"""How many knots too many a search may use on its way."""
DEFAULT_ROUNDS = 6
_STEPS_PER_MOVE = 4
# Each round passes through these numbers of surplus knots, from the best knots so far.
_ROUNDS = ((-1, 1), (1, -1), (-2, 2), (-1, 1), (1, -1), (3,))
# Rounds perturb their scores by log-normal factors of this spread, so as not to repeat.
_TEMPERATURE = 1.5


class Origin(enum.IntEnum):
    """The knots from which a move starts."""

    LATEST = 0
    BEST = 1
    NONE = 2


class Move(NamedTuple):
    change: int
    """In the number of knots: -1, 0 or 1."""
    origin: Origin = Origin.LATEST
    temperature: float = 0.0


def walk(origin: Origin, *counts: int, temperature: float = 0.0) -> list[Move]:
    """Moves through these counts of knots, relative to that of the origin."""
    legs = itertools.pairwise((0, *counts))
    changes = [1 if end > start else -1 for start, end in legs for _ in range(abs(end - start))]
    origins = [origin] + [Origin.LATEST] * (len(changes) - 1)
    return [Move(*pair, temperature) for pair in zip(changes, origins, strict=True)]


def relocations(rounds: int) -> list[Move]:
    """Moves that try the least useful knots in other places."""
    detours = itertools.islice(itertools.cycle(_ROUNDS), rounds)
    return [m for d in detours for m in walk(Origin.BEST, *d, 0, temperature=_TEMPERATURE)]


def search(
    landscape: Landscape, start: Array, moves: list[Move], choose: Callable[[Placement], Array]
) -> tuple[Placement, Placement]:
    """Follow a schedule, and keep the best placement of every number of knots.

    Args:
        start: `(rows, K)` knots, which the first move may take as `Origin.LATEST`. The search
            has room for `SURPLUS` more.
        choose: Maps those records, `(rows, counts)`, to the count that each row wants.

    Returns:
        The start, and the chosen placement after each move, which is the first axis.
    """
    rows, wanted = start.shape
    capacity = wanted + SURPLUS
    slots, counts = jnp.arange(capacity)[None], jnp.arange(capacity + 1)[None]

    def remove(knots: Array, count: Array, factors: Array) -> Array:
        costs = (landscape.removal_costs(knots) + NEGLIGIBLE_RSS) * factors
        cheapest = jnp.where(slots < count, costs, jnp.inf).argmin(axis=1, keepdims=True)
        return jnp.where(slots < cheapest, knots, pad_axis(knots, -1, 1, axis=1))

    def insert(knots: Array, count: Array, factors: Array) -> Array:
        gains = landscape.insertion_gains(knots).reshape(rows, capacity, -1) * factors[..., None]
        gains = jnp.where((slots <= count)[..., None], jnp.nan_to_num(gains), -1)
        richest = gains.reshape(rows, -1).argmax(axis=1, keepdims=True)
        return jnp.where(slots == count, lookup(trial_knots(knots), richest), knots)

    def chosen(records: Placement) -> Placement:
        return jax.tree.map(lambda a: a[jnp.arange(rows), choose(records)], records)

    def advance(carry: tuple, move: tuple) -> tuple[tuple, tuple]:
        (latest, best, records), (change, origin, factors) = carry, move
        knots = lax.select_n(origin, latest, best, jnp.ones_like(best))
        count = (knots < 1).sum(axis=1, keepdims=True)
        changes = remove, lambda knots, *_: knots, insert
        knots = lax.switch(change + 1, changes, knots, count, factors[None])
        count = jnp.clip(count + change, 0, capacity)
        knots = in_order(knots, slots < count)
        end = Descent(landscape, gauss_newton(), knots).run(_STEPS_PER_MOVE)
        found = jax.tree.map(lambda a: a[:, None], end.best)
        better = (counts == count) & (found.loss < records.loss - NEGLIGIBLE_RSS)
        records = where_rows(better, found, records)
        best = chosen(records)
        return (end.best.knots, best.knots, records), (end.first, best)

    changes, origins, temperatures = (np.array(column) for column in zip(*moves, strict=True))
    # NumPy keeps this generator's stream the same in every release.
    noise = np.random.RandomState(0).normal(size=(len(moves), capacity))
    factors = np.exp(temperatures[:, None] * noise).astype(start.dtype)
    knots = jnp.pad(start, ((0, 0), (0, SURPLUS)), constant_values=1)
    records = Placement.untried(jnp.repeat(jnp.ones_like(knots)[:, None], capacity + 1, axis=1))
    schedule = changes.astype(np.int32), origins.astype(np.int32), factors
    firsts, path = lax.scan(advance, (knots, knots, records), schedule)[1]
    return jax.tree.map(lambda a: a[0], _trimmed(firsts, wanted)), _trimmed(path, wanted)


def _trimmed(placement: Placement, count: int) -> Placement:
    return placement._replace(knots=placement.knots[..., :count])
