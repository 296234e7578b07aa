"""A family that the library has never heard of works in every fitter, given only its formulas."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import jaxsplines as js
from jaxsplines._solve import families
from tests.support import assert_close, clamped, scipy_design

KNOTS = np.array([0.3, 0.6])
BASIS = js.BSplineBasis(KNOTS, 2, domain=(0, 1))


class WaitingTimes(families.Family):
    """Exponential y with a logarithmic link, which is not the canonical one."""

    name, support = "waiting times", (0, np.inf)

    def mean(self, link):
        return jnp.exp(link)

    def link(self, mean):
        return jnp.log(mean)

    def expand(self, y, link):
        ratio = y * jnp.exp(-link)
        return families.Expansion(ratio + link, ratio - 1, ratio)

    def least_loss(self, y):
        return 1 + self.first_guess(y, 1)

    def log_constant(self, y, weights):
        return -weights * self.least_loss(y)

    def first_guess(self, y, weights):
        return jnp.log(jnp.where(y > 0, y, 1))


@pytest.mark.parametrize("road", ["fit", "smooth", "constraint", "additive"])
def test_a_new_family_reaches_its_maximum_likelihood(road, monkeypatch, rng, x64):
    monkeypatch.setitem(families.FAMILIES, WaitingTimes.name, WaitingTimes())
    x = rng.random(200)
    y, options = rng.exponential(np.exp(np.sin(4 * x))), {"family": WaitingTimes.name}
    penalty, constraints = np.zeros((5, 5)), []
    if road == "fit":
        fit = js.fit(x, y, BASIS, **options)
    elif road == "smooth":
        fit = js.smooth(x, y, BASIS, **options)
        penalty = fit.lam * BASIS.penalty()
    elif road == "constraint":
        fit = js.fit(x, y, BASIS, constraint="decreasing", **options)
        constraints = [{"type": "ineq", "fun": lambda c: -np.diff(c)}]
    else:
        fit = js.fit_additive({"x": x}, y, {"x": BASIS}, **options)
    design = scipy_design(x, clamped(KNOTS, (0, 1), 2), 2)

    def deviance(c):
        ratio = y * np.exp(-design @ c)
        return 2 * (ratio - 1 - np.log(ratio)).sum()

    best = minimize(
        lambda c: deviance(c) + c @ penalty @ c,
        np.zeros(5),
        method="SLSQP",
        jac="3-point",
        constraints=constraints,
        tol=1e-14,
    ).x
    assert fit.ok
    assert_close(fit.fitted, np.exp(design @ best), rtol=1e-5)
    assert_close(fit.deviance, deviance(best), rtol=1e-7)
