"""Least squares against R, SciPy and dense solves."""

import jax
import numpy as np
import pytest
from scipy.interpolate import make_lsq_spline

import jaxsplines as js
from tests.support import (
    assert_close,
    central_difference,
    clamped,
    dataset,
    dense_solve,
    reference,
    scipy_design,
)

WAGE = dataset("wage")
R_CASES = {
    "bs_25_40_60": js.bs(knots=[25, 40, 60]),
    "ns_df4": js.ns(df=4),
    "bs_df6": js.bs(df=6),
    "linear_25_40_60": js.bs(knots=[25, 40, 60], degree=1),
    "truncated_power_25_40_60": js.TruncatedPowerBasis([25, 40, 60]),
    "ns_df4_weighted": js.ns(df=4),
    "ns_df15": js.ns(df=15),
    "poly15": js.BSplineBasis(0, 15),
    "step_cut4_left_closed": js.BSplineBasis([33.5, 49, 64.5], 0),
}


@pytest.mark.filterwarnings("ignore:(?s).*ILL_CONDITIONED")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in R_CASES]
    + [(name, "float64") for name in ("truncated_power_25_40_60", "ns_df4_weighted", "poly15")],
    indirect=["dtype"],
)
def test_wage_fits_and_inference_match_r(name, dtype, tol):
    case = reference("regression_wage")[name]
    grid, r = case["inputs"]["grid"]["age"], case["outputs"]
    weights = WAGE.year - 2002 if "weighted" in name else None
    fit = js.fit(WAGE.age, WAGE.wage, R_CASES[name], weights=weights)
    assert fit.ok or (name == "poly15" and dtype == np.float32)
    assert (fit.edf, fit.n_points) == (r["rank"], r["n"])
    error = tol * WAGE.wage.std()
    assert_close(fit(grid), r["fit"], atol=error)
    for statistic in ("rss", "sigma", "r_squared", "aic", "bic", "gcv", "loocv"):
        assert_close(getattr(fit, statistic), r[statistic], rtol=tol)
    # Leverages come from the Gram matrix, whose condition number is 1e9 at degree 15.
    rounding = np.finfo(float).eps * np.linalg.cond(np.asarray(fit.basis(WAGE.age), float)) ** 2
    relative = rounding if name == "poly15" and dtype == np.float64 else 10 * tol
    assert_close(np.asarray(fit.leverage)[r["rows0"]], r["leverage_at_rows"], rtol=relative)
    lower, upper = fit.interval(grid)
    half_width = (np.array(r["conf95_upper"]) - r["conf95_lower"]) / 2
    assert_close((upper - lower) / 2, half_width, rtol=relative)
    assert_close((upper + lower) / 2, r["fit"], atol=error)
    if name == "truncated_power_25_40_60":
        assert_close(fit.coefficients, r["coef"], rtol=100 * tol)
        assert_close(np.sqrt(np.diag(fit.covariance)), r["coef_se"], rtol=100 * tol)
    if name == "ns_df4_weighted":
        assert_close(fit.standard_error(grid), r["se_fit"], rtol=tol)
        assert_close(fit.interval(grid, kind="prediction")[1], r["pred95_upper"], atol=error)
        assert_close(np.asarray(fit.fitted)[r["rows0"]], r["fitted_at_rows"], atol=error)


def test_gunpoint_matches_r(dtype, tol):
    r = reference("many_series")["gunpoint_lsq"]["outputs"]
    fit = js.fit(
        range(1, 151), dataset("gunpoint").iloc[:, 2:], js.BSplineBasis(6, placement="uniform")
    )
    assert_close(fit.knots, r["knots"][4:-4], rtol=tol / 100)
    assert_close(fit[r["rows0"]].coefficients, r["coef_at_rows"], atol=tol)
    assert_close(fit.coefficients.mean(axis=0), r["coef_column_means"], atol=tol)
    assert_close(fit.rss.sum(), r["rss_total"], rtol=tol)


@pytest.mark.parametrize(("degree", "count"), [(0, 4), (2, 40), (5, 6), (10, 3)])
def test_ragged_weighted_series_match_scipy(degree, count, dtype, tol, rng):
    x = np.sort(rng.random((5, 400)))
    y, weights = np.sin(9 * x) + 0.3 * rng.normal(size=x.shape), rng.uniform(0.1, 4, x.shape)
    x[np.arange(400) >= rng.integers(300, 400, (5, 1))] = np.nan
    knots = np.nanquantile(
        x, (np.arange(count) + 1 + rng.uniform(-0.3, 0.3)) / (count + 1), axis=1
    ).T
    order = rng.permutation(400)
    fit = js.fit(
        x[:, order], y[:, order], js.BSplineBasis(knots, degree), weights=weights[:, order]
    )
    assert fit.ok.all()
    for i, fitted in enumerate(np.asarray(fit(x))):
        rows = ~np.isnan(x[i])
        knot_vector = clamped(knots[i], x[i, rows][[0, -1]], degree)
        expected = make_lsq_spline(
            x[i, rows], y[i, rows], knot_vector, degree, np.sqrt(weights[i, rows])
        )
        assert_close(fitted, expected(x[i]), atol=tol * y[i].std())


@pytest.mark.parametrize(
    "basis",
    [
        js.BSplineBasis(3, 2, continuity=-1),
        js.BSplineBasis(2, domain=(0.2, 0.9)),
        js.NaturalBasis(4, domain=(0.2, 0.7)),
        js.NaturalBasis(0),
        js.PeriodicBasis(6, domain=(0.1, 0.5)),
        js.PeriodicBasis(1, 4, domain=(0, 1)),
        js.TruncatedPowerBasis([0.3, 0.6, 0.6]),
    ],
    ids=repr,
)
def test_every_space_matches_a_dense_solve(basis, x64, rng):
    """On a shared grid, so that complete tiles and tiles with gaps take their own routes."""
    x, weights = rng.random(60), rng.uniform(0.5, 2, 60)
    y = np.sin(5 * x) + 0.2 * rng.normal(size=(8, 60))
    design = np.asarray(basis.place(x)(x))
    for gaps in (0, 0.1):
        y[rng.random(y.shape) < gaps] = np.nan
        fit = js.fit(x, y, basis, weights=weights)
        expected = np.array([dense_solve(design, row, weights) for row in y])
        assert_close(fit.coefficients, expected, atol=1e-9, rtol=1e-9)
        assert_close(fit.fitted, expected @ design.T, atol=1e-10)
        assert_close(
            fit.rss, np.nansum(weights * (y - expected @ design.T) ** 2, axis=1), rtol=1e-10
        )
    rows = ~np.isnan(y[0])
    covariance = np.linalg.inv((design.T * weights)[:, rows] @ design[rows]) * fit.sigma[0] ** 2
    slopes = np.asarray(fit.basis(x, 1))
    assert_close(fit.covariance[0], covariance, atol=1e-9 * np.abs(covariance).max())
    assert_close(
        fit.standard_error(x, 1)[0] ** 2, np.diag(slopes @ covariance @ slopes.T), rtol=1e-8
    )


def test_more_series_than_one_tile_and_more_points_than_one_chunk(rng):
    basis = js.BSplineBasis([0.3, 0.6], domain=(0, 1))
    for shape in [(701, 200), (1, 300_001)]:
        x = rng.random(shape)
        y = 50 + np.cos(7 * x) + rng.normal(size=shape)
        expected = [
            dense_solve(scipy_design(a, clamped([0.3, 0.6], (0, 1))), b)
            for a, b in zip(x, y, strict=True)
        ]
        assert_close(js.fit(x, y, basis).coefficients, expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::jaxsplines.FitWarning")
@pytest.mark.parametrize("degree", [1, 3])
def test_no_wrong_answer_is_unflagged_on_sparse_tied_data(degree, dtype, tol, rng):
    x = (rng.integers(0, 65, (400, 24)) / 64).astype(dtype)
    y = np.sin(6 * x) + 0.1 * rng.normal(size=x.shape)
    y[np.arange(24) >= rng.integers(3, 25, (400, 1))] = np.nan
    knots = np.arange(1, 8) / 8
    fit = js.fit(x, y, js.BSplineBasis(knots, degree, domain=(0, 1)))
    fitted, edf, status = np.asarray(fit.fitted), np.asarray(fit.edf), np.asarray(fit.status)
    assert np.isfinite(fitted).all()
    clear = 0
    for i, rows in enumerate(~np.isnan(y)):
        design = scipy_design(x[i, rows], clamped(knots, (0, 1), degree), degree)
        error = np.abs(fitted[i, rows] - design @ dense_solve(design, y[i, rows])).max()
        assert status[i] or error < tol * np.nanstd(y[i])
        singular = np.linalg.svd(design, compute_uv=False)
        rank = (singular > 1e-4).sum()
        if rank == (singular > 1e-12).sum():
            clear += 1
            assert edf[i] == rank
            assert bool(status[i] & js.Status.RANK_DEFICIENT) == (rank < fit.basis.size)
            assert error < 1e-6 or dtype == np.float32
    assert clear > 350
    assert 30 < (status == 0).sum() < 370


@pytest.mark.filterwarnings("ignore::jaxsplines.FitWarning")
def test_a_line_is_bridged_by_that_line(dtype, rng):
    x = np.linspace(0, 1, 50)
    y = np.where(rng.random((40, 50)) < 0.1, 2 - 3 * x, np.nan)
    y[:, 20], y[:, 35] = 2 - 3 * x[20], 2 - 3 * x[35]
    fit = js.fit(x, y, js.BSplineBasis(20))
    assert (fit.status == js.Status.RANK_DEFICIENT).all()
    assert_close(fit(x), np.tile(2 - 3 * x, (40, 1)), atol=1e-4)


def test_a_long_series_is_summed_in_segments_with_its_gradient(x64, rng):
    x, basis = rng.random(70_001), js.BSplineBasis(2, 1, domain=(0, 1), placement="uniform")
    y, weights = np.sin(6 * x) + rng.normal(size=x.shape), rng.uniform(0.5, 2, x.shape)
    y[::7] = np.nan
    design = scipy_design(x, clamped(basis.knots, (0, 1), 1), 1)

    def first(weights):
        return js.fit(x, y, basis, weights=weights).coefficients[0]

    def expected(weights):
        return dense_solve(design, y, weights)[0]

    value, gradient = jax.jit(jax.value_and_grad(first))(weights)
    assert_close(value, expected(weights), rtol=1e-9)
    assert_close(gradient @ x, central_difference(expected, weights, x, 1e-4), rtol=1e-5)


def test_pointwise_and_simultaneous_bands_cover(rng):
    x, grid = np.linspace(0, 1, 30), np.linspace(0, 1, 400)
    for basis in (js.BSplineBasis(4), js.BSplineBasis(3, 1, continuity=-1)):
        fit = js.fit(x, (1 + x) + rng.normal(size=(6000, 30)), basis)
        for kind, holds in [("confidence", np.mean), ("simultaneous", np.all)]:
            lower, upper = np.asarray(fit.interval(grid, kind=kind))
            coverage = holds((lower <= 1 + grid) & (1 + grid <= upper), axis=1).mean()
            assert abs(coverage - 0.95) < 0.015
