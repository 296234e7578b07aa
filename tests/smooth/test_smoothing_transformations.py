"""Derivatives of `smooth`, through a chosen lam too, and its other transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplines as js
from tests.support import AT, INDEX, X, Y, assert_close, central_difference

pytestmark = pytest.mark.filterwarnings("ignore::jaxsplines.FitWarning")
KNOTS = np.linspace(0.15, 0.85, 6)


def arguments():
    """A plain series, one with gaps and ties, a noisy line, and one that fails."""
    rng = np.random.default_rng(0)
    x = rng.permuted((INDEX + rng.uniform(0.2, 0.8, (4, 40))) / 40, axis=1)
    x[1, :4], x[1, -3:] = x[1, 4:8], np.nan
    y = np.sin(6 * x) + rng.normal(0, 0.2, x.shape)
    y[1, 9], y[2], y[3] = np.nan, x[2] + 0.1 * (-1) ** np.floor(40 * x[2]), np.nan
    weights = rng.uniform(0.5, 2, x.shape)
    return {"x": x, "y": y, "weights": weights, "setting": np.ones(4), "knots": KNOTS}


def loss_of(in_basis=False, bands=False, **settings):
    def loss(a):
        basis = js.BSplineBasis(a["knots"], domain=(0, 1)) if in_basis else None
        scaled = {k: v * a["setting"] if v in (1e-3, 6) else v for k, v in settings.items()}
        fit = js.smooth(a["x"], a["y"], basis, weights=a["weights"], **scaled)
        total = jnp.sin(fit(AT) + fit(AT, 2) / 30).sum(axis=1) + fit.edf / 10
        if bands:
            total += fit.rss + fit.standard_error(AT).sum(axis=1)
        return jnp.where(fit.ok, total, 0).sum()

    return loss


def directions(point, rng):
    """Along each argument in turn. x moves less, since its gaps are small."""
    for name, value in point.items():
        change = rng.normal(size=value.shape) * (0.02 if name in ("x", "knots") else 1)
        yield {other: np.zeros_like(point[other]) for other in point} | {name: change}


def difference(function, point, direction, step):
    def along(t):
        return function({name: point[name] + t * direction[name] for name in point})

    return central_difference(along, 0.0, 1.0, step)


def dot(first, second):
    return sum(np.vdot(first[name], second[name]) for name in first)


CASES = {
    "exact, given lam": {"lam": 1e-3, "bands": True},
    "exact, edf": {"edf": 6.0},
    "exact, shared gcv": {"criterion": "gcv", "shared": True},
    "basis, given lam": {"in_basis": True, "lam": 1e-3},
    "interpolant": {"lam": 0.0},
    "line": {"lam": np.inf},
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_finite_differences(x64, rng, case):
    both, point = jax.jit(jax.value_and_grad(loss_of(**CASES[case]))), arguments()
    if case == "interpolant":
        point["x"][1, :4] = np.nan  # It would jump if tied points were to part.
    gradient = both(point)[1]
    assert all(np.isfinite(part).all() for part in gradient.values())
    assert not np.asarray(gradient["y"])[np.isnan(point["y"])].any()
    for direction in directions(point, rng):
        expected = difference(lambda a: both(a)[0], point, direction, 1e-4)
        assert_close(dot(gradient, direction), expected, rtol=1e-3, atol=1e-5)


def test_second_derivatives_pass_through_a_chosen_lam_in_float32(rng):
    loss, point = loss_of(), arguments()
    direction = rng.normal(size=point["y"].shape)

    def along(t):
        return loss(point | {"y": point["y"] + t * direction})

    def slope(t):
        return jax.jvp(along, (t,), (1.0,))[1]

    first, second = jax.jit(jax.value_and_grad(slope))(0.0)
    with jax.enable_x64(True):
        behind, here, ahead = (float(along(t)) for t in (-1e-3, 0, 1e-3))
    assert_close(first, (ahead - behind) / 2e-3, rtol=1e-3)
    assert_close(second, (ahead - 2 * here + behind) / 1e-6, rtol=1e-2)


def test_in_a_basis_the_derivative_in_y_alone_is_the_smoothed_change(rng):
    def curve(y):
        return js.smooth(X, y, js.BSplineBasis(KNOTS, domain=(0, 1)), lam=1e-3)(AT)

    change = rng.normal(size=40).astype(np.float32)
    assert_close(jax.jvp(curve, (Y.astype(np.float32),), (change,))[1], curve(change), atol=1e-5)


def test_what_vmap_returns_works_like_a_batch():
    x, y = arguments()["x"], arguments()["y"]
    fits, batch = jax.vmap(js.smooth)(x, y), js.smooth(x, y)
    assert_close(fits(AT), batch(AT), atol=1e-5)
    assert_close(fits.lam, batch.lam, rtol=1e-4)
