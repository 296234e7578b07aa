"""A model's problem as dense weighted rows, for series whose normal equations lose digits.

There is a row for each point, then for each square of each penalty, and last for each square of
the bridge. It is the problem of `problem.py`, at a cost of `rows * size**2` for each solve.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    divide_or_zero,
    einsum,
    for_each_series,
    pad_axis,
    where_rows,
)
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import dense
from jaxsplines._linalg.gram_schmidt import Orthogonalised, orthogonalise
from jaxsplines._optimise.active_set import search_faces
from jaxsplines._optimise.newton import without_derivative
from jaxsplines._solve.cone_equations import ConeEquations
from jaxsplines._solve.model import Inputs, Model
from jaxsplines._solve.rank import SINGULAR_CONDITION
from jaxsplines._solve.reweighting import DERIVATIVE_STEPS
from jaxsplines._solve.sums import Sums, sums_of

# The bridge's weight over that of the lightest row, and a strength that is infinite beside any.
_BRIDGE, _STIFFEST = 1e-30, 1e150
# Under a constraint: how far the softest bend may outweigh all the points.
_STIFFEST_IN_CONE = 1e10
# What a penalty acts on is determined, however faintly.
_PENALTY_GAUGE = 1e40
# Reweighting ends when no link moves by more than the tolerance. A link this far out has diverged.
_TOLERANCE, _MOST_STEPS, _LONGEST_STEP, _DIVERGED = 1e-7, 60, 2.0, 25.0
_LEAST_CURVATURE = 1e-60
# Below this share of its weight, a point's deviance is rounding, and its square is exact.
_CLOSE = 1e-10


class RowFit(NamedTuple):
    """The last least-squares solve of a `RowProblem`."""

    factors: Orthogonalised
    link: Array
    status: Array


class RowProblem:
    """A model on one tile of its inputs. By default the strengths are those of the inputs' lams."""

    def __init__(self, model: Model, inputs: Inputs, strength: Array | None = None) -> None:
        self.model, self.inputs, self.screening = model, inputs, model.screen(inputs)
        self.loss = model.loss(inputs, self.screening)
        self.equations = equations = model.equations(inputs)
        self.series, self.points = self.loss.weights.shape
        strength = equations.strength_for(inputs.lam) if strength is None else strength
        self.cone, most = None, jnp.array(_STIFFEST)
        if isinstance(equations, ConeEquations):
            self.cone = equations.cone
            if equations.penalty is not None:
                # A sum of edges is free of the penalty only to rounding, which must stay small.
                stiff = jnp.exp(-equations.penalty.log_softest) * self.screening.total_weight
                most = lax.stop_gradient(_STIFFEST_IN_CONE * stiff[None])
        self.strength = jnp.where(strength > most, most, strength)

        self.identity = equations.identity()
        directions, costless = equations.directions()
        self.directions = for_each_series(self.series, jnp.moveaxis(directions, -1, 0))

        penalties = [jnp.moveaxis(root, -1, 0) for root in equations.penalty_roots()]
        self.ends = np.cumsum([self.points, *(root.shape[2] for root in penalties)])
        prior = jnp.concatenate(
            for_each_series(self.series, [*penalties, self._bridge_root()]), axis=2
        )
        self.sizes = lax.stop_gradient(jnp.abs(prior).sum(axis=1))
        design = for_each_series(
            self.series, jax.vmap(self.loss.design.values, 0, 1)(self.identity)
        )
        self.design = jnp.where(self.loss.weights[:, None] > 0, design, 0)
        rows = jnp.concatenate([self.design, divide_or_zero(prior, self.sizes[:, None])], axis=2)
        index = np.arange(rows.shape[2])[None, None]
        exempt = costless.T[..., None] & (index >= self.points) & (index < self.ends[-1])
        self.columns = jnp.where(exempt, 0, einsum("sej,sjr->ser", self.directions, rows))

    def solve(self) -> RowFit:
        """The optimum, which JAX can differentiate."""
        family, y = self.loss.family, self.loss.y
        start = family.first_guess(y, self.loss.weights)
        held, status = jnp.zeros(self.directions.shape[:2], bool), jnp.zeros(self.series, jnp.int32)
        if self.cone is not None or not family.is_quadratic:
            start, held, status = without_derivative(lambda: self._search(start))

        def step(link: Array, _: None) -> tuple[Array, Orthogonalised]:
            factors = self._near(link, held)
            return self._link(factors), factors

        steps = 1 if family.is_quadratic else DERIVATIVE_STEPS
        link, every = lax.scan(step, start, length=steps)
        fit = RowFit(jax.tree.map(lambda a: a[-1], every), link, status)
        return where_rows(status == 0, fit, lax.stop_gradient(fit))

    def unknowns(self, fit: RowFit) -> Array:
        """`(size, series)`."""
        return einsum("se,sej->js", fit.factors.solution, self.directions)

    def spread(self, fit: RowFit, undetermined: Array | float) -> Array:
        """The R for which `R'R` is the unknowns' covariance, `(series, size, size)`.

        Args:
            undetermined: The standard error of what only the bridge decides.
        """
        factors = fit.factors
        scales = jnp.where(factors.dependent[..., None], undetermined, factors.scales)
        return einsum("ske,sej->skj", scales * factors.multiples, self.directions)

    def by_kind(self, values: Array) -> list[Array]:
        """Split `(series, rows)` values into those of the points, each penalty and the bridge."""
        return jnp.split(values, self.ends, axis=1)

    def deficient(self, fit: RowFit) -> Array:
        return (fit.factors.dependent & ~self.equations.idle.T).any(axis=1)

    def leverages(self, fit: RowFit) -> Array:
        return self.by_kind(fit.factors.leverages)[0]

    def edf(self, fit: RowFit) -> Array:
        edf = self.leverages(fit).sum(axis=1)
        return jnp.where((self.strength == 0).all(axis=0), jnp.round(edf), edf)

    def deviance_and_penalty(self, fit: RowFit) -> tuple[Array, Array]:
        loss, factors = self.loss, fit.factors
        squares, *penalties, _ = self.by_kind(factors.weights * factors.residuals**2)
        if not loss.family.is_quadratic:
            deviances = loss.weights * loss.family.deviances(loss.y, fit.link)
            squares = jnp.where(squares < _CLOSE * loss.weights, squares, deviances)
        zeros = jnp.zeros(self.series)
        return squares.sum(axis=1), sum((part.sum(axis=1) for part in penalties), zeros)

    def sums(self, fit: RowFit) -> Sums:
        loss = self.loss
        sums = sums_of(loss.family, loss.y, loss.weights, fit.link)
        # The link is only as exact as a heavy point's y, but the residuals are exact.
        weights, residuals = (
            self.by_kind(a)[0] for a in (fit.factors.weights, fit.factors.residuals)
        )
        pearson = (weights * residuals**2).sum(axis=1) / sums.unit**2
        deviance = self.deviance_and_penalty(fit)[0] / sums.unit**2
        squares = pearson if loss.family.is_quadratic else sums.residual_squares
        return sums._replace(residual_squares=squares, deviance=deviance, pearson=pearson)

    def log_determinant(self, fit: RowFit) -> Array:
        """As a `FreeInverse` has it."""
        pivots = fit.factors.pivots
        logs = jnp.log(jnp.where(fit.factors.dependent | (pivots == 0), 1, pivots)).sum(axis=1)
        log_strength = jnp.log(jnp.where(self.strength > 0, self.strength, 1))
        return logs - (self.equations.ranks * log_strength).sum(axis=0)

    def left_out_residuals(self, fit: RowFit) -> Array:
        """`(series, n)`: by how much the fit to the other points misses each."""
        factors, leverages = fit.factors, self.leverages(fit)
        # Where a leverage is near 1, `r / (1 - leverage)` is rounding over rounding. It is also
        # the multiple of a column that is 1 at that point alone. Few leverages exceed a half.
        count = min(2 * self.directions.shape[1], self.points)
        highest = lax.top_k(lax.stop_gradient(leverages), count)[1]
        pulses = jax.nn.one_hot(highest, factors.weights.shape[1], dtype=leverages.dtype)
        units = factors.scales * factors.columns
        # The first pass takes out the heavy rows, whose rounding hides the light ones.
        for _ in range(2):
            shares = einsum("sjr,skr->sjk", factors.weights[:, None] * units, pulses)
            pulses -= einsum("sjk,sjr->skr", shares, units)
        steps = factors.steps_along(pulses)
        residuals = divide_or_zero(self.by_kind(factors.residuals)[0], 1 - leverages)
        return jnp.put_along_axis(residuals, highest, steps, axis=1, inplace=False)

    def _bridge_root(self) -> Array:
        """`(series, size, size)`: with R'R the inverse of the bridge P, the rows of `R P`."""
        bridge = self.equations.bridge(jnp.ones((self.equations.terms, 1)))
        matrix = jax.vmap(self.equations.multiply, (None, 0))(bridge, self.identity).T
        floors = dense.relative_floors(matrix, 1 / SINGULAR_CONDITION)
        return einsum("srk,skj->sjr", dense.eliminate(matrix, floors).root, matrix)

    def _near(self, link: Array, held: Array) -> Orthogonalised:
        """Solve the least-squares problem that matches the loss at these links."""
        loss = self.loss
        _, residual, curvature = loss.family.expand(loss.y, link)
        curvature = jnp.where(curvature > _LEAST_CURVATURE, curvature, _LEAST_CURVATURE)
        target = link + residual / curvature - (0 if loss.offset is None else loss.offset)
        *penalties, bridge = self.by_kind(pad_axis(self.sizes**2, self.points, 0, axis=1))[1:]
        penalties = [rows * self.strength[j][:, None] for j, rows in enumerate(penalties)]
        weights = jnp.concatenate([loss.weights * curvature, *penalties], axis=1)
        lightest = lax.stop_gradient(jnp.min(weights, axis=1, where=weights > 0, initial=1))
        is_point = (np.arange(self.ends[-1]) < self.points)[None]
        gauge = jnp.where(weights > 0, jnp.where(is_point, 1.0, _PENALTY_GAUGE), 0)
        return orthogonalise(
            self.columns,
            pad_axis(target, 0, self.sizes.shape[1], axis=1),
            jnp.concatenate([weights, _BRIDGE * lightest[:, None] * bridge], axis=1),
            pad_axis(gauge, 0, bridge.shape[1], axis=1),
            (self.design**2).sum(axis=2).max(axis=1) / SINGULAR_CONDITION,
            held,
        )

    def _link(self, factors: Orthogonalised) -> Array:
        loss = self.loss
        curve = einsum("se,sen->sn", factors.solution, self.columns[..., : self.points])
        return jnp.where(loss.weights > 0, curve + (0 if loss.offset is None else loss.offset), 0)

    def _on_best_face(self, link: Array) -> tuple[Orthogonalised, Array]:
        """`_near` under any constraint, and whether its minimum was found."""
        if self.cone is None:
            return self._near(link, jnp.zeros(self.directions.shape[:2], bool)), jnp.array(True)

        def minimise(bound: Array) -> tuple[Orthogonalised, Array, Array]:
            factors = self._near(link, bound.T)
            room = jnp.where(bound.T, factors.steps_along(factors.columns), factors.solution)
            return factors, factors.solution.T, room.T

        return search_faces(
            minimise, jnp.broadcast_to(self.cone.applies, self.directions.shape[1::-1])
        )

    def _search(self, start: Array) -> tuple[Array, Array, Array]:
        """Reweight until the links settle. Returns them, the edges that are held, and flags.

        Beside a heavy point the objective cannot judge a step, so its length is limited instead.
        """

        def advance(carry: tuple) -> tuple:
            count, moving, link, held, found = carry
            factors, on_face = self._on_best_face(link)
            step, reach = self._link(factors) - link, _LONGEST_STEP + jnp.abs(link) / 8
            moved = link + jnp.clip(step, -reach, reach), factors.held, on_face & moving
            link, held, found = where_rows(moving, moved, (link, held, found))
            moving &= ~(jnp.abs(step).max(axis=1) < _TOLERANCE) & (
                not self.loss.family.is_quadratic
            )
            return count + 1, moving, link, held, found

        every, none = jnp.ones(self.series, bool), jnp.zeros(self.directions.shape[:2], bool)
        _, moving, link, held, found = lax.while_loop(
            lambda carry: (carry[0] < _MOST_STEPS) & carry[1].any(),
            advance,
            (0, every, start, none, every),
        )
        separated = moving & (jnp.abs(link).max(axis=1) > _DIVERGED)
        status = flag(separated, Status.SEPARATED)
        status |= flag(~separated & (moving | ~found), Status.NOT_CONVERGED)
        return start if self.loss.family.is_quadratic else link, held, status
