"""Free knots for 1000 series of 256 points. Agreement means an RSS that is no worse."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer

SERIES, POINTS = 1000, 256
X = np.linspace(0, 1, POINTS)


def _series(knots: int, degree: int) -> np.ndarray:
    """Noisy splines, each with its own knots."""
    from scipy.interpolate import BSpline

    rng = np.random.default_rng(0)
    vectors = np.pad(np.sort(rng.uniform(0.05, 0.95, (SERIES, knots))), ((0, 0), (degree + 1,) * 2))
    vectors[:, -degree - 1 :] = 1
    curves = [BSpline(t, rng.normal(size=knots + degree + 1), degree)(X) for t in vectors]
    return curves + rng.normal(0, 0.1, (SERIES, POINTS))


def _no_worse(ours: js.Fit, theirs: Any) -> None:
    ratios = np.asarray(ours.rss)[: len(theirs)] / theirs
    assert np.log(ratios).mean() < 1e-4 and ratios.max() < 1.02, ratios


def broken_lines(knots: int = 4, few: int = 8) -> Case:
    y = _series(knots, 1)

    def prepare() -> Callable[[], list[float]]:
        from pwlf import PiecewiseLinFit

        def one(row: np.ndarray) -> float:
            model = PiecewiseLinFit(X, row, seed=0)
            model.fitfast(knots + 1)
            return model.ssr

        return lambda: [one(row) for row in y[:few]]

    peer = Peer("pwlf, `fitfast`", prepare, _no_worse, few / SERIES)
    return Case(functools.partial(js.fit_free_knots, X, y, js.BSplineBasis(knots, 1)), [peer])


def cubics(knots: int = 8, few: int = 3) -> Case:
    y = _series(knots, 3)

    def prepare() -> Callable[[], list[float]]:
        from scipy.interpolate import make_lsq_spline
        from scipy.optimize import differential_evolution

        def rss(inner: np.ndarray, row: np.ndarray) -> float:
            vector = np.r_[[0] * 4, np.sort(inner), [1] * 4]
            try:
                spline = make_lsq_spline(X, row, vector, check_finite=False, method="norm-eq")
            except np.linalg.LinAlgError:
                return row @ row
            return ((spline(X) - row) ** 2).sum()

        bounds = [(0.001, 0.999)] * knots
        return lambda: [differential_evolution(rss, bounds, (row,), rng=0).fun for row in y[:few]]

    peer = Peer("`differential_evolution` of `make_lsq_spline`", prepare, _no_worse, few / SERIES)
    return Case(functools.partial(js.fit_free_knots, X, y, js.BSplineBasis(knots)), [peer])


JOBS = [
    Job("Degree 1, 4 knots", broken_lines),
    Job("Cubic, 8 knots", cubics),
]
