"""Give each measurement a fresh process, so that its first call and its memory are its own.

On a GPU, compiling takes far longer than timing. There several processes compile side by side,
each on two cores of its own, and then take turns on the card while the others are idle.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier, Lock
from typing import Any

from benchmarks.measure import Measurement, measure, prepare

Request = tuple[str, int, bool]
"""The arguments of `prepare`."""

_SPAWN = multiprocessing.get_context("spawn")
_MOST_PROCESSES = 8


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, _SPAWN) as process:
        return process.submit(function, *arguments).result()


def measurements(requests: list[Request], on_cpu: bool) -> Iterator[Measurement]:
    """Measure each request, and yield the results in order."""
    if on_cpu:
        yield from (in_fresh_process(measure, *request) for request in requests)
        return
    cores = sorted(os.sched_getaffinity(0))
    size = min(max(len(cores) // 2, 1), _MOST_PROCESSES)
    for start in range(0, len(requests), size):
        wave = requests[start : start + size]
        with _SPAWN.Manager() as manager, ProcessPoolExecutor(len(wave), _SPAWN) as pool:
            ready, card = manager.Barrier(len(wave)), manager.Lock()
            futures = [
                pool.submit(_take_turn, request, cores[2 * k : 2 * k + 2], ready, card)
                for k, request in enumerate(wave)
            ]
        yield from (future.result() for future in futures)


def _take_turn(request: Request, cores: list[int], ready: Barrier, card: Lock) -> Measurement:
    os.sched_setaffinity(0, cores)
    try:
        time = prepare(*request)
    finally:
        ready.wait()
    with card:
        return time()
