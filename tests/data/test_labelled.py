"""Labelled arrays are fitted along x, wherever it lies, even if their shape cannot tell."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxsplines as js
from tests.support import AT, INDEX, X, Y, assert_close, clamped, dense_solve, scipy_design

CUBIC = js.BSplineBasis(3)
KNOTS = clamped([0.25, 0.5, 0.75], (0, 1))
NAMES = [f"site {i}" for i in INDEX]
SQUARE = np.stack([np.roll(Y, i) * (1 + i / 40) for i in INDEX])
WEIGHTS, OFFSET = 1.0 + (INDEX + 2 * INDEX[:, None]) % 5, np.cos(X + 3 * X[:, None])


def expected(weights=WEIGHTS, offset=OFFSET):
    rows = zip(SQUARE - offset, np.broadcast_to(weights, SQUARE.shape), strict=True)
    return [scipy_design(AT, KNOTS) @ dense_solve(scipy_design(X, KNOTS), *row) for row in rows]


def in_columns(rows):
    return pd.DataFrame(rows.T, index=X, columns=NAMES)


def test_a_table_is_fitted_along_the_axis_that_holds_x():
    y, weights, offset = map(in_columns, (SQUARE, WEIGHTS, OFFSET))
    for x, table, w in [(y.index, y, weights), (X, y, weights.T), (X, y.T, weights)]:
        assert_close(js.fit(x, table, CUBIC, weights=w, offset=offset)(AT), expected(), 1e-5)
    table = pd.concat(
        [y.reset_index(names="x"), weights.reset_index(drop=True).add_prefix("w ")], axis=1
    )
    fit = js.fit(table["x"], table[NAMES], CUBIC, weights=table.filter(like="w "), offset=offset)
    assert_close(fit(AT), expected(), 1e-5)
    assert_close(fit(X, offset=offset) - fit(X), OFFSET, 1e-5)

    by_site = pd.Series(OFFSET[:, 0], NAMES)
    fit = js.fit(X, y, CUBIC, weights=weights, offset=by_site)
    assert_close(fit(AT), expected(offset=OFFSET[:, :1]), 1e-5)


def test_a_data_array_is_arranged_by_the_names_of_its_dimensions():
    xr = pytest.importorskip("xarray")
    y, weights, offset = (
        xr.DataArray(a.T, {"depth": X}, ("depth", "site")) for a in (SQUARE, WEIGHTS, OFFSET)
    )
    for x in (y.depth, X, y.depth.drop_vars("depth")):
        assert_close(js.fit(x, y, CUBIC, weights=weights.T, offset=offset)(AT), expected(), 1e-5)
    fit = js.fit(X, y, CUBIC, weights=weights, offset=offset[0])
    assert_close(fit(AT), expected(offset=OFFSET[:, :1]), 1e-5)
    with pytest.raises(ValueError, match="labels do not tell"):
        js.fit(X, y.drop_vars("depth"), CUBIC)


@pytest.mark.parametrize(
    "fitter",
    [
        js.interpolate,
        js.smooth,
        js.fit_adaptive,
        lambda x, y: js.fit(x, y, CUBIC),
        lambda x, y: js.knot_loss(x, y, CUBIC),
        lambda x, y: js.fit_free_knots(x, y, CUBIC),
        lambda x, y: js.select(x, y, [CUBIC]),
        lambda x, y: js.fit_additive({"x": x}, y, {"x": CUBIC}),
    ],
)
def test_every_fitter_refuses_a_doubtful_table_and_no_y(fitter):
    for table in (in_columns(SQUARE), pl.from_pandas(in_columns(SQUARE))):
        with pytest.raises(ValueError, match="labels do not tell"):
            fitter(2 * X, table)
    with pytest.raises(TypeError, match="y is None"):
        fitter(X, None)


def test_what_has_no_labels_keeps_its_samples_last():
    for table in (pd.DataFrame(SQUARE), pd.DataFrame(SQUARE, NAMES), in_columns(SQUARE).T):
        fit = js.fit(2 * X, table, CUBIC, weights=WEIGHTS, offset=OFFSET)
        assert_close(fit(2 * AT), expected(), 1e-5)
    with pytest.raises(ValueError, match="weights has no labels"):
        js.fit(X, in_columns(SQUARE), CUBIC, weights=WEIGHTS.T)
    days = pd.date_range("2024-01-01", periods=40)
    with pytest.raises(ValueError, match="time does not run along its last axis"):
        js.fit(pd.DataFrame({"a": days, "b": days}, days), SQUARE[:, :2], CUBIC)


def test_the_second_of_two_levels_is_a_success():
    happened = np.where(INDEX == 7, np.nan, INDEX % 3 == 0)
    text = [None if np.isnan(value) else ["no", "yes"][int(value)] for value in happened]
    odds = np.asarray(js.fit(X, happened, CUBIC, family="binomial")(AT))
    for y in (text, pd.Series(text), pl.Series(text), pd.Categorical(happened, [1, 0])):
        assert_close(js.fit(X, y, CUBIC, family="binomial")(AT), odds)
    for y in (pd.Categorical(text, ["yes", "no"]), pl.Series(text, dtype=pl.Enum(["yes", "no"]))):
        assert_close(js.fit(X, y, CUBIC, family="binomial")(AT), 1 - odds, 1e-6)
    for y in (["no"] * 40, [*text[:-1], "maybe"]):
        with pytest.raises(ValueError, match="needs two levels"):
            js.fit(X, y, CUBIC, family="binomial")


def test_no_chunk_of_a_wide_table_is_square_by_chance():
    wide = pd.DataFrame(np.tile(SQUARE, (3, 1)), columns=NAMES)

    def ends(x, y):
        return js.interpolate(x, y, degree=1)([0.0, 1.0])

    values = js.map_chunks(ends, X, wide, chunk_size=40, progress=False)
    assert_close(values, wide.iloc[:, [0, -1]], 1e-6)
