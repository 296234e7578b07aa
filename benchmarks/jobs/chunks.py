"""`map_chunks`, against the same fits of a batch that is in memory all at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxsplines as js
from benchmarks.job import Case, Job, Peer, assert_agree

POINTS = 256
BASIS = js.BSplineBasis(16, domain=(0, 1), placement="uniform")


def _coefficients(x: np.ndarray, y: np.ndarray) -> Any:
    return js.fit(x, y, BASIS).coefficients


def _compact_fit(x: np.ndarray, y: np.ndarray) -> js.Fit:
    return js.fit(x, y, BASIS).compact()


def in_chunks(function: Callable[..., Any], series: int, in_memory: int) -> Case:
    rng, dtype = np.random.default_rng(0), jax.dtypes.canonicalize_dtype(float)
    # In place, so that making the data leaves no peak of memory to hide under.
    x, y = (rng.random((series, POINTS), dtype) for _ in range(2))
    x += np.arange(POINTS, dtype=dtype)[None]
    x /= POINTS

    def agree(ours: Any, theirs: Any) -> None:
        assert_agree(*(getattr(result, "coefficients", result) for result in (ours, theirs)))

    whole = functools.partial(function, x[:in_memory], y[:in_memory])
    return Case(
        lambda: js.map_chunks(function, x, y, progress=False),
        [Peer("one call, in memory", lambda: whole, agree, in_memory / series)],
    )


JOBS = [
    Job(
        "1,000,000 series of 256 points, own x: coefficients",
        functools.partial(in_chunks, _coefficients, 10**6, 10**5),
    ),
    Job(
        "100,000 series of 256 points, own x: compact fits",
        functools.partial(in_chunks, _compact_fit, 10**5, 5 * 10**4),
    ),
]
