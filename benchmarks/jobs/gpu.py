"""The jobs for a GPU: eager calls on arrays that are already on the device, unless stated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxsplines as js
from benchmarks.gpu_baselines import copy_baseline, cpu_baseline, fit_baselines
from benchmarks.job import Case, Job
from benchmarks.jobs import evaluation, least_squares

SERIES, POINTS, KNOTS = 100_000, 256, 16


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _noisy_sines(series: int, points: int, shared: bool = False) -> tuple[Array, Array]:
    first, second = jax.random.split(jax.random.key(0))
    shape = (points,) if shared else (series, points)
    x = (jnp.broadcast_to(jnp.arange(points), shape) + 0.1) / points
    x += jax.random.uniform(first, shape, maxval=0.8 / points)
    return x, jnp.sin(6 * x) + 0.3 * jax.random.normal(second, (series, points))


def _checked(call: Callable[..., Any], x: Array, y: Array, tolerance: float = 1e-3) -> Case:
    """`call(x, y)`, beside the same call on the CPU."""
    return Case(functools.partial(call, x, y), [cpu_baseline(call, x, y, tolerance)])


def own_x(series: int = SERIES, jit: bool = False) -> Case:
    x, y = _noisy_sines(series, POINTS)
    basis, knot_vector = least_squares.uniform(KNOTS)
    fit = functools.partial(js.fit, basis=basis)
    call = jax.jit(lambda x, y: fit(x, y).spline) if jit else fit
    peers = [*fit_baselines(x, y, knot_vector, series // 5), copy_baseline(x, y)]
    return Case(functools.partial(call, x, y), peers[:1] if jit else peers)


def uniform_knots(series: int, points: int, knots: int) -> Case:
    basis = least_squares.uniform(knots)[0]
    return _checked(functools.partial(js.fit, basis=basis), *_noisy_sines(series, points))


def shuffled(series: int = SERIES) -> Case:
    order = np.random.default_rng(0).permutation(POINTS)
    x, y = (array[:, order] for array in _noisy_sines(series, POINTS))
    return _checked(functools.partial(js.fit, basis=js.BSplineBasis(KNOTS)), x, y)


def shared_grid(missing: float, series: int = SERIES) -> Case:
    x, y = _noisy_sines(series, POINTS, True)
    y = jnp.where(jax.random.uniform(jax.random.key(1), y.shape) < missing, jnp.nan, y)
    return _checked(functools.partial(js.fit, basis=least_squares.uniform(KNOTS)[0]), x, y)


def gradient(series: int = SERIES) -> Case:
    def slopes(x: Array, y: Array) -> Array:
        def rss(knots: Array) -> Array:
            return js.fit(x, y, js.BSplineBasis(knots, domain=(0, 1))).rss.sum()

        return jax.grad(rss)(jnp.tile(jnp.linspace(0, 1, KNOTS + 2)[1:-1], (len(y), 1)))

    return _checked(jax.jit(slopes), *_noisy_sines(series, POINTS), tolerance=1e-2)


def evaluate_batch(series: int = SERIES) -> Case:
    x, y = _noisy_sines(series, POINTS)
    spline = js.Spline(least_squares.uniform(KNOTS)[1], y[:, : KNOTS + 4])
    return Case(functools.partial(spline, x), [copy_baseline(x)])


def evaluate_one(points: int = 10**8) -> Case:
    spline = evaluation.spline_and_points(KNOTS, 1)[0]
    x = jax.random.uniform(jax.random.key(0), (points,))
    return Case(functools.partial(spline, x), [copy_baseline(x)])


def interpolate(series: int = SERIES) -> Case:
    return _checked(js.interpolate, *_noisy_sines(series, POINTS))


def p_splines(series: int = SERIES) -> Case:
    basis = least_squares.uniform(KNOTS)[0]
    smooth = functools.partial(js.smooth, basis=basis, penalty="difference")
    return _checked(smooth, *_noisy_sines(series, POINTS))


def exact_smoother(shared: bool, series: int = SERIES) -> Case:
    return _checked(js.smooth, *_noisy_sines(series, POINTS, shared))


def free_knots(series: int = SERIES // 10) -> Case:
    x, y = _noisy_sines(series, POINTS, True)
    fit = functools.partial(js.fit_free_knots, basis=js.BSplineBasis(4, 1))
    peer = cpu_baseline(fit, x, y, 3e-2, most=256, answer=lambda fit: fit.rss)
    return Case(functools.partial(fit, x, y), [peer])


JOBS = [
    Job("`fit`, own x", own_x),
    Job("`fit`, own x, under `jit`", functools.partial(own_x, jit=True)),
    Job("`fit`, shuffled x and quantile knots", shuffled),
    Job("`fit`, shared grid, 10% missing", functools.partial(shared_grid, 0.1)),
    Job("`fit`, shared grid, complete", functools.partial(shared_grid, 0.0)),
    Job("`fit`, 10,000 x 2560, 200 knots", functools.partial(uniform_knots, 10_000, 2560, 200)),
    Job("`fit`, one series of 10^6 points", functools.partial(uniform_knots, 1, 10**6, KNOTS)),
    Job("`fit`, 4096 series from NumPy", least_squares.own_x),
    Job("Gradient of the RSS in each series' knots", gradient),
    Job("Evaluate the batch at its own x", evaluate_batch),
    Job("Evaluate one spline at 10^8 points", evaluate_one),
    Job("`interpolate`, own x", interpolate),
    Job("P-splines by REML, own x", p_splines),
    Job("Exact smoother by REML, own x", functools.partial(exact_smoother, False)),
    Job("Exact smoother by REML, shared grid", functools.partial(exact_smoother, True)),
    Job("4 free knots of degree 1, 10,000 series", free_knots),
]
