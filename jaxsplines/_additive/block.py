"""The unknowns that one term adds to an additive model.

The intercept takes the constants, so a term on a space of `size` unknowns has `size - 1` of its
own. Each is a *direction* in that space, and is either penalised or not.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import add_rows, divide_or_zero, einsum, take
from jaxsplines._backend.fusion import materialise
from jaxsplines._linalg import banded
from jaxsplines._solve.bridge import bridge_penalty
from jaxsplines._solve.dense_equations import TermMatrices
from jaxsplines._solve.ragged_periodic import span_design
from jaxsplines._solve.roughness import Roughness
from jaxsplines._splines.basis import Basis


class Block:
    """In a kernel: a term of a tile, with its column x as `(series, n)` offsets.

    Args:
        counted: `(series, n)`: the term averages zero over the rows where this is 1. Without
            it the term is a factor: zero at its first level, and with no order to bridge along.
    """

    def __init__(
        self, basis: Basis, roughness: Roughness | None, x: Array, counted: Array | None
    ) -> None:
        space, knots = basis.space, basis.layout(x.dtype)
        self.space, self.breaks = space, knots.breaks
        self.design = span_design(space, knots.breaks, jnp.where(jnp.isfinite(x), x, 0))
        self.penalty = None if roughness is None else roughness.on(space, knots)
        self.means = None
        if counted is not None:
            self.means = divide_or_zero(self.design.project(counted), counted.sum(axis=1)[None])

        used = ~space.idle(self.breaks)
        if self.penalty is None and self.means is not None:
            # If a B-spline with few points were dropped, the rest would nearly add up to 1.
            dropped = jnp.where(used, self.means, -jnp.inf).argmax(axis=0)
        else:
            dropped = used.argmax(axis=0)
        own = jnp.arange(space.size - 1)[:, None]
        # `(size - 1, size, series)`: the unknown of the space for which each of the term's stands.
        picks = (own + (own >= dropped[None]))[:, None] == jnp.arange(space.size)[None, :, None]
        self.idle = (picks & ~used[None]).any(axis=1)
        free = used if self.penalty is None else self.penalty.free
        self.units = self.directions = (picks & free[None]).astype(x.dtype)
        if self.penalty is not None:
            # The unknowns that the penalty pins make room for its null space, but for the constant.
            for pin, null in zip(self.penalty.pins(~used)[1:], self.penalty.null[1:], strict=True):
                self.directions += (picks & pin[None]).any(axis=1, keepdims=True) * null[None]

    def to_bsplines(self) -> Array:
        """`(series, bspline_count, size - 1)`: the B-spline coefficients of each direction."""
        convert = jax.vmap(self.space.bspline_coefficients, (0, None))
        # B-splines add up to 1, so a constant comes off their coefficients.
        return convert(self.directions, self.breaks).T - self._levels()

    def columns(self) -> Array:
        """`(series, n, size - 1)`: the term's part of the design."""
        tables = materialise(jax.vmap(self.design.polynomials, 0, -1)(self.directions))
        span = self.design.span[..., None]
        parts = (
            term[..., None] * take(table.swapaxes(0, 1), span, axis=1)
            for term, table in zip(self.design.terms(), tables, strict=True)
        )
        return add_rows(parts) - self._levels()

    def _levels(self) -> Array | int:
        """`(series, 1, size - 1)`: what comes off each direction to centre it."""
        if self.means is None:
            return 0
        return (self.directions * self.means[None]).sum(axis=1).T[:, None]

    def matrices(self) -> TermMatrices:
        """The penalty and the bridge, on the term's own unknowns."""
        stiffness = bending = jnp.zeros((1, len(self.units), len(self.units)))
        if self.penalty is not None:
            stiffness = self.penalty.matrix_of(self.units)
        if self.means is not None:
            bridge = bridge_penalty(self.space, self.breaks)
            bends = jax.vmap(banded.multiply, (None, 0))(bridge, self.directions)
            bending = einsum("ips,jps->sij", *jnp.broadcast_arrays(self.directions, bends))
        return TermMatrices(stiffness, bending, self.idle, self.penalty, self.units)
