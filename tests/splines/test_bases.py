import jax
import numpy as np
import pytest

import jaxsplines as js
from tests.support import X, assert_close, clamped, dataset, reference, scipy_design

THREE = [2.5, 5, 7.5]
AGE = dataset("wage").age.to_numpy()
# R's call, as our basis and whether it has the intercept.
R_CASES = {
    "bs_default": (js.bs(), False),
    "bs_df7": (js.bs(df=7), False),
    "bs_df7_intercept": (js.bs(df=6), True),
    "bs_knots": (js.bs(knots=THREE), False),
    "bs_knots_intercept": (js.bs(knots=THREE), True),
    "bs_degree1": (js.bs(knots=THREE, degree=1), True),
    "bs_degree2": (js.bs(df=6, degree=2), False),
    "bs_degree5": (js.bs(knots=THREE, degree=5), True),
    "bs_double_knot": (js.bs(knots=[2.5, 5, 5, 7.5]), True),
    "bs_wide_boundary": (js.bs(knots=THREE, domain=(-1, 12)), False),
    "bs_narrow_boundary": (js.bs(df=6, domain=(1, 9)), False),
    "ns_df1": (js.ns(df=1), False),
    "ns_df4": (js.ns(df=4), False),
    "ns_df4_intercept": (js.ns(df=3), True),
    "ns_knots": (js.ns(knots=THREE), False),
    "ns_knots_intercept": (js.ns(knots=THREE), True),
    "ns_wide_boundary": (js.ns(knots=THREE, domain=(-1, 12)), False),
    "ns_narrow_boundary": (js.ns(df=4, domain=(1, 9)), False),
    "bs_outside": (js.bs(knots=THREE), True),
    "ns_outside": (js.ns(knots=THREE), False),
    "bs_missing": (js.bs(df=5), False),
    "bs_tied_wage_df6": (js.bs(df=6), False),
    "ns_tied_wage_df4": (js.ns(df=4), False),
    "bs_tied_wage_quintiles": (js.BSplineBasis(4), False),
}


@pytest.mark.parametrize("name", R_CASES)
def test_columns_match_r(name, dtype, tol):
    case, (basis, intercept) = reference("bases_bs_ns")[name], R_CASES[name]
    x = np.array(case["inputs"].get("x", AGE), float)
    placed = basis.place(x)
    design = placed(case["inputs"].get("new_x", x), intercept=intercept)
    assert design.dtype == dtype
    assert_close(design, case["outputs"]["matrix"], atol=tol / 10, rtol=tol / 10)
    assert_close(placed.knots, case["outputs"]["interior_knots"], rtol=tol / 100)
    assert_close(placed.domain, case["outputs"]["boundary_knots"])


@pytest.mark.parametrize("order", range(4))
def test_derivatives_match_r(order, dtype, tol):
    case = reference("bases_bs_ns")[f"design_deriv{order}"]
    design = js.BSplineBasis(THREE, domain=(0, 10))(case["inputs"]["x"], order)
    assert_close(design, case["outputs"]["matrix"], atol=tol / 10)


def test_steps_integrals_and_cycles_match_r(dtype, tol):
    cases = reference("bases_other")
    x = cases["bspline_degree0"]["inputs"]["x"]
    assert_close(js.BSplineBasis(THREE, 0)(x), cases["bspline_degree0"]["outputs"]["matrix"])
    integrals = js.Spline(clamped(THREE, (0, 10)), np.eye(7)).antiderivative()(x).T
    assert_close(integrals, cases["bspline_integral"]["outputs"]["matrix"], atol=tol / 10)

    periodic = js.PeriodicBasis([2, 3.5, 5, 8], domain=(0, 10))
    areas = periodic(np.arange(0, 10, 0.5)).mean(axis=0) * 10
    for name, scale in [("bspline_periodic", np.ones(5)), ("mspline_periodic", areas)]:
        design, expected = (
            periodic(cases[name]["inputs"]["x"]) / scale[None],
            cases[name]["outputs"]["matrix"],
        )
        errors = [np.abs(np.roll(design, shift, axis=1) - expected).max() for shift in range(5)]
        assert min(errors) < (tol if name == "bspline_periodic" else 1e-4)


@pytest.mark.parametrize(("degree", "continuity"), [(1, -1), (2, 0), (4, 1), (9, 8), (15, 14)])
def test_every_continuity_matches_scipy(degree, continuity, dtype, tol, rng):
    knots, x = np.sort(rng.random(4)).astype(dtype), rng.random(30).astype(dtype)
    basis = js.BSplineBasis(knots, degree, continuity=continuity, domain=(0, 1))
    expected = scipy_design(
        x, clamped(np.repeat(knots, degree - continuity), (0, 1), degree), degree
    )
    assert basis.size == expected.shape[1]
    assert_close(basis(x), expected, atol=tol / 10)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "basis",
    [
        js.BSplineBasis(12, domain=(0, 1), placement="uniform"),
        js.NaturalBasis(12, domain=(0, 1), placement="uniform"),
        js.PeriodicBasis(1, domain=(0, 1)),
        js.TruncatedPowerBasis([0.5], domain=(0, 1)),
    ],
    ids=repr,
)
def test_the_sparse_form_adds_up_to_the_dense(basis, intercept):
    x = np.linspace(-0.2, 1.2, 15)
    columns, values = basis.local(x, intercept=intercept)
    dense = np.zeros((15, basis.size - (not intercept)))
    np.add.at(dense, (np.arange(15)[:, None], columns), values)
    assert columns.shape[1] <= 10
    assert_close(dense, basis(x, intercept=intercept), atol=1e-6)


def test_truncated_powers_are_what_they_say(dtype, tol):
    x = np.array([-1, 10.0, 11.5, 13])
    basis = js.TruncatedPowerBasis([11, 12, 12], 2, domain=(10, 13))
    past = np.maximum(x[:, None] - [11, 12], 0)
    assert_close(basis(x), np.c_[x**0, x, x**2, past**2, past[:, 1]], rtol=tol)
    assert_close(basis(x, 1), np.c_[0 * x, x**0, 2 * x, 2 * past, x > 12], rtol=tol)


def test_spans_are_closed_on_the_left_and_the_last_on_the_right(dtype):
    assert js.BSplineBasis(3).place(X)(1.0).tolist() == [0] * 6 + [1]
    assert js.BSplineBasis([1, 2], 0)([0, 1, 2, 3]).argmax(axis=1).tolist() == [0, 1, 2, 2]


def test_knots_never_move_once_placed(dtype):
    basis = js.BSplineBasis(3).place(X)
    assert_close(basis.place(X[:10])(X[:10]), basis(X)[:10], atol=1e-7)


@pytest.mark.parametrize(
    "basis",
    [
        js.BSplineBasis(5),
        js.BSplineBasis([0.5]),
        js.BSplineBasis(2, 0, domain=(0, 1)),
        js.PeriodicBasis(3, domain=(0, 1), placement="quantile"),
        js.TruncatedPowerBasis(2, placement="uniform"),
        js.bs(),
        js.ns(knots=0.5),
    ],
    ids=repr,
)
def test_an_unplaced_basis_says_how_to_place_it(basis):
    for call in (lambda: basis(X), lambda: basis.local(X), lambda: basis.penalty("ridge")):
        with pytest.raises(ValueError, match=r"basis = basis\.place\(x\)"):
            call()


def test_steps_and_powers_need_no_domain():
    x = np.array([1.0, 1.5])
    assert js.BSplineBasis([1, 2], 0)(x).tolist() == [[0, 1, 0]] * 2
    assert js.TruncatedPowerBasis([1, 2], 1)(x).tolist() == [[1, 1, 0, 0], [1, 1.5, 0.5, 0]]
    assert js.TruncatedPowerBasis(0, 2)(3.0).tolist() == [1, 3, 9]


def test_quantiles_per_series_match_numpy(dtype, tol, rng):
    x = rng.normal(size=(20, 30)) + np.arange(20)[:, None] ** 4
    weights = 1.0 * (rng.random(x.shape) > 0.2)
    x[rng.random(x.shape) < 0.2] = np.nan
    basis = js.BSplineBasis(3).place(np.where(weights > 0, x, 0), weights=weights)
    expected = np.nanquantile(np.where(weights > 0, x, np.nan), np.arange(5) / 4, axis=1).T
    assert_close(basis.knots, expected[:, 1:-1], atol=tol / 10)
    assert_close(basis.domain, expected[:, ::4], atol=tol / 10)
    assert_close(basis[7].knots, basis.knots[7])


def test_quantiles_of_discrete_x_are_distinct_and_inside(dtype):
    counts = np.r_[[0] * 28, 1, 1, 1, 2, 2, 3, 3, 4, 5, 6, 8, 9]
    x = np.stack([counts, -counts, np.r_[[4] * 33, 1, 2, 3, 5, 6, 7, 8], counts > 0])
    basis = js.BSplineBasis(3).place(x)
    assert (np.diff(np.c_[basis.domain[:, 0], basis.knots, basis.domain[:, 1]]) > 0).all()
    design = np.asarray(basis(x))
    assert_close(design.sum(axis=-1), 1, atol=1e-6)
    assert np.linalg.matrix_rank(design).tolist() == [7, 7, 7, 2]


def test_knots_as_typed():
    assert js.BSplineBasis([0.75, 0.25, 0.5]).knots.tolist() == [0.25, 0.5, 0.75]
    assert js.BSplineBasis([0, 0.1, 1], domain=(0, 1)).knots.tolist() == [0.1]
    assert js.BSplineBasis([0.1, 0.4, 0.7]).place(np.float32([0.1, 0.7])).knots.tolist() == [0.4]
    assert js.BSplineBasis(np.int64(3), domain=(0, 8), placement="uniform").knots.tolist() == [
        2,
        4,
        6,
    ]
    assert js.BSplineBasis([]).size == 4
    with pytest.raises(ValueError, match=r"knot 1\.5 lies outside the domain \[0\.0, 1\.0\]"):
        js.BSplineBasis([0.5, 1.5]).place(X)


def test_a_basis_passes_through_jit_with_its_origin(dtype, tol):
    x = 1.8e9 + 390 * X
    basis = js.NaturalBasis([1.8e9 + 100, 1.8e9 + 200.5]).place(x)
    expected = js.NaturalBasis([100, 200.5], domain=(0, 390))(390 * X)
    assert_close(jax.jit(lambda basis: basis(x))(basis), expected, atol=max(tol, 1e-8))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: js.BSplineBasis(0.5), TypeError, "put it in a list"),
        (lambda: js.BSplineBasis(-1), ValueError, "at least 0"),
        (lambda: js.BSplineBasis(3, 16), ValueError, "from 0 to 15"),
        (lambda: js.BSplineBasis(3, 2.0), TypeError, "degree must be an integer"),
        (lambda: js.BSplineBasis(3, continuity=3), ValueError, "from -1 to 2"),
        (lambda: js.BSplineBasis(3, placement="even"), ValueError, "'quantile', 'uniform'"),
        (lambda: js.BSplineBasis(3, domain=(1, 1)), ValueError, "lower < upper"),
        (lambda: js.BSplineBasis(3, domain=[0, 1, 2]), ValueError, "lower, upper"),
        (lambda: js.BSplineBasis([np.nan]), ValueError, "finite"),
        (lambda: js.BSplineBasis([2], domain=(0, 1)), ValueError, "knot 2.0 lies outside"),
        (
            lambda: js.BSplineBasis([np.datetime64("2020")], domain=(0, 1)),
            TypeError,
            "both as dates",
        ),
        (lambda: js.PeriodicBasis(3, domain=None), ValueError, "period"),
        (lambda: js.bs(df=2), ValueError, "df must be at least 3"),
        (lambda: js.ns(df=2, knots=[1]), ValueError, "either df or knots"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
