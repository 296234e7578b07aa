import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplines as js
from tests.support import (
    assert_close,
    central_difference,
    clamped,
    dataset,
    dense_solve,
    no_compilation,
    reference,
    scipy_design,
)

COUNTS = [3, 0, 6, 1]
CUBICS = [js.BSplineBasis(count) for count in COUNTS]
SERIES, POINTS = 8, 60


def messy(rng):
    """Unsorted series of rising wiggliness, with gaps and weights."""
    x = rng.uniform(0, 1, (SERIES, POINTS))
    y = np.sin(2 * np.arange(SERIES)[:, None] * x) + 0.1 * rng.normal(size=x.shape)
    weights = rng.uniform(0.5, 2, x.shape)
    y[1, :7], x[2, 50:], weights[3, ::9] = np.nan, np.nan, 0
    return x, y, weights


def cubic_design(x, weights, count):
    usable = x[np.isfinite(x) & (weights > 0)]
    knots = np.quantile(usable, np.arange(1, count + 1) / (count + 1))
    return scipy_design(np.nan_to_num(x), clamped(knots, (usable.min(), usable.max())))


def refit_each_fold(design, x, y, weights, folds):
    """The score and its standard error, with the points dealt out along x."""
    present = np.flatnonzero(~np.isnan(x + y) & (weights > 0))
    present = present[np.argsort(x[present], kind="stable")]
    errors = []
    for held in (present[k::folds] for k in range(min(folds, len(present)))):
        kept = np.setdiff1d(present, held)
        coefficients = dense_solve(design[kept], y[kept], weights[kept])
        errors.append(weights[held] * (y[held] - design[held] @ coefficients) ** 2)
    means = [error.mean() for error in errors]
    return np.concatenate(errors).mean(), np.std(means, ddof=1) / np.sqrt(len(means))


def naive_scores(x, y, weights, folds):
    table = [
        [refit_each_fold(cubic_design(a, w, k), a, b, w, folds) for k in COUNTS]
        for a, b, w in zip(*np.broadcast_arrays(x, y, weights), strict=True)
    ]
    return np.moveaxis(table, -1, 0)


def test_cross_validation_of_messy_series_equals_refitting(rng, dtype, tol):
    x, y, weights = messy(rng)
    scores, errors = naive_scores(x, y, weights, 10)
    chosen = js.select(x, y, CUBICS, weights=weights)
    assert chosen.scores.dtype == dtype
    assert_close(chosen.scores, scores, rtol=10 * tol)
    assert_close(chosen.standard_errors, errors, rtol=10 * tol)
    assert_close(chosen.best, scores.argmin(axis=1))
    assert len(set(chosen.best.tolist())) > 2
    assert chosen.sizes.tolist() == [7, 4, 10, 5]

    coefficients = np.full((SERIES, 10), np.nan)
    for i, count in enumerate(np.take(COUNTS, chosen.best)):
        design = cubic_design(x[i], weights[i], count)
        coefficients[i, : count + 4] = dense_solve(design, y[i] + 0 * x[i], weights[i])
    assert_close(chosen.fit.coefficients, coefficients, atol=tol)
    assert_close(chosen.fit.n_knots, np.take(COUNTS, chosen.best))
    assert_close(chosen[5].fit.coefficients, coefficients[5], atol=tol)

    with no_compilation():
        moved = js.select(1.8e9 + 1e4 * x, 1e3 * y, CUBICS, weights=weights)
    assert_close(moved.scores, 1e6 * scores, rtol=1e-3)


@pytest.mark.parametrize("key", [None, 1])
def test_order_and_padding_do_not_change_the_folds_of_tied_points(rng, key):
    x = np.tile(np.r_[np.repeat(np.linspace(0, 1, 12), 4), [np.nan] * 12], (SERIES, 1))
    y = np.round(np.sin(8 * x) + 0.5 * rng.normal(size=x.shape), 1)
    weights, order = rng.uniform(0.5, 2, x.shape), rng.permutation(POINTS)
    options = {"key": key and jax.random.key(key)}
    first = js.select(x, y, CUBICS, weights=weights, **options)
    # The absent points are now among the others, and lack their weight in place of their x.
    x, y, weights = (a[:, order] for a in (np.nan_to_num(x), y, weights * ~np.isnan(x)))
    again = js.select(x, y, CUBICS, weights=weights, **options)
    assert_close(again.scores, first.scores, rtol=1e-6)
    assert_close(again.standard_errors, first.standard_errors, rtol=1e-5)


def test_replicates_are_not_dealt_by_size_and_equal_fits_tie(rng):
    x = np.tile(np.repeat(np.linspace(0, 1, 6), 10), (SERIES, 1))
    y = np.cos(5 * np.pi * x) + 0.1 * rng.normal(size=x.shape)
    with pytest.warns(js.FitWarning, match="RANK_DEFICIENT"):
        chosen = js.select(x, y, CUBICS, weights=np.ones(x.shape))
    # Both of the larger bases fit the six means, and their folds' errors are chi-squared on 6.
    assert (chosen.best == COUNTS.index(3)).all()
    assert_close((chosen.standard_errors / chosen.scores)[:, 0].mean(), 30**-0.5, rtol=0.2)


def test_a_shared_grid_with_and_without_gaps_and_one_choice_for_the_batch(rng):
    x, weights = rng.uniform(0, 1, POINTS), np.ones(POINTS)
    y = np.sin(6 * x) + 0.3 * rng.normal(size=(SERIES, POINTS))
    for gaps in (False, True):
        y[2, : 20 * gaps] = np.nan
        scores, errors = naive_scores(x, y, weights, 5)
        chosen = js.select(x, y, CUBICS, folds=5, shared=True, one_se=True)
        assert_close(chosen.scores, scores, rtol=1e-3)
        share = np.isfinite(y).sum(axis=1) / np.isfinite(y).sum()
        pooled, spread = share @ scores, np.sqrt(share**2 @ errors**2)
        assert_close(chosen.pooled, [pooled, spread], rtol=1e-3)
        near = pooled <= pooled.min() + spread[pooled.argmin()]
        assert chosen.best.shape == ()
        assert COUNTS[chosen.best] == np.array(COUNTS)[near].min()
        assert (chosen.fit.n_knots == COUNTS[chosen.best]).all()


@pytest.mark.parametrize("criterion", ["cv", "loocv", "aic", "bic"])
def test_choosing_df_on_the_wage_data_agrees_with_r(criterion, x64):
    wage, cases = dataset("wage"), reference("regression_wage")
    ns, bs = (cases[f"choose_df_{kind}"]["outputs"] for kind in ("ns", "bs"))
    pairs = [(js.ns(df=a), js.bs(df=b)) for a, b in zip(ns["df"], bs["df"], strict=True)]
    candidates, folds = [basis for pair in pairs for basis in pair], np.arange(3000) % 10
    chosen = js.select(wage.age, wage.wage, candidates, criterion=criterion, folds=folds)
    name = "cv10" if criterion == "cv" else criterion
    assert_close(chosen.scores.reshape(10, 2).T, [ns[name], bs[name]], rtol=1e-10)
    if criterion == "cv":
        errors = chosen.standard_errors.reshape(10, 2).T
        assert_close(errors, [ns["cv10_se"], bs["cv10_se"]], rtol=1e-9)
        assert chosen.best == 2 * bs["df"].index(bs["best_cv10"]) + 1
    with pytest.raises(ValueError, match="differ in kind"):
        _ = chosen.fit


def test_the_one_standard_error_rule_on_the_wage_data_in_float32():
    wage, r = dataset("wage"), reference("regression_wage")["choose_df_ns"]["outputs"]
    labels = np.array(list("abcdefghij") * 300)
    candidates = [js.ns(df=df) for df in r["df"]]
    chosen = js.select(wage.age, wage.wage, candidates, folds=labels, one_se=True)
    assert_close(chosen.scores, r["cv10"], rtol=1e-6)
    assert r["df"][chosen.best] == r["one_se_cv10"]
    expected = js.fit(wage.age, wage.wage, candidates[chosen.best]).coefficients
    assert_close(chosen.fit.coefficients, np.r_[expected, [np.nan] * 8], atol=1e-3)


def test_leave_one_out_and_its_standard_error_equal_refitting(rng):
    x, y, weights = messy(rng)
    chosen = js.select(x, y, CUBICS, weights=weights, criterion="loocv")
    assert_close(
        [chosen.scores, chosen.standard_errors], naive_scores(x, y, weights, 99), rtol=2e-3
    )


def test_bad_series_failed_folds_and_exact_fits(rng):
    x, y, weights = messy(rng)
    y[0] = np.nan
    y[1] = 1 + 2 * x[1]
    y[2] = 0
    y[3, 4:] = np.nan
    x[4], weights[4] = np.r_[np.arange(59) % 4, 4] / 4, 1
    with pytest.warns(js.FitWarning, match="UNSCORED") as caught:
        chosen = js.select(x, y, CUBICS, weights=weights)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert np.isnan(chosen.scores[0]).all() and chosen.status[0] == js.Status.NO_DATA
    assert chosen.best[1:5].tolist() == [1] * 4
    assert np.isinf(chosen.scores[3]).all() and chosen.status[3] & js.Status.UNSCORED
    # Only the cubic polynomial is determined once the lone point at x = 1 is held out.
    assert np.isfinite(chosen.scores[4]).tolist() == [False, True, False, False]
    assert chosen.ok.tolist() == [False, True, True, False, True, True, True, True]
    assert_close(chosen.scores[5:], naive_scores(x[5:], y[5:], weights[5:], 10)[0], rtol=1e-3)
    with pytest.raises(ValueError, match="No series could be fitted"):
        js.select(x, y * np.nan, CUBICS, weights=weights)


def test_a_gap_does_not_rule_out_the_knots_that_the_rest_needs(rng):
    x = np.r_[np.linspace(0, 0.3, 100), np.linspace(0.7, 1, 100)]
    y = np.sin(40 * x) + 0.05 * rng.normal(size=200)
    knots = np.linspace(0, 1, 21)[1:-1]
    candidates = [js.BSplineBasis([0, 0.5]), js.BSplineBasis(19, placement="uniform")]
    with pytest.warns(js.FitWarning, match="RANK_DEFICIENT"):
        chosen = js.select(x, y, candidates, criterion="gcv")
    design = scipy_design(x, clamped(knots, (0, 1)))
    rss = ((y - design @ dense_solve(design, y)) ** 2).sum()
    assert chosen.best == 1 and chosen.sizes.tolist() == [5, 23]
    assert_close(chosen.scores[1], 200 * rss / (200 - 18) ** 2, rtol=1e-4)


def test_a_periodic_choice_crosses_a_gap_as_fit_does(x64):
    x = np.linspace(0, 0.4, 50)
    y = np.sin(2 * np.pi * x)
    basis = js.PeriodicBasis([0.1, 0.2, 0.3, 0.45, 0.5, 0.58, 0.7, 0.75, 0.95], domain=(0, 1))
    with pytest.warns(js.FitWarning, match="RANK_DEFICIENT"):
        chosen, direct = js.select(x, y, [basis]).fit, js.fit(x, y, basis)
    grid = np.linspace(0, 1, 41)
    assert_close(chosen(grid), direct(grid), 1e-4)


def test_periodic_candidates_keep_their_smoothness_at_the_seam(rng):
    hours = rng.uniform(0, 24, (3, 80))
    y = np.cos(np.arange(3)[:, None] * hours * np.pi / 12) + 0.1 * rng.normal(size=hours.shape)
    counts, grid = [0, 1, 3, 8], np.linspace(-5, 30, 36)
    candidates = [js.PeriodicBasis(count, domain=(0, 24)) for count in counts]

    def design(x, count):
        plain = scipy_design(x % 24, 24 * np.arange(-3, count + 5) / (count + 1))
        return plain @ np.eye(count + 1)[np.arange(count + 4) % (count + 1)]

    chosen = js.select(hours + 24e5, y, candidates)
    assert len(set(chosen.best.tolist())) == 3
    fit = chosen.fit
    values, errors, coefficients = fit(grid), fit.standard_error(grid), fit.coefficients
    for i, (x, response) in enumerate(zip(hours, y, strict=True)):
        scores = [refit_each_fold(design(x, k), x, response, np.ones(80), 10)[0] for k in counts]
        assert_close(chosen.scores[i], scores, rtol=1e-4)
        count = counts[chosen.best[i]]
        rows, new = design(x, count), design(grid, count)
        expected = dense_solve(rows, response)
        assert_close(coefficients[i], np.r_[expected, [np.nan] * (8 - count)], atol=1e-4)
        assert_close(values[i], new @ expected, atol=1e-4)
        variance = ((response - rows @ expected) ** 2).sum() / (79 - count)
        spread = (new @ np.linalg.inv(rows.T @ rows) * new).sum(axis=1)
        assert_close(errors[i], np.sqrt(variance * spread), rtol=1e-3)
    assert_close(
        (fit.basis(grid) * np.nan_to_num(coefficients)[:, None]).sum(-1), values, atol=1e-4
    )


def test_random_folds_under_jit_vmap_and_grad(rng, x64):
    x, y, weights = (array[:2, :50] for array in messy(rng))
    candidates, key = [js.BSplineBasis(k, degree=1) for k in (0, 2)], jax.random.key(1)

    def choose(x, y, weights):
        return js.select(x, y, candidates, weights=weights, folds=3, key=key)

    def total(y):
        return jax.vmap(choose)(x, y, weights).scores.sum()

    order = np.asarray(jax.random.uniform(key, (50,)))[x[0].argsort().argsort()]
    line = np.stack([np.ones(50), x[0]], axis=1)
    expected = refit_each_fold(line, order, y[0], weights[0], 3)[0]
    assert_close(jax.jit(jax.vmap(choose))(x, y, weights)[0].scores[0], expected, rtol=1e-9)
    both, direction = jax.jit(jax.value_and_grad(total)), rng.normal(size=y.shape)
    slope = central_difference(lambda y: both(y)[0], y, direction)
    assert_close((both(jnp.asarray(y))[1] * direction).sum(), slope, rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"candidates": []}, ValueError, "at least one basis"),
        ({"candidates": CUBICS[0]}, TypeError, "list of at least one basis"),
        ({"candidates": [3, 4]}, TypeError, "list of at least one basis"),
        ({"candidates": [js.BSplineBasis([99.0])]}, ValueError, "knot 99.0 lies outside"),
        ({"criterion": "reml"}, ValueError, "criterion must be one of"),
        ({"criterion": "aic", "one_se": True}, ValueError, "one_se needs"),
        ({"folds": 1}, ValueError, "at least 2"),
        ({"folds": [0, 1]}, ValueError, "one label for each point"),
        ({"folds": np.zeros(9)}, ValueError, "two distinct labels"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        js.select(np.arange(9.0), np.arange(9.0), **{"candidates": CUBICS, **arguments})
