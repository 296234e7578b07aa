"""Long tables against pandas, and scikit-learn features against a SciPy loop."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree


def long_table(text_ids: bool, series: int = 10**5, rows: int = 10**7) -> Case:
    import pandas as pd

    rng = np.random.default_rng(0)
    ids = rng.integers(0, series, rows)
    if text_ids:
        ids = pd.array([f"sensor {i}" for i in range(series)], "string").take(ids)
    table = pd.DataFrame({"id": ids, "x": rng.random(rows), "y": rng.random(rows)})

    def ours() -> Any:
        data = js.from_long(table, series="id", x="x", y="y")
        return data.x, data.y

    def by_hand() -> Any:
        """Several times as fast as `sort_values` and `pivot`."""
        codes, names = pd.factorize(table.id, sort=True)
        places = table.groupby(codes).cumcount().to_numpy()
        x, y = np.full((2, len(names), places.max() + 1), np.nan)
        x[codes, places], y[codes, places] = table.x, table.y
        order = np.argsort(x, kind="stable")
        return np.take_along_axis(x, order, 1), np.take_along_axis(y, order, 1)

    peer = Peer(
        "pandas `factorize`, `cumcount` and NumPy", lambda: by_hand, np.testing.assert_equal
    )
    return Case(ours, [peer])


def features(series: int = 4096, points: int = 256, knots: int = 16, share: float = 1 / 4) -> Case:
    from jaxsplines.sklearn import SplineFeatures

    rng = np.random.default_rng(0)
    x = np.arange(points, dtype=float)
    rows = np.sin(x / 20) + rng.normal(size=(series, points))
    rows[:, 1:-1][rng.random((series, points - 2)) < 0.1] = np.nan
    transformer = SplineFeatures(js.BSplineBasis(knots))
    inner = np.linspace(0, points - 1, knots + 2)[1:-1]

    def prepare() -> Callable[[], Any]:
        from scipy.interpolate import splrep

        def coefficients(row: np.ndarray) -> np.ndarray:
            present = ~np.isnan(row)
            return splrep(x[present], row[present], t=inner)[1][:-4]

        return lambda: np.array([coefficients(row) for row in rows[: int(series * share)]])

    peer = Peer("`splrep` loop", prepare, assert_agree, share=share)
    return Case(lambda: transformer.fit_transform(rows), [peer])


JOBS = [
    Job(
        "`from_long`: 10,000,000 shuffled rows, 100,000 text ids",
        functools.partial(long_table, text_ids=True),
    ),
    Job("`SplineFeatures`: 4096 rows of 256 points, 10% missing, 16 knots", features),
]
