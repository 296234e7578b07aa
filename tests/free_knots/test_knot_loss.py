"""The pieces for a hand-written descent: ordered knots, their loss and Gauss-Newton steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsplines as js
from tests.support import INDEX, X, Y, assert_close, central_difference, clamped, scipy_design


def dense_rss(x, y, weights, knots):
    rows = ~np.isnan(y)
    root = np.sqrt(weights[rows])
    design = scipy_design(x[rows], clamped(knots, (0, 1))) * root[:, None]
    target = y[rows] * root
    return ((target - design @ np.linalg.lstsq(design, target, rcond=None)[0]) ** 2).sum()


@jax.jit
@jax.vmap
@jax.value_and_grad
def loss_and_gradient(packed):
    x, y, weights, knots = jnp.split(packed, [40, 80, 120])
    return js.knot_loss(x, y, js.BSplineBasis(knots, domain=(0, 1)), weights=weights)


def test_the_loss_and_its_gradient(dtype, rng):
    gap = np.where(np.abs(X - 0.5) < 0.2, np.nan, Y)
    smooth = np.r_[X, np.where(INDEX == 7, np.nan, Y), 1 + X, 0.2, 0.45, 0.6, 0.7, 0.8]
    coincident = np.r_[X, Y, 1 + X, 0.3, 0.3, 0.6, 0.6, 0.6]
    empty_spans = np.r_[X, gap, 1 + X, 0.35, 0.42, 0.5, 0.58, 0.65]
    failed = np.r_[X, np.nan * Y, smooth[80:]]
    cases = np.stack([smooth, coincident, empty_spans, failed])
    losses, gradients = loss_and_gradient(cases)

    def expected(packed):
        return dense_rss(*np.split(packed, [40, 80, 120]))

    rtol = 1e-4 if dtype == np.float32 else 1e-7
    assert losses.dtype == dtype
    assert_close(losses, [*map(expected, cases[:3]), np.nan], rtol=rtol)
    assert np.isfinite(gradients).all()
    assert not gradients[3].any()
    direction = rng.normal(size=125)
    slope = central_difference(expected, smooth, direction)
    assert_close(np.asarray(gradients[0]) @ direction, slope, rtol=rtol)
    together = np.r_[np.zeros(120), 1, 1, -2, -2, -2]
    slope = central_difference(expected, coincident, together)
    assert_close(np.asarray(gradients[1]) @ together, slope, rtol=10 * rtol)


def test_any_parameters_give_ordered_knots(dtype, rng):
    params = rng.normal(size=(6, 50)) * np.logspace(-2, 30, 6)[:, None]
    knots = np.asarray(js.ordered_knots(params, (-3, 5)))
    assert knots.dtype == dtype
    assert (np.diff(knots, prepend=-3, append=5) >= 0).all()
    assert np.isfinite(jax.grad(lambda p: js.ordered_knots(p, (-3, 5)).sum())(params)).all()
    again = js.ordered_knots(js.unconstrained_knots(knots, (-3, 5)), (-3, 5))
    assert_close(again, knots, atol=1000 * np.finfo(dtype).eps)


def test_the_derivative_of_ordered_knots(x64, rng):
    params, direction = rng.normal(size=(2, 6, 50))
    expected = central_difference(js.ordered_knots, params, direction)
    assert_close(jax.jvp(js.ordered_knots, (params,), (direction,))[1], expected, atol=1e-8)


def test_gauss_newton_finds_the_end_of_rosenbrocks_valley():
    optimizer = js.gauss_newton()

    def residuals(p):
        return jnp.stack([10 * (p["b"] - p["a"] ** 2), 1 - p["a"]])

    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(lambda p: (residuals(p) ** 2).sum())(params)
        change, state = optimizer.update(
            gradient, state, params, value=value, residual_fn=residuals
        )
        return (optax.apply_updates(params, change), state), state.best.value

    start = {"a": jnp.float32(-1.2), "b": jnp.float32(1)}
    (_, state), values = jax.lax.scan(step, (start, optimizer.init(start)), length=100)
    assert_close(state.best.params, [1, 1], atol=1e-4)
    assert (np.diff(values) <= 1e-4 * values[:-1]).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.ordered_knots(0.5), ValueError, r"shape \(..., K\)"),
        (lambda: js.ordered_knots([0.5], (1, 0)), ValueError, "lower < upper"),
        (lambda: js.unconstrained_knots([900.0]), ValueError, "within the domain"),
        (lambda: js.gauss_newton(0), ValueError, "radius must be positive"),
        (lambda: js.gauss_newton().update(X, None), TypeError, "more than a gradient"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
