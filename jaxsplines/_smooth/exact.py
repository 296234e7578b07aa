"""The cubic smoothing spline with a knot at every x, for a tile of series.

It minimises `sum(w * (y - f(x))**2) + lam * integral(f''(x)**2)`. That f is also the posterior mean
of an integrated Wiener process, so the filter of `kalman.py` finds it in linear time. Here x is
counted in mean gaps and weights in mean weights, so that the strength has no unit.

See Wahba (1978), Improper priors, spline smoothing and the problem of guarding against model
errors in regression.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    clamp,
    divide_or_zero,
    einsum,
    pad_axis,
    reduce_together,
    typical_log,
)
from jaxsplines._backend.fusion import materialise
from jaxsplines._data import repairs
from jaxsplines._data.points import Points, screen
from jaxsplines._smooth import kalman
from jaxsplines._smooth.curve import Curve
from jaxsplines._smooth.grid import Grid
from jaxsplines._smooth.kalman import Steps
from jaxsplines._smooth.spectrum import REACH, Spectrum
from jaxsplines._solve.criteria import LEAST_RELATIVE_MISFIT, Evidence, Smoother
from jaxsplines._solve.penalty import STIFF_MARGIN
from jaxsplines._solve.stiff import has_light_points, lightest_share

# The least bending energy of a unit departure from a line on [0, 1]: a free beam's first mode.
_SOFTEST = 500.0
# Where the search ends: this far below the strength at which a typical point is smoothed at all.
_LOG_FAINTEST = -16.0
# Strengths that are zero and infinite in float64, even between nearly tied points.
_ZERO, _INFINITE = 1e-60, 1e60
# The bands are a difference of two covariances, which grow as the strength falls.
_LEAST_BAND_STRENGTH = 1e-8
# The middle of the search, as seen from its top.
_LOG_PROBE = -22.0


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

        _, y, weights = points.counted(self.level, self.failed)
        self.y, weights = y, weights / self.mean_weight[:, None]
        (squares,) = reduce_together((lax.stop_gradient(weights * y * y), lax.add, 0))
        self.stiff, light = None, jnp.ones(1)
        if points.weights.shape[1] > 1 and not repairs.are_skipped():
            self.stiff = has_light_points(weights)
            light = jnp.where(self.stiff, lightest_share(weights), 1)
        self.least_misfit = LEAST_RELATIVE_MISFIT * light * squares
        y, weights = grid.in_order(y), grid.in_order(weights)
        gaps = pad_axis(jnp.diff(grid.x).T / grid.spacing[None], 1, 0)
        self.steps = Steps(gaps, weights, y)

        gaps, weights, y = lax.stop_gradient(self.steps)
        # A point that repeats another is no test of a curve.
        copies = (gaps[1:] == 0) & (y[1:] == y[:-1]) & (weights[1:] * weights[:-1] > 0)
        self.capacity = self.n_points - copies.sum(axis=0)
        self.nullity = jnp.full(1, 2.0)
        self.log_unit = (3 * jnp.log(grid.spacing) + jnp.log(self.mean_weight))[None]
        spans = jnp.maximum(grid.distinct - 1, 1).astype(y.dtype)
        self.upper = (
            jnp.log(jnp.maximum(self.n_points, 1) * spans**3 / _SOFTEST)[None] + STIFF_MARGIN
        )
        typical = 3 * typical_log(gaps) + typical_log(weights)
        self.lower = (typical + jnp.log(light))[None] + _LOG_FAINTEST

    def evidence(self, strength: Array) -> Evidence:
        noise, stiff = _noise(strength[0]), self.stiff
        misfit, log_determinant = kalman.evidence(self.steps, noise)

        def from_residuals() -> Array:
            assert stiff is not None
            # The filter's own sum cancels when the curve goes through heavy points.
            _, weights, y = self.steps
            exact = (weights * y * kalman.residuals(self.steps, noise)[0]).sum(axis=0)
            return jnp.where(stiff, exact, misfit)

        if stiff is not None:
            misfit = lax.cond(stiff.any(), from_residuals, lambda: misfit)
        return Evidence(misfit, log_determinant)

    def for_search(self) -> Smoother:
        return self if self.spectrum is None else _Tabulated(self, self.spectrum)

    def leave_one_out(self, strength: Array) -> Array:
        before, after = kalman.from_both_sides(self.steps, _noise(strength[0]))
        others = before.joined(after)
        errors = self.steps.y - divide_or_zero(others.scaled_state()[0], others.determinant)
        return (self.steps.weight * errors**2).sum(axis=0)

    def solve(self, strength: Array) -> tuple[Curve, Array]:
        """The curve and its edf, at a `(series,)` strength."""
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

    def turning(self, strength: Array) -> Array:
        """`(series, n)`: about how far a unit step in each x turns the curve, at its loosest point.

        That comes of the point's pull on the curve, and so matters only beside much lighter ones.
        """
        stiff, (_, weights, y) = self.stiff, self.steps
        none = jnp.zeros((len(self.failed), len(y)))
        if stiff is None:
            return none

        def by_pull() -> Array:
            residuals, every = kalman.residuals(self.steps, _noise(strength))
            pulls, rate = weights * jnp.abs(residuals), divide_or_zero(1, every.determinant)
            loosest = jnp.where(weights > 0, every.slope * rate, 0).max(axis=0, keepdims=True)
            turned = (pulls * jnp.sqrt(every.level * rate * loosest)).T / self.grid.spacing[:, None]
            return jnp.where(stiff[:, None], turned, 0)

        return lax.cond(stiff.any(), by_pull, lambda: none)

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
        upper = self.upper.max(axis=1)
        complete = self.screening.n_points == self.grid.usable
        self.looks_up = (complete | self.failed).all() & (upper - self.lower[0] < REACH).all()
        if self.stiff is not None:
            self.looks_up &= ~self.stiff.any()
        self.table = spectrum.tabulate(self.y, upper)

    def evidence(self, strength: Array) -> Evidence:
        strength = jnp.broadcast_to(strength, (1, len(self.failed)))
        return lax.cond(
            self.looks_up, lambda s: self.table.evidence(s[0]), super().evidence, strength
        )


def spectrum_of(x: Array, weights: Array, grid: Grid) -> Spectrum:
    """Decompose the hat matrix that all complete series on this grid share."""
    smoother = ExactSmoother(Points(x, jnp.zeros_like(x), weights), grid)
    gaps, weights, _ = smoother.steps
    roots, strength = jnp.sqrt(weights), jnp.exp(smoother.upper[0] + _LOG_PROBE)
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
