"""Time R code on NumPy arrays."""

import functools
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.job import Peer

# The result holds the seconds, then the rows.
_SCRIPT = """
{setup}
one <- function(i) {{ {body} }}
invisible(one(1))
seconds <- system.time(rows <- lapply(seq_len({count}), one))[["elapsed"]]
writeBin(as.double(c(seconds, unlist(rows))), "result")
"""


def r_peer(
    name: str,
    body: str,
    arrays: dict[str, np.ndarray],
    agree: Callable[[Any, np.ndarray], None],
    *,
    count: int = 1,
    share: float = 1.0,
    packages: Sequence[str] = (),
) -> Peer:
    """A peer that evaluates the R code `body` for `i` from 1 to `count`.

    `arrays` become variables of R. `agree` gets a row for each `i`: the numbers that `body`
    gave. Starting R, loading `packages` and one call to warm up are not timed.
    """

    def prepare() -> Callable[[], tuple[np.ndarray, float]]:
        for package in packages:
            command = ["Rscript", "-e", f"library({package})"]
            if subprocess.run(command, capture_output=True).returncode:
                raise ImportError(f"R has no package {package}")
        subprocess.run(["Rscript", "--version"], capture_output=True, check=True)
        return functools.partial(_run, body, arrays, count, packages)

    return Peer(name, prepare, agree, share, times_itself=True)


def _run(
    body: str, arrays: dict[str, np.ndarray], count: int, packages: Sequence[str]
) -> tuple[np.ndarray, float]:
    setup = [f"suppressMessages(library({package}))" for package in packages]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for variable, array in arrays.items():
            np.asarray(array, np.float64).T.tofile(folder / f"{variable}.bin")
            values = f'readBin("{variable}.bin", "double", {array.size})'
            if array.ndim > 1:
                values = f"array({values}, c{array.shape})"
            setup.append(f"{variable} <- {values}")
        script = _SCRIPT.format(setup="\n".join(setup), body=body, count=count)
        (folder / "script.R").write_text(script)
        subprocess.run(["Rscript", "script.R"], cwd=folder, check=True)
        result = np.fromfile(folder / "result")
    return result[1:].reshape(count, -1), result[0]
