"""The cubic smoothing spline with a knot at every x, for a tile of series.

x is counted in mean gaps and weights in mean weights, so that lam has no unit. With knots
this close, differences of B-spline coefficients are mostly rounding. The curve is therefore
kept as its value and two derivatives at each point, which the filter gives directly.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    clamp,
    divide_or_zero,
    einsum,
    lookup,
    pad_axis,
    reduce_together,
    typical_log,
)
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.sorting import sorting_order
from jaxsplines._bspline.spans import find_span
from jaxsplines._data.points import Points, screen
from jaxsplines._smooth import kalman
from jaxsplines._smooth.kalman import Steps
from jaxsplines._smooth.spectrum import REACH, Spectrum
from jaxsplines._solve.criteria import LEAST_RELATIVE_MISFIT, STIFF_MARGIN, Evidence, Smoother

# The least bending energy of a unit departure from a line on [0, 1]: a free beam's first mode.
_SOFTEST = 500.0
_LOG_FAINTEST = -16.0
# Strengths that are zero and infinite in float64, even between nearly tied points.
_ZERO, _INFINITE = 1e-60, 1e60
# The bands are a difference of two covariances, which grow as the strength falls.
_LEAST_BAND_STRENGTH = 1e-8
# The middle of the search, as seen from its top.
_LOG_PROBE = -22.0


class Grid(NamedTuple):
    """Each series' usable x in order: those that are finite and have positive weight."""

    order: Array
    """`(series, n)`: which point each one is. The unusable ones come last."""
    x: Array
    """`(series, n)`, with the unusable ones on the last; a stand-in if none are distinct."""
    firsts: Array
    """`(series, n)`: where in x each distinct value first stands, padded with the last."""
    usable: Array
    distinct: Array

    @property
    def spacing(self) -> Array:
        """The mean gap between distinct x."""
        return lax.stop_gradient(self.x[:, -1] - self.x[:, 0]) / jnp.maximum(self.distinct - 1, 1)

    def in_order(self, values: Array) -> Array:
        """`(series, n)` values at the points, sorted and transposed."""
        if len(self.order) == 1:
            return materialise(values.T)[self.order[0]]
        return lookup(values, self.order).T


def arrange(x: Array, weights: Array) -> tuple[Grid, Array]:
    """The grid, and its distinct x padded with the last: the spline's breaks."""
    keys = jnp.where(jnp.isfinite(x) & (weights > 0), x, jnp.inf)
    order = sorting_order(keys)
    x, count = lookup(keys, order), x.shape[1]
    usable = (x < jnp.inf).sum(axis=1, keepdims=True)
    last = lookup(x, jnp.maximum(usable - 1, 0))
    x = jnp.where(usable > 0, jnp.where(x < jnp.inf, x, last), jnp.nan)
    is_new, index = x[:, 1:] > x[:, :-1], lax.broadcasted_iota(jnp.int32, x.shape, 1)
    distinct = 1 + is_new.sum(axis=1, dtype=jnp.int32)

    def without_ties() -> Array:
        slot = jnp.cumsum(pad_axis(is_new, 1, 0, axis=1), axis=1, dtype=jnp.int32)
        rows = jnp.arange(len(x), dtype=jnp.int32)[:, None]
        return jnp.full_like(index, count - 1).at[rows, slot].min(index, mode="promise_in_bounds")

    firsts = lax.cond((is_new[:, 1:] & ~is_new[:, :-1]).any(), without_ties, lambda: index)
    grid = Grid(order, jnp.where(distinct[:, None] > 1, x, index), firsts, usable[:, 0], distinct)
    return grid, lookup(x, firsts)


class Curve(NamedTuple):
    """A natural cubic spline, by its Taylor terms at sorted points that may be tied."""

    x: Array
    spacing: Array
    """`(series,)`: the unit of x in which the derivatives are stated."""
    values: Array
    slopes: Array
    curvatures: Array

    def at(self, x: Array, derivative: int) -> Array:
        """A derivative at `(series, m)` points that are not NaN."""
        span, terms = self._terms(x, derivative)
        here = [lookup(a, span) for a in (self.values, self.slopes, self.curvatures)]
        change = lookup(self.curvatures, jnp.minimum(span + 1, self.x.shape[1] - 1)) - here[2]
        return functools.reduce(jnp.add, map(jnp.multiply, terms, [*here, change]))

    def variance_at(self, covariances: Array, x: Array, derivative: int) -> Array:
        """Of `at`, given `ExactSmoother.covariances`."""
        span, terms = self._terms(x, derivative)
        pairs = zip(*np.triu_indices(4), jnp.unstack(covariances, axis=1), strict=True)
        products = (
            (1 + int(i != j)) * terms[i] * terms[j] * lookup(entry, span) for i, j, entry in pairs
        )
        return functools.reduce(jnp.add, products)

    def bspline_coefficients(self, firsts: Array) -> Array:
        """On the distinct x: each is the blossom at a knot and its two neighbours."""
        gaps = jnp.diff(lookup(self.x, firsts)) / self.spacing[:, None]
        before, after = pad_axis(gaps, 1, 0, axis=1), pad_axis(gaps, 0, 1, axis=1)
        value, slope, curvature = (lookup(a, firsts) for a in self[2:])
        inner = value + slope * (after - before) / 3 - curvature * before * after / 6
        return jnp.concatenate([self.values[:, :1], inner, self.values[:, -1:]], axis=1)

    def _terms(self, x: Array, derivative: int) -> tuple[Array, list[Array]]:
        """Each x's span, and what multiplies f, f', f'' at its start and the change in f''."""
        last, spacing = self.x.shape[1] - 1, self.spacing[:, None]
        span = find_span(self.x, x)
        inside = (x >= self.x[:, :1]) & (x <= self.x[:, -1:])
        if derivative < 3:
            span = jnp.where(x >= self.x[:, -1:], last, span)
        start = lookup(self.x, span)
        gap = (lookup(self.x, jnp.minimum(span + 1, last)) - start) / spacing
        u = (x - start) / spacing
        bent, rate = jnp.where(inside & (gap > 0), u, 0), divide_or_zero(inside, gap)
        powers = [jnp.ones_like(u), u, bent**2 / 2, bent**3 / 6]
        bent_powers = [(inside & (gap > 0)).astype(u.dtype), bent, *powers[2:]]
        terms = [
            (powers if k < 2 else bent_powers)[k - derivative] if k >= derivative else 0 * u
            for k in range(4)
        ]
        terms[3] *= rate
        return span, [term / spacing**derivative for term in terms]


class ExactSmoother(Smoother):
    """The smoothing problems of a tile of points, in the order that `grid` gives."""

    def __init__(self, points: Points, grid: Grid, spectrum: Spectrum | None = None) -> None:
        self.grid, self.spectrum = grid, spectrum
        self.screening = screen(points)
        self.failed = self.screening.failed
        self.level = jnp.where(self.failed, 0, self.screening.level)
        self.n_points = self.screening.n_points.astype(grid.x.dtype)
        total_weight = jnp.where(self.failed, 1, self.screening.total_weight)
        self.mean_weight = total_weight / jnp.where(self.failed, 1, self.n_points)

        _, y, weights = points.made_safe(self.level, self.failed, grid.x)
        self.y, weights = y, weights / self.mean_weight[:, None]
        (squares,) = reduce_together((lax.stop_gradient(weights * y * y), lax.add, 0))
        self.least_misfit = LEAST_RELATIVE_MISFIT * squares
        y, weights = grid.in_order(y), grid.in_order(weights)
        gaps = pad_axis(jnp.diff(grid.x).T / grid.spacing[None], 1, 0)
        self.steps = Steps(gaps, weights, y)

        gaps, weights, y = lax.stop_gradient(self.steps)
        # A point that repeats another is no test of a curve.
        copies = (gaps[1:] == 0) & (y[1:] == y[:-1]) & (weights[1:] * weights[:-1] > 0)
        self.capacity = self.n_points - copies.sum(axis=0)
        self.nullity = jnp.full(1, 2.0)
        self.log_unit = 3 * jnp.log(grid.spacing) + jnp.log(self.mean_weight)
        spans = jnp.maximum(grid.distinct - 1, 1).astype(y.dtype)
        self.upper = jnp.log(jnp.maximum(self.n_points, 1) * spans**3 / _SOFTEST) + STIFF_MARGIN
        self.lower = 3 * typical_log(gaps) + typical_log(weights) + _LOG_FAINTEST

    def evidence(self, strength: Array) -> Evidence:
        return kalman.evidence(self.steps, _noise(strength))

    def for_search(self) -> Smoother:
        return self if self.spectrum is None else _Tabulated(self, self.spectrum)

    def leave_one_out(self, strength: Array) -> Array:
        before, after = kalman.from_both_sides(self.steps, _noise(strength))
        others = before.joined(after)
        errors = self.steps.y - divide_or_zero(others.scaled_state()[0], others.determinant)
        return (self.steps.weight * errors**2).sum(axis=0)

    def solve(self, strength: Array) -> tuple[Curve, Array]:
        """The curve and its edf."""
        noise, (_, weights, y) = _noise(strength), self.steps
        before, after = kalman.from_both_sides(self.steps, noise)
        every = before.observed(weights, y).joined(after)
        rate = divide_or_zero(1, every.determinant)
        values, slopes = (rate * part for part in every.scaled_state())
        # The earlier points' cost changes with the slope at the rate 2 lam f''.
        curvatures = noise[None] * (
            before.slope * slopes - before.cross * values - before.slope_pull
        )
        values += self.level[None]
        # Fused with its transposition, a result would be computed across the cache lines.
        *terms, variances = materialise((values, slopes, curvatures, every.slope * rate))
        terms = materialise([term.T for term in terms])
        edf = einsum("n,ns->s", jnp.ones(len(y)), weights * variances)
        return Curve(self.grid.x, self.grid.spacing, *terms), edf

    def covariances(self, strength: Array) -> Array:
        """`(series, 10, n)`: for each span, the upper triangle of the covariance of f, f',
        f'' and the change in f'', at a mean weight of 1.

        The process has more freedom than a spline: it may wander between the knots. That
        part is its covariance given exact values at every knot, and is taken off.
        """
        _, weights, y = self.steps
        noise = _noise(strength) + jnp.zeros_like(weights[0])
        capped = jnp.minimum(noise, 1 / _LEAST_BAND_STRENGTH)
        cases = (
            jnp.stack([weights, weights, jnp.ones_like(weights)]),
            jnp.stack([noise, capped, jnp.full_like(noise, 1 / _ZERO)]),
        )
        asked, process, wander = lax.map(
            lambda case: _span_covariances(Steps(self.steps.gap, case[0], 0 * y), case[1]), cases
        )
        spline = process - wander * (capped * _ZERO)[None, None]
        return jnp.moveaxis(spline.at[0].set(asked[0]), -1, 0)


class _Tabulated(ExactSmoother):
    """Looks the evidence up, unless some series of the tile lacks a y."""

    def __init__(self, smoother: ExactSmoother, spectrum: Spectrum) -> None:
        vars(self).update(vars(smoother))
        upper = self.upper.max(keepdims=True)
        complete = self.screening.n_points == self.grid.usable
        self.looks_up = (complete | self.failed).all() & (upper - self.lower < REACH).all()
        self.table = spectrum.tabulate(self.y, upper)

    def evidence(self, strength: Array) -> Evidence:
        strength = jnp.broadcast_to(strength, self.failed.shape)
        return lax.cond(self.looks_up, self.table.evidence, super().evidence, strength)


def spectrum_of(x: Array, weights: Array, grid: Grid) -> Spectrum:
    """Of the series that have a y at every x of the grid."""
    smoother = ExactSmoother(Points(x, jnp.zeros_like(x), weights), grid)
    gaps, weights, _ = smoother.steps
    roots, strength = jnp.sqrt(weights), jnp.exp(smoother.upper + _LOG_PROBE)
    pulses = jnp.eye(len(roots))[:, None] * divide_or_zero(1, roots)[..., None]
    steps = Steps(gaps[..., None], weights[..., None], pulses)
    before, after = kalman.from_both_sides(steps, _noise(strength)[:, None])
    every = before.observed(steps.weight, pulses).joined(after)
    hat = roots[..., None] * divide_or_zero(every.scaled_state()[0], every.determinant)
    spectrum = Spectrum.of(hat.swapaxes(0, 1), roots.T, strength, nullity=2)
    places = jnp.argsort(grid.order)[..., None]
    return spectrum._replace(projection=jnp.take_along_axis(spectrum.projection, places, axis=1))


def _noise(strength: Array) -> Array:
    return 1 / clamp(strength, jnp.array(_ZERO), jnp.array(_INFINITE))


def _span_covariances(steps: Steps, noise: Array) -> Array:
    """`(10, n, series)`, less the prior covariance of f'', which is white noise."""
    before, after = kalman.from_both_sides(steps, noise)
    before = before.observed(steps.weight, steps.y)
    rate = divide_or_zero(1, before.joined(after).determinant)
    gap, noise = pad_axis(steps.gap, -1, 1), noise[None]
    # With F and B the information before and after, the state's covariance is S = (F + B)^-1.
    # Written out, S B and B S F have no terms that cancel near interpolation.
    state = [before.slope + after.slope, before.cross - after.cross, before.level + after.level]
    gain = [
        [
            before.slope * after.level + before.cross * after.cross + after.determinant,
            before.slope * after.cross + before.cross * after.slope,
        ],
        [
            before.cross * after.level + before.level * after.cross,
            before.cross * after.cross + before.level * after.slope + after.determinant,
        ],
    ]
    level = before.level * after.determinant + after.level * before.determinant
    cross = after.cross * before.determinant - before.cross * after.determinant
    slope = before.slope * after.determinant + after.slope * before.determinant
    # Noise at distance u into the span acts on the later points as a state of (-u, 1) would.
    entries = [
        *(state[0], state[1], -noise * gain[0][1], noise * gap * gain[0][0]),
        *(state[2], -noise * gain[1][1], noise * gap * gain[1][0]),
        *(-(noise**2) * slope, noise**2 * gap * cross),
        -((noise * gap) ** 2) * level,
    ]
    return rate[None] * jnp.stack(entries)
