import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsplines as js
from tests.support import X, Y, assert_close, clamped, dense_solve, scipy_design

DAYS = 59000 + 100 * X
KNOT_VECTOR = clamped([59025, 59050, 59075], (59000, 59100))
DESIGN = scipy_design(DAYS, KNOT_VECTOR)


def error_of(curve):
    return jnp.mean((curve(DAYS) - Y) ** 2)


@pytest.fixture
def spline():
    return js.Spline(KNOT_VECTOR, np.zeros(7))


@pytest.mark.parametrize(
    "gradient", [jax.grad, jax.jacfwd, eqx.filter_grad, lambda f: jax.jit(jax.grad(jax.jit(f)))]
)
def test_a_whole_spline_or_basis_is_refused(gradient, spline):
    with pytest.raises(TypeError, match=r"spline\.with_coefficients\(c\)"):
        gradient(error_of)(spline)
    with pytest.raises(TypeError, match=r"basis\(x\) @ c"):
        gradient(lambda basis: basis(X).sum())(js.BSplineBasis([0.5], domain=(0, 1)))


def test_a_whole_fit_is_refused():
    with pytest.raises(TypeError, match=r"fit\.spline\.with_coefficients"):
        eqx.filter_grad(error_of)(js.fit(X, Y, js.BSplineBasis(3)))


def test_weight_decay_reaches_only_the_coefficients_of_an_equinox_module(spline):
    class Model(eqx.Module):
        coefficients: jax.Array
        curve: object

        def __call__(self, x):
            return self.curve(self.coefficients)(x)

    decay, optimizer = 0.01, optax.chain(optax.add_decayed_weights(0.01), optax.sgd(2.0))
    model = Model(spline.coefficients, spline.with_coefficients)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model):
        grads = eqx.filter_grad(error_of)(model)
        updates, _ = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates)

    for _ in range(300):
        model = step(model)
    ridge = np.sqrt(20 * decay) * np.eye(7)
    expected = dense_solve(np.r_[DESIGN, ridge], np.r_[Y, np.zeros(7)])
    assert_close(model(DAYS), DESIGN @ expected, atol=1e-5)
    assert (model.curve(model.coefficients).knot_vector == KNOT_VECTOR).all()


def test_splines_pass_through_differentiated_loops_and_tree_maps(spline):
    def total(c):
        def double(curve, _):
            return curve.with_coefficients(2 * curve.coefficients), curve

        last, earlier = jax.lax.scan(jax.checkpoint(double), spline.with_coefficients(c), length=2)
        first = jax.tree.map(lambda leaf: leaf[0], earlier)
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, last)
        return jax.vmap(lambda curve: curve(DAYS))(both).sum()

    assert_close(jax.grad(total)(jnp.ones(7)), 5 * DESIGN.sum(axis=0), rtol=1e-5)


def test_new_coefficients_leave_the_old_residue_behind():
    spline = js.Spline(KNOT_VECTOR, 1e6 + np.arange(7) / 7)
    zeroed = eqx.tree_at(lambda s: s.coefficients, spline, jnp.zeros(7))
    assert_close(zeroed(DAYS), 0)
    assert jax.tree.structure(spline.with_coefficients(jnp.zeros(7))) == jax.tree.structure(spline)
    assert_close(spline.with_coefficients(np.eye(7))(DAYS).T, DESIGN, atol=1e-6)
