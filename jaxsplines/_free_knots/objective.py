"""The RSS as a function of the knots: for each series, or in total over a batch."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import with_rank
from jaxsplines._data.points import Points
from jaxsplines._free_knots import changes as knot_changes
from jaxsplines._free_knots.changes import Slope, Standardised, standardise

# In a large batch some series are wild whatever the knots, and must not decide them.
_MOST_WILD_SERIES = 0.25


@dataclasses.dataclass(frozen=True)
class Landscape(abc.ABC):
    """Functions of `(rows, K)` knots on the unit domain, for any K."""

    space: Space
    resolution: float
    """The relative precision of the results."""
    data: Standardised
    norm: Array
    """Of each series' centred y."""

    def slope(self, knots: Array) -> Slope:
        return self._apply(knot_changes.slope, knots)

    def change_scores(self, knots: Array, inserting: Array) -> tuple[Array, Array]:
        return self._apply(knot_changes.change_scores, knots, inserting[None])

    @abc.abstractmethod
    def row(self, index: Array) -> "Landscape":
        """The landscape of one row."""

    @abc.abstractmethod
    def _apply(self, kernel: Callable[..., Any], knots: Array, *rest: Array) -> Any: ...

    def _space_of(self, knots: Array) -> Space:
        return dataclasses.replace(self.space, spans=knots.shape[-1] + 1)


class TileLandscape(Landscape):
    """A row for each series of a tile. It lives inside a kernel."""

    def row(self, index: Array) -> Landscape:
        arrays = jax.tree.map(
            lambda a: a if len(a) == 1 else a[index][None], (self.data, self.norm)
        )
        return TileLandscape(self.space, self.resolution, *arrays)

    def _apply(self, kernel: Callable[..., Any], knots: Array, *rest: Array) -> Any:
        return kernel(self._space_of(knots), self.data, knots, *rest)


class BatchLandscape(Landscape):
    """One row for the total of a batch, whose series stay in their tiles and on their devices."""

    @classmethod
    def of(cls, space: Space, points: Points, domain: Array) -> "BatchLandscape":
        arrays = map_series(standardise, points, domain, rank=domain.ndim - 1, dtype=domain.dtype)
        return cls(space, float(jnp.finfo(domain.dtype).eps), *arrays)

    def slope(self, knots: Array) -> Slope:
        total = super().slope(knots)
        return total._replace(wild=(total.wild > _MOST_WILD_SERIES).astype(knots.dtype))

    def row(self, index: Array) -> Landscape:
        return self

    def _apply(self, kernel: Callable[..., Any], knots: Array, *rest: Array) -> Any:
        space, rank = self._space_of(knots), self.norm.ndim
        squares = divide_or_zero(self.norm, self.norm.max()) ** 2
        shares = divide_or_zero(squares, squares.sum())

        def total(values: Array) -> Array:
            share = shares.reshape(shares.shape + (1,) * (values.ndim - rank))
            return jnp.where(share > 0, share * values, 0).sum(axis=tuple(range(rank)))[None]

        each = map_series(
            functools.partial(kernel, space),
            self.data,
            with_rank(knots[0], rank),
            *(array.reshape((1,) * rank) for array in rest),
            rank=rank,
            dtype=knots.dtype,
            footprint=footprint(space, self.data.points),
        )
        return jax.tree.map(total, each)


def footprint(space: Space, points: Points) -> int:
    """What one series counts towards the size of a tile."""
    return 2 * max(points.x.shape[-1], (space.degree + 1) * space.spans**2)
