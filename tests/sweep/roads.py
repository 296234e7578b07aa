"""Each way to fit a batch of hard series, and how far its answers are from the exact ones."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxsplines as js
from tests.sweep import exact
from tests.sweep.series import KNOTS, padded, series

# A fit is wrong beyond this share of y's spread, and its edf, RSS or REML score beyond the second.
WRONG, WRONG_STATISTIC = 1e-3, 1e-2


class Road(NamedTuple):
    fit: Callable
    """Maps a batch and its responses to a fit."""
    family: str = "gaussian"
    degree: int = 3
    ends: str = "free"
    knots: str = "given"
    """Or "points" for one at each x, or "fitted" for the fit's own."""
    increasing: bool = False
    reml: bool = False
    free_knots: int = 0


def _in_basis(fitter, basis=js.BSplineBasis, lam=False, **options):
    def fit(batch, y):
        given = {"lam": batch.lam} if lam else {}
        placed = [] if basis is None else [basis(batch.knots)]
        return fitter(batch.x, y, *placed, weights=batch.weights, **given, **options)

    return fit


class _Term(NamedTuple):
    """What the sweep reads of a fit, for additive models that each have their own table."""

    status: np.ndarray
    edf: np.ndarray
    rss: np.ndarray
    fitted: np.ndarray
    lam: np.ndarray


def _additive(batch, y):
    def one(x, y, weights, knots, lam):
        term = js.Penalized(js.BSplineBasis(knots), lam=lam)
        fit = js.fit_additive({"x": x}, y, {"x": term}, weights=weights)
        return fit.status, fit.edf, fit.rss, fit.fitted

    # Arguments of `vmap` are rounded before the fit sees them, so their origins come off here.
    start, level = batch.x[:, :1], y[:, :1]
    arrays = batch.x - start, y - level, batch.weights, batch.knots - start, batch.lam
    *statistics, fitted = jax.jit(jax.vmap(one))(*arrays)
    return _Term(*statistics, level + np.asarray(fitted), batch.lam)


def _selected(batch, y):
    candidates = [js.BSplineBasis(count) for count in (0, 2, KNOTS)]
    return js.select(batch.x, y, candidates, weights=batch.weights).fit


_LINES = functools.partial(js.BSplineBasis, degree=1)
ROADS = {
    "fit": Road(_in_basis(js.fit)),
    "fit, degree 1": Road(_in_basis(js.fit, _LINES), degree=1),
    "fit, natural": Road(_in_basis(js.fit, js.NaturalBasis), ends="natural"),
    "fit, increasing": Road(_in_basis(js.fit, constraint="increasing"), increasing=True),
    "fit, Poisson": Road(_in_basis(js.fit, family="poisson"), "poisson"),
    "P-spline": Road(_in_basis(js.smooth, lam=True)),
    "P-spline, REML": Road(_in_basis(js.smooth), reml=True),
    "P-spline, periodic": Road(
        lambda batch, y: js.smooth(
            batch.x,
            y,
            js.PeriodicBasis(batch.knots, domain=(np.nanmin(batch.x, 1), np.nanmax(batch.x, 1))),
            weights=batch.weights,
            lam=batch.lam,
        ),
        ends="periodic",
    ),
    "P-spline, increasing": Road(
        _in_basis(js.smooth, lam=True, constraint="increasing"), increasing=True
    ),
    "P-spline, Poisson": Road(_in_basis(js.smooth, lam=True, family="poisson"), "poisson"),
    "P-spline, binomial": Road(_in_basis(js.smooth, lam=True, family="binomial"), "binomial"),
    "smoother": Road(_in_basis(js.smooth, None, lam=True), knots="points"),
    "smoother, REML": Road(_in_basis(js.smooth, None), knots="points", reml=True),
    "additive": Road(_additive),
    "select": Road(_selected, knots="fitted"),
    "free knots": Road(
        _in_basis(js.fit_free_knots, lambda _: js.BSplineBasis(1, 1)),
        degree=1,
        knots="fitted",
        free_knots=1,
    ),
}


class Verdict(NamedTuple):
    seed: int
    status: int
    error: float
    """The largest at the points, over y's spread; NaN if there is no exact fit to compare with."""
    statistics_error: float

    @property
    def wrong(self):
        return self.error > WRONG or self.statistics_error > WRONG_STATISTIC


def _response(data, family):
    return {"gaussian": data.y, "poisson": data.counts, "binomial": data.shares}[family]


@functools.lru_cache(maxsize=2**14)
def _space(seed, knots, degree, ends):
    return exact.Space(_series(seed).x, knots, degree, ends)


_series = functools.lru_cache(maxsize=2**12)(series)


def verdicts(road, seeds):
    """Fit the series of these seeds as one batch, and judge each."""
    batch = padded(map(_series, seeds))
    fit = road.fit(batch, _response(batch, road.family))
    gaussian = road.family == "gaussian"
    links = np.asarray(fit.fitted if gaussian else fit.spline(batch.x))
    knots = {"given": batch.knots, "points": batch.x}.get(road.knots)
    knots = np.broadcast_to(
        fit.knots if knots is None else knots,
        (len(seeds), np.shape(fit.knots if knots is None else knots)[-1]),
    )
    arrays = map(np.asarray, (fit.status, fit.lam, fit.edf, fit.rss, links, knots))
    return [_verdict(road, *row) for row in zip(seeds, *arrays, strict=True)]


def _verdict(road, seed, status, lam, edf, rss, links, knots):
    if status & js.Status.FAILED:
        return Verdict(seed, status, np.nan, 0)
    data, gaussian = _series(seed), road.family == "gaussian"
    knots = knots[~np.isnan(knots)]
    knots = tuple(np.unique(knots) if road.knots == "points" else knots)
    space, links = _space(seed, knots, road.degree, road.ends), links[: len(data.x)]
    y, start = (
        _response(data, road.family),
        None if gaussian else np.nan_to_num(links).clip(-1e4, 1e4),
    )
    answer = exact.solve(space, y, data.weights, lam, road.family, road.increasing, start)
    if answer is None:
        return Verdict(seed, status, np.inf, 0)

    # A curve that swings far from the data is judged against its own size.
    centre, spread = (y.mean(), y.std()) if gaussian else (0, 1)
    spread = max(spread, np.abs(answer.fitted - centre).max() / 3)
    misses = np.abs(links - answer.fitted) - 2 * np.finfo(links.dtype).eps * np.abs(answer.fitted)
    freedom = len(y) - answer.leverages().sum()
    errors = [abs(len(y) - edf - max(freedom - road.free_knots, 0))]
    if gaussian and freedom > 0.5:
        errors.append(
            abs(rss - answer.rss) / (answer.rss + 1e-10 * np.median(data.weights) * y.var())
        )
    if road.reml and 0 < lam < np.inf and edf > 2.001 and not status & js.Status.INTERPOLATES:
        scores = [exact.reml(space, y, data.weights, lam * step) for step in (1, 0.5, 2)]
        errors.append(scores[0] - min(scores))
    error = np.nan_to_num([misses.max() / spread, np.max(errors)], nan=np.inf, posinf=np.inf)
    return Verdict(seed, status, *error)
