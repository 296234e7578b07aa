"""Evaluating one cubic spline at random points, against SciPy's fastest form."""

import functools
from collections.abc import Callable

import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree


def spline_and_points(knots: int, points: int) -> tuple[js.Spline, np.ndarray]:
    rng = np.random.default_rng(0)
    inner = (np.arange(1, knots + 1) + rng.uniform(-0.4, 0.4, knots)) / (knots + 1)
    # Values that float32 holds exactly, so that the peer's answer is ours in both precisions.
    knot_vector = np.r_[[0] * 4, inner, [1] * 4].astype(np.float32).astype(float)
    x = rng.random(points, np.float32).astype(float)
    return js.Spline(knot_vector, rng.normal(size=knots + 4)), x


def at_random_points(knots: int, points: int = 10**6) -> Case:
    spline, x = spline_and_points(knots, points)

    def prepare() -> Callable[[], np.ndarray]:
        from scipy.interpolate import PPoly

        return functools.partial(PPoly.from_spline(spline.to_scipy()), x)

    return Case(lambda: spline(x), [Peer("`PPoly`", prepare, assert_agree)])


JOBS = [
    Job("1,000,000 points, 16 knots", functools.partial(at_random_points, 16)),
    Job("1,000,000 points, 1000 knots", functools.partial(at_random_points, 1000)),
    Job("10,000,000 points, 100 knots", functools.partial(at_random_points, 100, 10**7)),
    Job("1000 points, 16 knots", functools.partial(at_random_points, 16, 1000)),
]
