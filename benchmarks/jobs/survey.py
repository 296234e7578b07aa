"""A seeded sample of features, interfaces and sizes, each against SciPy's fastest call."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree
from benchmarks.jobs.least_squares import noisy_sines

_INTERFACES = ("eager", "jit", "vmap")
# Series, and the range of their points.
_SIZES = ((1, 20, 2000), (1, 10**5, 10**6), (100, 20, 20_000), (100, 20, 20_000), (10**5, 20, 120))
_POINTS_FOR_A_LOOP = 2**16
_AT = np.arange(1, 8) / 8


@dataclasses.dataclass(frozen=True)
class Draw:
    """One point of the space."""

    feature: str
    interface: str
    series: int
    points: int
    knots: int
    degree: int
    shared: bool
    shuffled: bool

    def __str__(self) -> str:
        parts = [f"{self.feature}, {self.interface}: {self.series:,} x {self.points:,}"]
        if self.feature in ("fit", "evaluate"):
            parts.append(f"{self.knots} knots")
        if self.feature != "smooth":
            parts.append(f"degree {self.degree}")
        if self.series > 1:
            parts.append("shared x" if self.shared else "own x")
        return ", ".join(parts + ["shuffled"] * self.shuffled)

    @property
    def knot_vector(self) -> np.ndarray:
        return np.pad(np.linspace(0, 1, self.knots + 2), self.degree, mode="edge")

    @property
    def lam(self) -> float:
        """About ten points to a degree of freedom."""
        return 200 / self.points**3

    def ours(self, x: Any, y: Any) -> Any:
        """For evaluation, y holds the coefficients."""
        if self.feature == "fit":
            inner = self.knot_vector[self.degree + 1 : -self.degree - 1]
            return js.fit(x, y, _basis(tuple(inner), self.degree))
        if self.feature == "smooth":
            return js.smooth(x, y, lam=self.lam)
        if self.feature == "interpolate":
            return js.interpolate(x, y, degree=self.degree)
        return js.Spline(self.knot_vector, y, self.degree)(x)

    def calls_of_scipy(self) -> dict[str, Callable[..., Any]]:
        """Each takes one x in order, unless it evaluates, and y with samples first."""
        from scipy import interpolate as scipy

        t, k = self.knot_vector, self.degree
        calls: dict[str, dict[str, Callable[..., Any]]] = {
            "fit": {
                "make_lsq_spline": lambda x, y: scipy.make_lsq_spline(
                    x, y, t, k, check_finite=False, method="norm-eq"
                ),
                "splrep": lambda x, y: scipy.splrep(x, y, None, 0, 1, k, t=t[k + 1 : -k - 1]),
            },
            "smooth": {
                "make_smoothing_spline": lambda x, y: scipy.make_smoothing_spline(
                    x, y, lam=self.lam
                )
            },
            "interpolate": {
                "make_interp_spline": lambda x, y: scipy.make_interp_spline(
                    x, y, k, check_finite=False
                )
            },
            "evaluate": {
                "BSpline": lambda x, c: scipy.BSpline.construct_fast(t, c, k)(x),
                "PPoly": lambda x, c: scipy.PPoly.from_spline((t, c, k))(x),
            },
        }
        one_at_a_time = ("splrep", "PPoly") if self.shared and self.series > 1 else ()
        return {name: f for name, f in calls[self.feature].items() if name not in one_at_a_time}


@functools.cache
def _basis(knots: tuple[float, ...], degree: int) -> js.Basis:
    return js.BSplineBasis(knots, degree, domain=(0, 1))


def _peer(draw: Draw, name: str, call: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Peer:
    evaluates = draw.feature == "evaluate"
    few = draw.series if draw.shared else min(draw.series, -(-_POINTS_FOR_A_LOOP // draw.points))
    rows = (
        [(x, np.ascontiguousarray(y.T))] if draw.shared else [*zip(x[:few], y[:few], strict=True)]
    )

    def one(x: np.ndarray, y: np.ndarray) -> Any:
        if draw.shuffled and not evaluates:
            order = x.argsort()
            x, y = x[order], y[order]
        return call(x, y)

    def values(result: Any) -> np.ndarray:
        from scipy.interpolate import splev

        if evaluates:
            return result
        return splev(_AT, result) if isinstance(result, tuple) else result(_AT)

    def agree(ours: Any, theirs: list[Any]) -> None:
        expected = np.vstack([values(result).T for result in theirs])
        assert_agree(np.atleast_2d(ours if evaluates else ours(_AT)), expected)

    label = f"`{name}`" if draw.shared else f"loop of `{name}`"
    return Peer(label, lambda: lambda: [one(*row) for row in rows], agree, few / draw.series)


def make(draw: Draw) -> Case:
    rng = np.random.default_rng(1)
    x, y = noisy_sines(draw.series, draw.points, draw.shared)
    # Values that float32 holds exactly and apart, so that the peer's answer is ours.
    x = (np.floor(x * draw.points) + 0.25 + x * draw.points % 1 / 2) / draw.points
    x = x.astype(np.float32).astype(float)
    if draw.shuffled:
        order = rng.permutation(draw.points)
        x, y = np.ascontiguousarray(x[..., order]), np.ascontiguousarray(y[..., order])
    if draw.feature == "evaluate":
        y = rng.normal(size=(draw.series, draw.knots + draw.degree + 1))
    y = y[0] if draw.series == 1 else y
    peers = [_peer(draw, *named, x, y) for named in draw.calls_of_scipy().items()]
    if draw.interface == "eager":
        return Case(functools.partial(draw.ours, x, y), peers)
    function = draw.ours
    if draw.interface == "vmap":
        function = jax.vmap(function, (None if draw.shared else 0, 0))
    return Case(functools.partial(jax.jit(function), *jax.device_put((x, y))), peers)


def draws(seed: int = 0) -> list[Draw]:
    rng = np.random.default_rng(seed)

    def between(least: float, most: float) -> int:
        return round(np.exp(rng.uniform(np.log(least), np.log(most))))

    sample = []
    for feature, size in itertools.product(
        ("fit", "fit", "evaluate", "smooth", "interpolate"), _SIZES
    ):
        series, points = size[0], between(*size[1:])
        interface = str(rng.choice(_INTERFACES[: 2 if series == 1 else 3]))
        knots, degree = between(3, min(points / 6, 1000)), int(rng.choice([1, 3, 5]))
        shared, shuffled = series == 1 or rng.random() < 0.4, rng.random() < 0.4
        sample.append(Draw(feature, interface, series, points, knots, degree, shared, shuffled))
    return sample


JOBS = [Job(str(draw), functools.partial(make, draw)) for draw in draws()]
