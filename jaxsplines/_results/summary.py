"""A fit's statistics as text."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsplines._data.report import describe

if TYPE_CHECKING:
    from jaxsplines._results.fit import Fit

_STATISTICS = ("rss", "sigma", "r_squared", "aic", "bic", "gcv")
_WITH_KNOWN_SCALE = ("deviance", "dispersion", "aic", "bic", "gcv")


def summarise(fit: "Fit") -> str:
    """One value a statistic for a single series; for a batch, their spread over the fitted ones."""
    name = f"{type(fit._basis).__name__} of degree {fit._basis.degree}"
    return "\n".join(statistics_lines(fit, name, ("n_knots", "edf", "lam")) + flag_lines(fit))


def statistics_lines(fit: Any, name: str, sizes: tuple[str, ...]) -> list[str]:
    """A heading that calls the model `name`, then its `sizes` and its family's statistics."""
    status, fitted = np.asarray(fit.status), ~np.asarray(fit._failed)
    gaussian = fit.family == "gaussian"
    name += "" if gaussian else f", {fit.family} family"
    lines = [name]
    if status.ndim:
        lines = [
            f"{status.size} series in a {name}: {fitted.sum()} fitted, "
            f"{np.count_nonzero(status)} flagged",
            f"{'':<10}{'min':>12}{'median':>12}{'max':>12}",
        ]
    for statistic in ("n_points", *sizes, *(_STATISTICS if gaussian else _WITH_KNOWN_SCALE)):
        values = np.asarray(getattr(fit, statistic), np.float64)[fitted]
        if statistic == "lam" and not values.any():
            continue
        spread = quantiles(values, [0, 0.5, 1] if status.ndim else [0.5])
        lines.append(f"{statistic:<10}" + "".join(f"{value:>12.5g}" for value in spread))
    return lines


def flag_lines(fit: Any) -> list[str]:
    """The flags that occur, with their causes."""
    status = np.asarray(fit.status)
    return ["Flags:", describe(status)] if status.any() else []


def quantiles(values: np.ndarray, levels: list[float]) -> np.ndarray:
    """Of the values that are not NaN, if there are any."""
    values = values[~np.isnan(values)]
    return np.quantile(values if values.size else np.nan, levels, method="nearest")
