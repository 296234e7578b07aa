"""What a GPU's figures are held against: the obvious dense code, its bandwidth and a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.job import Peer


def dense_design(knot_vector: Any, degree: int, x: Any, where: Callable[..., Any]) -> Any:
    """The textbook Cox-de Boor recursion over all B-splines, for JAX or PyTorch arrays."""
    x, t = x[..., None], knot_vector[(None,) * x.ndim]
    values = where((t[..., :-1] <= x) & (x < t[..., 1:]), x * 0 + 1, x * 0)
    for k in range(1, degree + 1):
        widths = t[..., k:] - t[..., :-k]
        share = (x - t[..., :-k]) / where(widths > 0, widths, widths + 1)
        values = share[..., :-1] * values[..., :-1] + (1 - share[..., 1:]) * values[..., 1:]
    return values


def fit_baselines(x: Array, y: Array, knot_vector: np.ndarray, series: int) -> list[Peer]:
    """Cubic fits through dense design matrices, on as many leading `series` as fit in memory."""
    share = series / len(y)

    def with_jax() -> Callable[[], Array]:
        def one(x: Array, y: Array) -> Array:
            design = dense_design(jnp.asarray(knot_vector), 3, x, jnp.where)
            product = functools.partial(jnp.matmul, precision="highest")
            return jnp.linalg.solve(product(design.T, design), product(y, design))

        return functools.partial(jax.jit(jax.vmap(one)), x[:series], y[:series])

    def with_torch() -> Callable[[], Any]:
        import torch

        on_gpu = jax.default_backend() != "cpu"
        if on_gpu and not torch.cuda.is_available():
            raise ImportError("this build of PyTorch has no CUDA")
        arrays = (x[:series], y[:series], jnp.asarray(knot_vector))
        points, values, t = (
            torch.tensor(np.array(a), device="cuda" if on_gpu else "cpu") for a in arrays
        )

        def run() -> Any:
            design = dense_design(t, 3, points, torch.where)
            coefficients = torch.linalg.lstsq(design, values[..., None]).solution[..., 0]
            if on_gpu:
                torch.cuda.synchronize()
            return coefficients

        return run

    def agree(ours: Any, theirs: Any) -> None:
        # The baselines solve in the working precision, so they get the slack.
        theirs = np.asarray(theirs.cpu() if hasattr(theirs, "cpu") else theirs)
        np.testing.assert_allclose(ours.coefficients[:series], theirs, atol=1e-2)

    return [
        Peer("dense `vmap`", with_jax, agree, share),
        Peer("`torch.linalg.lstsq`", with_torch, agree, share),
    ]


def copy_baseline(*arrays: Array) -> Peer:
    """One read and one write of `arrays`. The ratio to it is a share of the copy bandwidth."""
    copy = jax.jit(lambda *arrays: [array + 1 for array in arrays])

    def agree(_: Any, copies: list[Array]) -> None:
        np.testing.assert_array_equal(copies[0].ravel()[:8], arrays[0].ravel()[:8] + 1)

    gigabytes = 2 * sum(array.nbytes for array in arrays) / 1e9
    return Peer(
        f"device copy, {gigabytes:.2g} GB moved", lambda: functools.partial(copy, *arrays), agree
    )


def cpu_baseline(
    call: Callable[[Array, Array], Any],
    x: Array,
    y: Array,
    tolerance: float,
    most: int = 2048,
    answer: Callable[[Any], Array] = lambda result: getattr(result, "coefficients", result),
) -> Peer:
    """Our own `call(x, y)` on the CPU, for the `most` leading series."""
    cpu, count = jax.devices("cpu")[0], min(most, len(y))

    def prepare() -> Callable[[], Any]:
        arrays = jax.device_put((x[:count] if x.ndim > 1 else x, y[:count]), cpu)
        return jax.default_device(cpu)(functools.partial(call, *arrays))

    def agree(ours: Any, theirs: Any) -> None:
        ours, theirs = np.asarray(answer(ours)[:count]), np.asarray(answer(theirs))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)

    return Peer("ourselves, on two cores", prepare, agree, count / len(y))
