"""How a benchmark is described."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Peer:
    """Another program's fastest fair way of doing a job."""

    name: str
    prepare: Callable[[], Callable[[], Any]]
    """Imports and converts, untimed, and returns the call to time. An `ImportError` or
    `FileNotFoundError` from it means that the peer is absent."""
    agree: Callable[[Any, Any], None]
    """Takes our result and the peer's, and raises unless they are the same answer."""
    share: float = 1.0
    """The fraction of the batch that the peer does. Its time is scaled up to the whole."""
    times_itself: bool = False
    """Whether the call returns `(result, seconds)`, to leave out starting a process."""


@dataclass(frozen=True)
class Case:
    """A job with its data made."""

    ours: Callable[[], Any]
    peers: list[Peer]


@dataclass(frozen=True)
class Job:
    """One row of a table."""

    name: str
    make: Callable[[], Case]


def assert_agree(ours: Any, theirs: Any) -> None:
    """Equal to the accuracy of our dtype, on the leading rows that the peer did."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    tolerance = 1e-4 if ours.dtype == np.float32 else 1e-8
    np.testing.assert_allclose(ours[: len(theirs)], theirs, rtol=0, atol=tolerance * theirs.std())
