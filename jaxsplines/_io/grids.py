"""The points at which tables and plots show a curve."""

import numpy as np


def grid_over(domain: np.ndarray, count: int) -> np.ndarray:
    """Space `(..., count)` numbers or dates evenly from end to end of `(..., 2)` domains."""
    lower, upper = domain[..., :1], domain[..., 1:]
    with np.errstate(invalid="ignore"):
        grid = lower + (upper - lower) * np.linspace(0, 1, count)
    if count > 1:
        grid[..., -1:] = upper
    return grid
