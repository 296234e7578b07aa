"""Compute how moving, removing or inserting a knot changes a fit's residual sum of squares (RSS).

All three follow from each span's sums over its points and one banded factorisation. At a
knot t the spline gains a term `jump * (x - t)_+**order`. Removing the knot sets the jump to
zero, moving it adds a multiple of the next lower power, and a new knot adds such a term.

Truncated powers are too ill-conditioned to compute with. But up to a spline, each is a sum of
the B-splines that straddle t, cut off at t, and those are local.

The domain is [0, 1]. Knots are distinct, except for the spare ones that are parked on 1.

References:
    Kaufman (1975), A variable projection method for solving separable nonlinear least squares
    problems, for the curvature in the knots once the coefficients are eliminated.
    Marsden (1970), An identity for spline functions with applications to variation-diminishing
    spline approximation, for the B-spline coefficients of a power.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, einsum, pad_axis
from jaxsplines._backend.fusion import materialise
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import AnyArray
from jaxsplines._data.points import Points, screen
from jaxsplines._free_knots.spikes import MOST_OVERSHOOT, overshoot, range_of
from jaxsplines._linalg import banded
from jaxsplines._solve.banded_equations import BandedEquations
from jaxsplines._solve.design import SpanDesign, mix, times
from jaxsplines._solve.equations import Prior
from jaxsplines._solve.rank import SINGULAR_CONDITION
from jaxsplines._solve.reweighting import damped
from jaxsplines._solve.variance import coefficient_covariance, root_of

UNDETERMINED, SPIKING = 1.0, 2.0
# How many points may pin a curve, and by what factor they then outweigh all the others.
_MOST_ANCHORS, _ANCHOR = 6, 1e3

# A search stays well short of singular, since it would drive a fit up to any limit.
_MOST_CONDITION = SINGULAR_CONDITION / 1000
# A new function that the spline explains up to this share of its square is lost in rounding.
_LEAST_UNEXPLAINED = 1e-10
# Each span is cut here for trial knots. They crowd towards the ends, to find multiple knots.
_CUTS = (1 - np.cos(np.linspace(0, np.pi, 13))) / 2


class Standardised(NamedTuple):
    """Finite points on the unit domain, whose weights and weighted squares each sum to 1."""

    points: Points
    x_range: Array
    """The least and greatest x of each series, `(series, 2)`; `y_range` likewise."""
    y_range: Array
    ridge: Array
    """`(series,)`: the weight with which the integral of the squared curve adds to the RSS."""


class QuadraticModel(NamedTuple):
    """The RSS at some knots, with its first and approximate second derivatives in them."""

    rss: Array
    gradient: Array
    """The derivative in each knot, `(series, K)`."""
    curvature: Array
    """The Gauss-Newton approximation to the Hessian, `(series, K, K)`."""
    unstable: Array
    """`SPIKING`, or else `UNDETERMINED` if the points leave the curve so, or else 0."""


def _with_anchors_eased(points: Points) -> Points:
    """Lower a few vast weights, which would round the RSS away, so that they just pin the curve."""
    if points.weights.shape[1] <= _MOST_ANCHORS:
        return points
    weights = lax.stop_gradient(jnp.where(points.present, points.weights, 0))
    next_heaviest = lax.top_k(weights, _MOST_ANCHORS + 1)[0][:, -1:]
    rest = jnp.minimum(weights, next_heaviest).sum(axis=1, keepdims=True)
    most = jnp.where(rest > 0, _ANCHOR * rest, jnp.inf)
    return points._replace(weights=jnp.where(weights > most, most, points.weights))


def standardise(points: Points, domain: Array) -> tuple[Standardised, Array]:
    """Remove the units of the points. Also return the norm of the centred y, or 0 on failure."""
    points = _with_anchors_eased(points)
    # In an order of their own, the points give the same sums however they were listed.
    points = Points(*lax.sort(jnp.broadcast_arrays(*points), num_keys=3))
    screening = screen(points)
    x, y, weights = points.made_safe(screening.level, screening.failed, domain)
    x = (x - domain[:, :1]) / (domain[:, 1:] - domain[:, :1])
    weights = divide_or_zero(weights, screening.total_weight[:, None])
    y_range = range_of(y, weights)
    spread = jnp.sqrt((weights * y**2).sum(axis=1))
    spread = jnp.where(y_range[:, 0] < y_range[:, 1], spread, 0)
    y, y_range = (divide_or_zero(a, spread[:, None]) for a in (y, y_range))
    norm = spread * jnp.sqrt(jnp.where(screening.failed, 0, screening.total_weight))
    ranges = range_of(x, weights), y_range
    return Standardised(Points(x, y, weights), *ranges, ridge=jnp.zeros_like(norm)), norm


def slope(space: Space, data: Standardised, knots: Array) -> QuadraticModel:
    """Fit a spline on `(series, K)` knots, and return its RSS and the derivatives of that."""
    fit = _LocalFit(space, data, knots)
    power = fit.blossoms(fit.order - 1, fit.knots[None])[0]
    table = fit.cut_off(-fit.order * fit.jumps()[1][None] * power)
    weighted, projected, solved = fit.project(table)
    rows = functools.partial(jnp.reshape, shape=(-1, *table.shape[2:]))
    left = jnp.concatenate([rows(table), projected])
    right = jnp.concatenate([rows(weighted), -solved])
    curvature = einsum("ajs,aks->sjk", *materialise((left, right)))
    gradient = -2 * (table * fit.scores[:, :, None]).sum(axis=(0, 1))
    return QuadraticModel(fit.rss, gradient.T, 2 * curvature, fit.instability())


def change_scores(
    space: Space, data: Standardised, knots: Array, inserting: Array
) -> tuple[Array, Array]:
    """Compute what each removal would cost or, if `inserting`, what each insertion would gain.

    Returns:
        `(series, K)` costs and `(series, trials)` gains, one of which is zero.
    """
    fit = _LocalFit(space, data, knots)
    costs, gains = jnp.zeros_like(fit.knots.T), jnp.zeros_like(trial_knots(fit.knots.T))
    return lax.cond(
        inserting.any(),
        lambda: (costs, _insertion_gains(fit)),
        lambda: (_removal_costs(fit), gains),
    )


def crowding(space: Space, data: Standardised, knots: Array) -> Array:
    """Count the points within about a thousandth of the domain of each knot."""
    x, _, weights = data.points
    near = (jnp.abs(x[:, None] - knots[..., None]) < 1 / 997) & (weights > 0)[:, None]
    return near.sum(axis=2, dtype=knots.dtype)


def _removal_costs(fit: "_LocalFit") -> Array:
    """Compute the rise in RSS if each knot lost its jump, which is `jump**2 / var(jump)`."""
    (shares, jumps), index = fit.jumps(), fit.jumping
    covariance = coefficient_covariance(fit.space, root_of(fit.factor), fit.breaks)
    blocks = jnp.moveaxis(covariance, 0, -1)[index[:, None], index[None]]
    return divide_or_zero(jumps**2, _quadratic(blocks, shares)).T


def trial_knots(knots: Array) -> Array:
    """List the positions that `change_scores` tries: a few in the span left of each knot."""
    left = pad_axis(knots, 1, -1, axis=1)[..., None]
    shares = _CUTS[None, None, 1:-1].astype(knots.dtype)
    return (left + shares * (knots[..., None] - left)).reshape(len(knots), -1)


def _insertion_gains(fit: "_LocalFit") -> Array:
    """Compute the fall in RSS from a new jump at each of the `trial_knots`.

    A new function g lowers the RSS by `(g'Wr)**2 / (g'Wg - g'WB (B'WB)^-1 B'Wg)`, where r holds the
    residuals. One knot must be spare.
    """
    space, order, (count, series) = fit.space, fit.order, fit.knots.shape
    positions = trial_knots(fit.knots.T).reshape(series, count, -1).transpose(2, 1, 0)

    # The new function is its head, on the trial knot's span, plus cut-off B-splines beyond it.
    head_square, head_terms, head_y = _head_sums(fit)
    head = mix(fit.extraction[:, :, :count], head_terms)
    tail = fit.blossoms(order, positions).swapaxes(0, 1)

    units = np.eye(order)[:, :, None, None] * np.ones((1, 1, count, 1))
    table = jnp.concatenate([fit.cut_off(jnp.asarray(unit)) for unit in units], axis=2)
    table, weighted, projected, solved = (
        array.reshape(-1, order, count, series) for array in (table, *fit.project(table))
    )
    tail_square = (table[:, :, None] * weighted[:, None]).sum(axis=0)
    tail_explained = (projected[:, :, None] * solved[:, None]).sum(axis=0)
    tail_scores = (table * fit.scores.reshape(-1, 1, 1, series)).sum(axis=0)

    own, columns = np.arange(count), space.columns[:count].T
    slots = np.arange(space.degree + 1)[:, None] * space.spans + own
    overlap = jnp.moveaxis(table[slots, :, own] - solved[columns, :, own], 2, 0)
    inverse = banded.blocks_of(banded.inverse_band(fit.factor), columns.T)

    unexplained = (
        head_square
        - _quadratic(inverse[:, :, None], head)
        + 2 * add_rows(tail * mix(overlap, head))
        + _quadratic((tail_square - tail_explained)[:, :, None], tail)
    )
    size = head_square + _quadratic(tail_square[:, :, None], tail)
    score = head_y - add_rows(head * fit.local[:, None, :count])
    score += add_rows(tail * tail_scores[:, None])
    resolved = jnp.where(unexplained > _LEAST_UNEXPLAINED * size, unexplained, 0)
    return divide_or_zero(score**2, resolved).T.reshape(series, -1)


class _LocalFit:
    """A least-squares fit, kept span by span. Series lie along the last axis."""

    def __init__(self, space: Space, data: Standardised, knots: Array) -> None:
        knots = jnp.broadcast_to(knots, (data.points.series, knots.shape[1]))
        self.space, self.data, self.knots = space, data, knots.T
        self.order = space.degree + 1 - space.multiplicity
        self.breaks = jnp.pad(knots, ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1)))
        self.knot_vector = space.knot_vector(self.breaks).T
        design = SpanDesign(space, self.breaks, data.points.x)
        self.extraction = design.extraction
        products, loads = _moments(design, data)
        self.blocks, right_side = design.blocks(products), times(self.extraction, loads)
        equations = BandedEquations(space, self.breaks, None)
        gram = damped(equations, design.gram(products))
        self.factor = equations.invert(gram, Prior(jnp.zeros((0, 1)))).factor
        self.unknowns = banded.solve(self.factor, design.gathered(loads))
        self.polynomials = design.polynomials(self.unknowns)
        self.local = design.local(self.unknowns)
        self.scores = right_side - times(self.blocks, self.local)
        # This form is right for any coefficients, so errors in them count only squared.
        self.rss = 1 - add_rows(self.local * (right_side + self.scores)).sum(axis=0)

    @property
    def straddling(self) -> np.ndarray:
        """The indices of the B-splines that are nonzero on both sides of a knot, `(order, K)`."""
        first = self.space.multiplicity * np.arange(1, self.space.spans)
        return np.arange(self.order)[:, None] + first

    @property
    def jumping(self) -> np.ndarray:
        """The indices of the B-splines whose derivative jumps at each knot, `(order + 2, K)`."""
        return np.arange(-1, self.order + 1)[:, None] + self.straddling[0]

    def jumps(self) -> tuple[Array, Array]:
        """Return the jumps of the `jumping` B-splines and of the fit. Spare knots have none."""
        degree, repeats, index = self.space.degree, self.space.multiplicity, self.jumping
        others = np.arange(self.order + 1)[:, None, None] + index
        others += repeats * (others >= self.straddling[0] + self.order)
        distances = functools.reduce(
            jnp.multiply, self.knots[None, None] - self.knot_vector[others]
        )
        support = self.knot_vector[index + degree + 1] - self.knot_vector[index]
        scale = (-1) ** (self.order + 1) * math.comb(degree, self.order)
        shares = divide_or_zero(scale * support, jnp.where(self.knots[None] < 1, distances, 0))
        coefficients = self.space.bspline_coefficients(self.unknowns, self.breaks)
        return shares, add_rows(shares * coefficients[index])

    def blossoms(self, power: int, centres: Array) -> Array:
        """Expand `(x - centres)**power` in the `straddling` B-splines, by Marsden's identity.

        Centres are `(m, K, series)`, and the result is `(m, order, K, series)`.
        """
        degree = self.space.degree
        sums: list[AnyArray] = [1.0] + [0.0] * power
        for inner in range(1, degree + 1):
            distance = self.knot_vector[self.straddling + inner][None] - centres[:, None]
            sums = [1.0] + [more + fewer * distance for fewer, more in itertools.pairwise(sums)]
        live = jnp.broadcast_to(self.knots[None, None] < 1, distance.shape)
        return jnp.where(live, sums[-1] / math.comb(degree, power), 0)

    def cut_off(self, coefficients: Array) -> Array:
        """For each knot, combine the parts of its `straddling` B-splines to the right of it.

        Up to a spline, that part is minus the left one. The shorter of the two loses no digits.

        Args:
            coefficients: `(order, K, series)`.

        Returns:
            `(degree + 1, spans, K, series)`: the coefficients of the B-splines on each span.
        """
        space, index = self.space, self.straddling
        middle = (self.knot_vector[index] + self.knot_vector[index + space.degree + 1]) / 2
        on_left = jnp.where(self.knots[None] < middle, coefficients, 0)
        span = np.arange(space.spans)[:, None]
        bspline = np.arange(space.degree + 1)[:, None, None] + space.multiplicity * span
        beyond = (span > np.arange(space.spans - 1))[None, ..., None]
        parts = [
            jnp.where(
                (bspline == which)[..., None],
                jnp.where(beyond, (whole - left)[None, None], -left[None, None]),
                0,
            )
            for which, whole, left in zip(index, coefficients, on_left, strict=True)
        ]
        return materialise(add_rows(parts))

    def project(self, table: Array) -> tuple[Array, Array, Array]:
        """For functions F from `cut_off`, return `B'WF` by span, its total, and the fit to F."""
        space = self.space
        weighted = materialise(times(self.blocks[:, :, :, None], table))
        flat = weighted.reshape(*weighted.shape[:2], -1)
        projected = banded.add_up_vector(flat, space.columns, space.size)
        projected = projected.reshape(space.size, *weighted.shape[2:])
        return weighted, projected, jax.vmap(banded.solve, (None, 1), 1)(self.factor, projected)

    def instability(self) -> Array:
        excess = overshoot(self.breaks, self.polynomials, self.data.x_range, self.data.y_range)
        undetermined = jnp.where(self.factor.condition < _MOST_CONDITION, 0, UNDETERMINED)
        return jnp.where(excess <= MOST_OVERSHOOT, undetermined, SPIKING).astype(self.rss.dtype)


def _moments(design: SpanDesign, data: Standardised) -> tuple[Array, Array]:
    """`SpanDesign.moments`, with the ridge as points of y = 0 spread evenly over the domain."""
    _, y, weights = data.points
    products, loads = design.moments(weights, weights * y)
    top, powers = 2 * design.space.degree, range(design.space.degree + 1)
    integrals = np.array([[1 / (top + 1) / math.comb(top, i + j) for j in powers] for i in powers])
    mass = jnp.diff(design.breaks).T * data.ridge[None]
    return products + integrals[..., None, None] * mass[None, None], loads


def _quadratic(matrix: Array, vector: Array) -> Array:
    """Compute `v' A v` over the leading axes, elementwise over the rest."""
    return add_rows(vector * times(matrix, vector))


def _head_sums(fit: _LocalFit) -> tuple[Array, ...]:
    """Compute weighted sums of each trial knot's truncated power h, over the knot's own span.

    Returns:
        Those of `h * h`, of h times each Bernstein term (first axis), and of `h * y`; each
        ends in the axes `(trials, K, series)`.
    """
    space, degree, count, points = fit.space, fit.space.degree, len(fit.knots), fit.data.points
    left, right = fit.breaks[:, :-2, None], fit.breaks[:, 1:-1, None]
    edges = (left + _CUTS[None, None, :-1] * (right - left)).reshape(len(left), -1)
    cells = dataclasses.replace(space, spans=edges.shape[1])
    design = SpanDesign(cells, jnp.concatenate([edges, fit.breaks[:, -1:]], axis=1), points.x)
    products, right_side = _moments(design, fit.data)
    products = products.reshape(degree + 1, degree + 1, count, len(_CUTS) - 1, -1)
    right_side = right_side.reshape(products.shape[1:])
    scale = (right - left)[..., 0].T[None] ** fit.order

    def sums(natural_end: bool) -> tuple[Array, ...]:
        heads, terms = _on_cells(degree, fit.order, natural_end)
        partners = np.concatenate([heads[None], np.repeat(terms[:, None], len(heads), axis=1)])
        mixed = einsum("ptcij,ijkcs->ptks", heads[..., None] * partners[..., None, :], products)
        with_y = einsum("tci,ikcs->tks", heads, right_side)
        return scale**2 * mixed[0], scale[None] * mixed[1:], scale * with_y

    if space.ends != "natural":
        return sums(False)
    return tuple(
        jnp.where(jnp.broadcast_to(fit.knots == 1, last.shape), last, other)
        for last, other in zip(sums(True), sums(False), strict=True)
    )


@functools.cache
def _on_cells(degree: int, order: int, natural_end: bool) -> tuple[np.ndarray, np.ndarray]:
    """Express a span's truncated powers and Bernstein terms on the cells between the `_CUTS`.

    At a `natural_end` of the domain, the powers lose their curvature to the last term.

    Returns:
        `(trials, cells, degree + 1)` and `(degree + 1, cells, degree + 1)`.
    """
    cells = list(itertools.pairwise(_CUTS))

    def product(factors: list[tuple[float, float]]) -> np.ndarray:
        """Multiply linear functions, each given by its values at the two ends of a cell."""
        return functools.reduce(
            np.convolve, factors + [(1, 1)] * (degree - len(factors)), np.ones(1)
        )

    heads = np.array(
        [[(a >= t) * product([(a - t, b - t)] * order) for a, b in cells] for t in _CUTS[1:-1]]
    )
    terms = np.array(
        [
            [product([(a, b)] * j + [(1 - a, 1 - b)] * (degree - j)) for a, b in cells]
            for j in range(degree + 1)
        ]
    )
    return heads - natural_end * (1 - _CUTS[1:-1, None, None]) * terms[-1], terms
