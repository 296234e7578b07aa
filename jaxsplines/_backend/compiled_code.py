"""Keep a long run of compilations from crashing the process.

XLA's CPU backend maps each of a program's kernels into memory separately, and JAX keeps
every program. Linux allows a process 65,530 mappings by default, which about 150 fits of
different shapes use up; the next compilation then ends in a segmentation fault.
"""

import functools
import time
from pathlib import Path

import jax

_MAPPINGS = Path("/proc/self/maps")
_LIMIT = Path("/proc/sys/vm/max_map_count")
# Enough for the largest program that one call compiles.
_RESERVE = 15_000
# Counting takes up to 50 ms, and no compiler fills the reserve this quickly.
_SECONDS_BETWEEN_CHECKS = 2.0


def make_room_to_compile() -> None:
    """Drop JAX's cached programs if memory mappings are about to run out. Call it when tracing."""
    _check(time.monotonic() // _SECONDS_BETWEEN_CHECKS)


@functools.lru_cache(maxsize=1)
def _check(period: float) -> None:
    """Count the mappings. The cache makes this happen once for each `period` of the clock."""
    if _LIMIT.exists() and _MAPPINGS.read_bytes().count(b"\n") > int(_LIMIT.read_text()) - _RESERVE:
        jax.clear_caches()
