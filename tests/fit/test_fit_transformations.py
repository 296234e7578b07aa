"""Least squares under JAX's transformations, and what it compiles to."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplines as js
from jaxsplines._backend import compiled_code
from tests.support import AT, X, Y, assert_close, central_difference, run_python

UNIFORM = js.BSplineBasis(16, domain=(0, 1), placement="uniform")


def test_what_vmap_returns_works_like_a_batch(rng):
    y = Y + rng.normal(size=(2, 3, 40))
    batched = js.fit(X, y, js.BSplineBasis(3))
    one = lambda y: js.fit(X, y, js.BSplineBasis(3))  # noqa: E731
    for fit in (jax.vmap(one)(y), jax.vmap(jax.vmap(one))(y), jax.lax.map(one, y)):
        assert_close(fit(AT), batched(AT), 1e-6)
        assert_close(fit[1, ::2].rss, batched.rss[1, ::2], rtol=1e-5)
        assert_close(fit[1][2].knots, batched.knots)


def test_indexing(rng):
    fit = js.fit(X + np.arange(2)[:, None, None], Y + rng.normal(size=(3, 40)), js.BSplineBasis(3))
    assert (fit.batch_shape, len(fit), fit.knots.shape) == ((2, 3), 2, (2, 1, 3))
    for index in [1, (..., 0), ([0, 1], [2, 0]), np.eye(2, 3, dtype=bool), (slice(None), None, -1)]:
        assert_close(
            fit[index].estimate.coefficients,
            np.asarray(fit.estimate.coefficients)[(*np.index_exp[index], slice(None))],
        )
    assert_close(jax.jit(lambda fit, i: fit[i](AT))(fit, 1), fit[1](AT), rtol=1e-6)
    assert len(list(fit)) == 2
    with pytest.raises(IndexError):
        fit[2]


def summary_of(parameters, kind):
    x, y, weights, knots = jnp.split(parameters, [40, 80, 120])
    fit = js.fit(x, y, kind(knots), weights=weights)
    return (fit(AT) ** 2).sum() + fit.rss + fit.interval(0.3)[1]


def periodic(knots):
    # No point lies on a knot, where a quadratic's kink would spoil the differences.
    return js.PeriodicBasis(knots[:2], 2, domain=(-0.01, knots[2]))


def natural_with_points_outside(knots):
    return js.NaturalBasis(knots[1:2], domain=(knots[0], knots[2]))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(js.BSplineBasis, "float32"), (natural_with_points_outside, "float64"), (periodic, "float64")],
    indirect=["dtype"],
)
def test_gradients_match_finite_differences(kind, dtype, rng):
    point = np.r_[X, Y, 1 + X, 0.2, 0.45, 0.8]
    direction = rng.normal(size=point.shape)
    point[47] = np.nan
    gradient = np.asarray(jax.jit(jax.grad(summary_of), static_argnums=1)(point, kind))
    with jax.enable_x64(True):
        expected = central_difference(lambda p: summary_of(p, kind), point, direction)
    assert gradient.dtype == dtype
    assert_close(gradient @ direction, expected, rtol=1e-4 if dtype == np.float32 else 1e-7)


def test_second_derivatives_match_finite_differences(dtype):
    def rss(knots):
        return js.fit(X, Y, js.BSplineBasis(knots, domain=(0, 1))).rss

    knots = np.array([0.3, 0.7])
    hessian = jax.jit(jax.hessian(rss))(knots)
    with jax.enable_x64(True):
        along = np.array([1.0, -2.0]) * 1e-4
        expected = float(rss(knots + along) - 2 * rss(knots) + rss(knots - along))
    assert_close(along @ np.asarray(hessian) @ along, expected, rtol=1e-4)


def test_a_fit_is_linear_in_y_across_a_gap_and_on_a_shared_grid(x64, rng):
    y = np.where(np.abs(X - 0.5) < 0.2, np.nan, Y + rng.normal(size=(8, 40)))
    change = rng.normal(size=y.shape)
    curves = jax.jit(lambda y: js.fit(X, y, UNIFORM)(X))
    tangent = jax.jvp(curves, (y,), (change,))[1]
    assert_close(tangent, curves(change + 0 * y), atol=1e-3)
    assert_close(jax.jvp(curves, (change + Y[None],), (change,))[1], curves(change), atol=1e-9)


@pytest.mark.parametrize("shared", [True, False])
def test_the_cuda_program_has_no_callback_and_contracts_at_full_precision(shared):
    def program(x, y):
        fit = js.fit(x, y, js.NaturalBasis(16))
        return fit(x), fit.coefficients, fit.rss, fit.standard_error(x)

    y = jax.ShapeDtypeStruct((2000, 256), np.float32)
    x = jax.ShapeDtypeStruct((256,), np.float32) if shared else y
    text = jax.jit(program).trace(x, y).lower(lowering_platforms=("cuda",)).as_text()
    contractions = re.findall(r"stablehlo\.(?:dot|conv[^e]).*", text)
    assert not re.search("callback|lapack|cusolver", text)
    assert bool(contractions) == shared
    assert all("[HIGHEST, HIGHEST]" in line for line in contractions)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU uses far larger tiles")
@pytest.mark.parametrize("shared", [True, False])
def test_scratch_memory_is_less_than_the_input(shared):
    y = jax.ShapeDtypeStruct((10_000, 2000), np.float32)
    x = jax.ShapeDtypeStruct((2000,), np.float32) if shared else y
    program = jax.jit(lambda x, y: js.fit(x, y, js.BSplineBasis(46)).rss)
    memory = program.lower(x, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes


def test_two_fits_jitted_together_finish():
    """Two batched LAPACK calls in one program would deadlock on two cores."""
    script = """
import jax, numpy as np, jaxsplines as js
x = np.random.default_rng(0).random((2000, 256))
both = jax.jit(lambda x: [js.fit(x, y, js.BSplineBasis(28)).r_squared for y in (x, x * x)])
print(min(part.min() for part in both(x)) > 0.9999)
"""
    assert run_python("-c", script).strip() == "True"


@pytest.mark.skipif(not compiled_code._LIMIT.exists(), reason="only Linux limits mappings")
def test_compiled_programs_are_dropped_before_mappings_run_out():
    script = """
import numpy as np, jaxsplines as js
from jaxsplines._backend import compiled_code
used = lambda: compiled_code._MAPPINGS.read_bytes().count(b"\\n")
line = js.Spline([0, 0, 1, 1], [0, 2], degree=1)
line(0.5)
compiled_code._SECONDS_BETWEEN_CHECKS = 1e-6
ceiling = used() + 100
compiled_code._RESERVE = int(compiled_code._LIMIT.read_text()) - ceiling
print(all(line(np.ones(m)).sum() == 2 * m and used() < ceiling + 150 for m in range(2, 20)))
"""
    assert run_python("-c", script).strip() == "True"
