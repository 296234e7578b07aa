"""What holds for every fitter: the rules about data, and JAX's transformations.

Programs take seconds to compile, so each fitter has few shapes, and cases are rows of a batch.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import BSpline

import jaxsplines as js
from jaxsplines._backend import series_map, tuning
from tests.backend.test_devices import by_series
from tests.support import AT, assert_close, central_difference, no_compilation

pytestmark = pytest.mark.filterwarnings("ignore::jaxsplines.FitWarning")
SERIES, POINTS = 24, 40
QUADRATIC = js.BSplineBasis(2, 2)


def _selected(x, y):
    return js.select(x, y, [js.BSplineBasis(knots, 2) for knots in (0, 2)], folds=4).fit


def _additive(x, y):
    fit = js.fit_additive({"x": x}, y, {"x": QUADRATIC})
    return jax.tree_util.Partial(lambda fit, x: fit({"x": x}), fit)


# Each returns a curve. The number is the highest degree of polynomial that it must recover.
FITTERS = {
    "fit": (functools.partial(js.fit, basis=QUADRATIC), 2),
    "constrained": (functools.partial(js.fit, basis=QUADRATIC, constraint="increasing"), 2),
    "smooth": (js.smooth, 1),
    "smooth in a basis": (functools.partial(js.smooth, basis=QUADRATIC), 1),
    "interpolate": (js.interpolate, 2),
    "select": (_selected, 2),
    "free knots": (functools.partial(js.fit_free_knots, basis=js.BSplineBasis(1, 2), rounds=1), 2),
    "adaptive": (functools.partial(js.fit_adaptive, degree=2, max_knots=2, rounds=1), 2),
}


def messy(seed, ties):
    """Shuffled series of unequal length, with gaps. Each has points on both ends of [0, 1]."""
    rng = np.random.default_rng(seed)
    x = (np.arange(POINTS) + rng.uniform(0.2, 0.8, (SERIES, POINTS))) / POINTS
    if ties:
        x[::2] = np.round(x[::2] * 16) / 16
    y = 2 * x + 20 * np.maximum(x - 0.6, 0) ** 2 + rng.normal(0, 0.03, x.shape)
    absent = rng.random((2, *x.shape)) < rng.uniform(0, 0.15, (2, SERIES, 1))
    x, y = np.where(absent, np.nan, [x, y])
    x[:, [0, -1]], y[:, [0, -1]] = [[0, 1]], [[0, 5.2]]
    order = rng.random(x.shape).argsort()
    return np.take_along_axis(x, order, 1), np.take_along_axis(y, order, 1)


@pytest.mark.parametrize("name", FITTERS)
def test_order_units_and_neighbours_do_not_matter_and_polynomials_come_back(name):
    (fitter, degree), ties = FITTERS[name], name != "interpolate"
    at = np.tile(AT, (SERIES, 1))
    fitter(*messy(0, ties))(at)
    with no_compilation():
        for seed in range(5):
            x, y = messy(seed, ties)
            values, error = np.asarray(fitter(x, y)(at)), 1e-4 * np.nanstd(y)
            assert np.isfinite(values).all()
            assert_close(fitter(x[::-1, ::-1], y[::-1, ::-1])(at), values[::-1], error)
            moved = np.asarray(fitter(1.8e9 + 1e4 * x, 1e-6 * (y + 3))(1.8e9 + 1e4 * at))
            assert_close(1e6 * moved - 3, values, error)

            exact = np.polynomial.Polynomial([1, 2, 3][: degree + 1])
            assert_close(fitter(x, exact(x) + 0 * y)(at), exact(at), error)

            y[1], y[2], x[3] = np.nan, np.inf, 0.5
            values = np.where(np.isin(np.arange(SERIES), [1, 2, 3])[:, None], np.nan, values)
            assert_close(fitter(x, y)(at), values, error)


@pytest.mark.parametrize("name", [*(name for name in FITTERS if name != "adaptive"), "additive"])
def test_under_jit_scan_nested_vmap_and_sharding_derivatives_match_differences(name, x64, rng):
    """One program holds every transformation, around a fit of a single series."""
    fitter = _additive if name == "additive" else FITTERS[name][0]
    x, y = (a[:16] for a in messy(1, ties=False))
    y[3] = np.nan
    point, direction = np.stack([x, y], axis=1), rng.normal(size=(16, 2, POINTS))
    direction[:, 0] *= 0.02

    def one(series):
        return jnp.nan_to_num(fitter(*series)(AT)).sum()

    def total(point):
        # Sharded over the first axis, scanned over the second, and mapped over the other two.
        groups = point.reshape(4, 2, 2, 2, POINTS).swapaxes(0, 1)
        values = jax.lax.map(jax.vmap(jax.vmap(one)), groups).swapaxes(0, 1).ravel()
        return jnp.sin(values).sum(), values

    rows = by_series()
    with jax.set_mesh(rows.mesh):
        program = jax.jit(jax.value_and_grad(total, has_aux=True))
        (_, values), gradient = program(jax.device_put(point, rows))
        expected = central_difference(
            lambda point: np.sin(np.asarray(program(jax.device_put(point, rows))[0][1])),
            point,
            direction,
            1e-5,
        )
    assert gradient.sharding.is_equivalent_to(rows, 3)
    assert np.isfinite(gradient).all() and np.count_nonzero(np.asarray(values)) == 15
    assert_close((np.asarray(gradient) * direction).sum(axis=(1, 2)), expected, 1e-4, 1e-3)


@pytest.mark.parametrize("name", FITTERS)
def test_the_cuda_program_stays_on_the_device_and_contracts_at_full_precision(name):
    array = jax.ShapeDtypeStruct((SERIES, POINTS), np.float32)
    program = jax.jit(lambda x, y: FITTERS[name][0](x, y)(AT)).trace(array, array)
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|lapack|cusolver", text)
    for contraction in re.findall(r"stablehlo\.(?:dot|conv[^e]).*", text):
        assert "[HIGHEST, HIGHEST]" in contraction


def test_kernels_that_are_sized_for_an_accelerator_give_the_same_answers(monkeypatch):
    x, y = messy(2, ties=True)
    y[:20, 4:] = np.nan
    lam = np.r_[0, np.inf, np.geomspace(1e-12, 1e3, SERIES - 4), 0, np.inf]

    def answers():
        fits = js.smooth(x, y), js.smooth(x, y, lam=lam), js.fit(x, y, QUADRATIC)
        return [fit.edf for fit in fits] + [fit.fitted for fit in fits]

    expected = answers()
    monkeypatch.setattr(series_map, "tracing_for", lambda cpu: tuning.tracing_for(cpu=False))
    # Another length, so that nothing comes from a cache.
    x, y = (np.pad(a, ((0, 0), (0, 1)), constant_values=np.nan) for a in (x, y))
    for actual, wanted in zip(answers(), expected, strict=True):
        assert_close(np.asarray(actual)[..., :POINTS], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("series", [8, 20_000])
def test_on_a_gpu_no_loop_takes_a_pass_for_each_point_or_small_tile(series):
    array = jax.ShapeDtypeStruct((series, 1024), np.float32)
    program = jax.jit(lambda x, y: (js.smooth(x, y).edf, js.fit(x, y, QUADRATIC).rss))
    text = program.trace(array, array).lower(lowering_platforms=("cuda",)).as_text()
    lengths = re.findall(r"cond \{\s+\S+ = stablehlo.constant dense<(\d+)>", text)
    assert max(map(int, lengths)) < 1024 / 8


@pytest.mark.parametrize("degree", [0, 3, 7])
def test_evaluation_for_an_accelerator_matches_scipy(degree, rng):
    knots = np.sort(rng.random((3, 40 + degree + 1)))
    coefficients, x = rng.normal(size=(3, 40)), rng.uniform(0.35, 0.65, (3, 50))
    with tuning.tracing_for(cpu=False):
        values = js.Spline(knots, coefficients, degree)(x)
    expected = [BSpline(t, c, degree)(at) for t, c, at in zip(knots, coefficients, x, strict=True)]
    assert_close(values, expected, 1e-4)
