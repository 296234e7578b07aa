"""A large level in y moves the curve, and changes nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import make_interp_spline

import jaxsplines as js
from jaxsplines._data.pytrees import replace
from tests.support import assert_close

X = np.linspace(0, 1, 40)
Y = np.sin(6 * X) + np.random.default_rng(0).normal(0, 0.1, 40)
LEVELS = np.array([[0], [101325], [-1e8]])
BASIS = js.BSplineBasis(4)
FITTERS = {
    "fit": lambda y, **options: js.fit(X, y, BASIS, **options),
    "constrained": lambda y: js.fit(X, y, BASIS, constraint="decreasing"),
    "smooth": lambda y: js.smooth(X, y, lam=1e-4),
    "select": lambda y: js.select(X, y, [js.BSplineBasis(k) for k in (1, 4)], criterion="gcv").fit,
}


def assert_alike(values, levels=0):
    """Each series has the first one's values, plus its level as float32 rounds it."""
    values = np.asarray(values, float)
    allowed = 1e-4 * np.abs(values[0]).max() + 2e-7 * np.abs(levels)
    assert (np.abs(values - values[0] - levels) <= allowed).all(), values


@pytest.mark.parametrize("name", FITTERS)
def test_slopes_errors_and_statistics_ignore_the_level(name):
    fit = FITTERS[name](Y + LEVELS)
    assert fit.ok.all()
    slopes = fit(X, 1), fit.spline(X, 1), fit.spline.derivative()(X)
    for values in (*slopes, fit.sigma, fit.r_squared, fit.residuals, fit.standard_error(X)):
        assert_alike(values)
    for values in (fit(X), fit.fitted, fit.spline(X - 0.1), *fit.interval(X)):
        assert_alike(values, LEVELS)
    assert_close(fit[2].spline.to_scipy()(X) + 1e8, fit[0](X), 1e-4)


def test_absent_points_have_no_say_in_the_level(tmp_path):
    y, weights = Y + LEVELS, np.ones(40)
    y[:, ::5], weights[::10], y[:, ::10] = np.nan, 0, -9999
    js.save(tmp_path / "fit.npz", FITTERS["fit"](y, weights=weights), compact=False)
    fit = js.load(tmp_path / "fit.npz")
    assert_alike(fit(X, 1))
    assert_alike(fit.coefficients, LEVELS)


def test_filler_at_absent_x_and_arguments_on_the_device_do_not_defeat_it():
    x, y, weights = X.copy(), Y + LEVELS, np.ones(40)
    x[35:], weights[:1], y[:, 35:], y[:, :1] = np.nan, 0, 0, 0
    fit = js.fit(x, y, BASIS, weights=jnp.asarray(weights), offset=jnp.zeros(40))
    assert_alike(fit(X[1:35], 1))


def test_float64_results_keep_their_slopes_when_they_load_as_float32(tmp_path):
    with jax.enable_x64(True):
        fit, exact = (FITTERS[name](Y + LEVELS) for name in ("fit", "smooth"))
        model = js.fit_additive({"x": X}, Y + LEVELS, {"x": BASIS})
        js.save(tmp_path / "all.npz", [fit, exact, fit.spline, model], compact=False)
    fit, exact, spline, model = js.load(tmp_path / "all.npz")
    for values in (fit(X, 1), exact(X, 1), exact.spline(X, 1), spline(X, 1), model.residuals):
        assert_alike(values)
    for values in (fit.fitted, exact(X), spline(X), model.fitted):
        assert_alike(values, LEVELS)


def test_a_gradient_goes_to_the_coefficients_and_not_to_their_residue():
    spline = js.Spline([0, 0, 1, 1], np.array([0.1, 0.7]), 1)

    def total(coefficients, residue):
        changed = replace(spline, coefficients=coefficients, residue=residue)
        return changed(0.25) + changed(0.25, 1)

    of_coefficients, of_residue = jax.grad(total, (0, 1))(spline.coefficients, spline.residue)
    assert_close(of_coefficients, [0.75 - 1, 0.25 + 1], 1e-6)
    assert_close(of_residue, 0)


def test_the_terms_of_an_additive_model_ignore_the_level():
    fit = js.fit_additive({"x": X}, Y + LEVELS, {"x": BASIS})
    for values in (fit.terms["x"](X), fit.sigma, fit.residuals, fit.coefficients[:, 1:]):
        assert_alike(values)
    for values in (fit({"x": X}), fit.fitted, fit.intercept[:, None], fit.coefficients[:, :1]):
        assert_alike(values, LEVELS)


def test_an_interpolant_keeps_its_slopes():
    slopes = js.interpolate(X, Y + LEVELS)(X, 1)
    assert_close(slopes, np.tile(make_interp_spline(X, Y)(X, 1), (3, 1)), 1e-3)


@pytest.mark.parametrize("given", [np.float32, np.float64])
def test_a_level_hides_no_contradiction(given):
    y = (np.array([0, 0.1, 0.8, 0.3, 0.2]) + 101325).astype(given)
    with pytest.raises(ValueError, match="TIED_X"):
        js.interpolate([0, 1, 1, 2, 3], y)
    with pytest.raises(ValueError, match="TIED_X"):
        js.interpolate([0, 1, 2, 3, 4], y, boundary="periodic")
