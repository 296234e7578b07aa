import matplotlib
import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import make_lsq_spline

import jaxsplines as js
from jaxsplines import plot
from jaxsplines._data.pytrees import replace
from tests.saved import FOLDER
from tests.support import INDEX, X, Y, assert_close, clamped, scipy_design

matplotlib.use("Agg")
KNOTS = [0.25, 0.5, 0.75]


@pytest.fixture(autouse=True)
def drawn_and_closed():
    yield
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")


@pytest.fixture(scope="module")
def saved():
    """Results of the searches, which would take far longer to compile than to draw."""
    return js.load(FOLDER / "format-1.npz")


def test_a_curve_shows_its_data_band_and_knots():
    ax = plt.subplots()[1]
    assert plot.curve(js.fit(X, Y, js.BSplineBasis(3)), ax, color="red") is ax
    line, data, knots = ax.lines
    x, y = line.get_data()
    assert_close(y, make_lsq_spline(X, Y, clamped(KNOTS, (0, 1)))(x), 1e-5)
    assert_close([x[0], x[-1]], [0, 1], 1e-7)
    assert_close(data.get_xydata(), np.c_[X, Y], 1e-7)
    assert_close(knots.get_xdata(), KNOTS, 1e-7)
    band = ax.collections[0].get_paths()[0].vertices
    middle = band[band[:, 0] == x[x > 0.5][0], 1]
    assert_close(np.ptp(middle), 2 * 2.034515 * 0.042145, 1e-4)
    assert line.get_color() == "red"


def test_a_step_is_drawn_upright():
    x, y = plot.curve(js.Spline([0, 0.3, 1], [0, 1], degree=0)).lines[0].get_data()
    assert_close([x[y == 0].max(), x[y == 1].min()], [0.3, 0.3], 1e-4)


def test_panels_show_dates_ids_and_flags():
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(10 * INDEX, "D")
    table = pd.DataFrame({"id": np.repeat([*"abcdef"], 40), "when": np.tile(when, 6)})
    table["level"] = np.r_[Y, Y * np.nan, np.tile(Y, 4)]
    data = js.from_long(table, series="id", x="when", y="level")
    with pytest.warns(js.FitWarning):
        fit = js.fit(data.x, data.y, js.BSplineBasis(3))
    axes = plot.panels(fit, data, count=5, level=None)
    figure = axes[0].figure
    assert [ax.get_title() for ax in figure.axes] == [*"abcde"]
    assert [[text.get_text() for text in ax.texts] for ax in axes[:2]] == [[], ["NO_DATA"]]
    assert (figure.get_supxlabel(), figure.get_supylabel()) == ("when", "level")
    assert figure.get_suptitle() == "The first 5 of 6 series"
    assert_close(axes[2].lines[1].get_xydata(), np.c_[mdates.date2num(when), Y], 1e-4)
    figure.draw_without_rendering()
    assert "2025" in [label.get_text() for label in axes[4].get_xticklabels()]


def test_a_vague_band_does_not_flatten_the_curve():
    ax = plot.curve(js.fit(X, np.where(X < 0.78, Y, np.nan), js.BSplineBasis(3)), data=False)
    curve, band = ax.lines[0].get_ydata(), ax.collections[0].get_paths()[0].vertices[:, 1]
    assert ax.dataLim.height <= 3.001 * np.ptp(curve) < np.ptp(band)


def test_each_basis_function_is_a_line():
    *functions, knots = plot.basis(js.BSplineBasis(3, domain=(0, 1)), derivative=1).lines
    expected = scipy_design(functions[0].get_xdata(), clamped(KNOTS, (0, 1)), derivative=1)
    assert_close(np.transpose([line.get_ydata() for line in functions]), expected, 1e-4)
    assert_close(knots.get_xdata(), KNOTS, 1e-7)


def test_scores_show_the_one_se_line_and_the_choice(saved):
    selection = saved["selection"]
    scores, errors = map(np.asarray, selection.pooled)
    ax = plot.scores(selection)
    lines = {line.get_label(): line for line in ax.lines}
    assert_close(ax.lines[0].get_xydata(), np.c_[[4, 6], scores])
    bound = lines["Lowest score plus one standard error"].get_ydata()[0]
    assert bound == scores.min() + errors[scores.argmin()]
    assert lines["Chosen"].get_xdata() == selection.sizes[selection.best]


def test_mistakes_say_what_to_do(saved):
    batch = saved["least squares"]
    with pytest.raises(ValueError, match=r"fit\[i\].*plot.panels"):
        plot.curve(batch)
    with pytest.raises(ValueError, match="3 series, but there are 2 titles"):
        plot.panels(batch, ["a", "b"])
    with pytest.raises(ValueError, match="history=True"):
        plot.knot_paths(batch)
    with pytest.raises(ValueError, match="Pass x"):
        plot.basis(js.ns(df=3))
    with pytest.raises(TypeError, match="Expected a Selection, got Fit"):
        plot.scores(batch)


def test_counts_with_an_offset_are_drawn_as_rates_beside_their_curve(saved):
    data = saved["with data"].estimate.data._replace(offset=np.log([[10.0]]))
    events = np.round(5 * np.abs(data.y))
    data = data._replace(y=events)
    counts = js.Fit(replace(saved["counts"].estimate, data=data), saved["counts"].kept)
    data = plot.curve(counts[[0]], level=None).lines[1]
    assert_close(data.get_ydata(), events[0] / 10, 1e-6)


def test_terms_show_curves_and_levels(saved):
    fit = saved["additive"][0]
    time, shift = plot.terms(fit)
    x, y = time.lines[0].get_data()
    assert_close(y + fit.intercept, fit({"time": x, "shift": "day"}), 1e-5)
    assert [label.get_text() for label in shift.get_xticklabels()] == ["day", "night"]
    with pytest.raises(TypeError, match=r"plot\.terms"):
        plot.curve(fit)


def test_knot_paths_end_at_the_knots(saved):
    fit = saved["free knots"][0]
    paths = plot.knot_paths(fit).lines[:4:2]
    assert_close([path.get_xdata()[-1] for path in paths], fit.knots, 0.1)


def test_zoned_times_are_drawn_as_dates_and_naive_ones_are_refused():
    days = pd.date_range("1970-01-11 09:00", periods=40, tz="Asia/Tokyo")
    fit = js.fit(days, Y, js.BSplineBasis(3))
    ax = plot.curve(fit)
    ax.axvline(fit.knots[1])
    ax.figure.canvas.draw()
    assert_close(ax.lines[0].get_xydata()[[0, -1], 0], [10, 49], 1e-6)
    assert_close(ax.lines[-1].get_xydata()[:, 0], 29.5, 1e-6)
    with pytest.raises(TypeError, match="holds naive times"):
        plot.curve(fit, x=days.tz_localize(None))
