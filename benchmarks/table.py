"""Format measurements as Markdown, and put them in the docs."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.measure import Measurement

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADER = (
    "| Job | float64 | float32 | Peer | Peer's time | Ratio, float64 | Ratio, float32 "
    "| First call | Peak memory |\n|---|--:|--:|---|--:|--:|--:|--:|--:|"
)


def rows(name: str, wide: Measurement, narrow: Measurement) -> str:
    """One line for each peer. Each ratio is against the peer's time in the same process."""
    ours = [name, _duration(wide.warm), _duration(narrow.warm)]
    costs = [f"{wide.first_call:.1f} s", f"{wide.memory / 1e6:.0f} MB"]
    peers = [
        [peer, _duration(time), _ratio(time, wide), _ratio(narrow.peers[peer], narrow)]
        for peer, time in wide.peers.items()
    ] or [[""] * 4]
    lines = [ours + peers[0] + costs] + [[""] * 3 + peer + [""] * 2 for peer in peers[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def caption(device: str) -> str:
    """What the figures were measured on."""
    hardware = f"{os.cpu_count()} {platform.machine()} cores" if device == "cpu" else device
    return f"Measured on {hardware}, Python {platform.python_version()}, JAX {version('jax')}."


def write(section: str, table: str) -> None:
    """Replace a table on the benchmark page; a new one goes at the end."""
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    page = PAGE.read_text(encoding="utf-8")
    if start not in page:
        page += f"\n## {section[0].upper()}{section[1:].replace('_', ' ')}\n\n{start}{end}\n"
    block = re.compile(f"{re.escape(start)}.*{re.escape(end)}", re.DOTALL)
    PAGE.write_text(block.sub(lambda _: f"{start}\n{table}\n{end}", page), encoding="utf-8")


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _ratio(peer_seconds: float, ours: Measurement) -> str:
    ratio = peer_seconds / ours.warm
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2g}x"
