"""Checks of the main paths as users run them: in float32, with XLA's optimiser on.

The rest of the suite turns the optimiser off, so `test_optimised.py` runs each of these in a
process of its own. The batches are large enough to take several tiles.
"""

import sys

import jax
import numpy as np
from scipy.interpolate import make_interp_spline, make_lsq_spline, make_smoothing_spline

import jaxsplines as js
from tests.support import AT, assert_close, clamped, scipy_design

RNG, KNOTS = np.random.default_rng(0), np.linspace(0, 1, 8)[1:-1]
BASIS, KNOT_VECTOR = js.BSplineBasis(KNOTS, domain=(0, 1)), clamped(KNOTS, (0, 1))
X = (np.arange(128) + RNG.uniform(0.2, 0.8, (1100, 128))) / 128
Y = np.sin(6 * X) + RNG.normal(0, 0.1, X.shape)
CHECKED = [0, 555, 1099]


def agree(fit, peer):
    assert_close(np.asarray(fit(AT))[CHECKED], [peer(i)(AT) for i in CHECKED], 1e-4 * Y.std())


def least_squares():
    agree(js.fit(X, Y, BASIS), lambda i: make_lsq_spline(X[i], Y[i], KNOT_VECTOR))
    agree(js.fit(X[0], Y, BASIS), lambda i: make_lsq_spline(X[0], Y[i], KNOT_VECTOR))
    gradient = jax.jit(jax.grad(lambda y: js.fit(X, y, BASIS)(0.5).sum()))(Y)
    for i in CHECKED:
        hat = scipy_design(0.5, KNOT_VECTOR) @ np.linalg.pinv(scipy_design(X[i], KNOT_VECTOR))
        assert_close(gradient[i], hat, 1e-6)


def interpolation_and_smoothing():
    agree(js.interpolate(X, Y), lambda i: make_interp_spline(X[i], Y[i]))
    fit = js.smooth(X, Y)
    agree(fit, lambda i: make_smoothing_spline(X[i], Y[i], lam=fit.lam[i]))


def counts():
    y = RNG.poisson(np.exp(2 + Y))
    fit = js.smooth(X, y, BASIS, family="poisson")
    assert fit.ok.all()
    # At the optimum, the score balances the penalty.
    for i in CHECKED:
        design, c = scipy_design(X[i], KNOT_VECTOR), np.asarray(fit.coefficients, float)[i]
        score = design.T @ (y[i] - np.exp(design @ c))
        assert_close(score, fit.lam[i] * BASIS.penalty() @ c, 1e-3)


CHECKS = {check.__name__: check for check in (least_squares, interpolation_and_smoothing, counts)}

if __name__ == "__main__":
    CHECKS[sys.argv[1]]()
    print("agreed")
