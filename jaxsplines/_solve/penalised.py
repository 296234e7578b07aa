"""Penalised normal equations, `(B'WB + lam S) c = B'Wy`, for lam from 0 to infinity.

The unknowns are split as `Penalty` describes. The penalised part has a banded matrix, and
the few unpenalised directions are eliminated after it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, pad_axis, typical_log
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points, screen
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import banded
from jaxsplines._solve.bridge import bridge_penalty
from jaxsplines._solve.criteria import LEAST_RELATIVE_MISFIT, STIFF_MARGIN, Evidence, Smoother
from jaxsplines._solve.design import Design, make_design
from jaxsplines._solve.penalties import Penalty

# Ratios of the penalty's scale to the Gram matrix's.
_BRIDGE_STRENGTH = 1e-12
_FAINTEST = 1e-8
_STIFFEST_WITH_HIDDEN = 1e12
# This far above the top of the search, lam is infinite in float64.
_LOG_INFINITE = 33.0
_REFINEMENTS = 3
_LARGEST_CONDITION = 1e13
_LEAST_RELATIVE_PIVOT = 1e-15


class Inverse(NamedTuple):
    """`(B'WB + lam S)^-1`: a band's inverse on the free unknowns, plus `spread' spread`."""

    factor: banded.Factor
    free: Array
    spread: Array
    """`(m, size, series)`."""
    null_part: Array
    """The part of `spread` that is not penalised."""
    log_determinant: Array

    def parts(self, vector: Array) -> tuple[Array, Array]:
        """The product with `(size, series)`, and the part of it that is penalised."""
        shares = (self.spread * vector[None]).sum(axis=1, keepdims=True)
        bent = banded.solve(self.factor, jnp.where(self.free, vector, 0))
        bent = sum(shares * (self.spread - self.null_part), bent)
        return sum(shares * self.null_part, bent), bent

    def band(self) -> Array:
        """The entries that lie within the band."""
        band = jnp.where(self.free[:, None], banded.inverse_band(self.factor), 0)
        return sum((_shifted(row, band.shape[1]) * row[:, None] for row in self.spread), band)


class PenalisedSolution(NamedTuple):
    """The solution of each series' equations."""

    unknowns: Array
    """`(size, series)`."""
    edf: Array
    status: Array


class NormalEquations:
    """A Gram band and a penalty, ready to be solved at any `strength`, which is lam in the
    penalty's unit. A faint bridge settles whatever neither of them determines."""

    def __init__(self, space: Space, breaks: Array, gram: Array, penalty: Penalty) -> None:
        self.penalty, self.idle = penalty, space.idle(breaks)
        self.gram = jnp.where(self.idle[:, None], 0, gram)
        stiffness = penalty.band()
        weight, stiffest = (lax.stop_gradient(a[:, 0].max(axis=0)) for a in (self.gram, stiffness))
        # A series that failed has no weight, and gets a stand-in that keeps its gradient finite.
        stand_in = jnp.broadcast_to(weight == 0, (space.size, 1, len(weight))).astype(gram.dtype)
        weight, stiffest = (jnp.where(a > 0, a, 1) for a in (weight, stiffest))
        self.bridge = _BRIDGE_STRENGTH * weight[None, None] * bridge_penalty(space, breaks)
        bridged = banded.add(banded.add(self.gram, stand_in), self.bridge)
        self.pulls = jax.vmap(banded.multiply, (None, 0))(bridged, penalty.null)
        pins = (~penalty.free[:, None]).astype(gram.dtype)
        self.free_gram = banded.add(_restricted(bridged, penalty.free), pins)
        self.free_stiffness = _restricted(stiffness, penalty.free)
        self.rank = penalty.free.sum(axis=0) - penalty.hidden
        self.nullity = len(penalty.null) + penalty.hidden

        # The range of log(strength) over which the fit changes, and the largest strength.
        self.lower = jnp.log(_FAINTEST / stiffest) + typical_log(self.gram[:, 0])
        upper = jnp.log(space.size * weight) - lax.stop_gradient(penalty.log_softest)
        ceiling = jnp.log(_STIFFEST_WITH_HIDDEN * weight / stiffest)
        ceiling = jnp.where(penalty.hidden > 0, ceiling, upper + STIFF_MARGIN + _LOG_INFINITE)
        self.upper, self.most = jnp.minimum(upper + STIFF_MARGIN, ceiling), jnp.exp(ceiling)

    def invert(self, strength: Array) -> Inverse:
        """Factor the equations."""
        free, null = self.penalty.free, self.penalty.null
        matrix = banded.add(
            self.free_gram, self._capped(strength)[None, None] * self.free_stiffness
        )
        factor = banded.factorise(matrix)
        log_determinant = jnp.log(factor.pivots).sum(axis=0)
        bent = jax.vmap(banded.solve, (None, 0))(factor, jnp.where(free[None], self.pulls, 0))
        # Gram-Schmidt on the null directions, once the penalised part has taken its share.
        columns = jnp.stack(jnp.broadcast_arrays(null - bent, null, self.pulls), axis=1)
        floors = _LEAST_RELATIVE_PIVOT * jnp.abs(null * self.pulls).sum(axis=1) + 1e-100
        done = []
        for floor in floors:
            first, columns = columns[0], columns[1:]
            pivot = jnp.maximum((first[0] * first[2]).sum(axis=0), lax.stop_gradient(floor))
            first *= lax.rsqrt(pivot)[None, None]
            overlaps = (columns[:, 2] * first[None, 0]).sum(axis=1)
            columns -= overlaps[:, None, None] * first[None]
            log_determinant += jnp.log(pivot)
            done.append(first)
        columns = jnp.stack(done) if done else columns
        return Inverse(factor, free, columns[:, 0], columns[:, 1], log_determinant)

    def evidence(self, strength: Array, projected: Array, total_squares: Array) -> Evidence:
        """For `projected = B'Wy` and `total_squares = y'Wy`."""
        strength = self._capped(strength)
        inverse = self.invert(strength)
        explained = (inverse.parts(projected)[0] * projected).sum(axis=0)
        log_determinant = inverse.log_determinant - self.rank * jnp.log(strength)
        return Evidence(total_squares - explained, log_determinant)

    def solve(self, strength: Array, projected: Array) -> PenalisedSolution:
        """Solve for `projected = B'Wy`, refining against the penalty's rows."""
        strength = self._capped(strength)
        inverse = self.invert(strength)

        def refine(index: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
            unknowns, bent = parts
            # The last step leaves the bridge out, which squares the bias that it causes.
            matrix = banded.add(self.gram, jnp.where(index < _REFINEMENTS - 1, self.bridge, 0))
            residual = projected - banded.multiply(matrix, unknowns)
            change = inverse.parts(residual - strength[None] * self.penalty.multiply(bent))
            return unknowns + change[0], bent + change[1]

        zeros = jnp.zeros_like(projected * inverse.factor.pivots)
        unknowns, _ = lax.fori_loop(0, _REFINEMENTS, refine, (zeros, zeros))
        band = inverse.band()
        edf = banded.trace_of_product(band, self.gram)
        deficient = banded.trace_of_product(band, self.bridge) > 0.5
        doubtful = ~deficient & ~(inverse.factor.condition < _LARGEST_CONDITION)
        status = flag(deficient, Status.RANK_DEFICIENT) | flag(doubtful, Status.ILL_CONDITIONED)
        edf = jnp.where(deficient & (strength == 0), jnp.round(edf), edf)
        return PenalisedSolution(unknowns, edf, status)

    def _capped(self, strength: Array) -> Array:
        return jnp.where(strength > self.most, self.most, strength)


class BasisSmoother(Smoother):
    """Penalised least squares in a spline space."""

    def __init__(self, space: Space, points: Points, breaks: Array, penalty: Penalty) -> None:
        self.space, self.breaks = space, breaks
        series = max(points.series, len(breaks))
        self.screening = screen(points, series)
        self.failed = self.screening.failed
        self.level = jnp.where(self.failed, 0, self.screening.level) * (len(penalty.null) > 0)
        x, y, weights = self.points = points.made_safe(self.level, self.failed, breaks)
        gram, self.projected = _normal_equations(space, series, breaks, x, weights, weights * y)
        self.equations = NormalEquations(space, breaks, gram, penalty)
        self.total_squares = (weights * y * y).sum(axis=1)

        self.n_points = self.capacity = self.screening.n_points.astype(y.dtype)
        self.nullity, self.log_unit = self.equations.nullity, penalty.log_unit
        self.lower, self.upper = self.equations.lower, self.equations.upper
        self.least_misfit = LEAST_RELATIVE_MISFIT * self.total_squares

    def evidence(self, strength: Array) -> Evidence:
        return self.equations.evidence(strength, self.projected, self.total_squares)

    def leave_one_out(self, strength: Array) -> Array:
        inverse, (x, y, weights) = self.equations.invert(strength), self.points
        design = Design(self.space, self.breaks, x)
        residuals = y - design.values(inverse.parts(self.projected)[0])
        slack = 1 - weights * variance_at_points(design, inverse.band())
        return (weights * divide_or_zero(residuals, slack) ** 2).sum(axis=1)


def _assemble(
    space: Space, series: int, breaks: Array, x: Array, weights: Array, values: Array
) -> tuple[Array, Array]:
    return make_design(space, breaks, x, series).normal_equations(weights, values)


_normal_equations = jax.custom_jvp(_assemble, nondiff_argnums=(0, 1))


@functools.partial(_normal_equations.defjvp, symbolic_zeros=True)
def _normal_equations_jvp(space: Space, series: int, primals: Any, tangents: Any) -> Any:
    """One pass makes both sums. That must not hide that y leaves the Gram matrix alone."""
    results = _normal_equations(space, series, *primals)
    if not any(isinstance(tangent, Array) for tangent in tangents[:3]):
        project = make_design(space, primals[0], primals[1], series).project
        return results, (SymbolicZero(jax.typeof(results[0])), project(tangents[3]))
    tangents = [t if isinstance(t, Array) else jnp.zeros(t.shape, t.dtype) for t in tangents]
    function = functools.partial(_assemble, space, series)
    return results, jax.jvp(function, primals, tuple(tangents))[1]


def variance_at_points(design: Design, inverse_band: Array) -> Array:
    """`b(x)' A^-1 b(x)` at the design's points, `(series, n)`."""
    row, column = design.space.columns.T[:, None], design.space.columns.T[None]
    blocks = inverse_band[np.minimum(row, column), np.abs(row - column)]
    for _ in range(2):
        blocks = add_rows(blocks[:, :, None] * design.extraction[:, None])
    terms = design.terms()
    first, second = np.triu_indices(len(terms))
    entries = design.at_points(blocks[first, second].mT)
    products = (
        (1 + (i != j)) * entry * terms[i] * terms[j]
        for i, j, entry in zip(first.tolist(), second.tolist(), entries, strict=True)
    )
    return functools.reduce(jnp.add, products)


def _shifted(values: Array, count: int) -> Array:
    """`(size, count, ...)`, holding `values[j + k]` or zero at `[j, k]`."""
    padded = pad_axis(values, 0, count)
    return jnp.stack([padded[k : k + len(values)] for k in range(count)], axis=1)


def _restricted(band: Array, free: Array) -> Array:
    """The band, with zeros in the rows and columns that are not free."""
    return jnp.where(free[:, None] & _shifted(free, band.shape[1]), band, 0)
