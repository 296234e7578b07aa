"""Penalised spline fits by dense normal equations in 200-digit decimal arithmetic.

A row of a matrix is a dict from columns to values. Equalities are rows of a vast weight.
"""

import bisect
import decimal
import functools
import math
from decimal import Decimal
from typing import NamedTuple

import numpy as np

_DIGITS = decimal.Context(prec=200)
_VAST, _TINY, _ZERO, _ONE = map(Decimal, ("1e55", "1e-55", 0, 1))


def precisely(function):
    @functools.wraps(function)
    def wrapped(*arguments, **options):
        with decimal.localcontext(_DIGITS):
            return function(*arguments, **options)

    return wrapped


def decimals(values):
    return [Decimal(float(value)) for value in values]


def _dot(row, vector):
    return sum(value * vector[j] for j, value in row.items())


def _mix(*terms):
    mixed = {}
    for factor, row in terms:
        for j, value in row.items():
            mixed[j] = mixed.get(j, 0) + factor * value
    return mixed


class Space:
    """The splines on the range of x, which is mapped to [0, 1]."""

    @precisely
    def __init__(self, x, knots, degree=3, ends="free"):
        self.start, end = decimals([min(x), max(x)])
        self.length, self.degree = end - self.start, degree
        inner = [(knot - self.start) / self.length for knot in decimals(knots)]
        inner = [knot for knot in inner if 0 < knot < 1]
        self.knots = [_ZERO] * (degree + 1) + inner + [_ONE] * (degree + 1)
        self.size = len(inner) + degree + 1
        self.design = self.rows(x)
        self.equalities = []
        if ends == "natural":
            self.equalities = [self._row(_ZERO, 2), self._row(_ONE, 2)]
        if ends == "periodic":
            self.equalities = [
                _mix((1, self._row(_ZERO, order)), (-1, self._row(_ONE, order)))
                for order in range(degree)
            ]

    @precisely
    def rows(self, x):
        return [self._row((value - self.start) / self.length) for value in decimals(x)]

    @functools.cached_property
    def bending(self):
        """Weighted rows whose squares add up to a cubic's integral of f''**2, by Simpson's rule."""
        rows = []
        for span in range(self.degree, self.size):
            left, right = self.knots[span : span + 2]
            for weight, at in (1, left), (4, (left + right) / 2), (1, right):
                if right > left:
                    rows.append((weight * (right - left) / 6, self._row(at, 2, span)))
        return rows

    def _row(self, at, derivative=0, span=None):
        knots = self.knots
        if span is None:
            span = min(max(bisect.bisect_right(knots, at) - 1, self.degree), self.size - 1)
        row = {span: _ONE}
        for degree in range(1, self.degree + 1):
            lower, row = row, {}
            for j, value in lower.items():
                left, right = knots[j], knots[j + degree]
                sloped = degree > self.degree - derivative
                value /= right - left
                row[j] = row.get(j, 0) + value * (degree if sloped else at - left)
                row[j - 1] = row.get(j - 1, 0) + value * (-degree if sloped else right - at)
        return row


class _Equations:
    """The `L D L'` factors of a sum of weighted outer products of rows."""

    def __init__(self, size, weighted_rows):
        self.matrix = matrix = [{j: _TINY} for j in range(size)]
        for weight, row in weighted_rows:
            for i, value in row.items():
                scaled, target = weight * value, matrix[i]
                for j, other in row.items():
                    if j >= i:
                        target[j] = target.get(j, 0) + scaled * other
        for i, row in enumerate(matrix):
            for j in row.keys() - {i}:
                ratio, target = row[j] / row[i], matrix[j]
                for k, value in row.items():
                    if k >= j:
                        target[k] = target.get(k, 0) - ratio * value

    def halfway(self, load):
        load = [load.get(j, 0) for j in range(len(self.matrix))]
        for i, row in enumerate(self.matrix):
            load[i] /= row[i]
            for j, value in row.items():
                if j > i:
                    load[j] -= value * load[i]
        return load

    def solve(self, load):
        result = self.halfway(load)
        for i, row in reversed(list(enumerate(self.matrix))):
            result[i] -= sum(value * result[j] for j, value in row.items() if j > i) / row[i]
        return result

    def variance(self, row):
        return sum(value**2 * self.matrix[i][i] for i, value in enumerate(self.halfway(row)))


def _mean_and_variance(family, link):
    if family == "gaussian":
        return link, 1
    odds = link.exp(decimal.Context(prec=50))
    return (odds, odds) if family == "poisson" else (odds / (1 + odds), odds / (1 + odds) ** 2)


class Answer(NamedTuple):
    coefficients: list
    fitted: np.ndarray
    """On the link's scale."""
    rss: float
    misfit: Decimal
    """The RSS plus the penalty."""
    equations: _Equations
    weighted_rows: list

    @precisely
    def at(self, rows):
        return np.array([float(_dot(row, self.coefficients)) for row in rows])

    @precisely
    def leverages(self):
        return np.array([float(w * self.equations.variance(row)) for w, row in self.weighted_rows])


@precisely
def solve(space, y, weights, lam=0.0, family="gaussian", increasing=False, start=None):
    """The exact fit, or None if Newton's method from the links `start` finds no optimum."""
    y, weights = decimals(y), decimals(weights)
    prior = [(_VAST, row) for row in space.equalities]
    if lam:
        strength = _VAST if lam == np.inf else Decimal(float(lam)) / space.length**3
        prior += [(strength * weight, row) for weight, row in space.bending]

    links = [_ZERO] * len(y) if start is None else decimals(start)
    steps = [{j: -_ONE, j + 1: _ONE} for j in range(space.size - 1)] if increasing else []
    bound = set()
    for _ in range(500 if increasing else 40):
        moments = [_mean_and_variance(family, link) for link in links]
        terms = list(zip(weights, moments, links, y, space.design, strict=True))
        data = [(w * variance, row) for w, (_, variance), _, _, row in terms]
        load = _mix(*((w * (v * link + y - mean), row) for w, (mean, v), link, y, row in terms))
        equations = _Equations(space.size, data + prior + [(_VAST, steps[j]) for j in bound])
        coefficients = equations.solve(load)
        previous, links = links, [_dot(row, coefficients) for row in space.design]
        # Murty's rule: exchange the first inequality that is wrong.
        wrong = [j for j, row in enumerate(steps) if (_dot(row, coefficients) < 0) != (j in bound)]
        bound ^= set(wrong[:1])
        moved = max(abs(a - b) for a, b in zip(links, previous, strict=True))
        if not wrong and (family == "gaussian" or moved < 1e-8):
            rss = sum(w * (a - b) ** 2 for w, a, b in zip(weights, y, links, strict=True))
            misfit = rss + sum(weight * _dot(row, coefficients) ** 2 for weight, row in prior)
            return Answer(coefficients, np.array(links, float), float(rss), misfit, equations, data)
        if family != "gaussian" and max(map(abs, links)) > 1e5:
            break
    return None


@precisely
def reml(space, y, weights, lam):
    """Minus twice the restricted log-likelihood of a Gaussian fit, up to a constant."""
    answer, rough = solve(space, y, weights, lam), decimal.Context(prec=20)
    determinant = math.prod(row[i] for i, row in enumerate(answer.equations.matrix))
    determinant /= Decimal(float(lam)) ** (space.size - len(space.equalities) - 2)
    return float((len(y) - 2) * answer.misfit.ln(rough) + determinant.ln(rough))
