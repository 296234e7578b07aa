"""Additive models of a tile: a dense design, and one strength for each term.

Strengths are `(terms, series)`, and 0 for terms without a penalty.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._additive.design import Block, along_diagonal, side_by_side
from jaxsplines._backend.arithmetic import divide_or_zero, einsum, pad_axis, safe_sqrt
from jaxsplines._backend.tuning import Tuned
from jaxsplines._data.points import Points, screen
from jaxsplines._data.status import Status, flag
from jaxsplines._linalg import dense
from jaxsplines._solve.criteria import LEAST_RELATIVE_MISFIT
from jaxsplines._solve.families import Family, LikelihoodSums
from jaxsplines._solve.penalised import NormalEquations
from jaxsplines._solve.reweighting import (
    Expansion,
    Model,
    ModelSmoother,
    Reweighting,
    lower_bound,
)
from jaxsplines._solve.sums import Sums, sums_of

# Ratios to the Gram matrix's diagonal. The damping keeps a separated direction above rounding.
_BRIDGE_STRENGTH = 1e-9
_ALIASED = 1e-12
_NEARLY_ALIASED = 1e-9
_DAMPING = 1e-14
# Rank is judged at no more than this far above the faintest strength, lest the data round away.
_LOG_RANK_RANGE = 27.0
_REFINEMENTS = 3
# The standard error of what the data leave undetermined, in those of a single point.
_VAST = 100.0
_WEIGHTED_ELEMENTS = Tuned(cpu=0, accelerator=2**26)


class DenseModel(Model):
    """The intercept and the terms' blocks side by side. A state has one part."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.design = side_by_side([block.columns for block in blocks])
        self.stiffness = along_diagonal([block.stiffness for block in blocks])
        self.ends = np.cumsum([1, *(block.space.size - 1 for block in blocks)])
        self.owner = np.repeat(np.arange(len(blocks) + 1), np.diff(self.ends, prepend=0))
        self.ranks = jnp.zeros((len(blocks), 1))
        self.kept = jnp.ones((1, len(self.owner)), bool)
        self.bridge = jnp.zeros_like(self.stiffness)

    def values(self, unknowns: Array) -> Array:
        return dense.multiply(self.design, unknowns).T

    def project(self, values: Array) -> Array:
        if len(self.design) == 1:  # XLA would copy the design in order to transpose it.
            return einsum("sn,ni->si", values, self.design[0]).T
        return dense.multiply(self.design.mT, values.T)

    def gram(self, weights: Array) -> Array:
        """`B'WB`, a few series at a time, since the weighted design of all would be large."""

        @jax.checkpoint
        def of_series(index: Array) -> Array:
            design, weight = (a[index % len(a)] for a in (self.design, weights))
            return einsum("ni,nj->ij", design * weight[:, None], design)

        series = jnp.arange(max(len(self.design), len(weights)))
        together = _WEIGHTED_ELEMENTS() // self.design[0].size
        return lax.map(of_series, series, batch_size=together or None)

    def normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        return self.gram(weights), self.project(values)

    def pull(self, strength: Array, penalised: Array) -> Array:
        return self.per_unknown(strength) * dense.multiply(self.stiffness, penalised)

    def matrix(self, gram: Array, strength: Array) -> Array:
        """`B'WB + lam S`, bridged, with zeros for aliased unknowns."""
        matrix = gram * (1 + _DAMPING * np.eye(len(self.owner))[None]) + self.bridge
        matrix += self.per_unknown(strength).T[..., None] * self.stiffness
        return jnp.where(self.kept[:, None] & self.kept[..., None], matrix, 0)

    def invert(self, gram: Array, strength: Array) -> dense.Inverse:
        matrix, log_determinant = dense.invert(self.matrix(gram, strength))
        log_strength = jnp.log(jnp.where(strength > 0, strength, 1))
        return dense.Inverse(matrix, log_determinant - (self.ranks * log_strength).sum(axis=0))

    def solve(self, inverse: dense.Inverse, vector: Array) -> Array:
        return dense.multiply(inverse.matrix, vector)[None]

    def edf(self, gram: Array, inverse: dense.Inverse) -> Array:
        return (gram * inverse.matrix).sum(axis=(1, 2))

    def per_unknown(self, values: Array) -> Array:
        """Repeat `(terms, series)` values for each term's unknowns, after 0 for the intercept."""
        return pad_axis(values, 1, 0)[self.owner]

    def by_term(self, values: Array) -> list[Array]:
        """Split `(size, series)` values, leaving out the intercept."""
        return [values[start:end] for start, end in itertools.pairwise(self.ends)]


class AdditiveSolution(NamedTuple):
    """Each series' fit, in terms of the intercept and then every term's B-splines."""

    coefficients: Array
    spread: Array
    """`(series, size, coefficients)`: its Gram matrix is the covariance over sigma**2."""
    term_edf: Array
    sums: Sums | LikelihoodSums
    status: Array


class AdditiveSmoother(ModelSmoother):
    """An additive model of a family, or of Gaussian errors if that is None.

    `lower`, `upper`, `most` and `log_unit` have a row for each term.
    """

    model: DenseModel

    def __init__(
        self, blocks: Sequence[Block], family: Family | None, points: Points, offset: Array
    ) -> None:
        self.blocks, self.family, self.known_scale = blocks, family, family is not None
        model = self.model = DenseModel(blocks)
        series = max(points.series, len(offset), len(model.design))
        self.screening = (screen if family is None else family.screen)(points, series)
        self.failed = self.screening.failed
        self.n_points = self.capacity = self.screening.n_points.astype(points.y.dtype)
        self.level = jnp.where(self.failed | self.known_scale, 0, self.screening.level)
        _, self.y, self.weights = points.made_safe(self.level, self.failed, jnp.zeros((1, 1)))

        self.reweighting: Reweighting | None = None
        self.start: Array | None = None
        if family is None:
            self.gram = self._gram(shared=len(points.weights) == len(model.design) == 1)
            self.projected = model.project(self.weights * self.y)
            self.total_squares = (self.weights * self.y**2).sum(axis=1)
            self.least_misfit = LEAST_RELATIVE_MISFIT * self.total_squares
        else:
            offset = jnp.where(jnp.isfinite(offset), offset, 0)
            self.reweighting = Reweighting(model, family, self.y, self.weights, offset)
            self.gram = self.reweighting.first_gram

        diagonals = model.by_term(lax.stop_gradient(dense.diagonal(self.gram).T))
        self.scales = jnp.stack([diagonal.max(axis=0) for diagonal in diagonals])
        ranges = [jnp.stack(jnp.broadcast_arrays(*a)) for a in map(self._range, blocks, diagonals)]
        self.lower, self.upper, self.most, self.log_unit, model.ranks = jnp.stack(ranges, axis=1)

    def settle_rank(self, strength: Array) -> None:
        """Bridge the gaps and leave out the aliased unknowns that remain at these strengths."""
        model = self.model
        bending = along_diagonal([block.bending for block in self.blocks])
        bridge = _BRIDGE_STRENGTH * model.per_unknown(self.scales).T[..., None] * bending
        moderate = jnp.minimum(strength, jnp.exp(self.lower + _LOG_RANK_RANGE))
        matrix = lax.stop_gradient(model.matrix(self.gram, moderate) + bridge)
        elimination = dense.eliminate(matrix, dense.relative_floors(matrix, _ALIASED))
        bridged = (dense.gram_of(elimination.root) * bridge).sum(axis=(1, 2)) > 0.5
        model.kept = elimination.pivots > 0
        model.bridge = jnp.where(bridged[:, None, None], bridge, 0)

        idle = sum(block.space.idle(block.breaks).sum(axis=0) for block in self.blocks)
        self.deficient = bridged | ((~model.kept).sum(axis=1) > idle)
        self.aliases = jnp.where(model.kept[..., None], 0, elimination.operations)
        slight = elimination.pivots < dense.relative_floors(matrix, _NEARLY_ALIASED)
        self.doubtful = (model.kept & slight).any(axis=1) & ~self.deficient
        penalised = jnp.where(strength > 0, model.ranks, 0).sum(axis=0)
        self.nullity = model.kept.sum(axis=1) - penalised

    def expand(self, strength: Array) -> Expansion:
        if self.reweighting is not None:
            return self.reweighting.expand(strength, self.start)
        inverse = self.model.invert(self.gram, strength)
        (unknowns,) = self.model.solve(inverse, self.projected)
        gain = unknowns * (2 * self.projected - dense.multiply(self.gram, unknowns))
        penalty = (unknowns * self.model.pull(strength, unknowns)).sum(axis=0)
        return Expansion(self.total_squares - gain.sum(axis=0), penalty, self.gram, inverse)

    def approximated(self, strength: Array) -> tuple["AdditiveSmoother", Array, Array]:
        """The least-squares problem that matches this one at `strength`.

        It holds under separation too, since a separated direction has no weight left.

        Returns:
            That problem; the state that it starts from; and the series that have no optimum.
        """
        if self.reweighting is None:
            return self, self.blank_state, jnp.zeros_like(self.failed)
        state, last = self.reweighting.iterate(strength, self.reweighting.start(strength))
        quadratic, score = copy.copy(self), self.reweighting.score(state[0])
        quadratic.reweighting, quadratic.gram = None, last.details.gram
        quadratic.projected = score + dense.multiply(quadratic.gram, state[0])
        gain = (state[0] * (quadratic.projected + score)).sum(axis=0)
        quadratic.total_squares = last.details.deviance + gain
        return quadratic, state, self.reweighting.diagnose(last) != 0

    @property
    def blank_state(self) -> Array:
        return jnp.zeros((1, len(self.model.owner), len(self.failed)))

    def solve(self, strength: Array) -> AdditiveSolution:
        """The fit and its uncertainty."""
        model, gram, status = self.model, self.gram, flag(self.deficient, Status.RANK_DEFICIENT)
        status |= flag(self.doubtful, Status.ILL_CONDITIONED)
        if self.reweighting is not None:
            state, of_iteration = self.reweighting.solve(strength)
            gram, status = (
                self.reweighting.trial(strength, state).details.gram,
                status | of_iteration,
            )
        root = dense.eliminate(model.matrix(gram, strength)).root
        sums: Sums | LikelihoodSums
        if self.reweighting is None:
            unknowns = self._least_squares(strength, root)
            sums = sums_of(self.y, self.y - model.values(unknowns), self.weights)
        else:
            assert self.family is not None
            unknowns = state[0]
            sums = self.family.sums(self.y, self.weights, self.reweighting.link(unknowns))

        shares = model.by_term((dense.gram_of(root) * gram).sum(axis=2).T)
        edf = jnp.stack([share.sum(axis=0) for share in shares])
        # Separation takes weight from an unknown, but not its place in the rank.
        ranks = jnp.stack([kept.sum(axis=0) for kept in model.by_term(model.kept.T)])
        whole = jnp.where(self.deficient[None], jnp.round(edf), ranks)
        to_bsplines = along_diagonal([block.to_bsplines for block in self.blocks], intercept=1)
        vast = _VAST * safe_sqrt(divide_or_zero(self.n_points, gram[:, 0, 0]))
        root += lax.stop_gradient(vast)[:, None, None] * self.aliases
        return AdditiveSolution(
            dense.multiply(to_bsplines, unknowns.at[0].add(self.level)).T,
            einsum("ski,sbi->skb", root, to_bsplines),
            jnp.where(strength == 0, whole, edf).T,
            sums,
            status,
        )

    def _least_squares(self, strength: Array, root: Array) -> Array:
        """Refined against the residuals, which also takes the bridge's bias away."""

        def refine(_: Array, unknowns: Array) -> Array:
            residuals = self.weights * (self.y - self.model.values(unknowns))
            score = self.model.project(residuals) - self.model.pull(strength, unknowns)
            return unknowns + dense.multiply(root.mT, dense.multiply(root, score))

        return lax.fori_loop(0, _REFINEMENTS, refine, jnp.zeros_like(self.projected))

    def _gram(self, shared: bool) -> Array:
        """One product serves series that have the same weights and the same gaps."""
        weights, gram = self.weights, self.model.gram
        if not shared or len(weights) == 1:
            return gram(weights)
        return lax.cond(
            (weights == weights[:1]).all(),
            lambda: jnp.repeat(gram(weights[:1]), len(weights), axis=0),
            lambda: gram(weights),
        )

    def _range(self, block: Block, diagonal: Array) -> tuple[Array, ...]:
        """A term's `lower`, `upper`, `most` and `log_unit`, and the rank of its penalty."""
        penalty = block.penalty
        if penalty is None:
            return (jnp.zeros_like(diagonal[0]),) * 5
        weights = jnp.where(dense.diagonal(block.stiffness).T > 0, diagonal, 0)
        alone = NormalEquations(
            block.space, block.breaks, pad_axis(weights, 1, 0)[:, None], penalty
        )
        lower = alone.lower
        if self.known_scale:
            lower = lower_bound(lower, alone.upper, penalty.band())
        used = (~block.space.idle(block.breaks)).sum(axis=0)
        return lower, alone.upper, alone.most, penalty.log_unit, used - alone.nullity
