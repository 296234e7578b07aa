"""What a transformation, or ten times the work, costs against the plain call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree
from benchmarks.jobs.least_squares import noisy_sines

KNOTS = np.linspace(0, 1, 18)[1:-1]


def _in_basis(fitter: Callable[..., js.Fit]) -> Callable[..., js.Fit]:
    return lambda x, y, knots: fitter(x, y, js.BSplineBasis(knots, domain=(0, 1)))


FITTERS = {
    "`fit`": _in_basis(js.fit),
    "`smooth`": lambda x, y, knots: js.smooth(x, y),
    "`smooth` in a basis": _in_basis(js.smooth),
    "`fit_free_knots`, 4 knots": lambda x, y, knots: _in_basis(js.fit_free_knots)(
        x, y, knots[3::4]
    ),
}


def _on_device(series: int, shared: bool) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.asarray, (*noisy_sines(series, 256, shared), KNOTS)))


def gradient(fitter: str, argument: int, shared: bool = False, series: int = 4096) -> Case:
    arrays = _on_device(series, shared)

    def loss(*arrays: jax.Array) -> jax.Array:
        return (FITTERS[fitter](*arrays)(np.array([0.3, 0.6])) ** 2).mean()

    def agree(ours: Any, theirs: Any) -> None:
        np.testing.assert_allclose(ours[0], theirs, rtol=1e-4)

    plain = Peer("the value alone", lambda: functools.partial(jax.jit(loss), *arrays), agree)
    return Case(functools.partial(jax.jit(jax.value_and_grad(loss, argument)), *arrays), [plain])


def mapped() -> Case:
    def coefficients(*arrays: jax.Array) -> jax.Array:
        return FITTERS["`fit`"](*arrays).coefficients

    arrays = _on_device(4096, shared=False)
    batched = functools.partial(jax.jit(coefficients), *arrays)
    ours = functools.partial(jax.jit(jax.vmap(coefficients, (0, 0, None))), *arrays)
    return Case(ours, [Peer("the batched call", lambda: batched, assert_agree)])


def tenfold(small: tuple[int, int, int], large: tuple[int, int, int]) -> Case:
    def call(series: int, points: int, knots: int) -> Callable[[], js.Fit]:
        basis = js.BSplineBasis(knots, domain=(0, 1), placement="uniform")
        return functools.partial(js.fit, *noisy_sines(series, points, False), basis)

    def agree(*fits: js.Fit) -> None:
        np.testing.assert_allclose(*(fit(0.5).mean() for fit in fits), atol=0.02)

    return Case(call(*large), [Peer("ten times the small fit", lambda: call(*small), agree, 0.1)])


JOBS = [
    Job("`vmap` of a single fit, own x", mapped),
    *(
        Job(
            f"Value and gradient of `fit` in {name}, {'shared grid' if shared else 'own x'}",
            functools.partial(gradient, "`fit`", argument, shared),
        )
        for shared in (False, True)
        for argument, name in enumerate(("x", "y", "the knots"))
    ),
    *(
        Job(f"The same for {name} in y, own x", functools.partial(gradient, name, 1, False, 1024))
        for name in list(FITTERS)[1:]
    ),
    Job("3000 to 30,000 series", lambda: tenfold((3000, 300, 12), (30_000, 300, 12))),
    Job("3000 to 30,000 points", lambda: tenfold((300, 3000, 12), (300, 30_000, 12))),
    Job("100 to 1000 knots", lambda: tenfold((300, 5000, 100), (300, 5000, 1000))),
]
