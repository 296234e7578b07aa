"""Ten-fold cross-validation of 16 knot counts."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer

SERIES, POINTS, FOLDS = 1024, 256, 10
COUNTS = range(1, 17)
FOLD = np.arange(POINTS) % FOLDS


def _data(shared: bool) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(size=POINTS if shared else (SERIES, POINTS)))
    waves = np.sin(rng.uniform(3, 25, (SERIES, 1)) * x)
    return x, waves + 0.2 * rng.normal(size=waves.shape)


def _cross_validate(x: np.ndarray, y: np.ndarray, predict: Callable[..., Any]) -> np.ndarray:
    """Scores of one series, or of the columns of y, from `predict(x, y, knots, new_x)`."""
    splits = [(x[k != FOLD], y[k != FOLD], x[k::FOLDS], y[k::FOLDS]) for k in range(FOLDS)]
    scores = np.zeros((len(COUNTS), *y.shape[1:]))
    for index, count in enumerate(COUNTS):
        knots = np.quantile(x, np.arange(1, count + 1) / (count + 1))
        for kept_x, kept_y, held_x, held_y in splits:
            scores[index] += ((held_y - predict(kept_x, kept_y, knots, held_x)) ** 2).sum(axis=0)
    return scores.T / POINTS


def _agree(ours: js.Selection, theirs: np.ndarray) -> None:
    tolerance = 1e-3 if ours.scores.dtype == np.float32 else 1e-7
    np.testing.assert_allclose(ours.scores[: len(theirs)], theirs, rtol=tolerance)


def _case(shared: bool) -> Case:
    x, y = _data(shared)
    candidates = [js.BSplineBasis(count) for count in COUNTS]
    few = 16

    def loop() -> Callable[[], np.ndarray]:
        from scipy.interpolate import splev, splrep

        def predict(x: np.ndarray, y: np.ndarray, knots: np.ndarray, new: np.ndarray) -> Any:
            return splev(new, splrep(x, y, t=knots))

        rows = list(zip(np.broadcast_to(x, y.shape)[:few], y[:few], strict=True))
        return lambda: np.array([_cross_validate(*row, predict) for row in rows])

    def columns() -> Callable[[], np.ndarray]:
        from scipy.interpolate import make_lsq_spline

        def predict(x: np.ndarray, y: np.ndarray, knots: np.ndarray, new: np.ndarray) -> Any:
            vector = np.r_[[x[0]] * 4, knots, [x[-1]] * 4]
            return make_lsq_spline(x, y, vector, check_finite=False, method="norm-eq")(new)

        transposed = np.ascontiguousarray(y.T)
        return lambda: _cross_validate(x, transposed, predict)

    peers = [Peer("SciPy, loop of `splrep`", loop, _agree, share=few / SERIES)]
    if shared:
        peers.append(Peer("SciPy, `make_lsq_spline` with 2-D y", columns, _agree))
    return Case(lambda: js.select(x, y, candidates, folds=FOLDS), peers)


JOBS = [
    Job("16 counts x 10 folds, 1024 x 256, own x", lambda: _case(False)),
    Job("16 counts x 10 folds, 1024 x 256, shared grid", lambda: _case(True)),
]
