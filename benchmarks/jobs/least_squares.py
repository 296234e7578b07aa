"""`js.fit` against SciPy. On a CPU, our time includes converting the NumPy inputs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree

_POINTS_FOR_A_LOOP = 2**18


def noisy_sines(series: int, points: int, shared: bool) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = (np.arange(points) + rng.uniform(0.01, 0.99, (1 if shared else series, points))) / points
    y = rng.standard_normal((series, points))
    y *= 0.3
    y += np.sin(6 * x)
    return (x[0] if shared else x), y


def uniform(count: int) -> tuple[js.BSplineBasis, np.ndarray]:
    basis = js.BSplineBasis(count, domain=(0, 1), placement="uniform")
    return basis, np.r_[[0.0] * 4, basis.knots, [1.0] * 4]


def _same_coefficients(ours: js.Fit, theirs: Any) -> None:
    # The outermost ones rest on few points, and so magnify float32's rounding of x.
    assert_agree(ours.coefficients[..., 2:-2], np.asarray(theirs)[..., 2:-2])


def _splrep_loop(y: np.ndarray, one: Callable[[Any, int], Any]) -> Peer:
    count = max(1, min(len(y), _POINTS_FOR_A_LOOP // y.shape[1]))

    def prepare() -> Callable[[], Any]:
        from scipy.interpolate import splrep

        return lambda: [one(splrep, i)[1][:-4] for i in range(count)]

    return Peer("loop of `splrep`", prepare, _same_coefficients, count / len(y))


def _normal_equations(x: np.ndarray, y: np.ndarray, knot_vector: np.ndarray) -> Peer:
    def prepare() -> Callable[[], Any]:
        from scipy.interpolate import make_lsq_spline

        columns = np.ascontiguousarray(y.T)
        return lambda: make_lsq_spline(x, columns, knot_vector, method="norm-eq").c.T

    return Peer("`make_lsq_spline`, norm-eq", prepare, _same_coefficients)


def own_x(series: int = 4096, points: int = 256, knots: int = 16) -> Case:
    (x, y), (basis, knot_vector) = noisy_sines(series, points, False), uniform(knots)
    inner = knot_vector[4:-4]
    peer = _splrep_loop(y, lambda splrep, i: splrep(x[i], y[i], t=inner, xb=0, xe=1))
    return Case(lambda: js.fit(x, y, basis), [peer])


def own_quantiles(shuffled: bool) -> Case:
    x, y = noisy_sines(4096, 256, False)
    if shuffled:
        order = np.random.default_rng(1).random(x.shape).argsort()
        x, y = (np.take_along_axis(a, order, axis=1) for a in (x, y))
    ranks, quantile_ranks = np.arange(256), 255 * np.arange(1, 17) / 17

    def one(splrep: Any, i: int) -> Any:
        rows = x[i].argsort() if shuffled else slice(None)
        ordered = x[i, rows]
        return splrep(ordered, y[i, rows], t=np.interp(quantile_ranks, ranks, ordered))

    return Case(lambda: js.fit(x, y, js.BSplineBasis(16)), [_splrep_loop(y, one)])


def shared_with_gaps(series: int = 4096, points: int = 256, knots: int = 16) -> Case:
    (x, y), (basis, knot_vector) = noisy_sines(series, points, True), uniform(knots)
    y[np.random.default_rng(1).random(y.shape) < 0.1] = np.nan

    def one(splrep: Any, i: int) -> Any:
        rows = ~np.isnan(y[i])
        return splrep(x[rows], y[i][rows], t=knot_vector[4:-4], xb=0, xe=1)

    return Case(lambda: js.fit(x, y, basis), [_splrep_loop(y, one)])


def shared(series: int = 4096, points: int = 256, knots: int = 16) -> Case:
    (x, y), (basis, knot_vector) = noisy_sines(series, points, True), uniform(knots)
    y = y[0] if series == 1 else y
    return Case(lambda: js.fit(x, y, basis), [_normal_equations(x, y, knot_vector)])


JOBS = [
    Job("Own x", own_x),
    Job("Shared grid, 10% missing", shared_with_gaps),
    Job("Shared grid, complete", shared),
    Job("Own x and quantile knots", functools.partial(own_quantiles, False)),
    Job("Own x, shuffled, and quantile knots", functools.partial(own_quantiles, True)),
    Job("Own x, 100 series", functools.partial(own_x, 100)),
    Job("Own x, 50,000 x 40, 4 knots", functools.partial(own_x, 50_000, 40, 4)),
    Job("Own x, 10,000 x 2000, 46 knots", functools.partial(own_x, 10_000, 2000, 46)),
    Job("Own x, 300 x 10,000, 1000 knots", functools.partial(own_x, 300, 10_000, 1000)),
    Job(
        "10% missing, 10,000 x 2000, 46 knots",
        functools.partial(shared_with_gaps, 10_000, 2000, 46),
    ),
    Job("Complete, 10,000 x 2000, 46 knots", functools.partial(shared, 10_000, 2000, 46)),
    Job("One series of 1,000,000 points", functools.partial(shared, 1, 10**6)),
    Job("One series of 256 points", functools.partial(shared, 1)),
]
