"""Which penalty a smoother uses, and its matrix in a basis' own terms."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.arithmetic import divide_or_zero, einsum
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import float_dtype, is_traced, one_of, whole_number
from jaxsplines._data.status import Status, has
from jaxsplines._solve import penalties as roughness
from jaxsplines._solve.penalties import Penalty

if TYPE_CHECKING:
    from jaxsplines._splines.basis import Basis


@dataclasses.dataclass(frozen=True)
class Roughness:
    """A kind of penalty and its order."""

    kind: str
    order: int

    @classmethod
    def checked(cls, basis: "Basis", kind: Any, order: Any) -> "Roughness":
        """The caller's choice, or an error if it makes no sense for `basis`."""
        kind = one_of(kind, "penalty", ("derivative", "difference", "ridge"))
        order, space = whole_number(order, "order"), basis.space
        if kind == "ridge":
            return cls(kind, 0)
        if order > basis.degree:
            if kind == "derivative" or space.ends == "natural" or space.multiplicity > 1:
                remedy = ', or penalty="difference"' if kind == "derivative" else ""
                raise ValueError(
                    f"A {kind} penalty of order {order} is zero on pieces of degree "
                    f"{basis.degree}. Use order={basis.degree} or less, a higher degree{remedy}."
                )
            if order >= basis.size:
                raise ValueError(
                    f"Differences of order {order} need more than {order} coefficients, but "
                    f"the basis has {basis.size}. Use a lower order or more knots."
                )
        return cls(kind, order)

    def on(self, basis: "Basis") -> Penalty:
        """The penalty for a placed basis that is an operand of a `map_series` kernel."""
        from jaxsplines._splines.truncated_power import TruncatedPowerBasis

        space, (breaks, _) = basis.space, basis.breaks(jnp.float64)
        if self.kind == "derivative":
            return roughness.derivative_penalty(space, breaks, self.order)
        if self.kind == "difference":
            return roughness.difference_penalty(space, breaks, self.order)
        if not isinstance(basis, TruncatedPowerBasis):
            return roughness.ridge_penalty(space, breaks)
        origin = basis.known_axis.origin.sum(axis=1)
        return roughness.power_ridge_penalty(space, breaks, origin, _to_own(basis, breaks).T)


def penalty_matrix(basis: "Basis", kind: str, order: int) -> Any:
    """`Basis.penalty`: NumPy float64 unless traced, since a power of x's unit may overflow."""
    choice = Roughness.checked(basis, kind, order)
    if not basis.is_placed:
        raise ValueError(
            "The penalty depends on the knots and the domain, which are not fixed yet. "
            "Call basis.place(x) first, or use the basis of a fit."
        )
    basis = basis.with_rank(len(basis.batch_shape))
    if not is_traced(*jax.tree.leaves(basis)):
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return np.array(_matrix(choice, basis, np.dtype(np.float64)))
    return _matrix(choice, basis, float_dtype(basis.knot_offsets, basis.domain_offsets))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _matrix(choice: Roughness, basis: "Basis", dtype: np.dtype) -> Array:
    kernel = functools.partial(_dense_penalty, choice)
    rank, footprint = len(basis.batch_shape), basis.size**2
    return map_series(kernel, basis, rank=rank, dtype=dtype, footprint=footprint)


def _dense_penalty(choice: Roughness, basis: "Basis") -> Array:
    breaks, status = basis.breaks(jnp.float64)
    penalty, unknowns = choice.on(basis), _from_own(basis, breaks)
    pulls = jax.vmap(penalty.multiply)(unknowns)
    matrix = einsum("ips,jps->sij", unknowns, pulls)
    if choice.kind == "ridge":
        # The intercept takes whichever level makes the penalty least.
        constant = penalty.null[0]
        shares = (pulls * constant[None]).sum(axis=1).T
        total = (constant * penalty.multiply(constant)).sum(axis=0)[:, None, None]
        is_centred = (penalty.free == (constant > 0)).all(axis=0)[:, None, None]
        matrix -= divide_or_zero(shares[:, None] * shares[..., None], total * is_centred)
    matrix = (matrix + matrix.mT) / 2 * jnp.exp(-penalty.log_unit)[:, None, None]
    return jnp.where(has(status, Status.INVALID_BASIS)[:, None, None], jnp.nan, matrix)


def _to_own(basis: "Basis", breaks: Array) -> Array:
    """`(series, unknown, coefficient)`: the basis' own coefficients of each unknown's spline."""

    def own(unknowns: Array) -> Array:
        return basis.own_coefficients(basis.space.bspline_coefficients(unknowns, breaks).T)

    identity = jnp.broadcast_to(jnp.eye(basis.size)[..., None], (*[basis.size] * 2, len(breaks)))
    return jax.vmap(own, out_axes=1)(identity)


def _from_own(basis: "Basis", breaks: Array) -> Array:
    """`(coefficient, unknown, series)`: the unknowns of each of the basis' own functions."""
    matrix = _to_own(basis, breaks)
    # An unknown without support has no function, and is paired with a coefficient that has none.
    unused_rows, unused_columns = ((matrix == 0).all(axis=axis) for axis in (2, 1))
    order_of_rows, order_of_columns = (jnp.cumsum(a, axis=1) for a in (unused_rows, unused_columns))
    pairs = unused_rows[..., None] & unused_columns[:, None]
    matrix += pairs & (order_of_rows[..., None] == order_of_columns[:, None])
    scale = jnp.abs(matrix).max(axis=1, keepdims=True)
    inverse = jax.lax.map(jnp.linalg.inv, matrix / scale) / scale.mT
    return jnp.moveaxis(inverse, 0, -1)
