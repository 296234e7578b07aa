"""Sort the x of each series, which the exact smoother's filter passes along."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._backend.fusion import materialise
from jaxsplines._backend.sorting import first_of_each, sorting_order
from jaxsplines._bspline import placement


class Grid(NamedTuple):
    """Each series' usable x in order: those that are finite and have positive weight."""

    order: Array
    """`(series, n)`: which point each one is. The unusable ones come last."""
    x: Array
    """`(series, n)`, with the unusable ones on the last; a stand-in if none are distinct."""
    firsts: Array
    """`(series, n)`: where in x each distinct value first stands, padded with the last."""
    usable: Array
    distinct: Array

    @property
    def spacing(self) -> Array:
        """The mean gap between distinct x."""
        return lax.stop_gradient(self.x[:, -1] - self.x[:, 0]) / jnp.maximum(self.distinct - 1, 1)

    def in_order(self, values: Array) -> Array:
        """`(series, n)` values at the points, sorted and transposed."""
        if len(self.order) == 1:
            return materialise(values.T)[self.order[0]]
        return lookup(values, self.order).T


def arrange(x: Array, weights: Array) -> tuple[Grid, Array]:
    """The grid, and its distinct x padded with the last: the spline's breaks."""
    keys = jnp.where(placement.usable(x, weights), x, jnp.inf)
    order = sorting_order(keys)
    x, count = lookup(keys, order), x.shape[1]
    usable = (x < jnp.inf).sum(axis=1, keepdims=True)
    last = lookup(x, jnp.maximum(usable - 1, 0))
    x = jnp.where(usable > 0, jnp.where(x < jnp.inf, x, last), jnp.nan)
    is_new, index = x[:, 1:] > x[:, :-1], lax.broadcasted_iota(jnp.int32, x.shape, 1)
    distinct = 1 + is_new.sum(axis=1, dtype=jnp.int32)

    tied = (is_new[:, 1:] & ~is_new[:, :-1]).any()
    firsts = lax.cond(tied, lambda: first_of_each(index, is_new, count - 1), lambda: index)
    grid = Grid(order, jnp.where(distinct[:, None] > 1, x, index), firsts, usable[:, 0], distinct)
    return grid, lookup(x, firsts)
