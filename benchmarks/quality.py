"""Measure how good the answers are: the RSS of free knots, and the coverage of bands."""

import argparse
import warnings
from collections.abc import Callable

import numpy as np
from scipy.interpolate import splrep

import jaxsplines as js
from benchmarks import table

X = np.linspace(0, 1, 200)
CURVES = {
    "Sine": np.sin(8 * X),
    "Peak": np.exp(-(((X - 0.6) / 0.04) ** 2)) + X,
    "Doppler": 2 * np.sqrt(X * (1 - X)) * np.sin(2.1 * np.pi / (X + 0.15)),
    "Jump": np.sin(4 * X) + (X > 0.35),
    "Broken line": 3 * np.abs(X - 0.3) - 4 * np.abs(X - 0.7),
}
KNOTS = {"Sine": 4, "Peak": 5, "Doppler": 12, "Jump": 5, "Broken line": 4}


def _noisy(name: str, count: int) -> np.ndarray:
    return CURVES[name] + np.random.default_rng(0).normal(0, 0.1, (count, len(X)))


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def free_knots(count: int = 40) -> str:
    rows, bound = [], len(X) * 0.1**2
    for name, knots in KNOTS.items():
        y, basis = _noisy(name, count), js.BSplineBasis(knots, 1 if name == "Broken line" else 3)
        best = js.fit_free_knots(X, y, basis, rounds=120).rss
        alone = js.fit_free_knots(X, y, basis, search=False).rss / best
        ratios = js.fit_free_knots(X, y, basis).rss / best
        ours = js.fit_adaptive(X, y, max_rss=bound, max_knots=30).n_knots.mean()
        theirs = np.mean([len(splrep(X, row, s=bound)[0]) - 8 for row in y])
        figures = np.exp(np.log(ratios).mean()), ratios.max(), np.exp(np.log(alone).mean())
        rows.append(
            [name, str(knots), *(f"{a:.3f}" for a in figures), f"{ours:.1f}", f"{theirs:.1f}"]
        )
    header = [
        "Curve",
        "Knots",
        "Default",
        "Its worst",
        "Descent alone",
        "`fit_adaptive`",
        "`splrep`",
    ]
    return _markdown(header, rows)


def coverage(count: int = 1000) -> str:
    fitters: list[tuple[str, str, Callable[[np.ndarray], js.Fit]]] = [
        ("`fit`, 10 knots", "Sine", lambda y: js.fit(X, y, js.BSplineBasis(10))),
        ("`smooth`", "Sine", lambda y: js.smooth(X, y)),
        ("`smooth` by GCV", "Sine", lambda y: js.smooth(X, y, criterion="gcv")),
        ("`smooth`", "Peak", lambda y: js.smooth(X, y)),
        ("`smooth`, 20 knots", "Sine", lambda y: js.smooth(X, y, js.BSplineBasis(20))),
        ("2 free knots", "Broken line", lambda y: js.fit_free_knots(X, y, js.BSplineBasis(2, 1))),
        ("5 free knots", "Peak", lambda y: js.fit_free_knots(X, y, js.BSplineBasis(5))),
        ("5 free knots", "Sine", lambda y: js.fit_free_knots(X, y, js.BSplineBasis(5))),
    ]
    rows = []
    for label, name, fitter in fitters:
        fit, shares = fitter(_noisy(name, count)), []
        for kind, holds in (("confidence", np.mean), ("simultaneous", np.all)):
            lower, upper = np.asarray(fit.interval(X, kind=kind))
            shares.append(holds((lower <= CURVES[name]) & (CURVES[name] <= upper), axis=1).mean())
        rows.append([f"{label}; {name.lower()}", *(f"{share:.1%}" for share in shares)])
    return _markdown(["Fit and true curve", "Pointwise", "Simultaneous"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the tables in the docs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", js.FitWarning)
    for section, measure in {"knot_quality": free_knots, "coverage": coverage}.items():
        print(text := measure(), end="\n\n", flush=True)
        if arguments.write:
            table.write(section, text)
