"""What moving, removing or inserting a knot does to the RSS of a least-squares spline.

All three follow from each span's sums over its points and one banded factorisation. At a
knot t the spline gains a term `jump * (x - t)_+**order`. Removing the knot sets the jump to
zero, moving it adds a multiple of the next lower power, and a new knot adds such a term.

Truncated powers are too ill-conditioned to compute with. But up to a spline, each is a sum of
the B-splines that straddle t, cut off at t, and those are local.

The domain is [0, 1]. Knots are distinct, except for the spare ones that are parked on 1.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, einsum, pad_axis
from jaxsplines._backend.fusion import materialise
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points, screen
from jaxsplines._linalg import banded
from jaxsplines._solve.design import Design, mix, times
from jaxsplines._solve.variance import coefficient_covariance, root_of

# How far the curve may leave the range of y between the points, as a share of that range.
_MOST_OVERSHOOT = 0.5
_MOST_CONDITION = 1e10
_RIDGE = 1e-14
# A new function that the spline explains up to this share of its square is lost in rounding.
_LEAST_NOVELTY = 1e-10
# Each span is cut here for trial knots. They crowd towards the ends, to find multiple knots.
_CUTS = (1 - np.cos(np.linspace(0, np.pi, 13))) / 2


class Standardised(NamedTuple):
    """Finite points on the unit domain, whose weights and weighted squares each sum to 1."""

    points: Points
    x_range: Array
    """`(series, 2)`, as is `y_range`."""
    y_range: Array


class Slope(NamedTuple):
    """The RSS near given knots."""

    rss: Array
    gradient: Array
    """`(series, K)`."""
    curvature: Array
    """Gauss and Newton's part of the Hessian, `(series, K, K)`."""
    wild: Array
    """1 if the points leave the curve undetermined, or it spikes between them; else 0."""


def standardise(points: Points, domain: Array) -> tuple[Standardised, Array]:
    """The points without their units, and the norm of the centred y; 0 for a failed series."""
    screening = screen(points)
    x, y, weights = points.made_safe(screening.level, screening.failed, domain)
    x = (x - domain[:, :1]) / (domain[:, 1:] - domain[:, :1])
    weights = divide_or_zero(weights, screening.total_weight[:, None])
    weights = jnp.where(screening.failed[:, None], 0, weights)

    def range_of(values: Array) -> Array:
        ends = [jnp.where(weights > 0, sign * values, jnp.inf).min(axis=1) for sign in (1, -1)]
        return jnp.where(screening.failed[:, None], 0, jnp.stack([ends[0], -ends[1]], axis=1))

    y_range = range_of(y)
    spread = jnp.sqrt((weights * y**2).sum(axis=1))
    spread = jnp.where(y_range[:, 0] < y_range[:, 1], spread, 0)
    y, y_range = (divide_or_zero(a, spread[:, None]) for a in (y, y_range))
    norm = spread * jnp.sqrt(jnp.where(screening.failed, 0, screening.total_weight))
    return Standardised(Points(x, y, weights), range_of(x), y_range), norm


def slope(space: Space, data: Standardised, knots: Array) -> Slope:
    """The RSS at `(series, K)` knots, with its derivatives."""
    fit = _LocalFit(space, data, knots)
    power = fit.blossoms(fit.order - 1, fit.knots[None])[0]
    table = fit.cut_off(-fit.order * fit.jumps()[1][None] * power)
    weighted, projected, solved = fit.project(table)
    rows = functools.partial(jnp.reshape, shape=(-1, *table.shape[2:]))
    left = jnp.concatenate([rows(table), projected])
    right = jnp.concatenate([rows(weighted), -solved])
    curvature = einsum("ajs,aks->sjk", *materialise((left, right)))
    gradient = -2 * (table * fit.scores[:, :, None]).sum(axis=(0, 1))
    return Slope(fit.rss, gradient.T, 2 * curvature, fit.is_wild().astype(fit.rss.dtype))


def change_scores(
    space: Space, data: Standardised, knots: Array, inserting: Array
) -> tuple[Array, Array]:
    """What each removal would cost, or if `inserting`, what each insertion would gain.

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


def _removal_costs(fit: "_LocalFit") -> Array:
    """The rise in RSS if each knot lost its jump."""
    (shares, jumps), index = fit.jumps(), fit.jumping
    covariance = coefficient_covariance(fit.space, root_of(fit.factor), fit.breaks)
    blocks = jnp.moveaxis(covariance, 0, -1)[index[:, None], index[None]]
    return divide_or_zero(jumps**2, _quadratic(blocks, shares)).T


def trial_knots(knots: Array) -> Array:
    """The positions that `change_scores` tries: a few in the span left of each knot."""
    left = pad_axis(knots, 1, -1, axis=1)[..., None]
    shares = _CUTS[None, None, 1:-1].astype(knots.dtype)
    return (left + shares * (knots[..., None] - left)).reshape(len(knots), -1)


def _insertion_gains(fit: "_LocalFit") -> Array:
    """The fall in RSS from a new jump at each of the `trial_knots`. One knot must be spare."""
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
    row, column = columns[:, None], columns[None]
    inverse = banded.inverse_band(fit.factor)[np.minimum(row, column), np.abs(row - column)]

    novelty = (
        head_square
        - _quadratic(inverse[:, :, None], head)
        + 2 * add_rows(tail * mix(overlap, head))
        + _quadratic((tail_square - tail_explained)[:, :, None], tail)
    )
    size = head_square + _quadratic(tail_square[:, :, None], tail)
    score = head_y - add_rows(head * fit.local[:, None, :count])
    score += add_rows(tail * tail_scores[:, None])
    gains = divide_or_zero(score**2, jnp.where(novelty > _LEAST_NOVELTY * size, novelty, 0))
    return gains.T.reshape(series, -1)


class _LocalFit:
    """A least-squares fit, kept span by span. Series lie along the last axis."""

    def __init__(self, space: Space, data: Standardised, knots: Array) -> None:
        knots = jnp.broadcast_to(knots, (data.points.series, knots.shape[1]))
        self.space, self.data, self.knots = space, data, knots.T
        self.order = space.degree + 1 - space.multiplicity
        self.breaks = jnp.pad(knots, ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1)))
        self.knot_vector = space.knot_vector(self.breaks).T
        x, y, weights = data.points
        design = Design(space, self.breaks, x)
        self.extraction = design.extraction
        products, loads = design.moments(weights, weights * y)
        self.blocks = mix(self.extraction, mix(self.extraction, products).swapaxes(0, 1))
        loads = times(self.extraction, loads)

        gram = banded.add_up_band(self.blocks, space.columns, space.size, space.width)
        ridge = _RIDGE * gram[:, :1] + space.idle(self.breaks)[:, None]
        self.factor = banded.factorise(banded.add(gram, ridge))
        total = banded.add_up_vector(loads, space.columns, space.size)
        self.unknowns = banded.solve(self.factor, total)
        self.local = design.local(self.unknowns)
        self.scores = loads - times(self.blocks, self.local)
        # This form is right for any coefficients, so errors in them count only squared.
        self.rss = 1 - add_rows(self.local * (loads + self.scores)).sum(axis=0)

    @property
    def straddling(self) -> np.ndarray:
        """`(order, K)`: the B-splines that are nonzero on both sides of each knot."""
        first = self.space.multiplicity * np.arange(1, self.space.spans)
        return np.arange(self.order)[:, None] + first

    @property
    def jumping(self) -> np.ndarray:
        """`(order + 2, K)`: the B-splines whose derivative of that order jumps at each knot."""
        return np.arange(-1, self.order + 1)[:, None] + self.straddling[0]

    def jumps(self) -> tuple[Array, Array]:
        """The jumps of the `jumping` B-splines, and those of the fit; 0 at spare knots."""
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
        """The coefficients of the `straddling` B-splines in `(x - centres)**power`, by Marsden.

        Centres are `(m, K, series)`, and the result is `(m, order, K, series)`.
        """
        degree = self.space.degree
        sums: list[Any] = [1.0] + [0.0] * power
        for inner in range(1, degree + 1):
            distance = self.knot_vector[self.straddling + inner][None] - centres[:, None]
            sums = [1.0] + [more + fewer * distance for fewer, more in itertools.pairwise(sums)]
        live = jnp.broadcast_to(self.knots[None, None] < 1, distance.shape)
        return jnp.where(live, sums[-1] / math.comb(degree, power), 0)

    def cut_off(self, coefficients: Array) -> Array:
        """For each knot, a sum of the parts of its `straddling` B-splines to the right of it.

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
        return materialise(functools.reduce(jnp.add, parts))

    def project(self, table: Array) -> tuple[Array, Array, Array]:
        """For functions F in `cut_off`'s form: `B'WF` by span and in all, and F's own fit."""
        space = self.space
        weighted = materialise(times(self.blocks[:, :, :, None], table))
        flat = weighted.reshape(*weighted.shape[:2], -1)
        projected = banded.add_up_vector(flat, space.columns, space.size)
        projected = projected.reshape(space.size, *weighted.shape[2:])
        return weighted, projected, jax.vmap(banded.solve, (None, 1), 1)(self.factor, projected)

    def is_wild(self) -> Array:
        """Whether the fit is undetermined, or far outside the range of y within that of x."""
        degree, (first, last), (low, high) = self.space.degree, *(a.T for a in self.data[1:])
        u = np.linspace(0, 1, 2 * degree)[:, None, None]
        terms = mix(self.extraction.swapaxes(0, 1), self.local[:, None])
        curve = sum(term * u**j * (1 - u) ** (degree - j) for j, term in enumerate(terms))
        left, right = self.breaks.T[None, :-1], self.breaks.T[None, 1:]
        x = left + u * (right - left)
        inside = (left < right) & (x >= first[None, None]) & (x <= last[None, None])
        distance = jnp.where(inside, jnp.abs(curve - (high + low)[None, None] / 2), 0)
        tame = distance.max(axis=(0, 1)) <= (0.5 + _MOST_OVERSHOOT) * (high - low)
        return ~(tame & (self.factor.condition < _MOST_CONDITION))


def _quadratic(matrix: Array, vector: Array) -> Array:
    """`v' A v` over the leading axes, elementwise over the rest."""
    return add_rows(vector * times(matrix, vector))


def _head_sums(fit: _LocalFit) -> tuple[Array, Array, Array]:
    """Over each trial knot's span, the weighted sums of its truncated power h.

    Returns:
        Those of `h * h`, of h times each Bernstein term (first axis), and of `h * y`; each
        ends in the axes `(trials, K, series)`.
    """
    space, degree, count, points = fit.space, fit.space.degree, len(fit.knots), fit.data.points
    left, right = fit.breaks[:, :-2, None], fit.breaks[:, 1:-1, None]
    edges = (left + _CUTS[None, None, :-1] * (right - left)).reshape(len(left), -1)
    cells = dataclasses.replace(space, spans=edges.shape[1])
    design = Design(cells, jnp.concatenate([edges, fit.breaks[:, -1:]], axis=1), points.x)
    products, loads = design.moments(points.weights, points.weights * points.y)
    products = products.reshape(degree + 1, degree + 1, count, len(_CUTS) - 1, -1)
    loads = loads.reshape(products.shape[1:])
    scale = (right - left)[..., 0].T[None] ** fit.order

    def sums(natural_end: bool) -> tuple[Array, ...]:
        heads, terms = _on_cells(degree, fit.order, natural_end)
        partners = np.concatenate([heads[None], np.repeat(terms[:, None], len(heads), axis=1)])
        mixed = einsum("ptcij,ijkcs->ptks", heads[..., None] * partners[..., None, :], products)
        with_y = einsum("tci,ikcs->tks", heads, loads)
        return scale**2 * mixed[0], scale[None] * mixed[1:], scale * with_y

    if space.ends != "natural":
        square, terms, with_y = sums(False)
    else:
        square, terms, with_y = (
            jnp.where(jnp.broadcast_to(fit.knots == 1, last.shape), last, other)
            for last, other in zip(sums(True), sums(False), strict=True)
        )
    return square, terms, with_y


@functools.cache
def _on_cells(degree: int, order: int, natural_end: bool) -> tuple[np.ndarray, np.ndarray]:
    """A span's truncated powers and Bernstein terms, in the terms of the cells between `_CUTS`.

    At a `natural_end` of the domain, the powers lose their curvature to the last term.

    Returns:
        `(trials, cells, degree + 1)` and `(degree + 1, cells, degree + 1)`.
    """
    cells = list(itertools.pairwise(_CUTS))

    def product(factors: list) -> np.ndarray:
        """Of linear functions, each given by its values at the two ends of a cell."""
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
