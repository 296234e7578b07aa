"""Matplotlib figures of fits, bases and searches.

Each function draws on the axes that it is given, or else on a new figure, and returns the axes.
"""

from jaxsplines._io.extras import require

require("matplotlib", extra="plot", purpose="jaxsplines.plot")

from jaxsplines._io.figures import (  # noqa: E402
    basis,
    curve,
    knot_paths,
    panels,
    scores,
    terms,
)

__all__ = ["basis", "curve", "knot_paths", "panels", "scores", "terms"]
