"""Times as people hold them give the fit that their seconds give, or an error with the cause."""

import datetime
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxsplines as js
from jaxsplines.sklearn import SplineFeatures, SplineRegressor
from tests.data.test_messy_data import ASKED, DIGITS, LSQ, SECONDS
from tests.saved import FOLDER, QUERY
from tests.support import INDEX, Y, assert_close

CUBIC = js.BSplineBasis(3)
TIMES, AT = (
    pd.to_datetime(s, unit="s", utc=True).tz_convert("Asia/Tokyo") for s in (SECONDS, ASKED)
)
ZONED = {
    "index": lambda t: t,
    "series": pd.Series,
    "categorical": lambda t: pd.Series(t, dtype="category"),
    "arrow-backed": lambda t: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(t))),
    "polars": lambda t: pl.from_pandas(pd.Series(t)),
    "arrow": lambda t: pa.chunked_array([pa.array(t)]),
    "timestamps": list,
    "datetimes": lambda t: t.to_pydatetime(),
    "text": lambda t: [time.isoformat() for time in t],
}
FORMS = ZONED | {"text column": lambda t: pd.Series(t.astype(str))}


def naive(times):
    return times.tz_localize(None)


@pytest.mark.parametrize("form", FORMS)
def test_zoned_and_naive_times_never_mix(form):
    convert = FORMS[form]
    zoned_fit, naive_fit = (js.fit(convert(t), Y, CUBIC) for t in (TIMES, naive(TIMES)))
    for zone in ("UTC", "America/St_Johns"):
        assert_close(zoned_fit(convert(AT.tz_convert(zone))), LSQ, DIGITS)
    assert_close(zoned_fit(AT), LSQ, DIGITS)
    assert_close(naive_fit(naive(AT).to_numpy()), LSQ, DIGITS)
    for query in (convert(naive(AT)), naive(AT).to_numpy()):
        with pytest.raises(TypeError, match=r"holds naive times.*tz_localize"):
            zoned_fit(query)
    with pytest.raises(TypeError, match="holds times with a time zone"):
        naive_fit(convert(AT))


def test_every_road_refuses_naive_times_and_years(tmp_path):
    fit = js.fit(TIMES, Y, CUBIC)
    js.save(tmp_path / "fit.npz", fit.spline)
    roads = [
        fit.interval,
        fit.standard_error,
        fit.basis,
        js.load(tmp_path / "fit.npz"),
        lambda t: fit.spline.integrate(AT[0], t),
        lambda t: fit.spline.insert_knot(t[0]),
        lambda t: js.curve_table(fit, x=t),
        lambda t: js.fit(t, [1, 2, 3], fit.basis),
    ]
    for road in roads:
        with pytest.raises(TypeError, match="holds naive times"):
            road(naive(AT))
        with pytest.raises(TypeError, match="could only be Unix seconds"):
            road([2026, 2027, 2028])


def test_a_basis_has_times_of_one_kind():
    start, end = TIMES[[0, -1]]
    for basis in (js.BSplineBasis(naive(AT)), js.BSplineBasis(3, domain=naive(TIMES)[[0, -1]])):
        with pytest.raises(TypeError, match="defined on naive"):
            js.fit(TIMES, Y, basis)
        with pytest.raises(TypeError, match="defined on naive"):
            js.select(TIMES, Y, [basis])
    for knots, domain in [
        (3, (start, naive(end))),
        (naive(AT), (start, end)),
        ([start, naive(end)], None),
    ]:
        with pytest.raises(TypeError, match="mixes times"):
            js.BSplineBasis(knots, domain=domain)
    with pytest.raises(TypeError, match="two numbers, two dates"):
        js.BSplineBasis(3, domain=(start, 24))


def test_numbers_are_unix_seconds_or_refused():
    for times in (TIMES, TIMES.tz_convert(None)):
        fit = js.fit(times, Y, CUBIC)
        assert_close(fit(ASKED), LSQ, DIGITS)
        for query in (2027.5, 20270115, ASKED * 1000, AT - AT[0]):
            with pytest.raises(TypeError, match="could only be Unix seconds"):
                fit(query)
    assert_close(jax.jit(lambda seconds: fit(seconds))(ASKED), LSQ, DIGITS)
    decades = js.Spline(["1960-01-01"] * 2 + ["1980-01-01"] * 2, [0, 1], degree=1)
    assert_close(decades(365 * 86400), (3653 + 365) / 7305, 1e-6)
    with pytest.raises(TypeError, match="could only be Unix seconds"):
        decades(1971)


def test_the_times_that_a_zoned_fit_gives_are_zoned(tmp_path):
    fit = js.fit(TIMES, Y, CUBIC)
    knots, (start, end) = fit.knots, fit.basis.domain
    expected = np.asarray(fit(TIMES[0] + pd.to_timedelta([97.5, 195, 292.5], "s")))
    js.save(tmp_path / "knots.npz", knots)
    copies = [
        knots,
        list(knots),
        js.load(tmp_path / "knots.npz"),
        pickle.loads(pickle.dumps(knots)),
        np.concatenate([knots[:1], knots[1:]]),
        start + (knots - start),
        pd.to_datetime(knots, utc=True),
        js.curve_table(fit, x=5, level=None).x[1:4],
    ]
    for times in copies:
        assert_close(fit(times), expected, DIGITS)
    assert pd.Series(knots)[1] == pd.Timestamp(SECONDS[0] + 195, unit="s")
    assert_close(fit([knots[0], None, knots.max()]), expected * [1, np.nan, 1], DIGITS)
    assert_close(js.fit(TIMES, Y, js.BSplineBasis(knots, domain=(start, end)))(AT), LSQ, DIGITS)
    assert_close(js.Spline(fit.spline.knot_vector, fit.coefficients)(AT), LSQ, DIGITS)


def test_a_file_of_format_1_does_not_know_its_zone_and_takes_either():
    fit, seconds = js.load(FOLDER / "format-1.npz")["dates"], QUERY.round()
    for utc in (True, False):
        assert_close(fit(pd.to_datetime(seconds, unit="s", utc=utc)), fit(seconds))


def test_estimators_keep_the_zone():
    model = SplineRegressor(CUBIC).fit(pd.DataFrame({"t": TIMES}), Y)
    assert_close(model.predict(pl.from_pandas(pd.DataFrame({"t": AT}))), LSQ, DIGITS)
    with pytest.raises(TypeError, match="holds naive times"):
        model.predict(pd.DataFrame({"t": naive(AT)}))
    features = SplineFeatures(js.BSplineBasis(3, domain=TIMES[[0, -1]]), x=TIMES).fit([Y])
    assert_close(features.basis_.knots == js.fit(TIMES, Y, CUBIC).knots, 1)


def test_periods_stand_at_their_start_and_gaps_are_absent():
    periods = naive(TIMES).to_period("s")
    for x in (periods, pd.Series(periods), list(periods)):
        assert_close(js.fit(x, Y, CUBIC)(naive(AT)), LSQ, DIGITS)
    line = js.Spline(["2024-01"] * 2 + ["2024-03-01 00:00"] * 2, [0, 60], degree=1)
    gaps = [
        pd.PeriodIndex([None, "2024-02"], freq="M"),
        [pd.NaT, pd.Period("2024-02")],
        [pd.NaT, pd.Timestamp("2024-02-01")],
        [np.nan, datetime.date(2024, 2, 1)],
        [np.nan, "2024-02-01"],
        pl.Series([None, "2024-02-01"]),
    ]
    for x in gaps:
        assert_close(line(x), [np.nan, 31], 1e-5)
    for text in (["2024-02-01", "soon"], ["02/01/2024"], ["2024-02-30"]):
        with pytest.raises(TypeError, match="must hold dates"):
            line(text)


def test_a_period_may_be_given_by_its_length():
    length, start = pd.Timedelta(seconds=200), TIMES[0]  # The first time is a multiple of it.
    expected = js.fit(10 * INDEX, Y, js.PeriodicBasis(5, domain=(0, 200)))(10 * INDEX)
    for domain in (length, length.to_pytimedelta(), (0 * length, length), (start, length)):
        fit = js.fit(TIMES, Y, js.PeriodicBasis(5, domain=domain))
        assert_close(fit(TIMES), expected, DIGITS)
        with pytest.raises(TypeError, match="holds naive times"):
            fit(naive(AT))
    since = js.fit(TIMES - start, Y, js.PeriodicBasis(5, domain=length))
    assert_close(since(TIMES - start), expected, DIGITS)
    year = js.PeriodicBasis(5, domain=np.timedelta64(1, "Y"))
    assert_close(year.domain, [0, 365.2425 * 86400])
