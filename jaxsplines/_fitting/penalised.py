"""Penalised least squares in a given basis."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._fitting.data import Data
from jaxsplines._fitting.estimator import BandPosterior, Estimator, Posterior
from jaxsplines._fitting.lam import Lam, Smoothness
from jaxsplines._fitting.result import Fit
from jaxsplines._inputs.pytrees import pytree, static
from jaxsplines._kernels.arithmetic import einsum
from jaxsplines._kernels.design import tile_footprint
from jaxsplines._kernels.penalised import BasisSmoother, Inverse
from jaxsplines._kernels.screening import Points
from jaxsplines._kernels.series_map import map_series
from jaxsplines._kernels.space import Space
from jaxsplines._kernels.status import Status, has, merge
from jaxsplines._kernels.variance import root_of
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.penalty import Roughness

# The root of a precision that leaves an unknown no variance, and that float32 can hold.
_RIGID = 1e36


@pytree
class PenalisedPosterior(BandPosterior):
    """The Bayesian covariance `(B'WB + lam S)^-1`: a band's inverse, plus a few outer products."""

    spread: Array
    """Their factors as B-spline coefficients, `(..., m, bspline_count)`."""

    @classmethod
    def of(cls, inverse: Inverse, space: Space, breaks: Array) -> "PenalisedPosterior":
        """In a kernel: the posterior of a tile."""
        root = root_of(inverse.factor)
        diagonal = jnp.where(inverse.free.T, jnp.minimum(root[..., 0], _RIGID), _RIGID)
        root = root * (diagonal / root[..., 0])[..., None]
        spread = jax.vmap(space.bspline_coefficients, (0, None))(inverse.spread, breaks)
        return cls(root, jnp.moveaxis(spread, -1, 0))

    def variance(self, fit: Fit, x: Array, derivative: int) -> Array:
        variance, known = super().variance(fit, x, derivative), jnp.where(jnp.isnan(x), 0, x)
        for factor in jnp.unstack(self.spread, axis=-2):
            values = fit._basis._spline(factor)._at(known, derivative)
            variance += jnp.where(jnp.isnan(values), 0, values) ** 2
        return variance

    def covariance(self, fit: Fit) -> Array:
        return super().covariance(fit) + einsum("...mi,...mj->...ij", self.spread, self.spread)


@pytree
class PenalisedEstimator(Estimator):
    """Least squares plus lam times a penalty."""

    weight: Lam
    roughness: Roughness = static()

    def lam(self, fit: Fit) -> Any:
        return self.weight.restore(fit._failed)

    def posterior(self, fit: Fit) -> Posterior:
        space = fit._basis._space

        def kernel(points: Points, basis: Basis, lam: Lam) -> Posterior:
            smoother = _smoother(space, self.roughness, points, basis)
            inverse = smoother.equations.invert(lam.strength(smoother.log_unit))
            return PenalisedPosterior.of(inverse, space, smoother.breaks)

        operands, tiling = tiled(space, fit._points, fit._basis)
        return map_series(kernel, *operands, self.weight, **tiling)


def smooth_in_basis(
    data: Data,
    basis: Basis,
    rounded_from: Array,
    roughness: Roughness,
    smoothness: Smoothness,
    *,
    points_outside: bool = True,
) -> Fit:
    """`smooth` on what `prepare` returned, without reporting."""
    space = dataclasses.replace(basis._space, points_outside=points_outside)
    lam, lam_status = _settle(space, roughness, data, basis, smoothness)
    results = _solve(space, roughness, data, basis, rounded_from, lam, lam_status)
    status, edf, n_points, coefficients = results
    return Fit(status, edf, n_points, coefficients, basis, PenalisedEstimator(lam, roughness), data)


def tiled(
    space: Space, points: Points, basis: Basis
) -> tuple[tuple[Points, Basis], dict[str, Any]]:
    """The operands of a kernel on the points and the basis, and the options of `map_series`."""
    dtype = points.y.dtype
    basis = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), basis)
    shared = math.prod(points.x.shape[:-1]) == math.prod(basis.batch_shape) == 1
    footprint = tile_footprint(space, points.x.shape[-1], shared)
    return (points, basis), {"rank": points.y.ndim - 1, "dtype": dtype, "footprint": footprint}


def _smoother(space: Space, roughness: Roughness, points: Points, basis: Basis) -> BasisSmoother:
    return BasisSmoother(space, points, basis._breaks(jnp.float64)[0], roughness.on(basis))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _settle(
    space: Space, roughness: Roughness, data: Data, basis: Basis, smoothness: Smoothness
) -> tuple[Lam, Array]:
    operands, tiling = tiled(space, data.points, basis)
    return smoothness.settle(functools.partial(_smoother, space, roughness), *operands, **tiling)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    space: Space,
    roughness: Roughness,
    data: Data,
    basis: Basis,
    rounded_from: Array,
    lam: Lam,
    lam_status: Array,
) -> tuple[Array, Array, Array, Array]:
    operands, tiling = tiled(space, data.points, basis)

    def kernel(points: Points, basis: Basis, lam: Lam) -> tuple[Array, ...]:
        smoother = _smoother(space, roughness, points, basis)
        solution = smoother.equations.solve(lam.strength(smoother.log_unit), smoother.projected)
        coefficients = space.bspline_coefficients(solution.unknowns, smoother.breaks)
        coefficients += smoother.level[None]
        screening = smoother.screening
        return screening.status, solution.status, solution.edf, screening.n_points, coefficients.T

    of_data, of_solve, edf, n_points, coefficients = map_series(kernel, *operands, lam, **tiling)
    others = merge(lam_status, jnp.int32(0), of_solve | data.coarse_x(basis, rounded_from))
    status = merge(of_data, basis._breaks(edf.dtype)[1], others)
    return status, jnp.where(has(status, Status.FAILED), jnp.nan, edf), n_points, coefficients
