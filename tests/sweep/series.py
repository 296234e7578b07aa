"""Seeded series of 2 to 40 points that are hard to fit."""

from typing import NamedTuple

import numpy as np

LENGTH, KNOTS = 40, 6


def _clusters(rng, n):
    centres = rng.random(rng.integers(2, 9))
    return np.resize(centres, n) + 10 ** rng.uniform(-6, -1.5) * rng.normal(size=n)


def _near_ties(rng, n):
    return np.resize(rng.random(max(n // 2, 2)), n) + 10 ** rng.uniform(-14, -4) * rng.random(n)


def _gap(rng, n):
    x = rng.random(n)
    return x + (x > rng.uniform(0.2, 0.8)) * 10 ** rng.uniform(-0.5, 1.5)


def _far_point(rng, n):
    return np.r_[rng.random(n - 1), rng.choice([-1, 1]) * 10 ** rng.uniform(0.5, 4)]


LAYOUTS = {
    "scattered": lambda rng, n: rng.random(n),
    "ties": lambda rng, n: np.resize(rng.random(max(n // 3, 2)), n),
    "clusters": _clusters,
    "near ties": _near_ties,
    "gap": _gap,
    "far point": _far_point,
}


def _few_points(rng, n, sign):
    weights = np.ones(n)
    weights[rng.integers(0, n, rng.integers(1, 4))] = 10 ** (sign * rng.uniform(6, 18))
    return weights


WEIGHTS = {
    "equal": lambda rng, n: np.ones(n),
    "mild": lambda rng, n: 10 ** rng.uniform(-1, 1, n),
    "heavy": lambda rng, n: _few_points(rng, n, 1),
    "light": lambda rng, n: _few_points(rng, n, -1),
    "wild": lambda rng, n: 10 ** (rng.uniform(2, 9) * rng.uniform(-1, 1, n)),
}


class Series(NamedTuple):
    """One series, or a batch that is padded with NaN."""

    x: np.ndarray
    y: np.ndarray
    counts: np.ndarray
    shares: np.ndarray
    weights: np.ndarray
    knots: np.ndarray
    lam: np.ndarray
    kind: str


def series(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(2, rng.choice([12, LENGTH, LENGTH]) + 1)
    layout, weighting = rng.choice(list(LAYOUTS)), rng.choice(list(WEIGHTS))
    x, weights = LAYOUTS[layout](rng, n), WEIGHTS[weighting](rng, n)
    x = (x + (rng.random() < 0.3) * 10 ** rng.uniform(0, 6)) * 10 ** rng.uniform(-3, 3)
    extent = np.ptp(x)
    signal = np.sin(rng.uniform(1, 9) * (x - x.min()) / extent + rng.uniform(0, 6))
    y = signal + 10 ** rng.uniform(-2, 0) * rng.normal(size=n)
    y = (y + (rng.random() < 0.3) * 10 ** rng.uniform(0, 6)) * 10 ** rng.uniform(-3, 3)
    counts = rng.poisson(np.exp(rng.uniform(1, 5) + signal)).astype(float)
    shares = rng.binomial(20, 1 / (1 + np.exp(-signal))) / 20
    levels = np.linspace(0, 1, KNOTS + 2)[1:-1]
    knots = np.quantile(np.unique(x) if rng.random() < 0.5 else [x.min(), x.max()], levels)
    lam = extent**3 * rng.choice(weights) * 10 ** rng.uniform(-8, 2)
    return Series(x, y, counts, shares, weights, knots, lam, f"{layout}, {weighting}")


def padded(many):
    """The series as one batch."""
    fields = list(zip(*many, strict=True))
    points = [
        [np.pad(values, (0, LENGTH - len(values)), constant_values=np.nan) for values in field]
        for field in fields[:5]
    ]
    return Series(*map(np.array, points + fields[5:]))
