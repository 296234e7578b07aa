"""A quadratic penalty `c'S c` on the unknowns of a tile, and the lams over which it matters.

S is a sum of squares of rows that each act on a few neighbouring unknowns. It is built on the
domain scaled to `[0, 1]`, so that no power of x's unit can overflow. Its weight there is the
*strength*.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import (
    add_rows,
    divide_or_zero,
    einsum,
    largest_row,
    typical_log,
)
from jaxsplines._linalg import banded

# In log(lam): how far a search goes beyond the strength that halves the softest direction,
# and how much further it takes for lam to be infinite in float64.
STIFF_MARGIN, _LOG_INFINITE = 7.0, 33.0
# Ratios of the penalty's scale to the Gram matrix's: where a search starts, and the most that
# leaves the data some digits in a direction that costs nothing but is not split off.
_FAINTEST, _STIFFEST_WITH_HIDDEN = 1e-8, 1e12
# With a known scale, a fainter penalty would let the link jump by a hundred between knots.
_FAINTEST_ON_LINK = 1e-4


class StrengthRange(NamedTuple):
    """Between `lower` and `upper`, a change in `log(strength)` changes the fit."""

    lower: Array
    upper: Array
    most: Array
    """The strength that is as good as infinite."""

    @classmethod
    def stack(cls, ranges: Sequence["StrengthRange"]) -> "StrengthRange":
        """The ranges of several penalties, as `(penalties, series)` arrays."""
        return cls(*(stack_rows([each[i] for each in ranges]) for i in range(3)))

    def capped(self, strength: Array) -> Array:
        return jnp.where(strength > self.most, self.most, strength)


def stack_rows(rows: Sequence[Array]) -> Array:
    """Stack a `(series,)` array for each penalty, of which there may be none."""
    return jnp.stack(jnp.broadcast_arrays(*rows)) if rows else jnp.zeros((0, 1))


class Penalty(NamedTuple):
    """The penalty of the unknowns `null @ a + d` is `|rows @ d|**2`, at its least over a and d.

    Only the `free` entries of d may differ from zero. Keeping the unpenalised part apart
    makes it exact: however large lam is, its rounding never reaches that part.
    """

    rows: Array
    """`(rows, k, blocks, series)`, acting on `columns`."""
    columns: np.ndarray
    """`(blocks, k)`."""
    null: Array
    """`(m, size, series)`: unknowns that cost nothing, the constant first."""
    free: Array
    """`(size, series)`."""
    hidden: Array
    """`(series,)`: how many more directions cost nothing, such as kinks at repeated knots."""
    log_unit: Array
    """`(series,)`: the penalty in the caller's units is this one over `exp(log_unit)`."""
    log_softest: Array
    """`(series,)`: about the log of the least penalty of a unit departure from `null`."""

    centred: bool = False
    """Whether every unknown is free, so that the penalty measures them from their best level."""

    @property
    def nullity(self) -> Array:
        """`(series,)`: how many directions cost nothing."""
        return len(self.null) + self.hidden

    def pins(self, idle: Array) -> list[Array]:
        """For each direction in `null`, a `(size, series)` mask of the unknown that it replaces."""
        pinned = ~idle & ~self.free
        return [pinned & (jnp.cumsum(pinned, axis=0) == k + 1) for k in range(len(self.null))]

    def band(self) -> Array:
        """`rows' rows`."""
        blocks = add_rows(self.rows[:, :, None] * self.rows[:, None])
        width = banded.band_width(self.columns)
        return banded.add_up_band(blocks, self.columns, len(self.free), width)

    def multiply(self, unknowns: Array) -> Array:
        """`rows' rows @ unknowns`, which for a smooth curve cancels far less than the band."""
        blocks = add_rows(self.rows * self._values(unknowns)[:, None])
        return banded.add_up_vector(blocks, self.columns, len(unknowns))

    def root_of(self, directions: Array) -> Array:
        """`(k, squares, series)`: what is squared, for each of `(k, size, series)` directions."""
        values = jax.vmap(self._values)(directions)
        if self.centred:
            constant = self._values(self.null[0])[None]
            overlap, length = (
                (a * constant).sum(axis=(1, 2), keepdims=True) for a in (values, constant)
            )
            values -= divide_or_zero(overlap, length) * constant
        return values.reshape(len(values), -1, values.shape[-1])

    def matrix_of(self, directions: Array) -> Array:
        """The `(series, k, k)` penalty on the multiples of `(k, size, series)` directions."""
        root = self.root_of(directions)
        return einsum("irs,jrs->sij", root, root)

    def _values(self, unknowns: Array) -> Array:
        """`rows @ unknowns`, as `(rows, blocks, series)`."""
        return add_rows(self.rows.swapaxes(0, 1) * unknowns[self.columns.T][:, None])

    def unsplit(self, where: Array, idle: Array) -> "Penalty":
        """The penalty with no null space split off in some series: those whose lam is zero.

        Their equations are then exactly those of a fit without a penalty.
        """
        if self.centred:
            return self
        null = jnp.where(where[None, None], 0, self.null)
        return self._replace(null=null, free=jnp.where(where[None], ~idle, self.free))

    def strength_range(self, diagonal: Array, known_scale: bool) -> StrengthRange:
        """The range beside a Gram matrix with this `(k, series)` diagonal. It has no gradient."""
        scales = largest_row(diagonal), largest_row(self.band()[:, 0])
        weight, stiffest = (jnp.where(scale > 0, scale, 1) for scale in scales)
        lower = jnp.log(_FAINTEST / stiffest) + typical_log(diagonal)
        upper = (
            jnp.log(len(self.free) * weight) - lax.stop_gradient(self.log_softest) + STIFF_MARGIN
        )
        ceiling = jnp.log(_STIFFEST_WITH_HIDDEN * weight / stiffest)
        ceiling = jnp.where(self.hidden > 0, ceiling, upper + _LOG_INFINITE)
        upper = jnp.minimum(upper, ceiling)
        if known_scale:
            plausible = jnp.minimum(jnp.log(_FAINTEST_ON_LINK / stiffest), (lower + upper) / 2)
            lower = jnp.maximum(lower, plausible)
        return StrengthRange(lower, upper, jnp.exp(ceiling))
