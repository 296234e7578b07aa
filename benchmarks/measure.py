"""Measure one job: its first call, its memory, and its warm time beside its peers'."""

import importlib
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from benchmarks.job import Job, Peer

# Contestants take turns, so that a change in the machine's load reaches them all. Within a turn
# a call is repeated, so that it does not always start from the caches that another has left.
_TURNS, _SECONDS_PER_TURN, _MOST_SECONDS = 4, 0.12, 1.5


@dataclass(frozen=True)
class Measurement:
    """Times are in seconds, for the whole job."""

    device: str
    first_call: float
    warm: float
    memory: float
    """Bytes: the growth of the process' peak on a CPU, the device's peak on a GPU."""
    peers: dict[str, float]


def jobs_of(group: str) -> list[Job]:
    """The jobs that a module of `benchmarks.jobs` lists."""
    return importlib.import_module(f"benchmarks.jobs.{group}").JOBS


def measure(group: str, index: int, x64: bool) -> Measurement:
    """Check that the answers agree, then time us and the peers in alternation."""
    return prepare(group, index, x64)()


def prepare(group: str, index: int, x64: bool) -> Callable[[], Measurement]:
    """Make the first calls and compare their answers. The result does the timing."""
    jax.config.update("jax_enable_x64", x64)
    device = jax.devices()[0]
    case = jobs_of(group)[index].make()
    before = _peak_resident_bytes()
    ours, first_call = _timed(case.ours)
    memory = (device.memory_stats() or {}).get("peak_bytes_in_use", _peak_resident_bytes() - before)

    contestants = {"": lambda: _timed(case.ours)}
    for peer in case.peers:
        try:
            contestants[peer.name] = _contestant(peer)
        except (ImportError, FileNotFoundError) as absent:
            print(f"  skipping {peer.name}: {absent}", file=sys.stderr)
        else:
            peer.agree(ours, contestants[peer.name]()[0])

    def finish() -> Measurement:
        medians = _median_times(contestants)
        return Measurement(device.device_kind, first_call, medians.pop(""), memory, medians)

    return finish


def _median_times(contestants: dict[str, Callable[[], tuple[Any, float]]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contestants}
    spent = dict.fromkeys(contestants, 0.0)
    for _ in range(_TURNS):
        for name, run in contestants.items():
            start = time.perf_counter()
            while spent[name] < _MOST_SECONDS and time.perf_counter() < start + _SECONDS_PER_TURN:
                times[name].append(run()[1])
            spent[name] += time.perf_counter() - start
    return {name: statistics.median(values) for name, values in times.items()}


def _contestant(peer: Peer) -> Callable[[], tuple[Any, float]]:
    call = peer.prepare()

    def run() -> tuple[Any, float]:
        result, seconds = call() if peer.times_itself else _timed(call)
        return result, seconds / peer.share

    return run


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def _peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
