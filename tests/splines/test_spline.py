import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate
from scipy.interpolate import BSpline, PPoly, make_interp_spline, splev, splprep, splrep

import jaxsplines as js
from tests.support import X, Y, assert_close, central_difference, clamped, scipy_design

MODES = ["polynomial", "linear", "constant", "periodic", "nan"]
# Exact in float32, so that both sides of a comparison see the same knots.
KNOTS = clamped([0.25, 0.5, 0.5, 0.875], (0, 1))
COEFFICIENTS = np.array([0.5, -1.0, 2.0, 0.25, -0.75, 1.5, -2.0, 1.0])


def extrapolated(mode):
    """The spline on KNOTS and COEFFICIENTS, extrapolated by hand."""
    inside = BSpline(KNOTS, COEFFICIENTS, 3)

    def curve(x):
        end = np.clip(x, 0, 1)
        return {
            "polynomial": inside(x),
            "linear": inside(end) + inside(end, 1) * (x - end),
            "constant": inside(end),
            "periodic": inside(x % 1),
            "nan": np.where(x == end, inside(x), np.nan),
        }[mode]

    return curve


@pytest.mark.parametrize(("degree", "count"), [(0, 5), (1, 40), (3, 0), (5, 200), (10, 7), (15, 3)])
def test_values_and_derivatives_match_scipy(degree, count, dtype, tol, rng):
    knots = np.sort(rng.uniform(-1, 2, (3, count + 2 * degree + 2))).astype(dtype)
    coefficients = rng.normal(size=(3, count + degree + 1)).astype(dtype)
    lower, upper = knots[:, degree, None], knots[:, -degree - 1, None]
    x = (lower + (upper - lower) * rng.random((3, 50))).astype(dtype)
    x[:, :2] = np.c_[lower, upper]
    spline = js.Spline(knots, coefficients, degree)
    for order in (0, 2):
        expected = [
            BSpline(t, c, degree)(q, order) for t, c, q in zip(knots, coefficients, x, strict=True)
        ]
        values = spline(x, order)
        assert values.dtype == dtype
        assert_close(values, expected, atol=tol / 10 * np.abs(expected).max())


def test_many_series_on_one_grid(dtype, tol, rng):
    coefficients = 1000 + rng.normal(size=(2, 6, 8)).astype(dtype)
    spline, x = js.Spline(KNOTS, coefficients), np.linspace(0, 1, 33)
    expected = BSpline(KNOTS, np.moveaxis(coefficients, -1, 0), 3)
    assert_close(spline(x), np.moveaxis(expected(x), 0, -1), rtol=4 * np.finfo(dtype).eps)
    assert_close(spline(x, 1), np.moveaxis(expected(x, 1), 0, -1), atol=tol)
    assert_close(spline[1, 2:4](x), spline(x)[1, 2:4], rtol=4 * np.finfo(dtype).eps)
    assert spline(0.5).shape == (2, 6)
    assert spline[0, 0](np.zeros((4, 5))).shape == (4, 5)


@pytest.mark.parametrize("mode", MODES)
def test_calculus_is_exact_on_the_whole_line(mode, dtype, tol):
    spline, curve = js.Spline(KNOTS, COEFFICIENTS, extrapolate=mode), extrapolated(mode)
    x = np.array([-2.3, -0.4, 0.1, 0.6, 0.95, 1.2, 3.7])
    assert_close(spline(x), curve(x), atol=tol, rtol=tol)
    slopes = central_difference(curve, x, 1.0)
    assert_close(spline(x, 1), slopes, atol=max(tol, 1e-7), rtol=max(tol, 1e-7))
    assert_close(spline.derivative()(x), slopes, atol=max(tol, 1e-7), rtol=max(tol, 1e-7))

    def repeated_integral(end, times):
        if mode == "nan" and not 0 <= end <= 1:
            return np.nan
        kinks = (np.arange(-3, 5)[:, None] + KNOTS[3:8]).ravel()
        edges = np.r_[
            min(0, end), kinks[(kinks > min(0, end)) & (kinks < max(0, end))], max(0, end)
        ]
        return np.sign(end) * sum(
            integrate.fixed_quad(lambda t: curve(t) * (end - t) ** (times - 1), a, b)[0]
            for a, b in itertools.pairwise(edges)
        )

    once, twice = ([repeated_integral(end, times) for end in x] for times in (1, 2))
    assert_close(spline.integrate(0.1, x), np.subtract(once, once[2]), atol=tol, rtol=tol)
    assert_close(spline.antiderivative(2)(x), twice, atol=tol, rtol=tol)
    assert_close(spline.antiderivative(2)(x, 1), once, atol=tol, rtol=tol)


def test_integrals_of_tails(dtype):
    for mode, area in [("linear", 4), ("constant", 3.5)]:
        line = js.Spline([0, 0, 1, 1], [1, 2], degree=1, extrapolate=mode)
        assert line.integrate(0, 2) == area


def test_every_road_to_infinity_gives_the_limit(dtype):
    # Polynomials of each degree, which the cubic pieces hold only to their rounding.
    x, inf = X, np.inf
    shapes = np.array([0 * x, 0 * x + 0.3, 0.1 - 0.7 * x, 0.9 * x**2, 1e6 + x**2 - x**3])
    coefficients = np.linalg.lstsq(scipy_design(x, KNOTS), shapes.T)[0].T
    spline, ends = js.Spline(KNOTS, coefficients), np.array([-inf, inf])
    values = [[0, 0], [0.3, 0.3], [inf, -inf], [inf, inf], [inf, -inf]]
    slopes = [[0, 0], [0, 0], [-0.7, -0.7], [-inf, inf], [-inf, -inf]]
    areas = [[0, 0], [-inf, inf], [-inf, -inf], [-inf, inf], [-inf, -inf]]
    for found, expected in [
        (spline(ends), values),
        (spline(jnp.asarray(ends), 1), slopes),
        (spline.antiderivative()(ends), areas),
        (spline.integrate(0, ends), areas),
    ]:
        assert_close(found, expected, atol=1e-6)
    assert_close(spline[:4](ends, 3), np.zeros((4, 2)), atol=1e-3)
    assert np.isnan(spline.with_coefficients(np.nan * coefficients)(ends)).all()


def test_derivatives_at_a_kink_and_at_the_ends(dtype):
    knots = clamped([1, 1, 1], (0, 2))
    kink = js.Spline(knots, np.abs(np.arange(7) / 3 - 1))
    x = jnp.array([0, 0.5, 1, 2])
    assert_close(kink(x, 1), [-1, -1, 1, 1], atol=1e-5)
    assert_close(kink(x, 4), np.zeros(4))
    assert_close(kink.derivative(5)(x), np.zeros(4))
    for mode in ["polynomial", "linear", "constant", "nan"]:
        spline = js.Spline(knots, kink.coefficients, extrapolate=mode)
        assert_close(jax.vmap(jax.grad(spline))(x), [-1, -1, 1, 1], atol=1e-5)


def test_gradients_match_finite_differences(x64, rng):
    x = np.array([-0.5, 0.1, 0.3, 0.7, 1.4])
    knots = np.r_[-0.3, -0.2, -0.1, 0, 0.2, 0.5, 0.6, 0.8, 1, 1.1, 1.2, 1.3]

    @jax.jit
    def everything(parameters):
        spline = js.Spline(parameters[:12], parameters[12:20], extrapolate="linear")
        parts = [spline(parameters[20:]), spline.integrate(-1, 0.9), spline.roots()[:3]]
        return sum(jnp.sin(part).sum() for part in [*parts, spline.pieces().coefficients / 100])

    point = np.r_[knots, COEFFICIENTS, x]
    direction = rng.normal(size=point.shape)
    expected = central_difference(everything, point, direction, 1e-7)
    assert_close(jax.grad(everything)(point) @ direction, expected, rtol=1e-6)


def test_a_nan_series_or_point_leaves_gradients_finite(dtype):
    def total(knots, x):
        values = js.Spline(knots, np.stack([COEFFICIENTS, COEFFICIENTS * np.nan]))(x)
        return jnp.nansum(values), values

    x = jnp.array([0.1, np.nan, 0.5])
    gradients, values = jax.grad(total, (0, 1), has_aux=True)(jnp.asarray(KNOTS), x)
    assert np.isnan(values).tolist() == [[False, True, False], [True] * 3]
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("degree", [1, 3, 6])
def test_roots_match_scipy(degree, dtype, tol, rng):
    knots = clamped(np.sort(rng.random(6)), (0, 1), degree).astype(dtype)
    coefficients = rng.normal(size=(30, 7 + degree)).astype(dtype)
    roots = js.Spline(knots, coefficients, degree).roots()
    assert roots.shape == (30, 7 * degree)
    for found, row in zip(roots, coefficients, strict=True):
        expected = PPoly.from_spline(BSpline(knots, row, degree)).roots(extrapolate=False)
        assert_close(found[: len(expected)], np.sort(expected), atol=tol)
        assert np.isnan(found[len(expected) :]).all()


def test_roots_at_knots_ends_and_tangents(dtype):
    x = np.linspace(0, 1, 7)
    shapes = [x * (x - 0.5) * (x - 1), (x - 0.4) ** 2, (x - 0.5) ** 2, 0 * x, x + 1]
    cubics = make_interp_spline(x, np.transpose(shapes), t=clamped([0.25, 0.5, 0.75], (0, 1)))
    roots = js.Spline.from_scipy(cubics).roots()
    for found, expected in zip(roots, [[0, 0.5, 1], [0.4], [0.5], [], []], strict=True):
        assert_close(found[~np.isnan(found)], expected, atol=1e-6)
    jump = js.Spline([0, 0, 1, 1, 2, 2], [-2, -1, 1, 2], degree=1)
    assert np.isnan(jump.roots()).all()


@pytest.mark.parametrize("degree", [0, 3])
def test_inserting_a_knot_keeps_the_curve(degree, dtype, tol, rng):
    knots = np.arange(-degree, 5 + degree) / 4
    spline = js.Spline(knots, rng.normal(size=(4, 4 + degree)), degree)
    refined = spline.insert_knot([0, 0.3, 0.5, 1])
    x = np.linspace(-0.25, 1.25, 25)
    assert_close(refined(x), spline(x), atol=tol)
    assert_close(refined[3].to_scipy()(x), spline[3](x), atol=tol)
    assert_close(refined.knot_vector[1], np.sort(np.r_[knots, 0.3]), atol=1e-7)
    with pytest.raises(ValueError, match="outside the domain"):
        spline.insert_knot([0, 0.3, 0.5, 1.5])


def test_pieces_match_scipy(dtype, tol):
    breakpoints, coefficients = js.Spline(KNOTS, COEFFICIENTS).pieces()
    expected = PPoly.from_spline((KNOTS, COEFFICIENTS, 3)).c[::-1, 3:8].T
    expected[2] = 0
    assert_close(breakpoints, KNOTS[3:9])
    assert_close(coefficients, expected, atol=tol, rtol=tol)


def test_scipy_round_trips(x64):
    tck = splrep(X, Y, s=0.5)
    spline = js.Spline.from_scipy(tck)
    assert_close(spline(X), splev(X, tck), atol=1e-13)
    assert_close(spline.to_scipy()(X), splev(X, tck), atol=1e-13)
    curve, _ = splprep([X, Y], s=0.1)
    assert_close(js.Spline.from_scipy(curve)(X), splev(X, curve), atol=1e-13)
    for mode in (True, False, "periodic"):
        original = BSpline(KNOTS + 100, np.c_[COEFFICIENTS, -COEFFICIENTS], 3, extrapolate=mode)
        back = js.Spline.from_scipy(original).to_scipy()
        assert (back.extrapolate, back.t.tolist()) == (mode, original.t.tolist())
        assert_close(back.c, original.c)


def test_timestamps_keep_their_digits(dtype, tol):
    start = np.datetime64("2027-03-01T00:00:00.25")
    knots = start + (KNOTS * 64).astype("timedelta64[s]")
    spline = js.Spline(knots, COEFFICIENTS)
    moments = start + np.array([1500, 40_250], "timedelta64[ms]")
    expected = BSpline(KNOTS * 64, COEFFICIENTS, 3)
    assert (spline.knot_vector == knots).all()
    assert_close(spline(moments, 1), expected([1.5, 40.25], 1), atol=tol)
    assert_close(jax.jit(lambda s: s(moments))(spline), expected([1.5, 40.25]), atol=tol)
    assert_close(spline.integrate(*moments), expected.integrate(1.5, 40.25), rtol=tol)
    assert spline.roots().dtype.kind == "M"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((KNOTS, COEFFICIENTS, 16), "degree must be from 0 to 15"),
        ((KNOTS[1:], COEFFICIENTS), "need a knot_vector of length 12"),
        ((KNOTS[::-1], COEFFICIENTS), "ascending"),
        ((KNOTS * 0, COEFFICIENTS), "domain is empty"),
        ((KNOTS, [1.0]), "at least 4 coefficients"),
        (([KNOTS] * 2, [COEFFICIENTS] * 3), "do not broadcast"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        js.Spline(*arguments)
