"""Sizes that differ between a CPU and an accelerator.

A CPU wants small pieces that stay in its cache, and loops over them cheaply. An accelerator pays
for every step of a loop. `map_series` traces a kernel anew for each, so a size is a plain integer.
"""

import contextlib
import contextvars
import enum
from collections.abc import Iterator
from typing import NamedTuple


class Target(enum.Enum):
    """Where a kernel will run."""

    ONE_CPU = enum.auto()
    CPUS = enum.auto()
    """The compiler may split its arrays over several devices."""
    ACCELERATOR = enum.auto()


_TARGET = contextvars.ContextVar("target", default=Target.CPUS)
current_target = _TARGET.get


class Tuned(NamedTuple):
    """Call it in a kernel for the size that suits the device."""

    cpu: int
    accelerator: int

    def __call__(self) -> int:
        return self.accelerator if current_target() is Target.ACCELERATOR else self.cpu


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    """Say where the kernels traced within will run."""
    token = _TARGET.set(target)
    try:
        yield
    finally:
        _TARGET.reset(token)
