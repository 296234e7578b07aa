"""Sizes and methods that differ between a CPU and an accelerator.

A CPU wants small pieces that stay in its cache, and loops over them cheaply. An accelerator pays
for every step of a loop. `map_series` and `for_each_device` trace a function anew for each, so
that a choice between them is plain Python. No choice changes a result beyond rounding.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import lax

T = TypeVar("T")

# JAX keys its caches on this, so that a function is never given the other device's trace.
_ON_CPU = jax.make_user_context(default_value=None)


def on_cpu() -> bool:
    """Whether this trace is for a CPU. Until that is known, the default device decides."""
    return jax.default_backend() == "cpu" if _ON_CPU.value is None else _ON_CPU.value


class Tuned(NamedTuple):
    """A size for each kind of device. Calling it inside a kernel gives the one that applies."""

    cpu: int
    accelerator: int

    def __call__(self) -> int:
        return self.cpu if on_cpu() else self.accelerator


def size_to_tune_for(size: int) -> int:
    """A size, or a large one in place of the symbolic size of an exported program."""
    return 2**20 if jax.export.is_symbolic_dim(size) else size


def tracing_for(*, cpu: bool) -> contextlib.AbstractContextManager[None]:
    """Say which kind of device the kernels traced within will run on."""
    return _ON_CPU(cpu)


def for_each_device(function: Callable[[], T]) -> T:
    """Trace a function for both kinds of device. Only the one that applies is compiled."""
    if _ON_CPU.value is not None:
        return function()

    def traced(cpu: bool) -> T:
        with tracing_for(cpu=cpu):
            return function()

    return lax.platform_dependent(cpu=lambda: traced(True), default=lambda: traced(False))
