"""Counts and additive models, against mgcv."""

from typing import Any

import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job
from benchmarks.r import r_peer

# mgcv's P-splines with k = 12, on the knots that KNOTS gives it.
BASIS = js.BSplineBasis(8, domain=(0, 1), placement="uniform")
KNOTS = "-3:12 / 9"


def _same_fitted_values(ours: Any, theirs: np.ndarray) -> None:
    fitted = np.atleast_2d(ours.fitted)[: len(theirs)]
    np.testing.assert_allclose(fitted, theirs, rtol=0, atol=0.01 * theirs.std())


def counts(shared: bool, series: int = 2000, points: int = 256, few: int = 24) -> Case:
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(points if shared else (series, points)))
    y = rng.poisson(np.exp(1 + np.sin(rng.uniform(3, 12, (series, 1)) * x))).astype(float)
    body = f"""a <- x[i, ]; b <- y[i, ]
        fitted(gam(b ~ s(a, bs = "ps", k = 12), poisson, knots = list(a = {KNOTS}),
                   method = "REML"))"""
    arrays = {"x": np.broadcast_to(x, y.shape)[:few], "y": y[:few]}
    options: dict[str, Any] = {"count": few, "share": few / series, "packages": ["mgcv"]}
    peer = r_peer("loop of mgcv's `gam`", body, arrays, _same_fitted_values, **options)
    return Case(lambda: js.smooth(x, y, BASIS, family="poisson", penalty="difference"), [peer])


def three_terms(rows: int = 10**5) -> Case:
    rng = np.random.default_rng(0)
    a, b, c = rng.random((3, rows))
    table = {"a": a, "b": b, "c": c}
    table["y"] = np.sin(6 * a) + np.abs(b - 0.4) + c**2 + rng.normal(size=rows)
    terms = dict.fromkeys("abc", js.Penalized(BASIS, penalty="difference"))
    formula = "y ~ " + " + ".join(f's({name}, bs = "ps", k = 12)' for name in terms)
    knots = ", ".join(f"{name} = {KNOTS}" for name in terms)
    peers = [
        r_peer(
            f"mgcv's `bam(discrete={discrete})`",
            f"fitted(bam({formula}, knots = list({knots}), discrete = {discrete}))",
            table,
            _same_fitted_values,
            packages=["mgcv"],
        )
        for discrete in ("TRUE", "FALSE")
    ]
    return Case(lambda: js.fit_additive(table, "y", terms), peers)


JOBS = [
    Job("Poisson, 2000 x 256, 12 coefficients, REML, shared grid", lambda: counts(True)),
    Job("The same, own x", lambda: counts(False)),
    Job("Three penalised terms, 100,000 rows, REML", three_terms),
]
