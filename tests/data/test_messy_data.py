"""Data as it comes. The expected values are from dense float64 solves."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsplines as js
from jaxsplines import Status
from tests.support import (
    AT,
    INDEX,
    NOISE,
    X,
    Y,
    assert_close,
    clamped,
    dense_solve,
    no_compilation,
    scipy_design,
)

QUARTERS = np.array([0.25, 0.5, 0.75])
BASIS = js.BSplineBasis(QUARTERS)
LSQ = [0.565624, 0.086512, -0.762025]
WITHOUT_SEVENTH = [0.550821, 0.088685, -0.761256]
DIGITS = 2e-6
OUTER = (X < 0.3) | (X > 0.7)


def replaced(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


def test_order_does_not_matter(dtype):
    order = (7 * INDEX) % 40
    shuffled, fit = js.fit(X[order], Y[order], BASIS), js.fit(X, Y, BASIS)
    assert_close(shuffled(AT), LSQ, DIGITS)
    for name in ("fitted", "residuals", "leverage"):
        assert_close(getattr(shuffled, name), getattr(fit, name)[order], DIGITS)


def test_ties_and_weights(dtype):
    assert_close(js.fit((INDEX // 4) / 9, Y, BASIS)(AT), [0.729540, 0.079062, -0.824124], DIGITS)
    weighted = js.fit(X, Y, BASIS, weights=1 + 3 * (INDEX % 4))
    assert_close(weighted(AT), [0.563746, 0.086328, -0.760345], DIGITS)


def test_an_empty_span_is_no_fault(dtype):
    fit = js.fit(X[OUTER], Y[OUTER], js.BSplineBasis([0.4, 0.6]))
    assert fit.ok
    assert_close(fit(AT), [0.571163, 0.118377, -0.776187], DIGITS)


def test_a_gap_is_bridged_smoothly(dtype):
    with pytest.warns(js.FitWarning, match="rank-deficient"):
        fit = js.fit(X[OUTER], Y[OUTER], js.BSplineBasis([0.35, 0.42, 0.5, 0.58, 0.65]))
    assert (fit.edf, fit.status) == (8, Status.RANK_DEFICIENT)
    assert_close(fit([0.1, 0.9]), [0.533664, -0.802734], DIGITS)
    # One B-spline lies wholly in the gap. No multiple of it makes the curve much smoother.
    grid = np.linspace(0, 1, 2001)
    bending, free = np.asarray(fit(grid, 2)), np.asarray(fit.basis(grid, 2))[:, 4]
    least = bending - free * (free @ bending) / (free @ free)
    assert bending @ bending < 1.1 * least @ least
    assert_close(fit.leverage.sum(), 8, 1e-3)


def test_rank_deficiency_without_an_empty_column(dtype):
    x = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.45, 0.9, 1])
    with pytest.warns(js.FitWarning):
        fit = js.fit(x, np.sin(6 * x), js.BSplineBasis([0.5, 0.6, 0.7]))
    assert (fit.edf, fit.status, fit.loocv) == (6, Status.RANK_DEFICIENT, np.inf)


@pytest.mark.parametrize(
    ("knots", "expected"),
    [
        ([0.75, 0.25, 0.5], LSQ),
        ([0.5, 0.5], [0.585093, 0.078144, -0.799660]),
        ([0, 0.5, 1], [0.641025, 0.078144, -0.855592]),
    ],
)
def test_knots_as_typed(knots, expected, dtype):
    assert_close(js.fit(X, Y, js.BSplineBasis(knots))(AT), expected, DIGITS)


@pytest.mark.parametrize("kind", [js.BSplineBasis, js.NaturalBasis, js.TruncatedPowerBasis])
def test_traced_knots_outside_are_flagged_and_harmless(kind):
    fit = jax.jit(lambda knots: js.fit(X, Y, kind(knots)))(jnp.array([1.5, 0.5, -1, 1]))
    expected, x = js.fit(X, Y, kind([0.5])), np.array([-0.1, 0.3, 1.1])
    assert (fit.status, fit.edf) == (Status.KNOT_OUTSIDE, expected.edf)
    assert_close(fit(x), expected(x), 1e-5)
    assert_close(fit.basis(x[1]) @ fit.coefficients, expected(x[1]), 1e-5)


def test_all_ways_of_being_absent_agree(dtype):
    hidden = np.ma.masked_array(replaced(Y, 7, 1e9), INDEX == 7)
    weights = replaced(np.ones(40), 7, 0)
    fits = [
        js.fit(X, replaced(Y, 7, np.nan), BASIS),
        js.fit(replaced(X, 7, np.nan), Y, BASIS),
        js.fit(X, hidden, BASIS),
        js.fit(X, [None if i == 7 else y for i, y in enumerate(Y)], BASIS),
        js.fit(X, pd.Series(replaced(Y, 7, np.nan)).astype("Float64"), BASIS),
        js.fit(replaced(X, 7, 1e30), replaced(Y, 7, np.inf), BASIS, weights=weights),
        js.fit(X, Y, BASIS, weights=replaced(weights, 7, np.nan)),
    ]
    for fit in fits:
        assert (fit.status, fit.n_points, fit.leverage[7]) == (0, 39, 0)
        assert_close(fit(AT), WITHOUT_SEVENTH, DIGITS)
        assert_close([fit.aic, fit.loocv], [fits[0].aic, fits[0].loocv], rtol=1e-6)


BAD = [
    (X, Y, replaced(X + 1, 3, -1), Status.NEGATIVE_WEIGHT, "negative weight"),
    (X, Y, 0 * X, Status.NO_DATA, "no data"),
    (X, Y * np.nan, X + 1, Status.NO_DATA, "no data"),
    (X * np.nan, Y, X + 1, Status.NO_DATA, "no data"),
    (X, replaced(Y, 3, np.inf), X + 1, Status.INFINITE_VALUE, "infinite"),
    (replaced(X, 3, -np.inf), Y, X + 1, Status.INFINITE_VALUE, "infinite"),
    (X, Y, replaced(X + 1, 3, np.inf), Status.INFINITE_VALUE, "infinite"),
    (0 * X + 2, Y, X + 1, Status.CONSTANT_X, "constant x"),
]


def test_bad_values_name_their_cause(dtype):
    for x, y, weights, _, cause in BAD:
        with pytest.raises(ValueError, match=cause):
            js.fit(x, y, js.BSplineBasis(3), weights=weights)


def test_bad_series_leave_values_and_gradients_of_others_alone(dtype):
    x, y, weights = (
        np.stack([good] + [case[i] for case in BAD]) for i, good in enumerate([X, Y, X**0])
    )
    with pytest.warns(js.FitWarning, match="8 of 9 series") as caught:
        fit = js.fit(x, y, js.BSplineBasis(3), weights=weights)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert fit.status.tolist() == [0] + [case[3] for case in BAD]
    assert_close(fit(AT)[0], LSQ, DIGITS)
    for values in (fit(AT), fit.coefficients, fit.rss, fit.edf, fit.sigma, fit.interval(AT)[0]):
        assert np.isnan(values[1:]).all()

    def loss(x, y, weights, at):
        fit = js.fit(x, y, js.BSplineBasis(3), weights=weights)
        return jnp.nansum(fit(at)) + jnp.nansum(fit.sigma)

    gradients = jax.jit(jax.grad(loss, range(4)))(x, replaced(y, (0, 7), np.nan), weights, AT)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert not np.any(gradients[1][1:]) and gradients[1][0, 7] == 0 and gradients[1][0, 8] != 0


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e9, 1e15])
def test_units_do_not_matter(scale, dtype):
    fit = js.fit(X * scale, Y * scale, js.BSplineBasis(3), weights=np.full(40, 1 / scale))
    assert_close(fit(AT * scale) / scale, LSQ, DIGITS)
    assert_close(fit.rss / scale, 0.416289, DIGITS)
    assert_close(fit.standard_error(AT * scale) / scale, [0.050673, 0.042145, 0.050673], DIGITS)


def test_an_offset_in_y_costs_only_its_own_rounding(dtype):
    fit = js.fit(X, Y + 1000, BASIS)
    assert_close(fit.rss, 0.416289, 2e-4)
    assert_close(fit(AT) - 1000, LSQ, 1.3e-4)


def test_standard_errors(dtype):
    for fit in (js.fit(X, Y, BASIS), js.fit(X, Y, BASIS).compact()):
        errors = fit.standard_error(AT)
        assert_close(errors, [0.050673, 0.042145, 0.050673], DIGITS)
        assert_close((fit.interval(AT)[1] - fit(AT)) / errors, 2.034515, 1e-5)
        assert_close([fit.sigma, fit.loocv], [0.112316, 0.01464501], rtol=5e-6)
    assert "sigma          0.11232" in fit.summary()
    with pytest.raises(ValueError, match="compact fit has no data"):
        _ = fit.residuals


def test_a_period_joins_smoothly_and_leaves_the_last_hour_free(dtype):
    hours = np.arange(24)
    y = np.cos(hours * np.pi / 12) + Y[:24]
    fit = js.fit(hours, y, js.PeriodicBasis(5, domain=(0, 24)))
    for order in range(3):
        assert_close(fit(24 - 1e-5, order), fit(0.0, order), 1e-4)
    assert abs(fit(23.0) - fit(0.0)) > 0.05
    much_later = js.fit(hours + 24e9, y, js.PeriodicBasis(5, domain=(0, 24)))
    assert_close(much_later(hours - 24e9), fit(hours), DIGITS)


SECONDS = 1_800_000_000 + 10 * INDEX
ASKED = 1_800_000_000 + np.array([39, 195, 351])
AS_TIME = {
    "seconds": lambda s: s,
    "float": lambda s: s + 0.125,
    "milliseconds": lambda s: s * 1000,
    "nanoseconds": lambda s: (s - SECONDS[0]) + 1_800_000_000_123_456_789,
    "datetime64": lambda s: s.astype("datetime64[s]"),
    "zoned": lambda s: pd.Series(pd.to_datetime(s, unit="s", utc=True)).dt.tz_convert("Asia/Tokyo"),
    "datetime": lambda s: [datetime.datetime.fromtimestamp(t, datetime.UTC) for t in s],
    "durations": lambda s: pd.to_timedelta(s, unit="s"),
}


@pytest.mark.parametrize("form", AS_TIME)
def test_timestamps(form, dtype):
    fit = js.fit(AS_TIME[form](SECONDS), Y, js.BSplineBasis(3))
    assert_close(fit(AS_TIME[form](ASKED)), LSQ, DIGITS)


def test_dates_in_and_out(dtype):
    dates = SECONDS.astype("datetime64[s]")
    knots = dates[0] + (QUARTERS * 390_000).astype("timedelta64[ms]")
    fit = js.fit(dates, Y, js.BSplineBasis(knots))
    assert (fit.knots == knots).all() and (fit.basis.domain == dates[[0, -1]]).all()
    assert_close(fit(ASKED.astype("datetime64[s]").astype("datetime64[ns]")), LSQ, DIGITS)
    assert_close(fit(ASKED, 1) * 390, js.fit(X, Y, BASIS)(AT, 1), 1e-5)
    assert np.isnan(fit(np.datetime64("NaT", "s")))
    with pytest.raises(TypeError, match="holds dates"):
        js.fit(X, Y, BASIS)(dates)


def test_each_series_has_its_own_origin_and_a_new_one_never_recompiles(dtype):
    def fitted(starts):
        fit = js.fit(starts + 10.0 * INDEX, Y, js.BSplineBasis(3))
        assert_close(fit.knots - starts, np.tile(390 * QUARTERS, (2, 1)))
        return jax.jit(_identity)(fit)(starts + 390 * AT)

    fitted(np.zeros((2, 1)))
    with no_compilation():
        assert_close(fitted(np.array([[1.8e9], [-3e12]])), [LSQ, LSQ], DIGITS)


def _identity(tree):
    return tree


def test_x_narrowed_by_the_callers_jit_is_flagged():
    fit = jax.jit(lambda x: js.fit(x, Y, js.BSplineBasis(3)))
    assert fit(SECONDS * 1.0).status & Status.COARSE_X
    assert fit(20_000 + X).status & Status.COARSE_X
    assert fit(20_000.0 + INDEX).ok
    assert_close(fit(SECONDS)(ASKED), LSQ, DIGITS)


def test_knots_too_crowded_for_float32_are_flagged_wherever_that_shows(rng):
    width = np.geomspace(1e-1, 1e-6, 21)[:, None]
    u = np.sort(rng.random((21, 200)))
    x, y = 0.7 + width * u, np.sin(9 * u) + rng.normal(0, 0.1, u.shape)
    x[:, 0], x[:, -1], basis = 0, 1, js.BSplineBasis(6, degree=1)
    with pytest.warns(js.FitWarning, match="COARSE_X"):
        fit = js.fit(x, y, basis)
    designs = (
        scipy_design(row, clamped(np.quantile(row, np.arange(1, 7) / 7), (0, 1), 1), 1) for row in x
    )
    exact = np.array(
        [design @ dense_solve(design, row) for design, row in zip(designs, y, strict=True)]
    )
    error, ok = np.abs(fit.fitted - exact).max(axis=1) / y.std(axis=1), np.asarray(fit.ok)
    assert error[ok].max() < 1e-4 and error[~ok].min() > 1e-5


def test_a_fit_does_not_alias_its_input():
    x, y = X.astype(np.float32), Y.astype(np.float32)
    fit = js.fit(x, y, BASIS)
    x[:], y[:] = 0, 0
    assert_close(fit.rss, 0.416289, DIGITS)


def test_results_follow_the_dtype_of_the_data(x64):
    fit = js.fit(INDEX, Y.astype(np.float32), js.BSplineBasis(3))
    assert {fit.coefficients.dtype, fit.rss.dtype, fit(3.9).dtype} == {np.dtype("float32")}
    assert_close(fit(39 * AT), LSQ, DIGITS)


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X, Y[:-1], ValueError, "pad short series with NaN"),
        (X, np.c_[Y, Y], ValueError, "Transpose"),
        ([X] * 2, [Y] * 3, ValueError, r"do not broadcast: x \(2, 40\), y \(3, 40\)"),
        ([X, X[1:]], Y, ValueError, "x is not rectangular"),
        ([], [], ValueError, "x needs samples"),
        (X, Y + 1j, TypeError, "y must hold real numbers"),
        (X, pd.Series(["a"] * 40), TypeError, "y must hold numbers only.*'a'"),
    ],
)
def test_bad_arguments(x, y, error, message):
    with pytest.raises(error, match=message):
        js.fit(x, y, BASIS)


def test_y_whose_squares_leave_float32_keeps_its_bands_and_its_choice():
    scale = np.array([1, 1e-22, 1e22, 1])
    y = scale[:, None] * Y + np.array([0, 0, 0, 1e6])[:, None]
    chosen = js.select(X, y, [js.BSplineBasis(knots) for knots in (0, 1, 3, 6)])
    assert chosen.best.tolist() == [2] * 4
    fit, scale = chosen.fit[:3], scale[:3]
    assert_close(fit.sigma / scale, 0.112316, rtol=1e-4)
    assert_close(fit.standard_error(0.5) / scale, 0.042145, rtol=1e-4)
    assert_close(fit.aic - 80 * np.log(scale), fit.aic[0], atol=1e-2)
    assert_close(fit.rss / scale**2, 33 * 0.112316**2, rtol=1e-4)
    assert_close(fit.loocv / scale**2, 0.01464501, rtol=1e-4)
    variances = fit.covariance[:, 0, 0] / scale**2
    assert_close(variances, variances[0], rtol=1e-4)


def test_y_whose_squares_leave_float32_keeps_the_errors_of_its_knots():
    y = np.array([1, 1e-22, 1e22])[:, None] * (np.abs(X - 0.3) + NOISE / 4)
    errors = js.fit_free_knots(X, y, js.BSplineBasis(1, degree=1)).knot_standard_errors
    assert_close(errors, errors[0, 0], rtol=1e-2)
    assert 0.003 < errors[0, 0] < 0.03


def test_masked_rows_and_entries_in_lists_keep_their_masks():
    row = np.ma.masked_equal(np.where(INDEX == 7, -9999, Y), -9999)
    for y in ([row, row], [(row,), (list(row),)]):
        values = js.fit(X, y, BASIS)(AT).reshape(2, -1)
        assert_close(values, [WITHOUT_SEVENTH] * 2, DIGITS)
