"""A file of each format version, holding every kind of result, and the answers that it gave.

`python -m tests.saved` writes those of the current version. Released ones must never change.
"""

import functools
from pathlib import Path

import jax
import numpy as np

import jaxsplines as js
from jaxsplines._edges.file_format import CLASSES, fields_of
from tests.support import AT, INDEX, X, Y

FOLDER = Path(__file__).parent

# Timestamps, which float32 could not measure from zero. The last series has no data.
START, LENGTH = 1.8e9, 390.0
TIMES, QUERY = START + LENGTH * X, START + LENGTH * AT
SERIES = np.stack([Y, np.where(INDEX == 7, np.nan, Y[::-1]), Y * np.nan])
DOMAIN = (START, START + LENGTH)
CUBIC = js.BSplineBasis(3)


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
}


def answers(result):
    """What a user would ask of a result, as a dict of arrays."""
    if isinstance(result, js.Selection):
        return {"scores": result.scores, "best": result.best, **answers(result.fit)}
    if isinstance(result, js.Basis | js.Spline):
        return {"values": result(QUERY)}
    asked = {"values": result(QUERY), "errors": result.standard_error(QUERY)}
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
