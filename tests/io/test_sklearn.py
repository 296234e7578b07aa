import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import make_lsq_spline, make_smoothing_spline
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import (
    check_sample_weight_equivalence_on_dense_data,
    parametrize_with_checks,
)

import jaxsplines as js
from jaxsplines.sklearn import SplineFeatures, SplineRegressor
from tests.support import (
    AT,
    INDEX,
    X,
    Y,
    assert_close,
    clamped,
    dense_solve,
    no_compilation,
    scipy_design,
)

LINE = js.BSplineBasis(0, degree=1)
CUBIC = js.BSplineBasis(3, placement="uniform")
KNOT_VECTOR = clamped([0.25, 0.5, 0.75], (0, 1))
DATES = pd.Timestamp("2027-01-15", tz="Asia/Tokyo") + pd.to_timedelta(10 * INDEX, "s")


@parametrize_with_checks([SplineFeatures(LINE), SplineRegressor(LINE, column=0)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.fixture
def rows(rng):
    rows = Y + rng.normal(size=(30, 40))
    rows[rng.random(rows.shape) < 0.1] = np.nan
    return rows


@pytest.mark.parametrize("x", [None, X, DATES], ids=["default", "numbers", "dates"])
def test_features_are_float64_least_squares_with_x64_off(rows, x):
    features = pickle.loads(pickle.dumps(SplineFeatures(CUBIC, x=x).fit(rows[:10])))
    design = scipy_design(X, KNOT_VECTOR)
    expected = np.array([dense_solve(design, row) for row in rows])
    assert_close(features.transform(rows), expected, 1e-9)
    assert_close(features.inverse_transform(expected), expected @ design.T, 1e-9)
    with no_compilation():
        assert_close(features.transform(rows[:7]), expected[:7], 1e-9)
    assert not jax.config.jax_enable_x64


def test_features_keep_a_tables_index_and_count_only_its_rows(rows):
    rows[4] = np.nan
    table = pd.DataFrame(rows, index=np.arange(30) + 100).add_prefix("t")
    features = SplineFeatures(CUBIC).set_output(transform="pandas")
    with pytest.warns(js.FitWarning, match="1 of 30 series"):
        result = features.fit_transform(table)
    assert result.columns.tolist() == [f"splinefeatures{i}" for i in range(7)]
    assert result.index[result.isna().any(axis=1)].tolist() == [104]


def test_penalised_features_are_those_of_the_smoothing_spline():
    features = SplineFeatures(js.NaturalBasis(6), x=X[::5], lam=1e-3)
    smooth = features.inverse_transform(features.fit_transform([Y[::5]]))
    assert_close(smooth[0], make_smoothing_spline(X[::5], Y[::5], lam=1e-3)(X[::5]), 1e-9)


def test_a_search_over_bases_in_a_pipeline_finds_the_one_that_sees_the_signal(rng):
    labels = np.arange(60) % 2
    rows = rng.normal(size=(60, 40)) + 2 * labels[:, None] * np.cos(2 * np.pi * X)
    pipeline = make_pipeline(SplineFeatures(LINE), LogisticRegression())
    grid = {"splinefeatures__basis": [LINE, CUBIC]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(rows, labels)
    assert search.best_index_ == 1 and search.best_score_ > 0.95


def test_the_regressor_matches_scipy_on_timestamps_in_either_mode():
    weights = 1.0 + 3 * (INDEX % 4)
    expected = make_lsq_spline(X, Y, KNOT_VECTOR, w=np.sqrt(weights))
    for times in (DATES, 1.8e9 + 10.0 * INDEX):
        table = pd.DataFrame({"note": "text", "time": times})
        model = SplineRegressor(CUBIC, column="time").fit(table, Y, sample_weight=weights)
        model = pickle.loads(pickle.dumps(model))
        assert_close(model.predict(table), expected(X), 1e-9)
        assert_close(model.fit_(table.time), expected(X), 1e-5)
        assert model.fit_.n_points == 40


def test_scikit_learn_finds_that_weights_repeat_rows():
    regressor = SplineRegressor(js.BSplineBasis(3), column=0)
    check_sample_weight_equivalence_on_dense_data("SplineRegressor", regressor)


@pytest.mark.parametrize("x", [X, np.maximum(INDEX - 30.0, 0)], ids=["distinct", "tied"])
def test_weights_move_quantile_knots_as_repeats_do(x):
    weights, model = (INDEX % 4) * (4 - INDEX // 10), SplineRegressor(js.BSplineBasis(3))
    rows = np.repeat(x, weights) if x is X else np.unique(x[weights > 0])
    knots = np.quantile(rows, [0.25, 0.5, 0.75])
    design = scipy_design(x, clamped(knots, (rows.min(), rows.max())))
    for scale in (1, 1 / 8):
        predicted = model.fit(x[:, None], Y, sample_weight=scale * weights).predict(x[:, None])
        assert_close(predicted, design @ dense_solve(design, Y, weights), 1e-9)


def test_whole_weights_count_as_rows_when_lam_is_chosen():
    counts, model = INDEX % 3, SplineRegressor()
    expected = model.fit(np.repeat(X, counts)[:, None], np.repeat(Y, counts)).predict(AT[:, None])
    assert_close(model.fit(X[:, None], Y, sample_weight=counts).predict(AT[:, None]), expected)
    with pytest.raises(ValueError, match="too many to choose lam on"):
        model.fit(X[:, None], Y, sample_weight=counts * 10**6)


def test_bad_settings_are_explained(rows):
    with pytest.raises(TypeError, match="basis must be a basis"):
        SplineFeatures(8).fit(rows)
    with pytest.raises(ValueError, match="each of X's 40 columns"):
        SplineFeatures(CUBIC, x=AT).fit(rows)
    with pytest.raises(ValueError, match="not one per series"):
        SplineFeatures(js.BSplineBasis([[1], [2]])).fit(rows)
    with pytest.raises(ValueError, match="basis has 7 coefficients"):
        SplineFeatures(CUBIC).fit(rows).inverse_transform(rows)
    with pytest.raises(ValueError, match="one predictor, but X has 40 columns"):
        SplineRegressor(CUBIC).fit(rows, rows[:, 0])
