import functools

import jax
import numpy as np
import pytest
from scipy.interpolate import BSpline
from scipy.linalg import null_space
from scipy.optimize import nnls
from scipy.special import expit

import jaxsplines as js
from tests.support import assert_close, central_difference, no_compilation

SERIES, POINTS = 12, 48
GRID = np.linspace(0, 1, 101)
UNIT = {"domain": (0, 1), "placement": "uniform"}
SHAPES = {
    "increasing": (1, 1),
    "decreasing": (1, -1),
    "convex": (2, 1),
    "concave": (2, -1),
    "nonnegative": (0, 1),
}


def messy(rng):
    """Unsorted, weighted and ragged series, most of which break every constraint somewhere."""
    x = (np.argsort(rng.random((SERIES, POINTS))) + rng.random((SERIES, POINTS))) / POINTS
    y = np.sin(np.linspace(-14, 14, SERIES)[:, None] * x) + 0.3 * rng.normal(size=x.shape)
    weights = rng.uniform(0.5, 2, x.shape)
    y[1, :7], x[2, 40:], weights[3, ::9] = np.nan, np.nan, 0
    return x, y, weights


def inequalities(basis, constraint):
    """Rows that give the B-spline coefficients of a derivative, from those of `basis`."""
    order, sign = SHAPES[constraint]
    if isinstance(basis, js.PeriodicBasis):
        return np.eye(basis.size)
    degree, repeats = basis.degree, basis.degree - getattr(basis, "continuity", basis.degree - 1)
    lower, upper = basis.domain
    vector = np.r_[[lower] * (degree + 1), np.repeat(basis.knots, repeats), [upper] * (degree + 1)]
    sites = np.linspace(lower, upper, 2001)
    splines = BSpline.design_matrix(sites, vector, degree).toarray()
    with jax.enable_x64(True):
        rows = np.linalg.lstsq(splines, np.asarray(basis(sites)), rcond=None)[0]
    if order:
        rows = np.diff(rows, axis=0)
    if order == 2:
        rows = np.diff(rows / (vector[degree + 1 : -1] - vector[1 : -degree - 1])[:, None], axis=0)
    lengths = np.linalg.norm(rows, axis=1)
    return sign * (rows / lengths[:, None])[lengths > 1e-6]


def by_dense_qp(basis, constraint, x, y, weights, penalty=0):
    """The optimum, from SciPy's `nnls` on the dual problem, and each point's leverage."""
    weights = np.where(np.isnan(x + y), 0, weights)
    with jax.enable_x64(True):
        design = np.asarray(basis(np.nan_to_num(x)))
    matrix, load = design.T * weights @ design + penalty, design.T * weights @ np.nan_to_num(y)
    rows, root = inequalities(basis, constraint), np.linalg.cholesky(matrix)
    forces = nnls(np.linalg.solve(root, rows.T), -np.linalg.solve(root, load), maxiter=10**4)[0]
    face = null_space(rows[forces > 0], 1e-9) if forces.any() else np.eye(len(load))
    inverse = face @ np.linalg.solve(face.T @ matrix @ face, face.T)
    return inverse @ load, weights * (design @ inverse * design).sum(axis=1)


def assert_optimal(fit, basis, constraint, data, tolerance, penalties=(0,) * SERIES):
    answers = [by_dense_qp(basis, constraint, *row) for row in zip(*data, penalties, strict=True)]
    coefficients, leverages = map(np.array, zip(*answers, strict=True))
    with jax.enable_x64(True):
        expected = coefficients @ np.asarray(basis(GRID)).T
    assert_close(fit(GRID), expected, atol=tolerance)
    assert_close(fit.edf, leverages.sum(axis=1), atol=1e-5)
    return leverages


def test_monotone_fits_equal_a_dense_qp_and_keep_their_shape(rng, dtype, tol):
    x, y, weights = data = messy(rng)
    basis = js.BSplineBasis(8, **UNIT)
    fit = js.fit(x, y, basis, weights=weights, constraint="increasing")
    assert fit.coefficients.dtype == dtype
    assert_optimal(fit, basis, "increasing", data, tol)
    assert (np.diff(fit.coefficients) >= 0).all() and fit.edf.min() == 1 < 4 < fit.edf.max()

    stamps = js.BSplineBasis(8, domain=(1.8e9, 1.8e9 + 1e6), placement="uniform")
    with no_compilation():
        moved = js.fit(
            1.8e9 + 1e6 * x, 1e6 * y + 1e7, stamps, weights=weights, constraint="increasing"
        )
    assert_close(moved.coefficients / 1e6 - 10, fit.coefficients, atol=10 * tol)


@pytest.mark.parametrize(
    ("basis", "constraint"),
    [
        (js.BSplineBasis([0.1, 0.3, 0.3, 0.35, 0.8], domain=(0, 1)), "convex"),
        (js.BSplineBasis(3, degree=1, continuity=-1, **UNIT), "decreasing"),
        (js.NaturalBasis([0.2, 0.3, 0.6, 0.9], domain=(0, 1)), "concave"),
        (js.NaturalBasis([0.2, 0.3, 0.6, 0.9], domain=(0, 1)), "nonnegative"),
        (js.NaturalBasis(0, domain=(0, 1)), "nonnegative"),
        (js.PeriodicBasis(6, domain=(0, 1)), "nonnegative"),
    ],
    ids=repr,
)
def test_other_shapes_and_bases_equal_a_dense_qp(basis, constraint, rng, x64):
    x, y, weights = data = messy(rng)
    fit = js.fit(x, y, basis, weights=weights, constraint=constraint)
    assert_optimal(fit, basis, constraint, data, 1e-9)


@pytest.mark.parametrize(
    ("penalty", "constraint"), [("derivative", "increasing"), ("ridge", "nonnegative")]
)
def test_smoothers_equal_a_dense_qp_with_their_leverages(penalty, constraint, rng, x64):
    x, y, weights = data = messy(rng)
    basis, lam = js.BSplineBasis(20, **UNIT), np.geomspace(1e-6, 1, SERIES)
    fit = js.smooth(x, y, basis, weights=weights, lam=lam, penalty=penalty, constraint=constraint)
    penalties = lam[:, None, None] * basis.penalty(penalty)
    leverages = assert_optimal(fit, basis, constraint, data, 1e-9, penalties)
    assert_close(fit.leverage, leverages, atol=1e-8)


def test_infinite_lam_gives_the_best_line_that_keeps_the_shape(rng, x64):
    x, y, weights = messy(rng)
    basis, lam = js.BSplineBasis(20, **UNIT), np.resize([1e14, np.inf], SERIES)
    fit = js.smooth(x, y, basis, weights=weights, lam=lam, constraint="increasing")
    line = js.BSplineBasis(0, degree=1, domain=(0, 1))
    assert_optimal(fit, line, "increasing", (x, y, weights), 1e-9)
    assert set(np.round(fit.edf, 9).tolist()) == {1, 2}


def test_without_a_basis_the_smoothing_spline_keeps_its_lam_and_its_bands(rng):
    x = np.sort(rng.uniform(0, 1, 30))
    y = np.stack([np.exp(2 * x), np.sin(7 * x)]) + 0.05 * rng.normal(size=(2, 30))
    fit, free = js.smooth(x, y, constraint="increasing"), js.smooth(x, y)
    assert_close(fit.lam, free.lam, rtol=1e-3)
    assert_close(fit(GRID)[0], free(GRID)[0], atol=1e-4)
    basis, inside = js.NaturalBasis(x[1:-1], domain=x[[0, -1]]), np.linspace(x[0], x[-1], 101)
    penalty = fit.lam[1] * basis.penalty()
    expected, _ = by_dense_qp(basis, "increasing", x, y[1], np.ones(30), penalty)
    assert_close(fit.coefficients[1], expected, atol=1e-4)
    unscaled = [each.standard_error(inside) / each.sigma[:, None] for each in (fit, free)]
    assert_close(*unscaled, rtol=5e-2)


def test_bad_series_gaps_and_spare_knots_are_flagged_beside_sound_ones(rng, x64):
    x, y, weights = messy(rng)
    knots = np.tile([0.1, 0.3, 0.35, 0.4, 0.45, 0.5, 0.8], (SERIES, 1))
    y[0], y[4, 5], knots[5, :4], knots[6, [0, -1]] = np.nan, np.inf, 0.2, (-1, 2)
    y[7], y[8] = np.where((x[7] > 0.25) & (x[7] < 0.6), np.nan, x[7] ** 2), 3

    @jax.jit
    def convex(y, knots):
        return js.fit(
            x, y, js.BSplineBasis(knots, domain=(0, 1)), weights=weights, constraint="convex"
        )

    fit, flags = convex(y, knots), js.Status
    expected = [
        flags.INFINITE_VALUE,
        flags.INVALID_SETTING,
        flags.KNOT_OUTSIDE,
        flags.RANK_DEFICIENT,
    ]
    assert fit.status.tolist() == [flags.NO_DATA, 0, 0, 0, *expected, 0, 0, 0, 0]
    values = np.asarray(fit(GRID))
    assert np.flatnonzero(np.isnan(values).any(axis=1)).tolist() == [0, 4, 5]
    assert (np.diff(values[6:], 2) > -1e-12).all()
    basis = js.BSplineBasis(knots[6, 1:-1], domain=(0, 1))
    coefficients, _ = by_dense_qp(basis, "convex", x[6], y[6], weights[6])
    assert_close(values[6], basis(GRID) @ coefficients, atol=1e-9)
    assert_close(values[7, 70:], GRID[70:] ** 2, atol=1e-9)
    assert_close(values[7], GRID**2, atol=0.02)
    assert_close(values[8], 3, atol=1e-12)


def test_a_shared_grid_gives_the_same_with_gaps_as_without_and_its_bands_cover(rng):
    x, truth = GRID[::2], np.maximum(GRID[::2] - 0.4, 0) ** 3 * 10
    y = truth + 0.2 * rng.normal(size=(2000, len(x)))
    basis = js.BSplineBasis(4, **UNIT)
    fit = js.fit(x, y, basis, constraint="increasing")
    expected = [by_dense_qp(basis, "increasing", x, row, np.ones(len(x)))[0] for row in y[:5]]
    assert_close(fit.coefficients[:5], expected, atol=1e-5)
    lower, upper = np.asarray(fit.interval(x))
    assert ((lower < truth) & (truth < upper)).mean(axis=0).min() > 0.935

    y[::100, 7] = np.nan
    gappy, complete = js.fit(x, y, basis, constraint="increasing"), np.arange(2000) % 100 > 0
    assert_close(gappy.coefficients[complete], fit.coefficients[complete], atol=1e-6)
    assert gappy.n_points[:2].tolist() == [50, 51]


def test_gradients_under_vmap_match_finite_differences_beside_a_failed_series(rng, x64):
    x, y, weights = messy(rng)
    y[0] = np.nan

    def one(x, y, weights, knots):
        basis = js.BSplineBasis(knots, degree=1, domain=(0, 1))
        return js.fit(x, y, basis, weights=weights, constraint="concave").coefficients

    @jax.jit
    @jax.value_and_grad
    def total(arrays):
        return (
            jax.vmap(one)(*arrays, 0.1 * arrays[2, :, 1:4] + np.array([[0.1, 0.4, 0.7]]))[1:] ** 2
        ).sum()

    arrays = np.stack([x, y, weights + 0.1])
    direction = rng.normal(size=arrays.shape)
    slope = central_difference(lambda arrays: total(arrays)[0], arrays, direction, 1e-7)
    assert_close((total(arrays)[1] * direction).sum(), slope, rtol=1e-5)


@pytest.mark.parametrize(
    ("basis", "constraint", "message"),
    [
        (js.BSplineBasis(2), "monotone", "constraint must be one of"),
        (js.PeriodicBasis(2, domain=(0, 1)), "increasing", "is constant"),
        (js.BSplineBasis(2, degree=0), "convex", "cannot jump"),
    ],
)
def test_constraints_that_make_no_sense_are_refused(basis, constraint, message):
    with pytest.raises(ValueError, match=message):
        js.fit(GRID, GRID, basis, constraint=constraint)


@pytest.mark.parametrize(("family", "lam"), [("binomial", None), ("poisson", 1e-3)])
def test_families_equal_a_dense_reweighted_qp(family, lam, rng, x64):
    x, wave, _ = messy(rng)
    offset, trials = rng.normal(0, 0.3, x.shape), np.full(x.shape, 1 if lam else 6)
    rate = np.exp(np.nan_to_num(wave) + offset)
    y = rng.poisson(20 * rate) if lam else rng.binomial(trials, rate / (1 + rate)) / trials
    y, basis = y + 0 * wave, js.BSplineBasis(4, **UNIT)
    fitter = functools.partial(js.smooth, lam=lam) if lam else js.fit
    fit = fitter(x, y, basis, weights=trials, family=family, offset=offset, constraint="increasing")
    penalty = lam * basis.penalty() if lam else 0
    for i in range(0, SERIES, 2):
        design, link = np.asarray(basis(np.nan_to_num(x[i]))), np.full(POINTS, 4.0 * bool(lam))
        for _ in range(12):
            mean = np.exp(link + offset[i]) if lam else expit(link + offset[i])
            variance = mean if lam else mean * (1 - mean)
            working = link + (y[i] - mean) / variance, trials[i] * variance
            coefficients, leverage = by_dense_qp(basis, "increasing", x[i], *working, penalty)
            link = design @ coefficients
        assert_close(fit.coefficients[i], coefficients, atol=1e-8)
        assert_close(fit.edf[i], leverage.sum(), atol=1e-7)
        if not lam:
            assert_close(fit.leverage[i], leverage, atol=1e-7)
