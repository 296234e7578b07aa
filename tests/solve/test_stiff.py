"""Weights that differ by more than normal equations can hold."""

import jax
import numpy as np
import pytest

import jaxsplines as js
from tests.support import AT, INDEX, NOISE, X, Y, assert_close, central_difference, no_compilation
from tests.sweep import exact

KNOTS, LAM = np.array([0.25, 0.5, 0.75]), 1e-3
BASIS, SPACE = js.BSplineBasis(KNOTS), exact.Space(X, KNOTS)
# Three anchors, one of them at an end, where a B-spline meets it alone.
WEIGHTS = np.where(np.isin(INDEX, [0, 13, 27]), np.array([[1e9], [1e15], [1e21], [1e30]]), 1)


def test_one_heavy_point_among_near_ties_gives_the_weighted_line(x64):
    x = np.repeat([0.06, 0.882, 0.894, 0.923], 2) + np.tile([0, 1e-7], 4)
    y = np.array([1.2, -0.1, 0.2, 2.1, -1.5, 0.8, -1.1, -0.4])
    weights = np.where(np.arange(8) == 2, 1e13, 1)
    fit = js.smooth(x, y, js.BSplineBasis(6), weights=weights, lam=[1e20, np.inf])
    assert fit.ok.all()
    line = np.polyval(np.polyfit(x, y, 1, w=weights**0.5), x)
    assert_close(fit(x), [line, line], atol=1e-8)


def test_anchors_leave_the_curve_and_its_statistics_exact(dtype, tol):
    fit = js.smooth(X, Y, BASIS, weights=WEIGHTS, lam=LAM)
    answers = [exact.solve(SPACE, Y, weights, LAM) for weights in WEIGHTS]
    assert fit.ok.all()
    assert_close(fit.fitted, [a.fitted for a in answers], atol=tol)
    assert_close(fit.rss, [a.rss for a in answers], rtol=10 * tol)
    assert_close(fit.leverage, [a.leverages() for a in answers], atol=tol)
    errors = np.sqrt([a.leverages() for a in answers] / WEIGHTS) * np.asarray(fit.sigma)[:, None]
    assert_close(fit.standard_error(X), errors, atol=1e-3 * errors.max())


def test_derivatives_hold_at_anchors(x64):
    def curve(x, y):
        return js.smooth(
            x, y, js.BSplineBasis(KNOTS, domain=(-0.1, 1.1)), weights=WEIGHTS[1], lam=LAM
        )(AT).sum()

    # JAX 0.12 remembers the float32 version of a NumPy array that another test has passed it.
    direction, (by_x, by_y) = np.cos(INDEX), jax.jit(jax.grad(curve, (0, 1)))(X.copy(), Y.copy())
    assert_close(
        by_x @ direction, central_difference(lambda x: curve(x, Y), X, direction), rtol=1e-5
    )
    assert_close(
        by_y @ direction, central_difference(lambda y: curve(X, y), Y, direction), rtol=1e-5
    )


@pytest.mark.parametrize("basis", [None, BASIS], ids=["exact", "basis"])
def test_leave_one_out_chooses_alike_however_heavy_the_anchors(x64, basis):
    fit = js.smooth(X, Y, basis, weights=WEIGHTS, criterion="loocv")
    assert_close(fit.edf, fit.edf[0], rtol=1e-3)


def test_many_series_on_one_grid_are_repaired_too(x64):
    fit = js.fit(X, np.tile(Y, (8, 1)), BASIS, weights=WEIGHTS[1])
    assert fit.ok.all()
    assert_close(fit.fitted[3], exact.solve(SPACE, Y, WEIGHTS[1]).fitted, atol=1e-9)


def test_an_anchor_does_not_hide_a_free_knot():
    y = np.abs(X - 0.3) + np.where(np.isin(INDEX, [0, 39]), 0, NOISE / 10)
    weights = np.where(np.isin(INDEX, [0, 39]), 1e15, 1)
    fit = js.fit_free_knots(X, y, js.BSplineBasis(1, degree=1), weights=weights)
    assert fit.ok
    assert_close(fit.knots, [0.3], atol=0.01)


def test_a_fit_that_has_needed_repairs_compiles_nothing_more():
    basis = js.BSplineBasis(5, degree=2)
    with pytest.warns(js.FitWarning, match="RANK_DEFICIENT"):
        gappy = js.fit(X, np.where(X < 0.6, Y, np.nan), basis)
    with no_compilation():
        whole = js.fit(X, Y, basis)
    assert gappy.status == js.Status.RANK_DEFICIENT and whole.ok
