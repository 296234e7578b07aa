"""Lower the RSS by moving the knots continuously, with any Optax transformation.

Knots are `(rows, K)` on the unit domain, with the spare ones parked on 1. A row is one series,
or a whole batch that shares its knots.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import Partial

from jaxsplines._backend.arithmetic import where_rows
from jaxsplines._data.arrays import PyTree
from jaxsplines._data.status import Status, flag
from jaxsplines._free_knots.changes import UNDETERMINED
from jaxsplines._free_knots.objective import Objective
from jaxsplines._optimise.gauss_newton import gauss_newton, rounding_of

LEAST_GAP = 1e-6
"""Knots this close act as one multiple knot, and yet can move apart again."""
# An RSS is computed to about this share of y's own sum of squares.
_RSS_ROUNDING = 1e-14
NEGLIGIBLE_RSS = 10 * _RSS_ROUNDING
# A descent has converged if it lowers the RSS by no more than this share.
_SIGNIFICANT_FALL = 1e-3
# The number of steps without progress after which a row counts as converged.
_PATIENCE = 10
# The short Gauss-Newton run that checks whether another optimiser has converged.
_PROBE_STEPS, _PROBE_RADIUS = 4, 0.05


class ScoredKnots(NamedTuple):
    """The knots of each row, and how good they are."""

    knots: Array
    rss: Array
    """The residual sum of squares, as a share of y's own sum of squares."""
    unstable: Array
    loss: Array

    @classmethod
    def untried(cls, knots: Array) -> "ScoredKnots":
        zeros = jnp.zeros_like(knots[..., 0])
        return cls(knots, zeros + jnp.inf, zeros + UNDETERMINED, zeros + jnp.inf)

    def or_better(self, other: "ScoredKnots", margin: Array | float) -> "ScoredKnots":
        """Choose `other` in the rows where its loss is lower by more than `margin`."""
        return where_rows(other.loss < self.loss - margin, other, self)


def _loss(objective: Objective, rss: Array, unstable: Array) -> Array:
    """Compute the loss, which ranks every stable fit above every unstable one."""
    # The offset keeps `rounding_of(loss)` at least `_RSS_ROUNDING`, even for a perfect fit.
    return rss + objective.handicap(unstable) + _RSS_ROUNDING / rounding_of(jnp.ones((), rss.dtype))


def in_order(knots: Array, live: Array) -> Array:
    """Sort the leading `live` knots, in the domain and `LEAST_GAP` apart; park the rest on 1."""
    index = jnp.arange(knots.shape[1])
    knots = jnp.where(live, jnp.clip(knots, 0, 1), 2)
    # For so few values, comparing all pairs beats a sort.
    mine, other, earlier = knots[:, None], knots[:, :, None], (index[:, None] < index[None])[None]
    ranks = ((other < mine) | (other == mine) & earlier).sum(axis=1)
    room = (LEAST_GAP * (index[None] + 1)).astype(knots.dtype)
    reached = ranks[:, :, None] <= index[None, None]
    lifted = other + (LEAST_GAP * (index[None, None] - ranks[:, :, None])).astype(knots.dtype)
    knots = jnp.maximum(jnp.where(reached, lifted, 0).max(axis=1), room)
    highest = 1 - LEAST_GAP * (live.sum(axis=1, keepdims=True) - index[None]).astype(knots.dtype)
    return jnp.where(live, jnp.minimum(knots, highest), 1)


class DescentState(NamedTuple):
    """The state of a descent between two steps."""

    knots: Array
    """The knots to try next."""
    first_rss: Array
    best: ScoredKnots
    state: optax.OptState


class Descent:
    """A descent from given knots. The optimiser sees one row at a time, and no units.

    Its parameters are the positions in units of the local spacing, and its loss is the RSS over
    that at the start. Knots are put back in order after each step, so they can meet and cross.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        knots: Array,
        held: Array | None = None,
    ) -> None:
        # As a pytree, the optimiser may hold arrays with a value for each row.
        self.optimizer = jax.tree.map(
            lambda part: Partial(part) if callable(part) else part,
            optax.with_extra_args_support(optimizer),
        )
        self.objective, self.held = objective, held
        self.live, self.spacing = knots < 1, _spacing(knots)
        state = jax.vmap(lambda own, params: own.init(params))(self.optimizer, knots / self.spacing)
        untried = ScoredKnots.untried(knots)
        self.start = DescentState(knots, untried.rss, untried, state)

    def step(self, progress: DescentState) -> DescentState:
        """Try the next knots, and ask the optimiser for those after them."""
        knots, first_rss, best, state = progress
        rss, gradient, curvature, unstable = self.objective.slope(knots)
        trial = ScoredKnots(knots, rss, unstable, _loss(self.objective, rss, unstable))
        first_rss = jnp.where(jnp.isinf(first_rss), rss, first_rss)
        unit = jnp.abs(first_rss) + NEGLIGIBLE_RSS
        # A knot that pushes against an end of the domain stays there.
        to_end = jnp.where(gradient > 0, knots, 1 - knots)
        scale = jnp.where(to_end > LEAST_GAP * (knots.shape[1] + 1), self.spacing, 0)
        if self.held is not None:
            nearest = jnp.abs(knots - self.held[:, None]).argmin(axis=1, keepdims=True)
            scale = jnp.where(jnp.arange(knots.shape[1])[None] == nearest, 0, scale)
        extras = {
            "value": trial.loss / unit,
            "grad": gradient * scale / unit[:, None],
            "curvature": curvature * scale[:, None] * (scale / unit[:, None])[:, :, None],
        }

        def update(row: Array, own: PyTree, params: Array, state: PyTree, extras: PyTree) -> PyTree:
            of_row = self.objective.row(row), self.spacing[row], self.live[row], unit[row]
            value_fn = Partial(_loss_of_row, *of_row)
            return own.update(extras["grad"], state, params, value_fn=value_fn, **extras)

        rows = jnp.arange(len(knots))
        change, state = jax.vmap(update)(rows, self.optimizer, knots / self.spacing, state, extras)
        change = jnp.where(jnp.isfinite(change), change, 0).astype(knots.dtype)
        knots = in_order(knots + change * self.spacing, self.live)
        best = best.or_better(trial, -rounding_of(trial.loss))
        return DescentState(knots, first_rss, best, state)


def update_arguments(row: Objective, params: jax.ShapeDtypeStruct) -> dict[str, PyTree]:
    """The shapes of the keyword arguments that a `Descent` gives its optimiser."""
    scalar, matrix = params.update(shape=()), params.update(shape=2 * params.shape)
    value_fn = Partial(_loss_of_row, row, params, params.update(dtype=bool), scalar)
    return {"value": scalar, "grad": params, "curvature": matrix, "value_fn": value_fn}


def _loss_of_row(
    row: Objective,
    spacing: Array,
    live: Array,
    unit: Array,
    params: Array,
    curvature: Array | None = None,
) -> Array:
    """Compute one row's loss for a line search, which may differentiate it once.

    Optax's line searches refuse any keyword that this does not take.
    """
    knots = in_order((params * spacing)[None], live[None])
    fixed = lax.stop_gradient(knots)
    rss, gradient, _, unstable = row.slope(fixed)
    return (_loss(row, rss, unstable)[0] + (gradient * (knots - fixed)).sum()) / unit


class DescentResult(NamedTuple):
    """The best knots that a descent found, and the path that led to them."""

    best: ScoredKnots
    converged: Array
    path: ScoredKnots
    """The start, and the best so far after each step, along the first axis."""

    @property
    def status(self) -> Array:
        unstable = flag(self.best.unstable > 0, Status.ILL_CONDITIONED)
        return unstable | flag(~self.converged, Status.NOT_CONVERGED)

    @classmethod
    def untried(cls, knots: Array, steps: int) -> "DescentResult":
        path = ScoredKnots.untried(jnp.broadcast_to(knots, (steps + 1, *knots.shape)))
        return cls(ScoredKnots.untried(knots), jnp.zeros_like(knots[:, 0], bool), path)


def settle(
    objective: Objective,
    knots: Array,
    steps: int,
    *,
    optimizer: optax.GradientTransformation | None = None,
    stop_after: Array | None = None,
    held: Array | None = None,
) -> DescentResult:
    """Descend for `steps`, or for `stop_after` steps, a smaller number that may be traced.

    The default optimiser is Gauss-Newton, which stops each row as soon as it has converged.
    The knot nearest to each of the `(rows,)` positions `held` does not move.
    """
    descent = Descent(objective, gauss_newton() if optimizer is None else optimizer, knots, held)
    resolution, limit = objective.resolution, steps if stop_after is None else stop_after
    # For how many steps the RSS has not fallen by each of these shares.
    thresholds = jnp.array([[max(resolution, 1e-12), _SIGNIFICANT_FALL]], knots.dtype)

    def advance(carry: tuple) -> tuple:
        index, done, stalled, before, path = carry
        after = where_rows(done, before, descent.step(before))
        fall = before.best.loss - after.best.loss - NEGLIGIBLE_RSS
        stalled = jnp.where(fall[:, None] > thresholds * after.best.rss[:, None], 0, stalled + 1)
        if optimizer is None:
            still = jnp.abs(after.knots - before.knots).max(axis=1) < max(resolution, 1e-11)
            done |= still | (stalled[:, 0] >= _PATIENCE) | (after.first_rss < _RSS_ROUNDING)
        path = jax.tree.map(lambda a, b: a.at[index].set(b), path, after.best)
        return index + 1, done, stalled, after, path

    _, done, path = DescentResult.untried(knots, steps)
    stalled = jnp.zeros_like(knots[:, :1] + thresholds, jnp.int32)
    taken, done, stalled, end, path = lax.while_loop(
        lambda carry: (carry[0] <= limit) & ~carry[1].all(),
        advance,
        (0, done, stalled, descent.start, path),
    )
    if optimizer is None:
        converged = done | (stalled[:, 1] >= _PATIENCE)
    else:
        # Another optimiser may crawl, so see what Gauss-Newton could still gain.
        probe = Descent(objective, gauss_newton(_PROBE_RADIUS), end.best.knots)
        reached = lax.fori_loop(0, _PROBE_STEPS + 1, lambda _, now: probe.step(now), probe.start)
        gain = end.best.rss - reached.best.rss - NEGLIGIBLE_RSS
        converged = gain <= _SIGNIFICANT_FALL * jnp.abs(end.best.rss)
    last = jnp.minimum(jnp.arange(steps + 1), taken - 1)
    return DescentResult(end.best, converged, jax.tree.map(lambda a: a[last], path))


def _spacing(knots: Array) -> Array:
    """Average the four spans around each knot, with a floor of a tenth of the uniform spacing."""
    padded = jnp.pad(knots, ((0, 0), (2, 2)), constant_values=((0, 0), (0, 1)))
    return jnp.maximum((padded[:, 4:] - padded[:, :-4]) / 4, 0.1 / knots.shape[1])
