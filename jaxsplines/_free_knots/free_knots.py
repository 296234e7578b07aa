"""Least squares over the knots as well as the coefficients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxsplines._backend.arithmetic import ends_of, where_rows
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import (
    ArrayInput,
    PyTree,
    array_module,
    float_dtype,
    to_device,
    whole_number,
    with_rank,
)
from jaxsplines._data.pytrees import replace
from jaxsplines._data.report import report
from jaxsplines._data.samples import as_samples
from jaxsplines._fit.basis_estimate import fit_in_basis
from jaxsplines._fit.task import Task, prepare
from jaxsplines._free_knots.changes import SPIKING
from jaxsplines._free_knots.descent import NEGLIGIBLE_RSS, DescentResult, in_order, settle
from jaxsplines._free_knots.estimate import Found, KnotHistory, fit_found
from jaxsplines._free_knots.hoisting import hoisted
from jaxsplines._free_knots.objective import BatchObjective, Objective, TileObjective, map_objective
from jaxsplines._free_knots.search import (
    DEFAULT_ROUNDS,
    SPIKE_HANDICAP,
    SURPLUS,
    Start,
    relocations,
    search,
    until_tame,
    walk,
)
from jaxsplines._results.fit import Fit
from jaxsplines._splines.basis import Basis, require_basis

GAUSS_NEWTON_STEPS = 100
_OTHER_STEPS = 300


class _Settings(NamedTuple):
    optimizer: optax.GradientTransformation | None
    steps: int
    search: bool
    rounds: int
    shared: bool
    history: bool


@own_settings
def fit_free_knots(
    x: ArrayInput,
    y: ArrayInput,
    basis: Basis,
    *,
    weights: ArrayInput | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    search: bool = True,
    rounds: int = DEFAULT_ROUNDS,
    shared: bool = False,
    history: bool = False,
) -> Fit:
    """Minimise `sum(w * (y - f(x))**2)` over the knots of f as well as its coefficients.

    A deterministic search inserts, removes and relocates knots, and a descent settles the best
    that it finds. The RSS is never above that of `basis` itself, unless that fit spikes between
    the points; if every placement does, the curve is damped. Knots may coincide, which is how a
    spline makes a kink or a jump. They count in `edf`, widen the bands, and are differentiated
    implicitly at their optimum. `fit.knot_interval()` says how well the data locate them.

    Args:
        x: `(n,)` or `(..., n)`: numbers, timestamps or dates.
        y: `(..., n)`. The leading axes of all arguments index series, and broadcast.
        basis: The space, the number of knots and their first positions. It must be continuous
            and not periodic.
        weights: `(n,)` or `(..., n)`.
        optimizer: Any Optax transformation, for the descent; by default `gauss_newton`. Each
            new one is compiled afresh, so keep it if you call again.
        steps: Of the descent: by default up to 100, or 300 with an `optimizer`. A series that
            needs more is flagged `Status.NOT_CONVERGED`.
        search: False only descends from the basis' own knots, to the nearest minimum.
        rounds: How often the search tries knots in other places. More are slower and surer.
        shared: One domain and one set of knots, which minimise the total RSS of the batch.
        history: Whether to record `fit.history.rss` and `fit.history.knots`.

    Example:
        >>> import jaxsplines as js, numpy as np
        >>> x = np.linspace(0, 10, 41)
        >>> fit = js.fit_free_knots(x, np.abs(x - 3.1), js.BSplineBasis(1, degree=1))
        >>> fit.knots.round(3).tolist()
        [3.1]
    """
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(
            f"optimizer must be an Optax transformation such as optax.adam(0.05), got {optimizer}."
        )
    if steps is None:
        steps = GAUSS_NEWTON_STEPS if optimizer is None else _OTHER_STEPS
    steps, rounds = whole_number(steps, "steps"), whole_number(rounds, "rounds")
    settings = _Settings(optimizer, steps, bool(search), rounds, bool(shared), bool(history))
    require_basis(basis)
    start = _placed_on_all(x, y, weights, basis) if shared else basis
    task = replace(prepare(x, y, weights, start), points_outside=basis.domain_offsets is not None)
    space = task.space
    if space.ends == "periodic" or space.multiplicity > space.degree:
        raise ValueError(
            "Free knots need a continuous spline that is not periodic: use NaturalBasis, or "
            "BSplineBasis with degree 1 or more and continuity 0 or more. Knots that coincide "
            "will still make a jump where the data have one."
        )
    if task.basis.n_knots == 0:
        result = Fit(fit_in_basis(task))
    else:
        result = Fit(fit_found(task, _find(settings, task), shared=settings.shared))
    report(result.status)
    return result


def _placed_on_all(x: ArrayInput, y: ArrayInput, weights: ArrayInput | None, basis: Basis) -> Basis:
    """The basis placed on the x of all series together."""
    if any(leaf.size > leaf.shape[-1] for leaf in jax.tree.leaves(basis)):
        raise ValueError("shared=True needs one domain and one set of knots, not one per series.")
    if basis.is_placed:
        return basis
    x, y, weights = as_samples(x, y, weights)
    dtype = float_dtype(x, y, weights)
    if weights is not None:
        module = array_module(weights)
        rank = max(x.ndim, weights.ndim) - 1
        x, used = with_rank(x, rank), with_rank(module.asarray(weights), rank) > 0
        used = used.any(tuple(a for a in range(rank) if x.shape[a] == 1), keepdims=True)
        weights = to_device(module.broadcast_to(used, x.shape).ravel(), dtype)
    return basis.place_and_measure(x.reshape(-1), weights, dtype)[0]


@functools.partial(jax.jit, static_argnums=0)
def _find(settings: _Settings, task: Task) -> Found:
    def optimise(objective: Objective, breaks: Array, optimizer: PyTree) -> Found:
        return _optimise(
            settings._replace(optimizer=optimizer), objective, breaks, objective.norm**2
        )

    points, breaks = lax.stop_gradient((task.data.points, task.breaks()[0]))
    if not settings.shared:
        optimizer = settings.optimizer
        if optimizer is not None:
            row = TileObjective.shape_of_row(task.space, points.y)
            optimizer = hoisted(optimizer, row, task.basis.n_knots)
            optimizer = jax.tree.map(lambda a: a[(None,) * task.data.rank], optimizer)
        return map_objective(optimise, task.space, points, breaks, optimizer, surplus=SURPLUS)
    objective = BatchObjective.of(task.space, points, ends_of(breaks))
    found = _optimise(settings, objective, breaks.reshape(1, -1), (objective.norm**2).sum()[None])
    return jax.tree.map(lambda a: a.reshape((1,) * task.data.rank + a.shape[1:]), found)


def _optimise(settings: _Settings, objective: Objective, breaks: Array, squares: Array) -> Found:
    """The best knots of each row, starting from its breaks; `squares` is the unit of its RSS."""
    optimizer, steps = settings.optimizer, settings.steps
    knots = (breaks[:, 1:-1] - breaks[:, :1]) / (breaks[:, -1:] - breaks[:, :1])
    knots, count = in_order(knots, jnp.ones_like(knots, bool)), knots.shape[1]
    moves = [*walk(Start.NONE, count + SURPLUS, count), *relocations(settings.rounds)]

    def run(objective: Objective) -> DescentResult:
        run_search = functools.partial(search, objective, knots, moves, lambda _: count)
        descend = functools.partial(settle, objective, steps=steps, optimizer=optimizer)
        if not settings.search:
            end = descend(knots)
        elif optimizer is None:
            end = run_search(steps)
        else:
            route = run_search(0)
            end = descend(route.best.knots)
            joined = jax.tree.map(lambda a, b: jnp.concatenate([a, b[1:]]), route.path, end.path)
            end = end._replace(path=joined)
        # Only an unstable start can beat the best stable curve.
        start = jax.tree.map(lambda a: a[0], end.path)
        to_beat = jnp.where(start.unstable == SPIKING, SPIKE_HANDICAP, 1) * start.rss
        start_wins = (start.unstable > end.best.unstable) & (
            to_beat < end.best.rss - NEGLIGIBLE_RSS
        )
        return end._replace(best=where_rows(start_wins, start, end.best))

    end = until_tame(
        objective, run, DescentResult.untried(knots, steps + settings.search * (len(moves) + 1))
    )
    path = end.path
    history = KnotHistory(jnp.maximum(path.rss.T, 0) * squares[:, None], path.knots.swapaxes(0, 1))
    return Found(end.best.knots, end.status, history if settings.history else None)
