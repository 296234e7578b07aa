"""Keep a long run of compilations from crashing the process.

XLA's CPU backend maps each of a program's kernels into memory separately, and JAX keeps
every program. Linux allows a process 65,530 mappings by default, which about 150 fits of
different shapes use up; the next compilation then ends in a segmentation fault.
"""

from pathlib import Path

import jax

_MAPPINGS = Path("/proc/self/maps")
_LIMIT = Path("/proc/sys/vm/max_map_count")
# Enough for the largest program that one call compiles.
_RESERVE = 15_000


def make_room_to_compile() -> None:
    """Call while tracing: drops JAX's cached programs if mappings are about to run out."""
    if _LIMIT.exists() and _MAPPINGS.read_bytes().count(b"\n") > int(_LIMIT.read_text()) - _RESERVE:
        jax.clear_caches()
