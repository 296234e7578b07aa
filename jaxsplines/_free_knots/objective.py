"""The objective of a free-knot fit, `RSS(knots) = min over c of sum(w * (y - B(knots) c)**2)`.

Eliminating the coefficients is the variable projection of Golub and Pereyra (1973), The
differentiation of pseudo-inverses and nonlinear least squares problems whose variables separate.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import along_series, divide_or_zero, ends_of, for_each_series
from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import PyTree, with_rank
from jaxsplines._data.points import Points
from jaxsplines._data.pytrees import pytree, replace, static
from jaxsplines._free_knots import changes as knot_changes
from jaxsplines._free_knots.changes import (
    SPIKING,
    UNDETERMINED,
    QuadraticModel,
    Standardised,
    standardise,
)

T = TypeVar("T")

# In a large batch some series are unstable whatever the knots, and must not decide them.
_MOST_UNSTABLE_SHARE = 0.25


@pytree
class Objective(abc.ABC):
    """The RSS as a function of `(rows, K)` knots on the unit domain, for any K."""

    space: Space = static()
    resolution: float = static()
    """The relative precision of the results."""
    data: Standardised
    norm: Array
    """The weighted norm of each series' centred y, which was divided out of `data`."""

    def slope(self, knots: Array) -> QuadraticModel:
        return self._apply(knot_changes.slope, knots)

    def change_scores(self, knots: Array, inserting: Array) -> tuple[Array, Array]:
        return self._apply(knot_changes.change_scores, knots, inserting[None])

    def handicap(self, unstable: Array) -> Array:
        """What instability adds to the loss: more than any RSS, unless a ridge does that job."""
        return jnp.where(self.data.ridge.max() > 0, 0, unstable)

    def with_ridge(self, weight: Array) -> "Objective":
        """The objective with this weight on the integral of the squared curve."""
        return replace(self, data=self.data._replace(ridge=jnp.full_like(self.norm, weight)))

    def crowding(self, knots: Array) -> Array:
        return self._apply(knot_changes.crowding, knots)

    @abc.abstractmethod
    def row(self, index: Array) -> "Objective":
        """Restrict the objective to one row."""

    @abc.abstractmethod
    def _apply(self, kernel: Callable[..., T], knots: Array, *rest: Array) -> T: ...

    def _space_of(self, knots: Array) -> Space:
        return dataclasses.replace(self.space, spans=knots.shape[-1] + 1)


@pytree
class TileObjective(Objective):
    """An objective with a row for each series of a tile, for use inside a kernel."""

    @classmethod
    def shape_of_row(cls, space: Space, y: Array) -> "TileObjective":
        """The shapes of one `row` of the objective that `map_objective` makes."""
        points, domain = (jax.ShapeDtypeStruct((1, n), jnp.float64) for n in (y.shape[-1], 2))
        with jax.enable_x64(True):
            data, norm = jax.eval_shape(
                lambda a, b: standardise(Points(a, a, a), b), points, domain
            )
        return cls(space, float(jnp.finfo(y.dtype).eps), data, norm)

    def row(self, index: Array) -> Objective:
        arrays = jax.tree.map(
            lambda a: a if len(a) == 1 else a[index][None], (self.data, self.norm)
        )
        return TileObjective(self.space, self.resolution, *arrays)

    def _apply(self, kernel: Callable[..., T], knots: Array, *rest: Array) -> T:
        return kernel(self._space_of(knots), self.data, knots, *rest)


@pytree
class BatchObjective(Objective):
    """An objective with one row, the total RSS of a batch whose series share their knots."""

    @classmethod
    def of(cls, space: Space, points: Points, domain: Array) -> "BatchObjective":
        arrays = map_series(standardise, points, domain, rank=domain.ndim - 1, dtype=domain.dtype)
        return cls(space, float(jnp.finfo(domain.dtype).eps), *arrays)

    def slope(self, knots: Array) -> QuadraticModel:
        def kernel(space: Space, data: Standardised, knots: Array) -> tuple[QuadraticModel, Array]:
            model = knot_changes.slope(space, data, knots)
            return model._replace(unstable=model.unstable > 0), model.unstable == SPIKING

        total, spiking = self._apply(kernel, knots)
        unstable = jnp.where(total.unstable > _MOST_UNSTABLE_SHARE, UNDETERMINED, 0)
        unstable = jnp.where(spiking > _MOST_UNSTABLE_SHARE, SPIKING, unstable)
        return total._replace(unstable=unstable.astype(knots.dtype))

    def row(self, index: Array) -> Objective:
        return self

    def _apply(self, kernel: Callable[..., T], knots: Array, *rest: Array) -> T:
        space, rank = self._space_of(knots), self.norm.ndim
        squares = divide_or_zero(self.norm, self.norm.max()) ** 2
        shares = divide_or_zero(squares, squares.sum())

        def total(values: Array) -> Array:
            share = along_series(shares, values)
            return jnp.where(share > 0, share * values, 0).sum(axis=tuple(range(rank)))[None]

        each = map_series(
            functools.partial(kernel, space),
            self.data,
            with_rank(knots[0], rank),
            *(array.reshape((1,) * rank) for array in rest),
            rank=rank,
            dtype=knots.dtype,
            footprint=_footprint(space, self.data.points),
        )
        return jax.tree.map(total, each)


def map_objective(
    kernel: Callable[..., T],
    space: Space,
    points: Points,
    breaks: Array,
    *others: PyTree,
    surplus: int,
) -> T:
    """Map `kernel(objective, breaks, *others)` over a batch, with no gradient.

    The kernel may try `surplus` more knots than the space has.
    """
    rank, dtype = points.y.ndim - 1, points.y.dtype

    def with_objective(points: Points, breaks: Array, *others: PyTree) -> T:
        series = max(len(leaf) for leaf in jax.tree.leaves((points, breaks, others)))
        breaks, others = for_each_series(series, (breaks, others))
        data, norm = standardise(points, ends_of(breaks))
        return kernel(
            TileObjective(space, float(jnp.finfo(dtype).eps), data, norm), breaks, *others
        )

    arrays = lax.stop_gradient((points, breaks, *others))
    size = _footprint(dataclasses.replace(space, spans=space.spans + surplus), points)
    return map_series(with_objective, *arrays, rank=rank, dtype=dtype, footprint=size)


def _footprint(space: Space, points: Points) -> int:
    """Estimate the scratch elements of one series, from which `map_series` sizes its tiles."""
    return 2 * max(points.x.shape[-1], (space.degree + 1) * space.spans**2)
