"""Increasing cubic splines with 12 coefficients."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree

SERIES, POINTS, KNOTS = 2000, 256, 8
KNOT_VECTOR = np.r_[0, 0, 0, np.linspace(0, 1, KNOTS + 2), 1, 1, 1]
# The coefficients are running sums of a free level and of steps that may not be negative.
SUMS = np.tri(KNOTS + 4)


def _data(shared: bool) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(size=POINTS if shared else (SERIES, POINTS)))
    middle, rate = rng.uniform(0.3, 0.7, (SERIES, 1)), rng.uniform(5, 30, (SERIES, 1))
    growth = 1 / (1 + np.exp(-rate * (x - middle)))
    return x, growth + 0.1 * rng.normal(size=growth.shape)


def _design(x: np.ndarray) -> np.ndarray:
    from scipy.interpolate import BSpline

    return BSpline.construct_fast(KNOT_VECTOR, SUMS, 3)(x)


def _by_nnls(design: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy.optimize import nnls

    # Raising y makes the level positive, so that it can be bounded like the steps.
    return SUMS @ nnls(design, y + 10)[0] - 10


def _by_lsq_linear(design: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy.optimize import lsq_linear

    lower = np.r_[-np.inf, np.zeros(KNOTS + 3)]
    return SUMS @ lsq_linear(design, y, (lower, np.inf), method="bvls", tol=1e-13).x


def _case(shared: bool) -> Case:
    x, y = _data(shared)
    basis = js.BSplineBasis(KNOTS, domain=(0, 1), placement="uniform")
    few = 250

    def peer(name: str, solve: Callable[..., np.ndarray]) -> Peer:
        def prepare() -> Callable[[], Any]:
            common = _design(x[0] if x.ndim > 1 else x)
            return lambda: [solve(common if shared else _design(x[i]), y[i]) for i in range(few)]

        def agree(ours: js.Fit, theirs: Any) -> None:
            assert_agree(ours.coefficients, theirs)

        return Peer(f"SciPy, loop of `{name}`", prepare, agree, share=few / SERIES)

    peers = [peer("nnls", _by_nnls), peer("lsq_linear", _by_lsq_linear)]
    return Case(lambda: js.fit(x, y, basis, constraint="increasing"), peers)


JOBS = [
    Job("Increasing, 2000 x 256, own x", lambda: _case(False)),
    Job("Increasing, 2000 x 256, shared grid", lambda: _case(True)),
]
