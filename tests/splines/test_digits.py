"""With x64 off, every road to one quantity gives the same digits."""

import numpy as np
import pytest
from scipy import interpolate

import jaxsplines as js
from tests.support import assert_close


@pytest.fixture(scope="module")
def smoother():
    """Random x come as close as 1e-5, where differences of coefficients are mostly rounding."""
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, 1000).astype(np.float32)).astype(float)
    y = 20 + np.sin(x) + rng.normal(0, 0.1, 1000)
    # The spline is a line plus a multiple of |x - knot|**3 for each knot.
    line = np.c_[np.ones(1000), x]
    kernel = abs(x[:, None] - x) ** 3 / 12 + 0.1 * np.eye(1000)
    system = np.block([[kernel, line], [line.T, np.zeros((2, 2))]])
    return x, js.smooth(x, y, lam=0.1), np.linalg.solve(system, np.r_[y, 0, 0])


def test_every_road_gives_a_smoothers_curvature(smoother):
    x, fit, solution = smoother
    expected, spline = abs(x[:, None] - x) / 2 @ solution[:-2], fit.spline
    roads = fit(x, 2), spline(x, 2), spline.derivative(2)(x), spline.derivative().derivative()(x)
    # The coefficients are near 21 and have 48 bits. Their second difference spans two gaps.
    padded = np.pad(x, 1, mode="edge")
    allowed = 1e-5 + 24 * 21 * 2.0**-48 / (padded[2:] - padded[:-2]) ** 2
    assert np.median(allowed) < 2e-5
    for actual in (*roads, spline.to_scipy()(x, 2)):
        np.testing.assert_array_less(np.abs(actual - expected), allowed)
    from_pieces = 2 * spline.pieces().coefficients[:, 2]
    np.testing.assert_array_less(np.abs(from_pieces - expected[:-1]), allowed[:-1])
    roots = spline.derivative(2).roots()
    inflections = np.count_nonzero(np.diff(np.sign(expected[1:-1])))
    assert ((roots > x[1]) & (roots < x[-2])).sum() == inflections


def test_antiderivatives_hold_beyond_the_data(smoother):
    x, fit, solution = smoother
    (*weights, level, slope), at = solution, np.array([[-2.0], [5.0], [12.0]])
    start, past = x[0] - x, at - x
    first = (np.sign(past) * past**4 - np.sign(start) * start**4) / 48
    second = (abs(past) ** 5 - abs(start) ** 5) / 240 - np.sign(start) * start**4 * (at - x[0]) / 48
    level, run = level + slope * x[0], at[:, 0] - x[0]
    once = first @ weights + level * run + slope * run**2 / 2
    twice = second @ weights + level * run**2 / 2 + slope * run**3 / 6
    assert_close(fit.spline.integrate(x[0], at[:, 0]), once, rtol=1e-5)
    assert_close(fit.spline.antiderivative()(at[:, 0]), once, rtol=1e-5)
    assert_close(fit.spline.antiderivative(2)(at[:, 0]), twice, rtol=1e-4)


@pytest.mark.parametrize("period", [86400.0, 86164.0905])
def test_a_periodic_fit_keeps_its_phase_at_unix_times(period):
    now, rate = 1.8e9, 2 * np.pi / period
    t = now + np.linspace(0, 3.1 * period, 200)
    fit = js.fit(t, 2 + np.sin(rate * t), js.PeriodicBasis(40, domain=(0, period)))
    for values in (fit(t), fit.spline(t), fit.spline.to_scipy()(t)):
        assert_close(values, 2 + np.sin(rate * t), 1e-5)
    assert_close(fit.spline.derivative()(t) / rate, np.cos(rate * t), 1e-4)
    end = now + np.array([1, 60, 1e6])
    expected = 2 * (end - now) - (np.cos(rate * end) - np.cos(rate * now)) / rate
    assert_close(fit.spline.integrate(now, end), expected, rtol=1e-4)


@pytest.mark.parametrize("extrapolate", ["constant", "linear", "polynomial"])
def test_a_tail_of_zero_adds_nothing_out_to_infinity(extrapolate):
    knots = [0, 0, 0, 0, 0.3, 1, 1.5, 2, 3.1, 4, 4, 4, 4]
    bump = js.Spline(knots, [0, 0, 0, 0, 1, 0, 0, 0, 0], extrapolate=extrapolate)
    area = (3.1 - 0.3) / 4
    assert_close(bump.integrate(-np.inf, np.inf), area, 1e-6)
    if extrapolate != "polynomial":
        assert_close(bump.antiderivative()([-np.inf, np.inf]), [0, area], 1e-6)
    ramp = js.Spline([0, 0, 1, 1], [2, 1], 1, extrapolate=extrapolate)
    assert ramp.integrate(0, np.inf) == (np.inf if extrapolate == "constant" else -np.inf)


X = np.array([0.1, 0.7, 1.3, 2.2, 2.9, 4.3])
Y = np.array([1.0, -2, 0.5, 3, 2, 1])
SCIPY = {
    "CubicSpline": lambda: interpolate.CubicSpline(X, np.c_[Y, -Y], bc_type="periodic"),
    "Pchip": lambda: interpolate.PchipInterpolator(X, Y),
    "Akima": lambda: interpolate.Akima1DInterpolator(X, Y),
    "PPoly": lambda: interpolate.PPoly.from_spline(interpolate.splrep(X, Y)),
    "descending": lambda: interpolate.PPoly([Y[1:], np.diff(Y)] / np.diff(X), X[::-1]),
    "BPoly": lambda: interpolate.BPoly.from_derivatives(X, np.c_[Y, X]),
    "UnivariateSpline": lambda: interpolate.UnivariateSpline(X, Y, s=0, ext="const"),
    "zero tails": lambda: interpolate.UnivariateSpline(X, Y, k=2, s=0, ext="zeros"),
    "steps": lambda: interpolate.make_interp_spline(X, Y, k=0),
}


@pytest.mark.parametrize("name", SCIPY)
def test_each_of_scipys_classes_converts(name):
    theirs, at = SCIPY[name](), np.r_[-0.5, X[0], 0.4, 1.5, 2.5, 4.0, X[-1], 4.8]
    assert_close(js.Spline.from_scipy(theirs)(at), theirs(at).T, 2e-5)


def test_what_is_not_a_spline_is_refused_by_name():
    with pytest.raises(TypeError, match="got BarycentricInterpolator"):
        js.Spline.from_scipy(interpolate.BarycentricInterpolator(X, Y))


@pytest.mark.parametrize("options", [{"degree": 0}, {"boundary": "natural"}])
def test_scipy_gets_every_point_of_an_interpolant_though_float32_rounded_x(options):
    for x in (X, -X[::-1]):
        assert_close(js.interpolate(x, Y, **options).to_scipy()(x), Y, 1e-5)
