"""`Basis.penalty`, and `smooth` at a given lam against dense solves with that matrix."""

import jax
import numpy as np
import pytest
from scipy.linalg import null_space

import jaxsplines as js
from tests.support import AT, INDEX, X, Y, assert_close, clamped, reference, scipy_design

KNOTS = np.array([0.15, 0.3, 0.38, 0.6, 0.85])
WEIGHTS = 1.0 + 3 * (INDEX % 4)


def integrated_squares(basis, order):
    breaks = np.r_[basis.domain[0], basis.knots, basis.domain[1]]
    nodes, weights = np.polynomial.legendre.leggauss(8)
    half = np.diff(breaks)[:, None] / 2
    design = np.asarray(basis((breaks[:-1, None] + half * (1 + nodes)).ravel(), order))
    return design.T @ (design * (half * weights).reshape(-1, 1))


def eilers_marx(basis, order):
    """Differences of the coefficients on evenly extended knots, in the terms of `basis`."""
    degree, spans = basis.degree, basis.n_knots + 1
    x = np.linspace(0, 1, 200, endpoint=False)
    extended = scipy_design(x, np.arange(-degree, spans + degree + 1) / spans, degree)
    change = np.linalg.lstsq(extended, np.asarray(basis(x)), rcond=None)[0]
    rows = np.diff(change, order, axis=0)
    return rows.T @ rows


def cyclic(basis, order):
    identity = np.eye(basis.size)
    rows = np.linalg.matrix_power(identity - np.roll(identity, 1, axis=1), order)
    return rows.T @ rows


def ridge(basis, order):
    constant = np.linalg.lstsq(np.asarray(basis(X)), np.ones(40), rcond=None)[0]
    return np.eye(basis.size) - np.outer(constant, constant) / (constant @ constant)


def even(kind, *args):
    return kind(*args, domain=(0, 1), placement="uniform")


CASES = {
    "quintic": (js.BSplineBasis(KNOTS, 5, domain=(0, 1)), "derivative", 3, integrated_squares),
    "kinks": (
        js.BSplineBasis(KNOTS[1::2], continuity=0, domain=(0, 1)),
        "derivative",
        2,
        integrated_squares,
    ),
    "natural": (js.NaturalBasis(KNOTS, domain=(0, 1)), "derivative", 3, integrated_squares),
    "periodic": (js.PeriodicBasis(KNOTS, domain=(0, 1)), "derivative", 2, integrated_squares),
    "size": (js.BSplineBasis(KNOTS, 1, domain=(0, 1)), "derivative", 0, integrated_squares),
    "first differences": (even(js.BSplineBasis, 5, 3), "difference", 1, eilers_marx),
    "whittaker": (even(js.BSplineBasis, 5, 0), "difference", 2, eilers_marx),
    "cyclic": (even(js.PeriodicBasis, 6, 1), "difference", 2, cyclic),
    "natural ridge": (js.NaturalBasis(KNOTS, domain=(0, 1)), "ridge", 2, ridge),
    "power ridge": (js.TruncatedPowerBasis([0.3, 0.3, 0.6], 2, domain=(0, 1)), "ridge", 2, ridge),
}


@pytest.mark.parametrize("case", CASES)
def test_each_penalty_from_zero_to_infinite_lam(x64, case):
    basis, kind, order, independent = CASES[case]
    matrix = independent(basis, order)
    assert_close(basis.penalty(kind, order), matrix, atol=1e-10 * np.abs(matrix).max())

    lam = np.r_[0, np.array([1, 1e3]) / np.abs(matrix).max(), 1e30, np.inf]
    fit = js.smooth(X, Y, basis, weights=WEIGHTS, lam=lam, penalty=kind, order=order)
    design, null = np.asarray(basis(X)), null_space(matrix, 1e-11)
    gram = design.T @ (WEIGHTS[:, None] * design)
    inverses = [np.linalg.inv(gram + value * matrix) for value in lam[:3]]
    inverses = np.array(inverses + 2 * [null @ np.linalg.solve(null.T @ gram @ null, null.T)])
    hats = design @ inverses @ design.T * WEIGHTS
    # Unpenalised kinks are found by the solver, not known to it, which limits lam.
    tolerance = 1e-5 if case == "kinks" else 1e-9
    assert_close(fit(X), hats @ Y, atol=tolerance)
    assert_close(fit.edf, np.trace(hats, axis1=1, axis2=2), atol=100 * tolerance)
    assert_close(fit.lam, lam)
    if case in ("periodic", "natural ridge"):
        assert_close(fit.leverage, np.diagonal(hats, axis1=1, axis2=2), atol=tolerance)
    if case == "natural ridge":
        assert_close(fit.covariance / fit.sigma[:, None, None] ** 2, inverses, atol=tolerance)


def test_second_derivative_penalty_is_mgcvs():
    case = reference("bases_other")["penalty_second_derivative"]
    t = np.array(case["inputs"]["t"])
    basis, x = js.BSplineBasis(t[4:-4], domain=t[[3, -4]]), np.linspace(t[3], t[-4], 50)
    ours = scipy_design(x, clamped(t[4:-4], t[[3, -4]]))
    change = np.linalg.lstsq(ours, scipy_design(x, t), rcond=None)[0]
    assert_close(change.T @ basis.penalty() @ change, case["outputs"]["matrix"], atol=1e-12)


def test_differences_on_uneven_knots_leave_polynomials_alone():
    basis = js.BSplineBasis(KNOTS, domain=(0, 1))
    powers = np.linalg.lstsq(scipy_design(X, clamped(KNOTS, (0, 1))), X[:, None] ** [0, 1, 2, 3])[0]
    cost = np.diag(powers.T @ basis.penalty("difference", 3) @ powers)
    assert_close(cost[:3], 0, atol=1e-12)
    assert cost[3] > 1e-4


def test_penalty_has_the_callers_units_in_a_batch_and_under_jit():
    scale = np.array([1, 1e18])[:, None]
    batch = js.BSplineBasis(KNOTS * scale, domain=np.array([0, 1]) * scale).penalty()
    assert_close(batch[1] * 1e54, batch[0], rtol=1e-12)
    traced = jax.jit(lambda knots: js.BSplineBasis(knots, domain=(0, 1)).penalty())(KNOTS)
    assert_close(traced, batch[0], atol=1e-6 * batch[0].max())


def test_knots_on_the_ends_of_a_domain_change_nothing(x64):
    knots = np.array([[0, 0.5, 1], [0.5, 1, 1]])
    with pytest.warns(js.FitWarning, match="KNOT_OUTSIDE"):
        fit = js.smooth(X, Y, js.NaturalBasis(knots, domain=[[0, 1], [0, 1]]), lam=1e-2)
    basis = js.NaturalBasis([0.5], domain=(0, 1))
    design = np.asarray(basis(X))
    matrix = design.T @ design + 1e-2 * integrated_squares(basis, 2)
    expected = np.asarray(basis(AT)) @ np.linalg.solve(matrix, design.T @ Y)
    assert_close(fit(AT), [expected, expected], atol=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.BSplineBasis(3).penalty(), "basis.place"),
        (lambda: js.BSplineBasis(3).penalty("lasso"), "penalty must be one of"),
        (lambda: js.smooth(X, Y, js.BSplineBasis(3, 1)), "order=1 or less"),
        (lambda: js.BSplineBasis(1, 0).penalty("difference"), "more than 2 coefficients"),
    ],
)
def test_a_penalty_that_makes_no_sense_is_an_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
