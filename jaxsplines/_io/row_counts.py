"""scikit-learn's `sample_weight`, which counts rows, for fitters whose weights are precisions.

Both give one sum of squares. They differ in the quantiles of x, and in how many points a search
believes that it has.
"""

import numpy as np

from jaxsplines._data.pytrees import replace
from jaxsplines._splines.basis import Basis

MOST_ADDED_ROWS = 2_000_000


def are_counts(weights: np.ndarray) -> bool:
    """Whether the weights are whole numbers that some rows could be repeated by."""
    return bool((weights >= 0).all() and (weights % 1 == 0).all() and weights.any())


def placed_by_counts(basis: Basis, x: np.ndarray, weights: np.ndarray) -> Basis:
    """Put any quantile knots where repeating the `(n,)` rows by their weights would put them."""
    if basis.knot_offsets is not None or basis.placement != "quantile":
        return basis
    placed = basis.place(x, weights=weights)
    offsets, (lower, upper) = placed.measure(x, np.float64), np.asarray(placed.domain_offsets)
    rows = np.flatnonzero((weights > 0) & (offsets >= lower) & (offsets <= upper))
    if not rows.size:
        return basis
    rows = rows[np.argsort(offsets[rows])]
    knots = _quantiles(offsets[rows], weights[rows], basis.n_knots)
    if (np.diff(np.r_[lower, knots, upper]) > 0).all():
        return replace(placed, knot_offsets=knots)
    # As for any tied x, the knots are then those of its distinct values.
    once = np.zeros_like(weights)
    once[rows[np.unique(offsets[rows], return_index=True)[1]]] = 1
    return basis.place(x, weights=once)


def _quantiles(ordered: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced quantiles of type 7. Weights below 1 are scaled until the least counts once."""
    counts = weights / min(weights.min(), 1)
    ends = np.cumsum(counts)
    ranks = np.stack([ends - counts, ends - 1], axis=1).ravel()
    wanted = ranks[-1] * np.arange(1, count + 1) / (count + 1)
    return np.interp(wanted, ranks, np.repeat(ordered, 2))
