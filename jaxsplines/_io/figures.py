"""The functions of `jaxsplines.plot`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from jaxsplines._additive.result import AdditiveFit
from jaxsplines._data.arrays import AnyArray, ArrayInput, BatchIndex, as_array, whole_number
from jaxsplines._data.status import Status
from jaxsplines._io.grids import grid_over
from jaxsplines._io.long_form import PaddedSeries
from jaxsplines._io.tidy import Labels
from jaxsplines._results.fit import Fit
from jaxsplines._results.intervals import BandKind
from jaxsplines._select.select import Selection
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.spline import Spline

_GRID_POINTS = 400
# Curves are also drawn this far either side of each knot, as a share of the domain.
_BESIDE_KNOT = 1e-5
# A band stays in view up to this many times the height of the curve and the data, beyond them.
_BAND_REACH = 1.0
_PANEL_INCHES = (2.7, 2.1)
_FLAG: dict[str, Any] = {"color": "C3", "fontsize": "x-small", "ha": "right", "va": "top"}
_SCORES = {
    "cv": "Cross-validated mean squared error",
    "loocv": "Leave-one-out mean squared error",
}


class _Curves(NamedTuple):
    """What there is to draw, on the host and with the batch's axes. NaN is not drawn."""

    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None
    knots: np.ndarray | None
    data: tuple[np.ndarray, np.ndarray] | None


def curve(
    fit: Fit | Spline,
    ax: Axes | None = None,
    *,
    x: ArrayInput | None = None,
    level: float | None = 0.95,
    kind: BandKind = "confidence",
    data: bool = True,
    knots: bool = True,
    **line: Any,
) -> Axes:
    """One series: its data, its curve and band, and its knots as marks on the x axis.

    Args:
        fit: A single fit or spline. A compact fit has no data to show, and a spline no band.
        ax: Where to draw.
        x: The `(m,)` points at which to draw the curve; by default, across its domain.
        level: The coverage of the band, or None for no band.
        kind: As in `Fit.interval`.
        data: Whether to draw the data.
        knots: Whether to mark the knots.
        **line: Matplotlib's options for the curve, such as `color` and `label`.
    """
    _require(fit, Fit, Spline)
    fit = fit[0] if fit.batch_shape == (1,) else fit
    _require_single(fit, "fit", " Or draw several with plot.panels(fit).")
    curves, ax = _curves(fit, x, level, kind, data, knots), _axes(ax)
    _draw(ax, curves, (), line)
    return ax


def panels(
    fit: Fit | Spline,
    series: Labels = None,
    axes: np.ndarray | None = None,
    *,
    count: int = 12,
    x: ArrayInput | None = None,
    level: float | None = 0.95,
    kind: BandKind = "confidence",
    data: bool = True,
    knots: bool = True,
    **line: Any,
) -> np.ndarray:
    """Small multiples: `curve` for the first series of a batch, each titled with its flags.

    Args:
        fit: A batch of fits or splines. `fit[chosen]` picks other series.
        series: What `from_long` returned, or a title for each series.
        axes: One for each panel. By default, a new grid with common scales.
        count: The most panels that a new grid may have.

    Returns:
        A flat array of the axes that were drawn on. The other arguments are those of `curve`.
    """
    _require(fit, Fit, Spline)
    if len(fit.batch_shape) != 1:
        raise ValueError(
            f"panels needs one batch axis, but the batch has shape {fit.batch_shape}. "
            "Index the fit to pick one axis, or draw a single series with plot.curve(fit)."
        )
    total = fit.batch_shape[0]
    ids = series.ids if isinstance(series, PaddedSeries) else series
    titles = np.arange(total) if ids is None else np.asarray(ids, object)
    if titles.shape[:1] != (total,):
        raise ValueError(f"The batch has {total} series, but there are {titles.size} titles.")
    count = min(total, whole_number(count, "count", 1) if axes is None else np.size(axes))
    shown = fit[:count] if count < total else fit
    curves = _curves(shown, x, level, kind, data, knots)
    if axes is None:
        axes = _new_grid(count, sharex=True, sharey=True)
        figure = axes[0].figure
        if count < total:
            figure.suptitle(f"The first {count} of {total} series", fontsize="medium")
        if isinstance(series, PaddedSeries):
            figure.supxlabel(series.source.x_like.name, fontsize="medium")
            figure.supylabel(series.source.y_name, fontsize="medium")
    axes = np.ravel(axes)[:count]
    flags = np.asarray(shown.status) if isinstance(shown, Fit) else np.zeros(count, int)
    for i, ax in enumerate(axes):
        _draw(ax, curves, i, line)
        title = ", ".join(map(str, np.atleast_1d(titles[i])))
        ax.set_title(title, fontsize="medium")
        if flags[i]:
            names = "\n".join(str(flag.name) for flag in Status(int(flags[i])))
            ax.text(0.97, 0.95, names, transform=ax.transAxes, **_FLAG)
    return axes


def basis(
    basis: Basis, ax: Axes | None = None, *, x: ArrayInput | None = None, derivative: int = 0
) -> Axes:
    """Each function of a basis, or its derivative, with the knots marked.

    Args:
        basis: A single basis. One that is not placed is placed on x.
        ax: Where to draw.
        x: The `(m,)` points at which to draw; by default, across the domain.
        derivative: Which one to draw.
    """
    _require(basis, Basis)
    _require_single(basis, "basis")
    if not basis.is_placed:
        if x is None and basis.domain is None:
            raise ValueError("The basis has no domain yet. Pass x, or draw basis.place(x).")
        basis = basis.place(grid_over(basis.domain, _GRID_POINTS) if x is None else x)
    grid, ax = _grid(x, basis.domain, basis.knots), _axes(ax)
    ax.plot(grid, np.asarray(basis(grid, derivative)))
    _mark_knots(ax, basis.knots, "0.2")
    _format_dates(ax, grid)
    return ax


def scores(
    selection: Selection, ax: Axes | None = None, *, labels: Sequence[object] | None = None
) -> Axes:
    """Each candidate's score and standard error, the one-SE line, and the choice.

    Args:
        selection: For one series, or with `shared=True` for a batch.
        ax: Where to draw.
        labels: A number or a name for each candidate; by default its number of coefficients.
    """
    _require(selection, Selection)
    if selection.pooled_scores is None:
        _require_single(selection, "selection")
    results = selection.pooled_scores or (selection.scores, selection.standard_errors)
    values, errors = (np.asarray(a).reshape(-1, len(selection.sizes))[0] for a in results)
    x = selection.sizes if labels is None else np.asarray(labels)
    if x.shape != values.shape:
        raise ValueError(f"There are {len(values)} candidates, but {x.size} labels.")
    scored, best, ax = np.isfinite(values), np.ravel(selection.best)[0], _axes(ax)
    values, errors = (np.where(scored, a, np.nan) for a in (values, errors))

    # A line would suggest an order that a mix of candidates does not have.
    ordered = x.dtype.kind in "iuf" and (np.diff(x) > 0).all()
    drawn = ax.errorbar(x, values, errors, fmt="o-" if ordered else "o", markersize=4, capsize=2)
    if np.isfinite(errors).any():
        lowest = np.nanargmin(values)
        label = "Lowest score plus one standard error"
        ax.axhline(values[lowest] + errors[lowest], color="0.4", linestyle="--", label=label)
    ax.plot(x[best], values[best], "o", color="C3", fillstyle="none", markersize=12, label="Chosen")
    if not scored.all():
        edge, color = ax.get_xaxis_transform(), drawn.lines[0].get_color()
        top = np.full((~scored).sum(), 0.97)
        ax.plot(x[~scored], top, "x", color=color, transform=edge, label="No score")
    if x.dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel(_SCORES.get(selection.criterion, selection.criterion.upper()))
    if labels is None:
        ax.set_xlabel("Number of coefficients")
    ax.legend(frameon=False)
    return ax


def knot_paths(fit: Fit, ax: Axes | None = None) -> Axes:
    """Each knot's position, across, at each step of the search, downwards.

    Args:
        fit: From `fit_free_knots(..., history=True)`: one series, or a batch that shares knots.
        ax: Where to draw. Put it above the axes of `curve`, sharing x, to see where knots land.
    """
    _require(fit, Fit)
    if fit.history is None:
        raise ValueError("The fit has no history. Make it with fit_free_knots(..., history=True).")
    _require_single(fit.basis, "fit")
    paths, domain = np.asarray(fit.history.knots), fit.basis.domain
    # A search that has converged repeats its last entry up to the limit of steps.
    moving = (np.abs(paths - paths[-1]) > 1e-4 * np.diff(domain)).any(axis=-1)
    paths, ax = paths[: np.flatnonzero(moving).max(initial=0) + 3], _axes(ax)
    for path in paths.T:
        (drawn,) = ax.plot(path, np.arange(len(paths)), marker="o", markevery=[-1])
        ax.plot(path[0], 0, "o", color=drawn.get_color(), markerfacecolor="white")
    ax.plot(domain, [0, 0], visible=False)
    ax.set_ylabel("Step")
    ax.yaxis.set_inverted(True)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    _format_dates(ax, domain)
    return ax


def terms(
    fit: AdditiveFit, axes: np.ndarray | None = None, *, level: float | None = 0.95
) -> np.ndarray:
    """Each term of an additive model with its band, on the link scale.

    Args:
        fit: From `fit_additive`, for one response.
        axes: One for each term. By default, a new grid with a common y scale.
        level: The coverage of the bands, or None for no bands.

    Returns:
        A flat array of the axes.
    """
    _require(fit, AdditiveFit)
    _require_single(fit, "fit")
    axes = _new_grid(len(fit.terms), sharey=True) if axes is None else np.ravel(axes)
    if len(axes) < len(fit.terms):
        raise ValueError(f"The model has {len(fit.terms)} terms, but there are {len(axes)} axes.")
    for ax, term in zip(axes, fit.terms.values(), strict=False):
        x = term.grid()
        y = np.asarray(term(x))
        band = None if level is None else _on_host(term.interval(x, level))
        if term.kind == "factor":
            _draw_levels(ax, [str(name) for name in x], y, band)
        else:
            _draw(ax, _Curves(x, y, band, None, None), (), {})
        ax.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        ax.set_title(f"{term.name} (edf {float(term.edf):.3g})", fontsize="medium")
    return axes[: len(fit.terms)]


def _require(value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        hint = " Draw an additive model with plot.terms." * isinstance(value, AdditiveFit)
        raise TypeError(f"Expected a {wanted}, got {type(value).__name__}.{hint}")


def _require_single(
    result: Fit | AdditiveFit | Selection | Spline | Basis, name: str, alternative: str = ""
) -> None:
    if result.batch_shape:
        raise ValueError(
            f"This draws one series, but the {name} is a batch of shape {result.batch_shape}. "
            f"Pick one with {name}[i].{alternative}"
        )


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if ax is None else ax


def _new_grid(count: int, **sharing: Any) -> np.ndarray:
    width = count if count <= 4 else math.ceil(math.sqrt(count))
    height = -(-count // width)
    inches = np.multiply(_PANEL_INCHES, (width, height)) + np.array([0.4, 0.8])
    _, grid = plt.subplots(
        height, width, squeeze=False, figsize=inches, layout="constrained", **sharing
    )
    axes = grid.ravel()
    for spare in range(count, len(axes)):
        axes[spare].remove()
        axes[spare - width].tick_params(labelbottom=True)
    return axes[:count]


def _on_host(pair: tuple[AnyArray, AnyArray]) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(pair[0]), np.asarray(pair[1])


def _grid(x: ArrayInput | None, domain: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The caller's points in order, or else points that catch every kink and jump."""
    if x is not None:
        points = np.asanyarray(as_array(x, "x", dates=True))
        if points.ndim != 1:
            raise ValueError(f"x must list the points to draw at, but has shape {points.shape}.")
        return np.sort(points)
    with np.errstate(invalid="ignore"):
        step = np.diff(domain) * _BESIDE_KNOT
    beside = np.concatenate([knots - step, knots + step], axis=-1)
    beside = np.clip(beside, domain[..., :1], domain[..., 1:])
    even = np.broadcast_to(grid_over(domain, _GRID_POINTS), (*beside.shape[:-1], _GRID_POINTS))
    return np.sort(np.concatenate([even, beside], axis=-1))


def _curves(
    fit: Fit | Spline,
    x: ArrayInput | None,
    level: float | None,
    kind: BandKind,
    data: bool,
    knots: bool,
) -> _Curves:
    if isinstance(fit, Spline):
        domain, positions = fit.domain, fit.knot_vector[..., fit.degree + 1 : -fit.degree - 1]
    else:
        domain, positions = fit.basis.domain, fit.knots
    grid = _grid(x, domain, positions)
    y = np.asarray(fit(grid))
    band = points = None
    if isinstance(fit, Fit):
        band = None if level is None else _on_host(fit.interval(grid, level, kind))
        points = _data_of(fit) if data and fit.estimate.data is not None else None
    marks = np.broadcast_to(positions, y.shape[:-1] + positions.shape[-1:]) if knots else None
    return _Curves(np.broadcast_to(grid, y.shape), y, band, marks, points)


def _data_of(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The present points, with x in the caller's units, and y at the curve's offset of zero."""
    estimate, family = fit.estimate, fit.estimate.family
    (offsets, y, weights), offset = estimate.points, estimate.require_data("points").offset
    y = estimate.level.restore(y)
    if offset is not None and not family.is_quadratic:
        y = family.mean(family.link(y) - offset)
    x, shown = (
        estimate.basis.known_axis.restore(np.asarray(offsets)),
        np.where(weights > 0, y, np.nan),
    )
    shape = fit.batch_shape + x.shape[-1:]
    return np.broadcast_to(x, shape), np.broadcast_to(shown, shape)


def _draw(ax: Axes, curves: _Curves, index: BatchIndex, line: dict[str, Any]) -> None:
    x = curves.x[index]
    (drawn,) = ax.plot(x, curves.y[index], **line)
    color = drawn.get_color()
    if curves.data is not None:
        at, values = (array[index] for array in curves.data)
        # Dots shrink and fade as they crowd, so that the curve shows through.
        room = min(1, (60 / max(np.isfinite(values).sum(), 1)) ** 0.25)
        ax.plot(at, values, "o", color="0.25", zorder=1.2, ms=4.5 * room, mew=0, alpha=0.7 * room)
    if curves.band is not None:
        _draw_band(ax, x, np.stack([end[index] for end in curves.band]), color)
    if curves.knots is not None:
        _mark_knots(ax, curves.knots[index], color)
    _format_dates(ax, x)


def _draw_band(ax: Axes, x: np.ndarray, ends: np.ndarray, color: ColorType) -> None:
    """A band that widens the view only so far, since a vague one would flatten the curve."""
    limits = ax.dataLim.frozen()
    ax.fill_between(x, *ends, color=color, zorder=1.5, alpha=0.25, linewidth=0)
    if np.isfinite(ends).any() and limits.height > 0:
        reach = _BAND_REACH * limits.height
        ax.dataLim.intervaly = np.clip(ax.dataLim.intervaly, limits.y0 - reach, limits.y1 + reach)


def _draw_levels(
    ax: Axes, names: list[str], y: np.ndarray, band: tuple[np.ndarray, np.ndarray] | None
) -> None:
    ax.errorbar(names, y, None if band is None else np.abs(band - y), fmt="o", capsize=3)
    ax.margins(x=0.5 / len(names))
    if sum(map(len, names)) > 24:
        plt.setp(ax.get_xticklabels(), rotation=35, ha="right", rotation_mode="anchor")


def _mark_knots(ax: Axes, knots: np.ndarray, color: ColorType) -> None:
    edge, bottom = ax.get_xaxis_transform(), np.zeros(len(knots))
    ax.plot(knots, bottom, "|", color=color, markersize=14, markeredgewidth=1.4, transform=edge)


def _format_dates(ax: Axes, x: np.ndarray) -> None:
    if x.dtype.kind == "M":
        locator = mdates.AutoDateLocator(minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(mdates.ConciseDateFormatter(locator))
