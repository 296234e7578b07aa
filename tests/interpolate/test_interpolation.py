import jax
import numpy as np
import pytest
from scipy.interpolate import CubicSpline, make_interp_spline

import jaxsplines as js
from tests.support import assert_close, central_difference, no_compilation

LENGTHS = np.array([2, 3, 4, 5, 6, 7, 8, 13, 22, 23])
GRID = np.linspace(0, 1, 50)


def ragged(rng, closed=False):
    """Shuffled series on [0, 1] that have LENGTHS points, and each one in order."""
    x, y = np.full((2, len(LENGTHS), LENGTHS.max()), np.nan)
    series = []
    for row, length in enumerate(LENGTHS):
        nodes, values = np.cumsum(rng.uniform(0.5, 1.5, length)), rng.normal(size=length)
        nodes = (nodes - nodes[0]) / np.ptp(nodes)
        values[-1] = values[0] if closed else values[-1]
        slots = rng.permutation(LENGTHS.max())[:length]
        y[row] = np.nan if row % 2 else 7
        x[row] = 0.5 if row % 2 else np.nan
        x[row, slots], y[row, slots] = nodes, values
        series.append((nodes, values))
    return x, y, series


def by_scipy(x, y, degree, boundary):
    half = degree // 2
    if boundary == "not-a-knot" or (boundary == "natural" and len(x) <= half):
        return make_interp_spline(x, y, min(degree, len(x) - 1))
    if boundary == "periodic":
        return by_dense_periodic_solve(x, y, degree)
    zeros = [(order + 1 + half * (boundary == "natural"), 0) for order in range(half)]
    knots = x[1:-1] if degree % 2 else (x[1:] + x[:-1]) / 2
    vector = np.r_[[x[0]] * (degree + 1), knots, [x[-1]] * (degree + 1)]
    return make_interp_spline(x, y, degree, vector, (zeros, zeros))


def by_dense_periodic_solve(x, y, degree):
    """On SciPy's knots. SciPy's own solver needs more points than the degree."""
    from scipy.interpolate import BSpline

    size = len(x) - 1
    starts = x[:-1] if degree % 2 or degree == 0 else np.r_[0, (x[:-2] + x[1:-1]) / 2]
    index = np.arange(-degree, size + degree + 1)
    vector = starts[index % size] + index // size
    wrap = np.eye(size)[np.arange(size + degree) % size]
    coefficients = np.linalg.solve(BSpline(vector, wrap, degree)(x[:-1]), y[:-1])
    return BSpline(vector, wrap @ coefficients, degree, extrapolate="periodic")


CASES = [
    *[(3, boundary) for boundary in ("not-a-knot", "natural", "clamped", "periodic")],
    (0, "not-a-knot"),
    (1, "periodic"),
    (2, "clamped"),
    (4, "periodic"),
    (4, "not-a-knot"),
    (7, "natural"),
]


@pytest.mark.parametrize(("degree", "boundary"), CASES)
def test_ragged_shuffled_series_equal_scipy(degree, boundary, rng, x64):
    x, y, series = ragged(rng, closed=boundary == "periodic")
    spline = js.interpolate(x, y, degree=degree, boundary=boundary)
    expected = [by_scipy(*points, degree, boundary)(GRID) for points in series]
    assert_close([one.to_scipy()(GRID) for one in jax.device_get(spline)], expected, atol=1e-9)
    if len(series[-1][0]) > degree > 1 and (degree == 3 or boundary in ("not-a-knot", "periodic")):
        theirs = make_interp_spline(*series[-1], degree, bc_type=boundary)
        assert_close(spline.knot_vector[-1], theirs.t, atol=1e-14)
        assert_close(spline.coefficients[-1], theirs.c, atol=1e-9)


def test_close_points_timestamps_and_long_series_keep_their_digits(rng, dtype, tol):
    x = np.sort(rng.uniform(0, 1, (3, 300)))
    x[:, 100] = x[:, 99] + 1e-8
    x[:, [0, -1]] = 0, 1
    y = 5 + np.sin(20 * x)
    spline = js.interpolate(x, y)
    assert spline.coefficients.dtype == dtype
    expected = [CubicSpline(a, b)(GRID) for a, b in zip(x, y, strict=True)]
    assert_close(spline(GRID), expected, atol=tol)

    seconds = np.cumsum(rng.integers(5, 15, (3, 300)), axis=1)
    dates = np.datetime64("2027-01-01T00:00:00") + seconds.astype("timedelta64[s]")
    with no_compilation():
        dated = js.interpolate(dates, y)
    expected = [CubicSpline(a, b)(a[:50] + 0.5) for a, b in zip(seconds, y, strict=True)]
    assert_close(dated(dates[:, :50] + np.timedelta64(500, "ms")), expected, atol=tol)


def test_a_shared_grid_has_one_knot_vector_and_natural_tails_are_linear(rng):
    x = np.r_[rng.permutation(9), 4, np.nan]
    y = rng.normal(size=(2, 3, 11))
    y[..., 9] = y[..., np.argmax(x == 4)]
    spline = js.interpolate(x, y, boundary="natural")
    theirs = CubicSpline(np.arange(9), y[..., np.argsort(x[:9])], axis=-1, bc_type="natural")
    assert spline.knot_vector.ndim == 1
    expected = np.stack([theirs(0.3), theirs(7.5), theirs(8) + 2 * theirs(8, 1)], axis=-1)
    assert_close(spline([0.3, 7.5, 10]), expected, atol=1e-5)


def test_series_that_cannot_be_interpolated_are_nan_and_reported():
    x, y = np.tile(np.arange(6.0), (7, 1)), np.tile(np.arange(6.0) % 5, (7, 1))
    x[1, 3], y[2], x[3], y[4, 2], y[5, -1], x[6, 3] = 2, np.nan, 1, np.inf, 1, 2 + 1e-9
    with pytest.warns(js.FitWarning) as caught:
        spline = js.interpolate(x, y, boundary="periodic")
    (message,) = (str(warning.message) for warning in caught)
    for cause in ("2 (first at [1]) with two", "[2]) with no data", "[3]) with constant x"):
        assert cause in message
    assert "[4]) with an infinite" in message and "[6]) with an ill-conditioned" in message
    assert np.isnan(spline.coefficients).all(axis=1).tolist() == [0, 1, 1, 1, 1, 1, 0]
    assert_close(spline(np.arange(6.0) + 10)[0], y[0], atol=1e-5)
    with pytest.raises(ValueError, match="No series could be fitted"):
        js.interpolate(x, y * np.nan, boundary="periodic")
    with pytest.raises(ValueError, match="boundary must be one of"):
        js.interpolate(x, y, boundary="free")


@pytest.mark.parametrize(("degree", "boundary"), [(3, "not-a-knot"), (2, "natural")])
def test_gradients_match_finite_differences_beside_a_failed_series(degree, boundary, rng, x64):
    x, y, _ = ragged(rng)
    x, y[0] = np.where(np.isnan(y), np.nan, x), np.nan

    @jax.jit
    @jax.value_and_grad
    def total(points):
        spline = jax.vmap(lambda x, y: js.interpolate(x, y, degree=degree, boundary=boundary))
        return (spline(*points).coefficients[1:, :3] ** 2).sum()

    points, direction = np.stack([x, y]), rng.normal(size=(2, *x.shape))
    slope = central_difference(lambda points: total(points)[0], points, direction, 1e-7)
    assert_close((total(points)[1] * direction).sum(), slope, rtol=1e-5)


def test_traced_series_on_one_grid_match_scipy_with_and_without_gaps(rng):
    x, y = np.linspace(0, 1, 12), rng.normal(size=(3, 12))
    curves = jax.jit(jax.vmap(lambda y: js.interpolate(x, y)(x[1:] - 0.04)))
    for gap in (0, np.nan):
        y[1, 4] += gap
        splines = [make_interp_spline(x[~np.isnan(row)], row[~np.isnan(row)]) for row in y]
        assert_close(curves(y), [spline(x[1:] - 0.04) for spline in splines], atol=1e-5)
