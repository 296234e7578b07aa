"""Beyond its domain, a penalised curve follows its tangents."""

import numpy as np
import pytest

import jaxsplines as js
from tests.support import assert_close, clamped, scipy_design

X = np.linspace(0, 1, 60)
Y = np.sin(5 * X) + np.random.default_rng(0).normal(0, 0.1, 60)
KNOTS, DOMAIN, AT = [0.3, 0.5, 0.7], (0.1, 0.9), np.array([-1, 0.05, 0.4, 0.95, 3])


def design(x):
    """SciPy's B-splines in the domain, and their tangents beyond it."""
    vector, nearest = clamped(KNOTS, DOMAIN), np.clip(x, *DOMAIN)
    slopes = scipy_design(nearest, vector, derivative=1)
    return scipy_design(nearest, vector) + (x - nearest)[:, None] * slopes


@pytest.mark.parametrize("kind", [js.BSplineBasis, js.TruncatedPowerBasis])
def test_data_forecasts_and_errors_all_lie_on_the_tangents(kind, x64):
    rows, new = design(X), design(AT)
    matrix = rows.T @ rows + 1e-3 * js.BSplineBasis(KNOTS, domain=DOMAIN).penalty()
    expected = new @ np.linalg.solve(matrix, rows.T @ Y)
    variance = np.einsum("mi,ij,mj->m", new, np.linalg.inv(matrix), new)
    basis = kind(KNOTS, domain=DOMAIN)
    fit = js.smooth(X, Y, basis, lam=1e-3)
    model = js.fit_additive({"x": X}, Y, {"x": js.Penalized(basis, lam=1e-3)})
    from_designs = fit.basis(AT) @ fit.coefficients, model.design({"x": AT}) @ model.coefficients
    for values in (fit(AT), fit.spline(AT), model({"x": AT}), *from_designs):
        assert_close(values, expected, 1e-8)
    for errors in (fit.standard_error(AT), model.standard_error({"x": AT})):
        assert_close(errors, fit.sigma * np.sqrt(variance), rtol=1e-7)
