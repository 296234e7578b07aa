"""A fit's statistics as text."""

from typing import TYPE_CHECKING

import numpy as np

from jaxsplines._fitting.report import describe

if TYPE_CHECKING:
    from jaxsplines._fitting.result import Fit

_STATISTICS = (
    "n_points",
    "n_knots",
    "edf",
    "lam",
    "rss",
    "sigma",
    "r_squared",
    "aic",
    "bic",
    "gcv",
)


def summarise(fit: "Fit") -> str:
    """One value a statistic for a single series; for a batch, their spread over the fitted ones."""
    status, fitted = np.asarray(fit.status), ~np.asarray(fit._failed)
    name = f"{type(fit._basis).__name__} of degree {fit._basis.degree}"
    lines = [name]
    if status.ndim:
        lines = [
            f"{status.size} series in a {name}: {fitted.sum()} fitted, "
            f"{np.count_nonzero(status)} flagged",
            f"{'':<10}{'min':>12}{'median':>12}{'max':>12}",
        ]
    for statistic in _STATISTICS:
        values = np.asarray(getattr(fit, statistic), np.float64)[fitted]
        values = values[~np.isnan(values)]
        if statistic == "lam" and not values.any():
            continue
        levels = [0, 0.5, 1] if status.ndim else [0.5]
        spread = np.quantile(values if values.size else np.nan, levels, method="nearest")
        lines.append(f"{statistic:<10}" + "".join(f"{value:>12.5g}" for value in spread))
    if status.any():
        lines += ["Flags:", describe(status)]
    return "\n".join(lines)
