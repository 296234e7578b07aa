"""`js.smooth` against R and interpax. On a CPU, our time includes converting the NumPy inputs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree
from benchmarks.r import r_peer

_SERIES, _POINTS = 4096, 256
_LAM = 1e-2


def _data(shared: bool, series: int = _SERIES, points: int = _POINTS) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    x = (np.arange(points) + rng.uniform(0.1, 0.9, (1 if shared else series, points))) / points
    y = np.sin(6 * x) + rng.normal(0, 0.3, (series, points))
    return (x[0] if shared else x), y


def _same_curves(tolerance: float, share: float = 1.0) -> Callable[[js.Fit, Any], None]:
    """That `share` of the peer's curves are ours. A local search misses some minima."""

    def agree(ours: js.Fit, theirs: Any) -> None:
        errors = np.abs(np.asarray(ours.fitted)[: len(theirs)] - theirs).max(axis=1)
        assert np.mean(errors < tolerance) >= share, np.sort(errors)

    return agree


def _r_loop(name: str, body: str, x: Any, y: Any, count: int, **options: Any) -> Peer:
    arrays = {"x": np.broadcast_to(x, y.shape)[:count], "y": y[:count]}
    return r_peer(name, body, arrays, count=count, share=count / len(y), **options)


def automatic(shared: bool, criterion: str) -> Case:
    x, y = _data(shared)

    def ours(criterion: str) -> js.Fit:
        return js.smooth(x, y, criterion=criterion)

    def agree(_: js.Fit, theirs: Any) -> None:
        _same_curves(0.01, share=0.9)(ours("gcv"), theirs)

    body = "smooth.spline(x[i, ], y[i, ], all.knots = TRUE)$y"
    peer = _r_loop("R `smooth.spline`", body, x, y, 256, agree=agree)
    return Case(functools.partial(ours, criterion), [peer])


def fixed() -> Case:
    x, y = _data(shared=False)
    count = 256

    def prepare() -> Callable[[], Any]:
        from interpax import CubicSmoothingSpline

        def one(x: jax.Array, y: jax.Array) -> Any:
            # interpax's p is relative to this lam, as in csaps.
            span = x[-1] - x[0]
            evenness = 1 + span**2 / ((x[1:] - x[:-1]) ** 2).sum()
            unit = 80 * span**3 / (len(x) ** 2.5 * evenness**0.5)
            return CubicSmoothingSpline(x, y, p=unit / (unit + _LAM), check=False)

        return functools.partial(jax.jit(jax.vmap(one)), x[:count], y[:count])

    def agree(ours: js.Fit, theirs: Any) -> None:
        # Its float32 answer is too far off to compare.
        if theirs.c.dtype == np.float64:
            assert_agree(ours.fitted[:, :-1], theirs.c[:, -1])

    peer = Peer("`vmap` of interpax", prepare, agree, count / _SERIES)
    return Case(lambda: js.smooth(x, y, lam=_LAM), [peer])


def p_splines() -> Case:
    x, y = _data(shared=False)
    basis = js.BSplineBasis(16, domain=(0, 1), placement="uniform")
    body = """a <- x[i, ]; b <- y[i, ]
        fitted(gam(b ~ s(a, bs = "ps", k = 20), knots = list(a = -3:20 / 17), method = "REML"))"""
    peer = _r_loop("mgcv `gam`", body, x, y, 24, agree=_same_curves(1e-3), packages=["mgcv"])
    return Case(lambda: js.smooth(x, y, basis, penalty="difference"), [peer])


def long_series() -> Case:
    x, y = _data(shared=True, series=1, points=10**6)
    return Case(lambda: js.smooth(x, y[0]), [])


JOBS = [
    Job("Automatic lam, shared grid", functools.partial(automatic, True, "reml")),
    Job("Automatic lam, own x", functools.partial(automatic, False, "reml")),
    Job("Fixed lam, own x", fixed),
    Job("20 P-splines, REML, own x", p_splines),
    Job("Automatic lam, one series of 1,000,000 points", long_series),
]
