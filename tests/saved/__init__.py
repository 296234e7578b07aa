"""Files of each format version, holding every kind of result, and the answers that they gave.

`python -m tests.saved` writes those of the current version. Released ones must never change.
Release 0.1.0 wrote `format-1`, which holds `KINDS`, and `format-1-more`, which holds `MORE_KINDS`.
"""

import functools
import json
from pathlib import Path

import jax
import numpy as np

import jaxsplines as js
from tests.support import AT, INDEX, X, Y

FOLDER = Path(__file__).parent

# Timestamps, which float32 could not measure from zero. The last series has no data.
START, LENGTH = 1.8e9, 390.0
TIMES, QUERY = START + LENGTH * X, START + LENGTH * AT
DATES = TIMES.round().astype("datetime64[s]")
SERIES = np.stack([Y, np.where(INDEX == 7, np.nan, Y[::-1]), Y * np.nan])
COUNTS = np.round(4 + 3 * SERIES)
WEIGHTS, OFFSET = 1.0 + INDEX % 4, 0.1 * (INDEX % 3)
DOMAIN = (START, START + LENGTH)
CUBIC, KINKED = js.BSplineBasis(3), js.BSplineBasis(2, 1)
TERMS = {"time": js.Penalized(CUBIC, lam=1e4), "shift": js.Factor()}


def _table(times):
    shifts = np.resize(["day", "night"], len(times))
    return {"time": times, "shift": shifts, "load": np.cos(np.arange(len(times)))}


def _with_data(fitter, *arguments, y=SERIES, **options):
    return lambda: fitter(TIMES, y, *arguments, **options)


def _compact(fitter, *arguments, **options):
    return lambda: _with_data(fitter, *arguments, **options)().compact()


def _periodic_candidates():
    return [js.PeriodicBasis(knots, domain=DOMAIN) for knots in (3, 5)]


def _additive_counts():
    terms = {"time": js.Penalized(CUBIC), "load": js.Linear()}
    return js.fit_additive(_table(TIMES), COUNTS, terms, family="poisson", offset=OFFSET).compact()


_poisson = functools.partial(_with_data, y=COUNTS, family="poisson")
# The knots leave the middle B-spline without a point.
_CROWDED = js.BSplineBasis(START + np.array([191.0, 194.0, 197.0]), 1)

# How to make each kind of result, and what to ask of it besides its values. Every question
# costs a compilation, so each kind gets those that reach what is special about it.
_USUAL = "errors status edf lam aic"
KINDS = {
    "unplaced basis": (functools.partial(js.ns, df=4), ""),
    "basis": (lambda: js.TruncatedPowerBasis(2, degree=0).place(TIMES), ""),
    "periodic basis": (lambda: _periodic_candidates()[0], ""),
    "spline": (lambda: js.fit(TIMES, SERIES, CUBIC).spline.antiderivative(), ""),
    "least squares": (_compact(js.fit, CUBIC), _USUAL),
    "with data": (_with_data(js.fit, CUBIC, weights=WEIGHTS), f"{_USUAL} residuals"),
    "dates": (
        lambda: js.fit(DATES, SERIES, CUBIC).compact(),
        _USUAL,
    ),
    "penalised": (_compact(js.smooth, js.NaturalBasis(3), lam=1e5), _USUAL),
    "smoothing spline": (_compact(js.smooth, lam=1e5), _USUAL),
    "selection": (
        _compact(js.select, _periodic_candidates(), shared=True),
        f"scores best {_USUAL}",
    ),
    "free knots": (
        _compact(js.fit_free_knots, KINKED, search=False, history=True),
        f"{_USUAL} path",
    ),
    "counts": (_compact(js.fit, CUBIC, y=COUNTS, family="poisson"), _USUAL),
    "constrained": (_compact(js.fit, CUBIC, constraint="decreasing"), _USUAL),
    "additive": (lambda: js.fit_additive(_table(TIMES), SERIES, TERMS), "errors lam fitted"),
    "KAN": (lambda: js.nn.KANLayer(3, 2, 2, learn_knots=True, key=jax.random.key(0)), ""),
    "learnable": (
        lambda: js.nn.LearnableSpline(2, constraint="increasing", key=jax.random.key(0)),
        "",
    ),
}
MORE_KINDS = {
    "float32": (_compact(js.fit, CUBIC, weights=WEIGHTS), "errors covariance aic loocv"),
    "float32 counts": (
        _compact(js.fit, CUBIC, y=COUNTS, family="poisson"),
        "errors aic dispersion",
    ),
    "float32 smoothing spline": (_with_data(js.smooth, lam=1e5), "lam residuals"),
    "penalised with data": (
        _with_data(js.smooth, CUBIC, lam=2.0, penalty="difference", offset=OFFSET),
        "errors lam aic loocv leverage fitted",
    ),
    "smoothing spline with data": (_with_data(js.smooth, lam=1e5), "errors lam aic residuals"),
    "counts with offset": (_poisson(js.fit, CUBIC, offset=OFFSET), "aic loocv residuals"),
    "constrained penalised": (
        _with_data(js.smooth, CUBIC, lam=1e4, constraint="decreasing"),
        "lam leverage",
    ),
    "constrained counts": (_poisson(js.fit, CUBIC, constraint="decreasing"), "aic leverage"),
    "penalised counts": (_poisson(js.smooth, CUBIC, lam=1e5), "errors lam"),
    "constrained penalised counts": (
        _compact(js.smooth, CUBIC, y=COUNTS, family="poisson", lam=1e5, constraint="decreasing"),
        "errors covariance lam aic loocv dispersion",
    ),
    "shared free knots": (
        _with_data(js.fit_free_knots, KINKED, search=False, shared=True),
        "errors knot_standard_errors",
    ),
    "adaptive": (_compact(js.fit_adaptive, degree=1, max_knots=4), "n_knots covariance aic loocv"),
    "rank-deficient": (_with_data(js.fit, _CROWDED), "status edf errors"),
    "ridge": (
        _compact(js.smooth, js.TruncatedPowerBasis(3, 1), lam=1e3, penalty="ridge"),
        "errors lam aic loocv",
    ),
    "additive counts": (_additive_counts, "errors lam aic loocv dispersion"),
    "selection by series": (
        _with_data(js.select, [js.BSplineBasis(1), CUBIC], criterion="bic"),
        "scores best n_knots residuals",
    ),
    "mixed selection": (_with_data(js.select, [CUBIC, KINKED], criterion="aic"), "scores best"),
}

LATER_KINDS = {
    "float32 with a level": (_with_data(js.fit, CUBIC, y=SERIES + 1e6), "errors residuals"),
    "float32 interpolant": (lambda: js.interpolate(TIMES, SERIES[0] + 1e6), ""),
    "zoned": (lambda: js.BSplineBasis(2).place([f"{date}Z" for date in DATES]), ""),
    "additive with an offset column": (
        lambda: js.fit_additive(_table(TIMES), SERIES, TERMS, offset="load").compact(),
        "",
    ),
}
EVERY_KIND = KINDS | MORE_KINDS | LATER_KINDS


def answer(result, question):
    """What a user would get from a result, as an array."""
    if isinstance(result, js.Selection) and question not in ("scores", "best"):
        return answer(result.fit, question)
    additive = isinstance(result, js.AdditiveFit)
    query = _table(QUERY) if additive else QUERY
    if isinstance(result, js.Basis):
        result = result.place(query)
    if question == "values":
        return result(AT if isinstance(result, js.nn.KANLayer | js.nn.LearnableSpline) else query)
    if question == "errors":
        return result.standard_error(query)
    if question == "path":
        return result.history.knots[:2, :5] - START
    return result.lam["time"] if additive and question == "lam" else getattr(result, question)


def write(name, kinds):
    """Save a result of each kind in `name.npz`, and its answers in `name.json`."""
    results, answers = {}, {}
    for kind, (make, questions) in kinds.items():
        # A selection among several kinds of basis has no fit, and so no values.
        asked = questions.split() + ["values"] * (kind != "mixed selection")
        with jax.enable_x64(not kind.startswith("float32")):
            results[kind] = make()
            answers[kind] = {key: np.asarray(answer(results[kind], key)).tolist() for key in asked}
    js.save(FOLDER / f"{name}.npz", results, compact=False)
    record = {"flags": {flag.name: flag.value for flag in js.Status}, "answers": answers}
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for section, entries in record.items()
    )
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
