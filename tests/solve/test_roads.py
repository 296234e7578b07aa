"""One least-squares problem has one answer, by whichever fitter it reaches the solver."""

import numpy as np
import pytest
from scipy.optimize import brentq

import jaxsplines as js
from tests.support import clamped, dense_solve, scipy_design

pytestmark = pytest.mark.filterwarnings("ignore::jaxsplines.FitWarning")
KNOTS, POINTS = np.linspace(0, 1, 7)[1:-1], 72
BASIS, KNOT_VECTOR = js.BSplineBasis(KNOTS, domain=(0, 1)), clamped(KNOTS, (0, 1))
GRID = np.linspace(0, 1, 50)


def _additive(x, y, weights):
    fit = js.fit_additive({"x": x}, y, {"x": BASIS}, weights=weights)
    return fit.status, fit({"x": GRID})


def _univariate(fitter, **options):
    def road(x, y, weights):
        fit = fitter(x, y, BASIS, weights=weights, **options)
        return fit.status, fit(GRID)

    return road


ROADS = {
    "fit": _univariate(js.fit),
    "smooth at lam 0": _univariate(js.smooth, lam=0),
    "slack constraint": _univariate(js.fit, constraint="increasing"),
    "one additive term": _additive,
}


def problem(seed):
    """Rising data whose weighted design has a condition between 1e2 and 1e6, and their exact fit.

    A B-spline either barely reaches its points, or meets only a tight cluster of them.
    """
    rng = np.random.default_rng(seed)
    condition, weights = 10 ** min(rng.uniform(2, 6.5), 6), rng.uniform(0.2, 2, POINTS)
    spread, few = rng.random(POINTS - 4), np.sort(rng.uniform(0.2, 1, 4))
    layouts = [
        lambda size: np.r_[spread * 5 / 6, 5 / 6 + size * few / 6],
        lambda size: np.r_[(1 + 5 * spread) / 6, (1 - size * few) / 6],
        lambda size: np.r_[spread * 4 / 6, 0.88 + size * few / 10],
    ]
    layout = layouts[seed % len(layouts)]

    def excess(log_size):
        design = scipy_design(layout(np.exp(log_size)), KNOT_VECTOR)
        return np.log(np.linalg.cond(design * np.sqrt(weights)[:, None]) / condition)

    x = layout(1 if excess(0) > 0 else np.exp(brentq(excess, -16, 0)))
    design, rising = scipy_design(x, KNOT_VECTOR), np.cumsum(rng.uniform(0.5, 1, BASIS.size))
    # Noise that the design cannot see keeps the optimum rising, so that no constraint binds.
    noise = rng.normal(0, 0.01, POINTS)
    y = design @ (rising - dense_solve(design, noise, weights)) + noise
    return x, y, weights, scipy_design(GRID, KNOT_VECTOR) @ dense_solve(design, y, weights)


@pytest.mark.parametrize("road", ROADS)
def test_every_road_agrees_with_the_svd_up_to_condition_1e6(road, x64):
    for seed in range(90):
        x, y, weights, expected = problem(seed)
        status, values = ROADS[road](x, y, weights)
        assert status == 0, seed
        assert np.abs(values - expected).max() < 1e-7 * y.std(), seed
