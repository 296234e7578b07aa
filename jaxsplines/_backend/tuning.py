"""Sizes that differ between a CPU and an accelerator.

A CPU wants small pieces that stay in its cache, and loops over them cheaply. An accelerator pays
for every step of a loop. `map_series` traces a kernel anew for each, so a size is a plain integer.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

_ON_CPU = contextvars.ContextVar("on_cpu", default=True)


class Tuned(NamedTuple):
    """A size for each kind of device. Calling it inside a kernel gives the one that applies."""

    cpu: int
    accelerator: int

    def __call__(self) -> int:
        return self.cpu if _ON_CPU.get() else self.accelerator


@contextlib.contextmanager
def tracing_for(*, cpu: bool) -> Iterator[None]:
    """Say which kind of device the kernels traced within will run on."""
    token = _ON_CPU.set(cpu)
    try:
        yield
    finally:
        _ON_CPU.reset(token)
