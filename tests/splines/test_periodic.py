import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import splev, splrep

import jaxsplines as js
from tests.support import NOISE, X, assert_close

HOURS = 23.5 * X
LEVELS = np.sin(HOURS * np.pi / 12) + NOISE
QUERIES = np.array([23.999, 0.001, 9.0])
DAY = (0, 24)
# Each row is as typed, and then the interior knots that it means.
TYPED = np.array([[0, 6, 12, 18, 24.0], [-21, 8, 38, 27, 20]])
MEANT = [[6, 12, 18], [3, 8, 14, 20]]


def test_knots_count_at_their_phase():
    for typed, meant in zip(TYPED, MEANT, strict=True):
        assert js.PeriodicBasis(typed, domain=DAY).knots.tolist() == meant
    assert js.PeriodicBasis([6, 6, 30, 30], domain=DAY).knots.tolist() == [6, 6]
    assert js.PeriodicBasis([6.1, 30.1, 48], domain=DAY).size == 2
    assert js.PeriodicBasis(jnp.linspace(0, 2 * np.pi, 5), domain=(0, 2 * np.pi)).size == 4
    assert js.PeriodicBasis(TYPED[0], domain=np.array([DAY, DAY])).size == 4


def test_spare_knots_leave_the_seam_smooth():
    fits = jax.jit(lambda knots: js.fit(HOURS, LEVELS, js.PeriodicBasis(knots, domain=DAY)))(TYPED)
    assert fits.ok.all() and fits.edf.tolist() == [4, 5]
    # SciPy takes the last point as the end of the period, and does not fit it.
    forms = [splrep(np.r_[HOURS, 24], np.r_[LEVELS, 0], t=knots, per=True) for knots in MEANT]
    for order in (0, 1):
        assert_close(fits(QUERIES, order), [splev(QUERIES, f, order) for f in forms], atol=1e-5)


@pytest.mark.parametrize(("degree", "kind", "order"), [(3, "derivative", 2), (1, "difference", 3)])
def test_spare_knots_add_nothing_to_a_penalty(degree, kind, order):
    matrices = js.PeriodicBasis(TYPED, degree, domain=DAY).penalty(kind, order)
    expected = js.PeriodicBasis(MEANT[0], degree, domain=DAY).penalty(kind, order)
    assert_close(matrices[0], np.pad(expected, (0, 1)), atol=1e-12)


def test_quantiles_are_of_the_phases(rng):
    hours = rng.uniform(8, 12, 40) + 24 * rng.integers(-3, 4, 40)
    basis = js.PeriodicBasis(3, domain=DAY, placement="quantile")
    expected = np.quantile(hours % 24, [0.25, 0.5, 0.75])
    assert_close(basis.place(hours + 24 * 500_000).knots, expected, atol=1e-5)
    assert_close(basis.place(jnp.asarray(hours)).knots, expected, atol=1e-5)
