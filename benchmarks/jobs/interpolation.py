"""Cubic interpolation with not-a-knot ends."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree

GRID = np.linspace(0.01, 0.99, 37)


def _data(series: int, points: int, shared: bool) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.uniform(0.5, 1.5, points if shared else (series, points)), axis=-1)
    x = (x - x[..., :1]) / np.ptp(x, axis=-1, keepdims=True)
    return x, np.sin(rng.uniform(3, 25, (series, 1)) * x)


def _shared_grid(series: int, points: int) -> Case:
    x, y = _data(series, points, shared=True)

    def scipy() -> Callable[[], Any]:
        from scipy.interpolate import make_interp_spline

        columns = np.ascontiguousarray(y.T)
        return lambda: make_interp_spline(x, columns, check_finite=False)

    def agree(ours: js.Spline, theirs: Any) -> None:
        assert_agree(ours(GRID), theirs(GRID).T)

    peer = Peer("SciPy, `make_interp_spline` with 2-D y", scipy, agree)
    return Case(lambda: js.interpolate(x, y), [peer])


def _own_x(series: int, points: int) -> Case:
    x, y = _data(series, points, shared=False)
    few = series // 16

    def interpax() -> Callable[[], Any]:
        from interpax import CubicSpline

        build = jax.jit(jax.vmap(lambda x, y: CubicSpline(x, y, check=False)))
        arrays = jax.device_put((x, y))
        return lambda: build(*arrays)

    def agree_with_interpax(ours: js.Spline, theirs: Any) -> None:
        assert_agree(ours(GRID), jax.vmap(lambda spline: spline(GRID))(theirs))

    def scipy() -> Callable[[], Any]:
        from scipy.interpolate import make_interp_spline

        rows = list(zip(x[:few], y[:few], strict=True))
        return lambda: [make_interp_spline(*row, check_finite=False) for row in rows]

    def agree_with_scipy(ours: js.Spline, theirs: list[Any]) -> None:
        assert_agree(ours(GRID), [spline(GRID) for spline in theirs])

    peers = [
        Peer("`vmap` of interpax's `CubicSpline`", interpax, agree_with_interpax),
        Peer("SciPy, loop of `make_interp_spline`", scipy, agree_with_scipy, share=few / series),
    ]
    return Case(lambda: js.interpolate(x, y), peers)


JOBS = [
    Job("4096 x 256, shared grid", lambda: _shared_grid(4096, 256)),
    Job("4096 x 256, own x", lambda: _own_x(4096, 256)),
    Job("One series of 10^6 points", lambda: _shared_grid(1, 10**6)),
]
