"""JAX's own checks and exports, which users apply to whole programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxsplines as js
from tests.support import AT, X, Y, assert_close

BASIS = js.BSplineBasis([0.25, 0.5, 0.75])
FITTERS = {
    "fit": lambda x, y: js.fit(x, y, BASIS),
    "smooth": lambda x, y: js.smooth(x, y, lam=1e-3),
    "interpolate": js.interpolate,
}


@pytest.mark.parametrize("fitter", FITTERS)
def test_strict_promotion_and_a_transfer_guard_change_nothing(fitter):
    def results():
        fit = FITTERS[fitter](x, y)
        if fitter == "interpolate":
            return fit(at), fit.derivative()(at), fit.antiderivative()(at)
        return fit(at), fit.sigma, *fit.interval(at)

    x, y, at = (jnp.asarray(a.astype(np.float32)) for a in (X, Y, AT))
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        checked = results()
    jax.tree.map(np.testing.assert_array_equal, checked, results())


def test_a_gradient_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        slopes = jax.jit(jax.grad(lambda y: js.fit(X, y, BASIS)(0.5)))(Y.astype(np.float32))
    assert_close(slopes @ Y, 0.086512, atol=1e-5)


@pytest.mark.parametrize("fitter", FITTERS)
def test_one_export_serves_two_platforms_and_any_number_of_series(fitter):
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("series, 40"), np.float32)
    function = jax.jit(lambda y: FITTERS[fitter](X, y)(AT))
    exported = export.export(function, platforms=["cpu", "cuda"])(shape)
    for count in (3, 70) if fitter == "fit" else (3,):
        scales = np.arange(1, count + 1, dtype=np.float32)[:, None]
        values = exported.call(scales * Y.astype(np.float32)) / scales
        assert_close(values, np.tile(FITTERS[fitter](X, Y)(AT), (count, 1)), atol=1e-5)


def test_a_symbolic_number_of_points_is_refused():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("points"), np.float32)
    with pytest.raises(ValueError, match="number of series may be symbolic"):
        export.export(jax.jit(lambda x: js.fit(x, x, BASIS).coefficients))(shape)
