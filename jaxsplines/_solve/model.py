"""What the solver is given: a static `Model`, and the arrays of its `Inputs`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.series_map import Tiling, map_series
from jaxsplines._backend.tangents import change_in
from jaxsplines._data.accuracy import SPREAD_OF_A_LINK
from jaxsplines._data.arrays import PyTree
from jaxsplines._data.points import Points, Screening
from jaxsplines._solve.design import Design
from jaxsplines._solve.equations import Equations, Inverse, Prior
from jaxsplines._solve.families import Family
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.loss import Loss, Quadratic

Result = TypeVar("Result")

_SHARE_OF_LEVEL = 1e-10


class Inputs(NamedTuple):
    """The arrays of a batch of problems. In a kernel they have one axis of series."""

    points: Points
    layout: PyTree
    """The knots, and whatever else the model builds its design and its penalties from."""
    offset: Array | None = None
    """`(..., n)`. A quadratic family has none, since it is taken off y beforehand."""
    lam: Lam | None = None
    """`(..., penalties)`."""

    @property
    def series(self) -> int:
        """In a kernel, the number of series."""
        return max(len(leaf) for leaf in jax.tree.leaves(self))


class Optimum(NamedTuple):
    """The solution of a tile, from which a model makes its results."""

    inputs: Inputs
    screening: Screening
    loss: Loss
    equations: Equations
    prior: Prior
    unknowns: Array
    """`(size, series)`, for y less the screening's level."""
    deficient: Array
    curvature: Callable[[], tuple[Array, Inverse]]
    """Gives the Gram matrix at the optimum and its inverse, which may take a pass."""


@dataclasses.dataclass(frozen=True)
class Model(abc.ABC):
    """A kind of problem: it builds the design and the equations of a tile from its inputs."""

    family: Family
    light_points: bool | None = dataclasses.field(default=None, kw_only=True)
    """What the host knows of the weights. Stiff series need True for exact derivatives."""

    @property
    def has_free_level(self) -> bool:
        """Whether adding a constant to y adds just that constant to the fit."""
        return self.family.is_quadratic

    @property
    @abc.abstractmethod
    def degree(self) -> int:
        """The highest degree of its splines, with which the rounding of their values grows."""

    @abc.abstractmethod
    def design(self, inputs: Inputs, used: Array) -> Design:
        """The design matrix, given the `(series, n)` mask of the points that count."""

    @abc.abstractmethod
    def shares_gram(self, inputs: Inputs) -> bool:
        """Whether it pays to form one Gram matrix for series that are weighted alike."""

    @abc.abstractmethod
    def equations(self, inputs: Inputs) -> Equations:
        """The penalties and the bridge, with the linear solver that suits the design."""

    @abc.abstractmethod
    def results(self, optimum: Optimum) -> PyTree:
        """What a fit keeps, as floating arrays with the series first."""

    @abc.abstractmethod
    def row_results(self, problem: PyTree, fit: PyTree) -> PyTree:
        """The `results` of stiff series, from their `RowProblem` and its `RowFit`."""

    @abc.abstractmethod
    def footprint(self, inputs: Inputs) -> int:
        """What one series of a batch counts towards the size of a tile."""

    def tiling(self, inputs: Inputs) -> Tiling:
        y = inputs.points.y
        return Tiling(rank=y.ndim - 1, dtype=y.dtype, footprint=self.footprint(inputs))

    def map(self, kernel: Callable[..., Result], inputs: Inputs, *others: PyTree) -> Result:
        """Apply `kernel(inputs, *others)` to a batch, tile by tile."""
        return map_series(kernel, inputs, *others, **self.tiling(inputs))

    def screen(self, inputs: Inputs) -> Screening:
        """Count and check the points. The level is y's mean if the fit leaves that free, else 0."""
        screening = self.family.screen(inputs.points, inputs.series)
        level = jnp.where(screening.failed | (not self.has_free_level), 0, screening.level)
        return screening._replace(level=level)

    def changes_in_x(self, inputs: Inputs, change: Callable[[Array], Array]) -> Inputs:
        """The `changes` of a derivative in which only the positions of the points move."""
        return Inputs(Points(change(inputs.points.x), None, None), None)  # type: ignore[arg-type]

    def spread(self, inputs: Inputs) -> Array:
        """`(series,)`: the size of the curve, against which its errors count."""
        if not self.family.is_quadratic:
            return jnp.full(1, SPREAD_OF_A_LINK)
        # Some of y's level counts too, so that a constant y has a size.
        points, level = inputs.points, self.family.screen(inputs.points, 1).level
        return points.spread + jnp.abs(level) * (_SHARE_OF_LEVEL if self.has_free_level else 1)

    def loss(self, inputs: Inputs, screening: Screening) -> Loss:
        """The deviance of y less the screening's level."""
        used, y, weights = inputs.points.counted(screening.level, screening.failed)
        offset = inputs.offset
        if offset is not None:
            offset = jnp.where(jnp.isfinite(offset), offset, 0)
        x, _, given = inputs.points
        alike = None
        if self.family.is_quadratic and len(x) == len(given) == 1 and self.shares_gram(inputs):
            possible = Points(x, x, given).present.sum()
            alike = ((screening.n_points == possible) & ~screening.failed).all()
        return Loss(self.design(inputs, used), self.family, y, weights, offset, alike)

    def first_quadratic(self, inputs: Inputs, screening: Screening, loss: Loss) -> Quadratic:
        """The normal equations at the family's first guess, which are exact for least squares."""
        return loss.working_quadratic()

    def score_change(
        self, inputs: Inputs, screening: Screening, unknowns: Array, changes: Inputs
    ) -> tuple[Quadratic, Array]:
        """The working quadratic at some unknowns, and how the score there changes with the data."""
        quadratic = self.loss(inputs, screening).working_quadratic(unknowns)
        return quadratic, self.direct_score_change(inputs, screening, unknowns, changes)

    def direct_score_change(
        self, inputs: Inputs, screening: Screening, unknowns: Array, changes: Inputs
    ) -> Array:
        """That change in the score, by differentiating a pass over the points."""

        def score(inputs: Inputs) -> Array:
            return self.loss(inputs, screening).score(unknowns)

        return change_in(score, inputs, changes._replace(lam=None))
