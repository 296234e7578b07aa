"""Choose the number of knots together with their positions."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.settings import own_settings
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import (
    ArrayInput,
    as_array,
    batch_shape,
    to_device,
    whole_number,
    with_rank,
)
from jaxsplines._data.report import report
from jaxsplines._data.samples import as_samples
from jaxsplines._data.status import Status, flag
from jaxsplines._fit.task import Task, prepare
from jaxsplines._free_knots.descent import NEGLIGIBLE_RSS, DescentResult, ScoredKnots
from jaxsplines._free_knots.estimate import Found, fit_found
from jaxsplines._free_knots.free_knots import GAUSS_NEWTON_STEPS
from jaxsplines._free_knots.objective import TileObjective, map_objective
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
from jaxsplines._splines.bsplines import BSplineBasis
from jaxsplines._splines.spline import MAX_DEGREE

# To BIC, a fit that leaves less than this share of y's sum of squares is perfect.
_PERFECT_RSS = 1e-11
# A smaller difference in BIC is no evidence for more knots.
_BIC_TIE = 2.0


@own_settings
def fit_adaptive(
    x: ArrayInput,
    y: ArrayInput,
    *,
    degree: int = 3,
    max_knots: int = 20,
    max_rss: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    rounds: int = DEFAULT_ROUNDS,
) -> Fit:
    """For each series, a free-knot spline with as many knots as it needs.

    That is the fewest that reach `max_rss`, or else the fewest within 2 of the best BIC. A knot
    counts as two parameters, and the penalty of p parameters on n points grows by
    `n / (n - p - 1)`, so that short series are not interpolated. `fit.n_knots` has the numbers;
    `fit.knots` and `fit.coefficients` are padded with NaN. In all else it is like `fit_free_knots`.

    Args:
        x: `(n,)` or `(..., n)`: numbers, timestamps or dates.
        y: `(..., n)`. The leading axes of all arguments index series, and broadcast.
        degree: 1 or more.
        max_knots: The most that a series may get. The time taken grows with it.
        max_rss: `(...)`: a bound on `sum(w * r**2)`, like FITPACK's `s`. A series that cannot
            reach it gets its closest fit, flagged `Status.NOT_CONVERGED`.
        weights: `(n,)` or `(..., n)`.
        rounds: How often the search tries knots in other places. More are slower and surer.

    Example:
        >>> import jaxsplines as js, numpy as np
        >>> x = np.linspace(0, 10, 41)
        >>> js.fit_adaptive(x, [np.abs(x - 3.1), x], degree=1, max_knots=3).n_knots.tolist()
        [1, 0]
    """
    degree = whole_number(degree, "degree", 1, MAX_DEGREE)
    basis = BSplineBasis(whole_number(max_knots, "max_knots", 1), degree, placement="uniform")
    x, y, weights = as_samples(x, y, weights)
    bound = None if max_rss is None else as_array(max_rss, "max_rss")[..., None]
    rank = len(batch_shape(x=x, y=y, weights=weights, max_rss=bound))
    task = prepare(x, with_rank(y, rank), weights, basis)
    bound = None if bound is None else to_device(with_rank(bound, rank), task.data.y.dtype)
    estimate = fit_found(task, _find(whole_number(rounds, "rounds"), task, bound), counted=True)
    report(estimate.status)
    return Fit(estimate)


@functools.partial(jax.jit, static_argnums=0)
def _find(rounds: int, task: Task, bound: Array | None) -> Found:
    space, most = task.space, task.basis.n_knots
    moves = [*walk(Start.LATEST, most + SURPLUS, 0), *relocations(rounds)]

    def kernel(objective: TileObjective, breaks: Array, bound: Array | None) -> Found:
        if bound is None:
            n_points = (objective.data.points.weights > 0).sum(axis=1, keepdims=True)
            choose = functools.partial(_by_bic, space, n_points)
        else:
            squares = objective.norm[:, None] ** 2
            target = jnp.where(squares > 0, bound / squares + NEGLIGIBLE_RSS, jnp.inf)
            choose = functools.partial(_by_bound, space, target)
        none, steps = jnp.ones((len(breaks), most)), GAUSS_NEWTON_STEPS
        run = functools.partial(search, start=none, moves=moves, choose=choose, final_steps=steps)
        end = until_tame(objective, run, DescentResult.untried(none, steps + len(moves) + 1))
        status = end.status
        if bound is not None:
            status |= flag(end.best.rss > target[:, 0], Status.NOT_CONVERGED)
            status = jnp.where(bound[:, 0] >= 0, status, jnp.int32(Status.INVALID_SETTING))
        return Found(end.best.knots, status)

    return map_objective(kernel, space, task.data.points, task.breaks()[0], bound, surplus=SURPLUS)


def _eligible_rss(space: Space, records: ScoredKnots) -> Array:
    """The RSS of each count up to the most allowed, with the handicap of unstable curves."""
    rss = jnp.maximum(records.rss, NEGLIGIBLE_RSS)
    return jnp.where(records.unstable > 0, SPIKE_HANDICAP * rss, rss)[:, : space.spans]


def _by_bic(space: Space, n_points: Array, records: ScoredKnots) -> Array:
    rss = jnp.maximum(_eligible_rss(space, records), _PERFECT_RSS)
    parameters = space.degree + 1 + 2 * jnp.arange(space.spans)[None]
    freedom = n_points - parameters - 1
    bic = n_points * (jnp.log(rss) + jnp.log(n_points) * parameters / freedom)
    bic = jnp.where(freedom > 0, bic, jnp.inf)
    return jnp.maximum(bic, bic.min(axis=1, keepdims=True) + _BIC_TIE).argmin(axis=1)


def _by_bound(space: Space, target: Array, records: ScoredKnots) -> Array:
    return jnp.maximum(_eligible_rss(space, records), target).argmin(axis=1)
