"""A constrained smoother that was given no basis."""

import numpy as np
import pytest
from scipy.optimize import isotonic_regression

import jaxsplines as js
from tests.support import AT, X, Y, assert_close


def test_padding_changes_neither_the_knots_nor_the_curve():
    x = np.stack([X, np.where(X < 0.6, X, np.nan)])
    both, short = (
        js.smooth(x, y, lam=1e-4, constraint="increasing")
        for x, y in [(x, Y + 6 * X), (X[:24], (Y + 6 * X)[:24])]
    )
    assert both.n_knots.tolist() == [38, 22] and both.ok.all()
    assert_close(both.knots[1, :22], short.knots, atol=1e-7)
    assert_close(both(AT[:2])[1], short(AT[:2]), atol=1e-5)


@pytest.mark.parametrize("rising", [True, False])
def test_a_lam_of_zero_gives_isotonic_regression(rng, rising):
    y = np.cumsum(rng.exponential(size=40) ** 3) if rising else Y + 6 * X
    fit = js.smooth(X**3, y, lam=0, constraint="increasing")
    assert fit.ok
    assert_close(fit.fitted, isotonic_regression(y).x, atol=1e-4 * y.std())
