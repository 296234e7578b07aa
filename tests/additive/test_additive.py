"""Additive models, against R's lm and mgcv, and against dense solves."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxsplines as js
from tests.solve.test_families import dense_fit, p_spline_basis
from tests.support import assert_close, central_difference, dataset, dense_solve, reference

WAGE = dataset("wage")
TEXTBOOK = {"age": js.bs(knots=[40, 60]), "year": js.ns(knots=[2006]), "education": js.Factor()}
DAYS = pd.to_datetime(["2026-01-01", "2026-01-02"] * 3)
CUBIC = js.BSplineBasis(2, domain=(0, 1), placement="uniform")


def test_the_textbook_model_matches_lm(dtype, tol):
    case, error = reference("regression_wage")["additive"], tol * WAGE.wage.std()
    grid, r = case["inputs"]["grid"], case["outputs"]
    fit = js.fit_additive(WAGE, "wage", TEXTBOOK)
    assert (fit.status, fit.edf, fit.rss.dtype) == (0, 12, dtype)
    for statistic in ("rss", "sigma", "r_squared", "aic", "bic", "gcv", "loocv"):
        assert_close(getattr(fit, statistic), r[statistic], rtol=tol)
    assert_close(fit.coefficients, r["coef"], atol=error)
    assert_close(np.sqrt(np.diag(fit.covariance)), r["coef_se"], rtol=tol)
    assert_close(fit(grid), r["fit"], atol=error)
    assert_close(fit.design(grid) @ np.array(r["coef"]), r["fit"], atol=error)
    assert_close(fit.interval(grid, kind="prediction")[0], r["pred95_lower"], atol=error)
    assert [float(term.edf) for term in fit.terms.values()] == [5, 2, 4]


def test_truncated_powers_give_the_same_fit_and_f_tests_match_anova():
    r = reference("regression_wage")
    larger = js.fit_additive(WAGE, "wage", TEXTBOOK | {"age": js.TruncatedPowerBasis([40, 60])})
    fitted = np.asarray(larger.fitted)[r["additive"]["outputs"]["rows0"]]
    assert_close(fitted, r["additive"]["outputs"]["fitted_at_rows"], atol=1e-4 * WAGE.wage.std())

    smaller = js.fit_additive(pl.from_pandas(WAGE), "wage", TEXTBOOK | {"year": js.Linear()})
    test, anova = larger.compare(smaller), r["additive_nested_anova"]["outputs"]
    assert_close(test, [anova[name][2] for name in ("F", "Df", "Pr(>F)")], rtol=1e-3)
    rows = [line.split() for line in larger.summary().splitlines()[-3:]]
    dropped = r["additive_drop1"]["outputs"]["F value"][1:]
    assert_close([float(row[3]) for row in rows], dropped, rtol=1e-4)
    with pytest.raises(ValueError, match="not nested"):
        smaller.compare(larger)


def wage_terms(smooths, given):
    age, year = (
        js.Penalized(p_spline_basis(s), lam=s["lam"] if given else None, penalty="difference")
        for s in smooths
    )
    return {"age": age, "year": year, "education": js.Factor()}


@pytest.mark.parametrize("criterion", ["reml", "gcv"])
def test_chosen_lams_are_mgcvs_in_float32(criterion):
    case = reference("gam")[f"wage_additive_{criterion}"]
    grid, r = case["inputs"]["grid"], case["outputs"]
    fit = js.fit_additive(WAGE, "wage", wage_terms(r["smooths"], False), criterion=criterion)
    assert fit.ok
    assert_close([*fit.lam.values()], [s["lam"] for s in r["smooths"]], rtol=1e-2)
    assert_close(fit(grid), r["fit"], atol=1e-4 * WAGE.wage.std())


def test_at_mgcvs_lams_the_terms_and_their_errors_are_mgcvs(x64):
    case = reference("gam")["wage_additive_reml"]
    grid, r = case["inputs"]["grid"], case["outputs"]
    fit = js.fit_additive(WAGE, "wage", wage_terms(r["smooths"], True))
    assert_close(fit(grid), r["fit"], atol=1e-6)
    assert_close(fit.standard_error(grid), r["se_fit"], rtol=1e-6)
    assert_close(
        [fit.terms[n].edf for n in ("age", "year")], [s["edf"] for s in r["smooths"]], 1e-6
    )
    for name, term in fit.terms.items():
        key = name if term.kind == "factor" else f"s({name})"
        assert_close(term(grid[name]), r["term_fit"][key], atol=1e-6)
        assert_close(term.standard_error(grid[name]), r["term_se"][key], atol=1e-6)


def test_a_separated_level_leaves_the_other_terms_their_curves():
    """No man with the least education earns over 250, so that level tells nothing about age."""
    high = (WAGE.wage > 250).to_numpy(float)
    y = np.stack([high, np.where(WAGE.education == min(WAGE.education), np.nan, high)])
    terms = {"age": js.Penalized(js.BSplineBasis(8)), "education": js.Factor()}
    with pytest.warns(js.FitWarning):
        fit = js.fit_additive(WAGE, y, terms, family="binomial")
    assert fit.status.tolist() == [js.Status.SEPARATED, js.Status.RANK_DEFICIENT]
    # Only the second has an optimum. The first has its lam from an approximation.
    assert_close(*fit.terms["age"].edf, atol=0.5)
    assert_close(*fit({"age": [20, 45, 75], "education": max(WAGE.education)}), atol=0.01)


def test_a_term_that_nearly_repeats_another_is_flagged(rng):
    celsius = rng.random(50, np.float32)
    table = {"celsius": celsius, "fahrenheit": 1.8 * celsius + 32}
    with pytest.warns(js.FitWarning, match="ill-conditioned"):
        js.fit_additive(table, rng.random(50), dict.fromkeys(table, js.Linear()))


def messy_table(rng):
    table = {
        "a": rng.random(80),
        "b": rng.normal(size=80),
        "g": rng.choice(list("uvw"), 80).tolist(),
    }
    link = np.sin(6 * table["a"]) + 0.3 * table["b"] + np.equal(table["g"], "v")
    design = np.c_[CUBIC(table["a"]), table["b"], np.equal.outer(table["g"], ["v", "w"])]
    table["a"][3], table["g"][5], design[[3, 5]] = np.nan, None, np.nan
    return table, link, design


def test_responses_share_a_design_and_have_their_own_gaps(rng):
    table, link, design = messy_table(rng)
    y, weights = link + rng.normal(0, 0.3, (4, 80)), rng.uniform(0.5, 2, 80)
    y[1, ::3], y[2, np.equal(table["g"], "w")], y[3] = np.nan, np.nan, np.nan
    terms = {"a": CUBIC, "b": js.Linear(), "g": js.Factor()}
    with pytest.warns(js.FitWarning, match="2 of 4"):
        fit = js.fit_additive(table, y, terms, weights=weights)
    assert fit.status.tolist() == [0, 0, js.Status.RANK_DEFICIENT, js.Status.NO_DATA]
    assert_close(fit.edf, [9, 9, 8, np.nan])
    expected = [row - design @ dense_solve(design, row, weights) for row in y[:3]]
    assert_close(fit[:3].residuals, expected, atol=1e-5)
    errors = np.asarray(fit.standard_error({"a": 0.5, "b": 0.0, "g": ["u", "v", "w"]}))
    assert (errors[:3, :2] < 0.2).all() and errors[2, 2] > 10
    with pytest.raises(ValueError, match="'g' has the unknown level 'z'"):
        fit({"a": 0.5, "b": 0.0, "g": "z"})


def test_counts_with_an_offset_match_a_dense_iteration_at_the_chosen_lam(x64, rng):
    table, link, design = messy_table(rng)
    table["exposure"] = rng.normal(1, 0.3, 80)
    y = rng.poisson(np.exp(link + table["exposure"])).astype(float)
    terms = {"a": js.Penalized(CUBIC), "b": js.Linear(), "g": js.Factor()}
    fit = js.fit_additive(table, y, terms, family="poisson", offset="exposure")
    rows = ~np.isnan(design[:, 0])

    def at(lam):
        penalty = np.pad(lam * CUBIC.penalty(), (0, 3))
        c, hat = dense_fit("poisson", design[rows], y[rows], 1, table["exposure"][rows], penalty)
        mean = np.exp(design[rows] @ c + table["exposure"][rows])
        volume = np.linalg.slogdet(design[rows].T * mean @ design[rows] + penalty)[1]
        reml = (
            2 * (mean - y[rows] * np.log(mean)).sum() + c @ penalty @ c + volume - 4 * np.log(lam)
        )
        return mean, hat.sum(), reml

    mean, edf, reml = at(fit.lam["a"])
    assert_close(np.asarray(fit.fitted)[rows], mean, rtol=1e-8)
    assert_close(fit.edf, edf, rtol=1e-8)
    assert reml < min(at(fit.lam["a"] * factor)[2] for factor in (0.99, 1.01))


def test_predictions_take_the_offset_from_the_column_that_the_fit_named(tmp_path):
    table = pd.DataFrame({"day": DAYS, "n": [3, 8, 5, 4, 1, 6], "years": [1, 2, 3, 4, 5, 6]})
    table = table.assign(exposure=np.log(table.years))
    fit = js.fit_additive(table, "n", {"day": js.Factor()}, family="poisson", offset="exposure")
    js.save(tmp_path / "fit.npz", fit)
    new, rates = table[:2].assign(exposure=np.log([10, 100])), np.array([9 / 9, 18 / 12])
    margin = np.exp(1.959964 / np.sqrt([9, 18]))
    for model in (fit, js.load(tmp_path / "fit.npz")):
        assert_close(model(new), rates * [10, 100], rtol=1e-5)
        assert_close(model(new, offset="exposure"), rates * [10, 100], rtol=1e-5)
        assert_close(model.interval(new)[1], rates * [10, 100] * margin, rtol=1e-5)
        assert_close(model(new[["day"]], offset=0), rates, rtol=1e-5)
        with pytest.raises(ValueError, match=r"no column 'exposure'.*offset=0"):
            model(new[["day"]])


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_a_date_is_one_level_however_it_is_held(zone):
    days, y = DAYS.tz_localize(zone), np.array([3, 8, 5, 4, 1, 6])
    forms = [
        days,
        days.as_unit("ns"),
        pd.Categorical(days, days[1::-1]),
        pl.from_pandas(pd.Series(days)),
        [day.isoformat() for day in days],
    ]
    for form in forms:
        fit = js.fit_additive(
            {"day": form}, y, {"day": js.Factor()}, family="poisson", offset=0 * y
        )
        for other in forms:
            assert_close(fit({"day": other}), [3, 6] * 3, rtol=1e-5)


def test_gradients_pass_through_the_chosen_lams(x64, rng):
    table, link, _ = messy_table(rng)
    terms = {"a": js.Penalized(CUBIC), "g": js.Factor()}
    y, direction = link + rng.normal(0, 0.3, (2, 80)), rng.normal(size=(2, 80))
    y[1] = np.nan

    @jax.jit
    @jax.value_and_grad
    def total(y):
        return (js.fit_additive(table, y, terms).terms["a"]([0.2, 0.7])[0] ** 2).sum()

    expected = central_difference(lambda y: total(y)[0], y, direction, 1e-3)
    assert_close(np.vdot(total(y)[1], direction), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("y", "terms", "error", "message"),
    [
        ("wage", {"height": js.Linear()}, ValueError, "no column 'height'"),
        ("pay", TEXTBOOK, ValueError, "no column 'pay'"),
        ("wage", {"education": js.Linear()}, TypeError, "use js.Factor"),
        ("wage", {"age": 4}, TypeError, "term for 'age'"),
        ("wage", {"education": js.Factor(["a", "b"])}, ValueError, "unknown level"),
        (np.zeros((3000, 2)), TEXTBOOK, ValueError, "Transpose"),
    ],
)
def test_bad_arguments_are_named(y, terms, error, message):
    with pytest.raises(error, match=message):
        js.fit_additive(WAGE, y, terms)
