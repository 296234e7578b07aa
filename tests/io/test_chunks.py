import sys
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsplines as js
from tests.support import AT, X, Y, assert_close, no_compilation

BASIS = js.BSplineBasis(3)
SERIES, CHUNK = 11, 4


@pytest.fixture
def y(rng):
    return Y + rng.normal(0, 0.1, (SERIES, 40))


def fit(x, y, weights=None):
    return js.fit(x, y, BASIS, weights=weights)


def chunked(function, *arrays, chunk_size=CHUNK, **options):
    return js.map_chunks(function, *arrays, chunk_size=chunk_size, progress=False, **options)


def assert_same_tree(actual, expected, tol):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, np.ndarray) and ours.dtype == theirs.dtype
        assert_close(ours, theirs, atol=tol, rtol=tol)


def test_a_fit_on_shared_x_is_the_whole_one_and_still_shares_its_knots(y):
    y[5, 7], tol = np.nan, 1e-5
    whole, parts = fit(X, y), chunked(fit, X, y)
    assert_same_tree(parts, whole.compact(), tol)
    assert parts.knots.shape == (3,)
    assert_close(parts[9].interval(AT), whole[9].interval(AT), tol)
    with pytest.raises(ValueError, match="compact"):
        parts.residuals  # noqa: B018
    assert_close(chunked(fit, X, y, compact=False).residuals, whole.residuals, tol)


def test_memory_mapped_timestamps_keep_their_own_origins_and_compile_once(y, tmp_path):
    seconds = 1.8e9 + 1e6 * np.arange(SERIES)[:, None] + 390 * X
    np.save(tmp_path / "x.npy", seconds)
    chunked(fit, seconds[:CHUNK], y[:CHUNK])
    with no_compilation():
        parts = chunked(fit, np.load(tmp_path / "x.npy", mmap_mode="r"), y)
    assert_close(parts(seconds), fit(X, y).fitted, 1e-4)
    assert_close(parts.knots, np.quantile(seconds, [0.25, 0.5, 0.75], axis=1).T, 1e-3)


def test_a_shared_origin_may_differ_by_chunk(y):
    dates = np.datetime64("2030-01-01") + np.arange(40).astype("timedelta64[s]")
    weights = np.ones_like(y)
    weights[CHUNK:, :9] = 0
    whole, parts = fit(dates, y, weights), chunked(fit, dates, y, weights, compact=False)
    assert len(np.unique(parts.estimate.basis.axis.origin, axis=0)) == 2
    assert_close(parts(dates[9:]), whole(dates[9:]), 1e-4)
    assert_close(parts.residuals[:, 9:], whole.residuals[:, 9:], 1e-4)
    assert np.abs(parts.knots - whole.knots).max() < np.timedelta64(1, "ms")


@pytest.mark.parametrize("gap", [0, 5])
def test_knots_may_be_shared_in_some_chunks_only(y, gap):
    y[gap, 20] = np.nan
    whole, parts = js.interpolate(X, y, degree=1), chunked(linear_interpolation, X, y)
    assert_same_tree(parts, whole, 1e-6)
    knot_vectors = chunked(lambda y: linear_interpolation(X, y).knot_vector, y)
    assert_close(knot_vectors, whole.knot_vector, 1e-6)


def linear_interpolation(x, y):
    return js.interpolate(x, y, degree=1)


def test_a_selection_is_the_whole_one(y):
    def choose(y):
        return js.select(X, y, [js.BSplineBasis(k) for k in (0, 3)], criterion="gcv")

    assert_same_tree(chunked(choose, y), choose(y).compact(), 1e-4)


def test_settings_for_each_series_are_columns_and_a_shared_choice_is_refused(y):
    lam = np.geomspace(1e-5, 1, SERIES)

    def smooth(y, lam):
        return js.smooth(X, y, BASIS, lam=lam[:, 0]).edf

    assert_close(chunked(smooth, y, lam[:, None]), smooth(y, lam[:, None]), 1e-4)
    with pytest.raises(ValueError, match=r"shared=True"):
        chunked(lambda y: js.smooth(X, y, BASIS, shared=True), y, compact=False)


@pytest.mark.parametrize("size", [None, 1, 2, 4, 5, 11, 99])
@pytest.mark.parametrize("count", [0, 1, 8, 11])
def test_any_pytree_comes_back_whole(size, count, rng):
    def function(table, grid, one_row, nothing, label):
        y = table["y"]
        sums = (y + grid + one_row).sum(axis=-1)
        return {"rows": (y, sums), "shared": [grid, one_row], "other": (nothing, label, 3.5)}

    # The length of the grid, and the period of the rows, match some sizes of a chunk.
    y = np.resize(rng.normal(size=(4, 3, 4)), (count, 3, 4))
    arguments = {"y": y}, np.arange(4.0), np.ones((1, 3, 4)), None, "text"
    actual, expected = chunked(function, *arguments, chunk_size=size), function(*arguments)
    assert actual["other"] == expected["other"]
    assert_same_tree([actual["rows"], actual["shared"]], [expected["rows"], expected["shared"]], 0)


def test_tables_masks_lists_and_batches_of_splines_are_cut_by_row(y):
    table = pd.DataFrame(y, index=np.arange(SERIES)[::-1])
    masked = np.ma.masked_less(y, 0)
    sums = chunked(lambda a, b, c: a.to_numpy() + b.filled(0) + c, table, masked, y.tolist())
    assert_close(sums, 2 * y + masked.filled(0), 1e-15)
    splines = fit(X, y).spline
    assert_close(chunked(lambda s, x: s(x), splines, AT), splines(AT), 1e-6)


def test_one_warning_counts_the_whole_run_even_if_a_whole_chunk_fails(y):
    y[4:9] = np.nan
    with pytest.warns(js.FitWarning) as expected:
        fit(X, y)
    with pytest.warns(js.FitWarning, match="5 of 11") as actual:
        rss = chunked(lambda y: fit(X, y).rss, y)
    assert [(str(w.message), w.filename) for w in actual] == [(str(expected[0].message), __file__)]
    assert (np.isnan(rss) == np.isnan(y[:, 0])).all()
    with pytest.raises(ValueError, match=r"No series could be fitted:\s+11 "):
        chunked(fit, X, y * np.nan)


def test_fitters_report_again_after_a_function_raised(y):
    with pytest.raises(ZeroDivisionError):
        chunked(lambda y: 1 // 0, y)
    with pytest.raises(ValueError, match="No series"):
        fit(X, y * np.nan)


def test_each_chunk_starts_before_the_last_is_fetched():
    events = []

    class Pending:
        def __init__(self, rows):
            self.rows = rows
            events.append(("start", rows[0, 0]))

        def __array__(self, dtype=None, copy=None):
            events.append(("fetch", self.rows[0, 0]))
            return self.rows

    chunked(Pending, np.arange(6)[:, None], chunk_size=2)
    order = [("start", 0), ("start", 2), ("fetch", 0), ("start", 4), ("fetch", 2), ("fetch", 4)]
    assert list(dict.fromkeys(events)) == order


def test_memory_does_not_grow_with_the_input():
    gigabyte = np.broadcast_to(np.ones(1024), (2**17, 1024))
    tracemalloc.start()
    sums = chunked(lambda y: np.array(y).sum(axis=1), gigabyte, chunk_size=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sums == 1024).all() and peak < 2**26


def test_the_bar_counts_series_and_tqdm_is_optional(y, capsys, monkeypatch):
    js.map_chunks(np.negative, y, chunk_size=CHUNK)
    assert "11.0/11.0" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert_close(js.map_chunks(np.negative, y, chunk_size=CHUNK), -y)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: chunked(np.negative, y[0]), "series on its first axis"),
        (lambda y: chunked(np.add, y, y[:5]), "number of series"),
        (lambda y: chunked(np.negative, y, chunk_size=0), "chunk_size must be at least 1"),
        (lambda y: chunked(np.transpose, y), "first axis"),
        (lambda y: chunked(lambda y: {"mean": y.mean(axis=0)}, y), r"result\['mean'\] differs"),
        (lambda y: chunked(lambda n: np.ones((4, n[0, 0])), np.c_[2:13]), "one shape"),
        (lambda y: chunked(lambda y: {y[0, 0]: y}, y), "another structure"),
        (lambda y: jax.jit(lambda y: chunked(np.negative, y))(y), "cannot be traced"),
    ],
)
def test_misuse_is_named(call, message, y):
    with pytest.raises((TypeError, ValueError), match=message):
        call(y)
