"""A fit's statistics as text."""

import numpy as np

from jaxsplines._data.report import describe
from jaxsplines._results.base_fit import BaseFit

_STATISTICS = ("rss", "sigma", "r_squared", "aic", "bic", "gcv")
_WITH_KNOWN_SCALE = ("deviance", "dispersion", "aic", "bic", "gcv")


def statistics_lines(fit: BaseFit, name: str, sizes: tuple[str, ...]) -> list[str]:
    """A heading that calls the model `name`, then its `sizes` and its family's statistics.

    A single series has one value of each. A batch has their spread over the fitted series.
    """
    status, fitted = np.asarray(fit.status), ~np.asarray(fit.estimate.failed)
    family = fit.estimate.family
    name += "" if family.is_quadratic else f", {family.name} family"
    lines = [name]
    if status.ndim:
        lines = [
            f"{status.size} series in a {name}: {fitted.sum()} fitted, "
            f"{np.count_nonzero(status)} flagged",
            f"{'':<10}{'min':>12}{'median':>12}{'max':>12}",
        ]
    for statistic in (
        "n_points",
        *sizes,
        *(_WITH_KNOWN_SCALE if family.known_scale else _STATISTICS),
    ):
        values = np.asarray(getattr(fit, statistic), np.float64)[fitted]
        if statistic == "lam" and not values.any():
            continue
        spread = quantiles(values, [0, 0.5, 1] if status.ndim else [0.5])
        lines.append(f"{statistic:<10}" + "".join(f"{value:>12.5g}" for value in spread))
    return lines


def flag_lines(fit: BaseFit) -> list[str]:
    """The flags that occur, with their causes."""
    status = np.asarray(fit.status)
    return ["Flags:", describe(status)] if status.any() else []


def quantiles(values: np.ndarray, levels: list[float]) -> np.ndarray:
    """Return quantiles that ignore NaN, or NaN if nothing is left."""
    values = values[~np.isnan(values)]
    return np.quantile(values if values.size else np.nan, levels, method="nearest")
