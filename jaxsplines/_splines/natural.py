"""The natural cubic basis, with the same columns as R's `ns`."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._backend.settings import own_settings
from jaxsplines._bspline.evaluation import dense_rows, domain_of
from jaxsplines._bspline.placement import KnotPlacement
from jaxsplines._bspline.recursion import local_values
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import ArrayInput
from jaxsplines._data.pytrees import pytree
from jaxsplines._splines.basis import Basis

# Three B-splines bend at either end of the domain.
_CONSTRAINED = 6


@own_settings
@pytree
class NaturalBasis(Basis):
    """Cubic splines with no curvature at the ends of the domain, and linear beyond them.

    There are `K + 2` functions. As in R, they are the B-splines rotated by the Householder
    QR decomposition of the two end conditions, less the two directions that break those.

    Args:
        knots: The count of interior knots, or their positions, `(..., K)`.
        domain: `(lower, upper)` or an array `(..., 2)`. By default, the range of x.
        placement: Where a count of knots goes: at `"quantile"`s of x, or `"uniform"`ly.

    Example:
        >>> NaturalBasis(3).size
        5
    """

    def __init__(
        self,
        knots: ArrayInput,
        *,
        domain: ArrayInput | None = None,
        placement: KnotPlacement = "quantile",
    ) -> None:
        super().__init__(knots, 3, domain, placement)

    @property
    def space(self) -> Space:
        return Space(3, self.n_knots + 1, ends="natural", linear_tails=True)

    def own_coefficients(self, coefficients: Array) -> Array:
        return self._rotated(coefficients, skipped=0)

    def split_intercept(self, coefficients: Array) -> tuple[Array, Array]:
        constant = coefficients[..., :1]
        return constant, self._rotated(coefficients[..., 1:] - constant, skipped=1)

    def _rotated(self, coefficients: Array, skipped: int) -> Array:
        for mirror in self._reflections(coefficients.dtype, skipped):
            coefficients = _reflect(coefficients, mirror)
        return coefficients[..., 2:]

    def _entries(self, x: Array, derivative: int, intercept: bool) -> tuple[Array, Array]:
        skipped = int(not intercept)
        columns, values = self.bspline_entries(x, derivative)
        columns, values = columns - skipped, jnp.where(columns < skipped, 0, values)
        first, second = self._reflections(x.dtype, skipped)

        def along(mirror: Array) -> Array:
            return (lookup(mirror[None], jnp.maximum(columns, 0)) * values).sum(axis=0)

        # Both reflections together change only the few columns that the ends constrain.
        overlap = (first * second).sum(axis=-1, keepdims=True)
        first_share = along(first)
        second_share = along(second) - overlap * first_share
        first, second = first[..., 2:], second[..., 2:]
        _, corner = lax.top_k(jnp.abs(first) + jnp.abs(second), min(_CONSTRAINED, first.shape[-1]))
        corner = jnp.moveaxis(corner, -1, 0)[..., None]
        changes = lookup(first[None], corner) * first_share[None]
        changes += lookup(second[None], corner) * second_share[None]
        return (
            jnp.concatenate([columns - 2, jnp.broadcast_to(corner, changes.shape)]),
            jnp.concatenate([values, -changes]),
        )

    def _reflections(self, dtype: DTypeLike, skipped: int) -> tuple[Array, Array]:
        """The vectors m of the reflections `I - m m'`, without `skipped` leading B-splines."""
        knot_vector, _ = self.padded_knots(dtype)
        start = knot_vector[..., :1]
        unitless = (knot_vector - start) / (knot_vector[..., -1:] - start)
        curvature = local_values(unitless, 3, domain_of(unitless, 3), derivative=2)
        conditions = dense_rows(*curvature, self.size + 2)[..., skipped:]
        first = _mirror(conditions[..., 0, :], 0)
        return first, _mirror(_reflect(conditions[..., 1, :], first), 1)


def _reflect(vector: Array, mirror: Array) -> Array:
    return vector - mirror * (mirror * vector).sum(axis=-1, keepdims=True)


def _mirror(column: Array, pivot: int) -> Array:
    """The reflection that clears `column` below `pivot`, with LINPACK's choice of sign."""
    index = lax.broadcasted_iota(jnp.int32, column.shape, column.ndim - 1)
    column = jnp.where(index < pivot, 0, column)
    column /= lax.stop_gradient(jnp.abs(column).max(axis=-1, keepdims=True))
    length = jnp.sqrt((column**2).sum(axis=-1, keepdims=True))
    unit = column / jnp.where(column[..., pivot, None] < 0, -length, length)
    direction = jnp.where(index == pivot, unit + 1, unit)
    return direction / jnp.sqrt(direction[..., pivot, None])
