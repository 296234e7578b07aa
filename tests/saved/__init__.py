"""A file of each format version, holding every kind of result, and the answers that it gave.

`python -m tests.saved` writes those of the current version. Released ones must never change.
"""

import functools
from pathlib import Path

import jax
import numpy as np

import jaxsplines as js
from jaxsplines._io.file_format import CLASSES, fields_of
from tests.support import AT, INDEX, X, Y

FOLDER = Path(__file__).parent

# Timestamps, which float32 could not measure from zero. The last series has no data.
START, LENGTH = 1.8e9, 390.0
TIMES, QUERY = START + LENGTH * X, START + LENGTH * AT
SERIES = np.stack([Y, np.where(INDEX == 7, np.nan, Y[::-1]), Y * np.nan])
DOMAIN = (START, START + LENGTH)
CUBIC = js.BSplineBasis(3)
TERMS = {"time": js.Penalized(CUBIC, lam=1e4), "shift": js.Factor()}


def _table(times):
    return {"time": times, "shift": np.resize(["day", "night"], len(times))}


def _on_series(fitter, *arguments, y=SERIES, **options):
    return lambda: fitter(TIMES, y, *arguments, **options).compact()


def _periodic_candidates():
    return [js.PeriodicBasis(knots, domain=DOMAIN) for knots in (3, 5)]


KINDS = {
    "unplaced basis": functools.partial(js.ns, df=4),
    "basis": lambda: js.TruncatedPowerBasis(2, degree=0).place(TIMES),
    "periodic basis": lambda: _periodic_candidates()[0],
    "spline": lambda: js.fit(TIMES, SERIES, CUBIC).spline.antiderivative(),
    "least squares": _on_series(js.fit, CUBIC),
    "with data": lambda: js.fit(TIMES, SERIES, CUBIC, weights=1.0 + INDEX % 4),
    "dates": lambda: js.fit(TIMES.round().astype("datetime64[s]"), SERIES, CUBIC).compact(),
    "penalised": _on_series(js.smooth, js.NaturalBasis(3), lam=1e5),
    "smoothing spline": _on_series(js.smooth, lam=1e5),
    "selection": lambda: js.select(TIMES, SERIES, _periodic_candidates(), shared=True).compact(),
    "free knots": _on_series(js.fit_free_knots, js.BSplineBasis(2, 1), search=False, history=True),
    "counts": _on_series(js.fit, CUBIC, y=np.round(4 + 3 * SERIES), family="poisson"),
    "constrained": _on_series(js.fit, CUBIC, constraint="decreasing"),
    "additive": lambda: js.fit_additive(_table(TIMES), SERIES, TERMS),
    "KAN": lambda: js.nn.KANLayer(3, 2, 2, learn_knots=True, key=jax.random.key(0)),
    "learnable": lambda: js.nn.LearnableSpline(2, constraint="increasing", key=jax.random.key(0)),
}


def answers(result):
    """What a user would ask of a result, as a dict of arrays."""
    if isinstance(result, js.Selection):
        return {"scores": result.scores, "best": result.best, **answers(result.fit)}
    if isinstance(result, js.Basis | js.Spline):
        return {"values": result(QUERY)}
    if isinstance(result, js.nn.KANLayer | js.nn.LearnableSpline):
        return {"values": result(AT)}
    if isinstance(result, js.AdditiveFit):
        table, lam = _table(QUERY), result.lam["time"]
        errors = result.standard_error(table)
        return {"values": result(table), "errors": errors, "lam": lam, "fitted": result.fitted}
    asked = {"values": result(QUERY), "errors": result.standard_error(QUERY)}
    if result.history is not None:
        asked["path"] = result.history.knots[:2, :5] - START
    asked |= {name: getattr(result, name) for name in ("status", "edf", "lam", "aic")}
    if result._data is not None:
        asked["residuals"] = result.residuals
    return asked


def schema():
    """The names that give a file its meaning."""
    return {
        "classes": {name: list(fields_of(cls)) for name, cls in CLASSES.items()},
        "flags": {flag.name: flag.value for flag in js.Status},
    }


def layout(result):
    """The structure of a result and the shapes of its arrays."""
    return jax.tree.structure(result), [np.shape(leaf) for leaf in jax.tree.leaves(result)]
