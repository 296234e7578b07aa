"""Differentiate optimal knots implicitly.

The gradient g of the RSS in the knots stays at zero. So a change in the data that would move it by
`dg` moves the knots by `-H^-1 dg`, where H is the Hessian of the RSS in the knots.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.arrays import PyTree
from jaxsplines._data.points import Points
from jaxsplines._free_knots.knot_loss import least_rss
from jaxsplines._free_knots.uncertainty import knot_groups, on_points
from jaxsplines._linalg.dense import solve_definite


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def at_optimum(space: Space, knots: Array, points: Points, domain: Array) -> Array:
    """The knots, with the derivatives of a minimum of the RSS of all series that share them."""
    return knots


@at_optimum.defjvp
def _at_optimum_jvp(space: Space, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # Calling itself makes derivatives of this rule implicit too.
    knots, (_, points, domain) = at_optimum(space, *primals), primals
    rank, dtype = knots.ndim - 1, knots.dtype
    moves = _free_moves(space, *lax.stop_gradient((points, _breaks(knots, domain))))

    def gradient(knots: Array, points: Points, domain: Array) -> Array:
        by_knot = jax.grad(lambda k: least_rss(space, points, _breaks(k, domain)).sum())(knots)
        return (moves * by_knot[..., None, :]).sum(axis=-1)

    def bend(move: Array) -> Array:
        return jax.jvp(lambda knots: gradient(knots, points, domain), (knots,), (move,))[1]

    # Flat directions, such as a knot that has no point near it, stay fixed.
    def solve(hessian: Array, pull: Array) -> Array:
        diagonal = lax.stop_gradient(jnp.abs(jnp.diag(hessian)))
        least = max(16 * float(jnp.finfo(dtype).eps), 1e-11) * diagonal.max()
        return solve_definite(hessian, pull, jnp.full_like(diagonal, least))

    hessian = jnp.moveaxis(lax.map(bend, jnp.moveaxis(moves, -2, 0)), 0, -1)
    pull = jax.jvp(functools.partial(gradient, knots), (points, domain), tangents[1:])[1]
    amounts = map_series(
        jnp.vectorize(solve, signature="(k,k),(k)->(k)"), hessian, pull, rank=rank, dtype=dtype
    )
    return knots, -(moves * amounts[..., None]).sum(axis=-2)


def _breaks(knots: Array, domain: Array) -> Array:
    """Spare knots follow the right end."""
    ends = jnp.zeros_like(knots[..., :1]) + domain
    knots = jnp.where(knots < ends[..., 1:], knots, ends[..., 1:])
    return jnp.concatenate([ends[..., :1], knots, ends[..., 1:]], axis=-1)


def _free_moves(space: Space, points: Points, breaks: Array) -> Array:
    """`(..., K, K)`: directions in which the loss is smooth, each as long as the domain."""
    each = functools.partial(map_series, rank=breaks.ndim - 1, dtype=breaks.dtype)
    groups = each(knot_groups, breaks)
    if space.degree == space.multiplicity:
        # Where the slope jumps at a knot, the loss has a kink wherever the knot passes a point.
        pinned = each(on_points, points, breaks)
        shared = [axis for axis, length in enumerate(breaks.shape[:-1]) if length == 1]
        pinned = pinned.any(axis=shared, keepdims=True)
        groups *= ~((groups > 0) & pinned[..., None, :]).any(axis=-1, keepdims=True)
    return groups * (breaks[..., -1:] - breaks[..., :1])[..., None]
