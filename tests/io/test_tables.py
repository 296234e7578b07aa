import datetime
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import jaxsplines as js
from tests.support import assert_close, clamped, dense_solve, scipy_design

KINDS = {"pandas": lambda table: table, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}
LINE = js.BSplineBasis(0, degree=1)


@pytest.fixture(params=KINDS)
def convert(request):
    return KINDS[request.param]


def as_pandas(table):
    return table if isinstance(table, pd.DataFrame) else table.to_pandas()


@pytest.fixture
def visits(rng):
    """Four shuffled series of 12, 9, 7 and 1 rows, with ties, nulls and a repeated index."""
    names = np.repeat(["ü", "b", "a10", "a2"], [12, 9, 7, 1])
    days = rng.integers(0, 20, len(names))
    table = pd.DataFrame(
        {
            "who": names,
            "day": pd.array(days, "Int64"),
            "when": pd.Timestamp("2024-03-20", tz="Europe/Paris") + pd.to_timedelta(days, "D"),
            "value": pd.array(days + rng.normal(size=len(names)), "Float64"),
            "count": pd.array(rng.integers(1, 5, len(names)), "Int32"),
        }
    )
    table.loc[3, ["day", "when"]], table.loc[14, "value"], table.loc[15, "count"] = None, None, None
    return table.sample(frac=1, random_state=0).set_axis(np.arange(len(names)) // 2)


def test_rows_become_the_series_that_a_loop_finds(visits, convert):
    data = js.from_long(convert(visits), series="who", x="day", y="value", weights="count")
    assert data.ids.tolist() == ["a10", "a2", "b", "ü"]
    assert data.lengths.tolist() == [7, 1, 9, 12] and len(data) == 4
    for i, name in enumerate(data.ids):
        rows = visits[visits.who == name].sort_values("day", kind="stable")
        for array, column in ((data.x, "day"), (data.y, "value"), (data.weights, "count")):
            expected = rows[column].to_numpy(float, na_value=np.nan)
            assert_close(array[i], np.pad(expected, (0, 12 - len(rows)), constant_values=np.nan))
    assert_close(data.per_row(data.y), visits.value.to_numpy(float, na_value=np.nan))


def test_several_columns_of_ids_and_of_y(visits, convert):
    table = visits.assign(who=pd.Categorical(visits.who), group=visits["count"].fillna(0) % 2)
    data = js.from_long(convert(table), series=["who", "group"], x="day", y=["value", "count"])
    totals = table.groupby(["who", "group"], observed=True)[["value", "count"]].sum()
    assert list(map(tuple, data.ids)) == totals.index.tolist() and data.weights is None
    assert_close(np.nansum(data.y, axis=-1), totals.to_numpy(float).T, 1e-12)


def test_dates_and_durations_keep_their_meaning(convert):
    start = pd.Timestamp("2024-03-31 01:30:00.000000001", tz="Europe/Paris")
    zoned = pd.Series([start + pd.Timedelta(hours=1), start, None])
    table = pd.DataFrame(
        {"id": 7, "zoned": zoned, "since": zoned - start, "y": [True, False, True]}
    )
    table["date"] = [datetime.date(2024, 2, 29), datetime.date(1500, 1, 1), None]
    expected = {
        "zoned": np.array(
            ["2024-03-31T00:30:00.000000001", "2024-03-31T01:30:00.000000001", "NaT"]
        ),
        "since": np.array([0, 3600, np.nan]),
        "date": np.array(["1500-01-01", "2024-02-29", "NaT"]),
    }
    for name, values in expected.items():
        data = js.from_long(convert(table), series="id", x=name, y="y")
        np.testing.assert_array_equal(data.x[0], values.astype(data.x.dtype))
        assert data.y.tolist() == [[0, 1, 1]] and data.x.dtype.kind == "Mf"[name == "since"]


def test_one_long_series_among_many_short_ones_needs_little_memory():
    ids = np.r_[np.arange(20_000).repeat(5), np.full(200_000, 777)]
    table = pd.DataFrame({"id": ids, "t": np.arange(len(ids)), "y": np.sqrt(np.arange(len(ids)))})
    tracemalloc.start()
    data = js.from_long(table, series="id", x="t", y="y")
    with pytest.raises(ValueError, match=r"Series 777 has 200,005 points.*by_length"):
        _ = data.x
    parts = data.by_length()
    shapes = [part.y.shape for part in parts]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shapes == [(1, 200_005), (19_999, 5)] and peak < 8 * table.memory_usage().sum()
    assert parts[0].ids.tolist() == [777] and 777 not in parts[1].ids
    assert_close(np.fmax(*(part.per_row(part.y) for part in parts)), table.y)


def test_bad_columns_are_named(visits, convert):
    table = convert(visits.assign(text=["1.5"] * 28 + ["<0.1"]))
    cases = [
        ({"y": "text"}, TypeError, "Column 'text' must hold numbers, but holds the str '<0.1'"),
        ({"x": "who"}, TypeError, "Column 'who' must hold numbers or dates"),
        ({"weights": "when"}, TypeError, "Column 'when' must hold numbers, but .*2024"),
        ({"y": "valeu"}, ValueError, "no column 'valeu'. Did you mean 'value'"),
        ({"y": visits.value}, TypeError, "name of a column, got a Series"),
        ({"y": []}, ValueError, "at least one column"),
        ({"series": "count"}, ValueError, "'count' is missing in 1 of 29 rows"),
    ]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            js.from_long(table, **{"series": "who", "x": "day", "y": "value"} | change)


def test_bad_tables_are_refused(visits):
    cases = [
        (visits.set_index("who"), ValueError, "reset_index"),
        (visits[:0], ValueError, "no rows"),
        (pl.from_pandas(visits).lazy(), TypeError, "Collect it first"),
        (visits.to_numpy(), TypeError, "got ndarray"),
        (visits.assign(value=np.array([1.0] * 28 + ["n/a"], object)), TypeError, "'value'.*'n/a'"),
    ]
    for table, error, message in cases:
        with pytest.raises(error, match=message):
            js.from_long(table, series="who", x="day", y="value")


def fit_lines(data):
    with pytest.warns(js.FitWarning, match="constant x"):
        return js.fit(data.x, data.y, LINE)


def test_tidy_tables_match_a_regression_of_each_series(visits, convert):
    table = convert(visits)
    data = js.from_long(table, series="who", x="when", y="value")
    fit = fit_lines(data)
    statistics, curves = js.statistics_table(fit, data), js.curve_table(fit, data, x=3, level=0.9)
    assert type(statistics) is type(curves) is type(table)
    statistics, curves = as_pandas(statistics).set_index("who"), as_pandas(curves)
    assert statistics.status.tolist() == ["OK", "CONSTANT_X", "OK", "OK"]
    assert curves.columns.tolist() == ["who", "when", "fitted", "lower", "upper"]
    assert str(curves.when.dt.tz) == "Europe/Paris"
    assert curves[curves.who == "a2"].fitted.isna().all()
    for name in ("a10", "b", "ü"):
        rows, curve = visits[visits.who == name], curves[curves.who == name]
        assert curve.when.tolist()[::2] == [rows.when.min(), rows.when.max()]
        rows = rows.dropna(subset=["when", "value"])
        days, at = ((t - curve.when.min()) / pd.Timedelta(days=1) for t in (rows.when, curve.when))
        line = stats.linregress(days, rows.value.astype(float))
        leverage = 1 / len(rows) + (at - days.mean()) ** 2 / (days.var() * (len(rows) - 1))
        sigma = line.stderr * days.std() * np.sqrt(len(rows) - 1)
        margin = stats.t.ppf(0.95, len(rows) - 2) * sigma * np.sqrt(leverage)
        assert_close(statistics.loc[name, ["n_points", "sigma"]], [len(rows), sigma], 1e-4)
        assert_close(curve.fitted, line.intercept + line.slope * at, 1e-4)
        assert_close(curve.upper - curve.lower, 2 * margin, 1e-4)


def test_tidy_tables_take_labels_of_any_kind(visits):
    data = js.from_long(
        visits.assign(day=visits.day * pd.Timedelta(days=1)), series="who", x="day", y="value"
    )
    fit = fit_lines(data)
    days = pd.to_timedelta([1, 2, 3], "D")
    assert js.curve_table(fit, data, x=days, level=None).day.tolist() == days.tolist() * 4
    assert js.statistics_table(fit).series.tolist() == [0, 1, 2, 3]
    assert js.statistics_table(fit, pd.Index([*"wxyz"], name="k")).k.tolist() == [*"wxyz"]
    assert js.statistics_table(fit, pd.Series([4, 3, 2, 1], [9] * 4)).series.tolist() == [
        4,
        3,
        2,
        1,
    ]
    pairs = pd.MultiIndex.from_product([[1, 2], [3, 4]], names=["p", "q"])
    assert js.statistics_table(fit, pairs).q.tolist() == [3, 4, 3, 4]
    assert js.statistics_table(fit, pl.Series("k", [*"wxyz"]))["k"].to_list() == [*"wxyz"]
    with pytest.raises(ValueError, match=r"batch has shape \(4,\), but there are 2 ids"):
        js.statistics_table(fit, ["a", "b"])
    with pytest.raises(ValueError, match="column 'rss' of its own"):
        js.statistics_table(fit, pd.Index([*"wxyz"], name="rss"))


def test_each_column_of_y_gets_its_own_rows(visits):
    data = js.from_long(visits, series="who", x="day", y=["value", "count"])
    curves = js.curve_table(fit_lines(data), data, x=[2, 9], level=None)
    rows = visits[visits.who == "b"].astype({"day": float, "count": float})
    knot_vector = clamped([], (0, 20), 1)
    line = dense_solve(scipy_design(rows.day.to_numpy(), knot_vector, 1), rows["count"].to_numpy())
    expected = scipy_design([2, 9], knot_vector, 1) @ line
    assert_close(curves.query("who == 'b' and variable == 'count'").fitted, expected, 1e-5)


def test_zoned_points_keep_their_zone_and_additive_fits_have_statistics():
    times = pd.date_range("2024-03-01", periods=20, freq="D", tz="America/New_York")
    y = np.arange(20.0) ** 2
    curve = js.curve_table(js.fit(times, y, js.BSplineBasis(0, 1)), x=times, level=None)
    assert (curve.x == times).all() and str(curve.x.dt.tz) == "America/New_York"
    table = js.statistics_table(js.fit_additive({"time": times}, y, {"time": js.Linear()}))
    assert_close(table.rss, [((y - curve.fitted) ** 2).sum()], rtol=1e-5)


def test_times_are_read_in_any_form_and_keep_their_zone(visits, convert):
    days = pd.date_range("2026-01-01", periods=3)
    columns = {"text": days.astype(str), "category": pd.Categorical(days)}
    table = pd.DataFrame(columns | {"id": 1, "y": 0.0, "ns": days.as_unit("ns").asi8 + 1})
    for name in columns:
        assert (js.from_long(convert(table), series="id", x=name, y="y").x == days.values).all()
    assert_close(js.from_long(convert(table), series="id", x="ns", y="y").x[0], table.ns)

    data = js.from_long(convert(visits), series="who", x="when", y="value")
    fit = fit_lines(data)
    assert_close(fit(data.x), fit.fitted, 1e-5)
    with pytest.raises(TypeError, match="holds naive times"):
        fit(days)


def test_periods_and_zones_that_only_pandas_has(visits):
    berlin = visits.when.dt.tz_convert("dateutil/Europe/Berlin")
    table = visits.assign(when=berlin, day=berlin.dt.tz_localize(None).dt.to_period("D"))
    data = js.from_long(table, series="who", x="day", y="value")
    assert data.x[0, 0] == table[table.who == "a10"].day.min().start_time
    data = js.from_long(table, series="who", x="when", y="value")
    times = js.curve_table(fit_lines(data), data, x=3, level=None).when
    assert times.dt.tz == berlin.dt.tz and times.min() == berlin.min()
