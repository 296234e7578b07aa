"""A batch of fits as tables with one row a series, or one row a point of a curve."""

import math
from typing import TypeAlias

import numpy as np

from jaxsplines._additive.result import AdditiveFit
from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array, whole_number
from jaxsplines._data.columns import Column, Columns
from jaxsplines._data.status import Status
from jaxsplines._data.times import is_zoned
from jaxsplines._io import columns
from jaxsplines._io.grids import grid_over
from jaxsplines._io.long_form import PaddedSeries
from jaxsplines._results.fit import Fit
from jaxsplines._results.intervals import BandKind

Labels: TypeAlias = PaddedSeries | Column
"""What names the series of a batch."""

_STATISTICS = (
    *("n_points", "n_knots", "edf", "lam", "rss", "deviance", "sigma", "r_squared"),
    *("aic", "bic", "gcv"),
)


@own_settings
def statistics_table(fit: Fit | AdditiveFit, series: Labels = None) -> Columns:
    """A table with one row a series: its id, its flags by name, and its scalar statistics.

    Args:
        fit: A fit, or a batch of them.
        series: What `from_long` returned, which gives the ids and the kind of table; or a
            label for each series, such as a wide table's index. By default series are
            numbered. Unless `series` comes from Polars or Arrow, the table is pandas'.

    Example:
        >>> import jaxsplines as js
        >>> y = [[0, 1, 2, 1, 0], [4, 3, float("nan"), 1, 0]]
        >>> lines = js.fit([0, 1, 2, 3, 4], y, js.BSplineBasis([2], degree=1))
        >>> statistics_table(lines, ["hat", "ramp"])[["series", "status", "n_points"]]
          series status  n_points
        0    hat     OK         5
        1   ramp     OK         4
    """
    labels = _labels(fit, series)
    flags, which = np.unique(np.ravel(fit.status), return_inverse=True)
    values = {
        "ok": np.ravel(fit.ok),
        "status": np.array([Status(int(flag)).name for flag in flags])[which],
    }
    # An additive model has these for each term.
    per_term = ("n_knots", "lam") if isinstance(fit, AdditiveFit) else ()
    values |= {name: np.ravel(getattr(fit, name)) for name in _STATISTICS if name not in per_term}
    return _beside(labels, values).to_native()


@own_settings
def curve_table(
    fit: Fit,
    series: Labels = None,
    *,
    x: int | ArrayInput = 50,
    level: float | None = 0.95,
    kind: BandKind = "confidence",
) -> Columns:
    """A table with one row a point of each curve: id, x, `fitted`, `lower` and `upper`.

    Args:
        fit: A fit, or a batch of them.
        series: As in `statistics_table`. From `from_long`, it also gives x's name and zone.
        x: A count of points to spread over each series' own domain, or their positions,
            `(m,)` or `(..., m)`.
        level: The coverage of the band, or None for no band.
        kind: As in `Fit.interval`.
    """
    if isinstance(fit, AdditiveFit):
        raise TypeError("An additive model has no one curve. Call it, or its .terms, with values.")
    labels, points = _labels(fit, series), as_array(x, "x", dates=True)
    if points.ndim == 0 and points.dtype.kind == "M":
        points = points[None]
    elif points.ndim == 0:
        points = grid_over(fit.basis.domain, whole_number(points[()], "The count of points x", 1))
    values = {"fitted": np.asarray(fit(points))}
    shape = (*fit.batch_shape, points.shape[-1])
    if values["fitted"].shape != shape:
        raise ValueError(f"x has shape {points.shape}, which does not broadcast to {shape}.")
    if level is not None:
        values["lower"], values["upper"] = map(np.asarray, fit.interval(points, level, kind))

    like = series.source.x_like if isinstance(series, PaddedSeries) else None
    if like is None and is_zoned(x) and points.ndim == 1 and not isinstance(x, np.ndarray):
        like = _as_keys(x)[:, 0].alias("x")
    positions = _positions(np.broadcast_to(points, shape).ravel(), like, labels.implementation)
    repeated = labels[np.arange(len(labels)).repeat(shape[-1])]
    flat = {name: array.ravel() for name, array in values.items()}
    return _beside(_joined(repeated, positions.to_frame()), flat).to_native()


def _labels(fit: Fit | AdditiveFit, series: Labels) -> columns.Frame:
    """A table that names each series of the flattened batch."""
    if not isinstance(fit, Fit | AdditiveFit):
        raise TypeError(f"Expected a Fit, got {type(fit).__name__}.")
    nw, batch = columns.narwhals(), fit.batch_shape
    if series is None:
        names = ["series"] if len(batch) < 2 else [f"series_{i}" for i in range(len(batch))]
        numbers = np.unravel_index(np.arange(math.prod(batch)), batch or (1,))
        return nw.from_dict(dict(zip(names, numbers, strict=True)), backend="pandas")

    keys = series.id_table if isinstance(series, PaddedSeries) else _as_keys(series)
    variables = series.source.y_name if isinstance(series, PaddedSeries) else None
    # One column picked from the fit of several, as `fit[0]`, needs no name.
    if (batch or (1,)) == (len(keys),):
        return keys
    if not isinstance(variables, list) or batch != (len(variables), len(keys)):
        raise ValueError(f"The fit's batch has shape {batch}, but there are {len(keys)} ids.")
    names = np.repeat(np.array(variables), len(keys)).tolist()
    return _beside(keys[np.tile(np.arange(len(keys)), len(variables))], {"variable": names})


def _as_keys(series: Column) -> columns.Frame:
    nw = columns.narwhals()
    if nw.dependencies.is_pandas_index(series) and series.nlevels > 1:
        series = series.to_frame(index=False)
    keys = nw.from_native(series, allow_series=True, pass_through=True)
    if isinstance(keys, nw.DataFrame):
        return keys
    if isinstance(keys, nw.Series):
        return keys.alias(keys.name or "series").to_frame()
    return nw.from_dict({getattr(series, "name", None) or "series": list(series)}, backend="pandas")


def _positions(points: np.ndarray, like: Column, backend: object) -> columns.Column:
    """x as a column, with the name and the time zone of the column `like`, or as its duration."""
    nw = columns.narwhals()
    if points.dtype.kind == "M":
        points = points.astype(np.promote_types(points.dtype, "datetime64[ms]"))
    elif like is not None and like.dtype == nw.Duration:
        points = np.round(points * 1e6).astype("timedelta64[us]")
    positions = nw.new_series(
        "x" if like is None else like.name, np.asarray(points), backend=backend
    )
    return columns.in_zone_of(positions, like) if is_zoned(points) else positions


def _beside(table: columns.Frame, values: dict[str, AnyArray]) -> columns.Frame:
    return _joined(table, columns.narwhals().from_dict(values, backend=table.implementation))


def _joined(left: columns.Frame, right: columns.Frame) -> columns.Frame:
    nw = columns.narwhals()
    if taken := [name for name in left.columns if name in right.columns]:
        raise ValueError(f"The result has a column {taken[0]!r} of its own, so rename yours.")
    return nw.concat([nw.maybe_reset_index(left), right], how="horizontal")
