"""Penalised least squares in a given basis."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.series_map import map_series
from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._data.status import merge
from jaxsplines._results.estimator import BandPosterior, Estimator, Posterior
from jaxsplines._results.fit import Fit
from jaxsplines._results.task import Outcome, Task
from jaxsplines._solve.design import tile_footprint
from jaxsplines._solve.lam import Lam, Smoothness
from jaxsplines._solve.penalised import BasisSmoother, Inverse
from jaxsplines._solve.variance import root_of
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
            values = fit._basis.from_bsplines(factor).at_offsets(known, derivative)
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
        space = fit._basis.space

        def kernel(points: Points, basis: Basis, lam: Lam) -> Posterior:
            smoother = _smoother(space, self.roughness, points, basis)
            inverse = smoother.equations.invert(lam.strength(smoother.log_unit))
            return PenalisedPosterior.of(inverse, space, smoother.breaks)

        operands, tiling = tiled(space, fit._points, fit._basis)
        return map_series(kernel, *operands, self.weight, **tiling)


def smooth_in_basis(task: Task, roughness: Roughness, smoothness: Smoothness) -> Fit:
    """`smooth` on what `prepare` returned, without reporting."""
    lam, lam_status = _settle(roughness, task, smoothness)
    outcome = _solve(roughness, task, lam, lam_status)
    return Fit._of(task, outcome, PenalisedEstimator(lam, roughness))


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
    return BasisSmoother(space, points, basis.breaks(jnp.float64)[0], roughness.on(basis))


@functools.partial(jax.jit, static_argnums=0)
def _settle(roughness: Roughness, task: Task, smoothness: Smoothness) -> tuple[Lam, Array]:
    operands, tiling = tiled(task.space, task.data.points, task.basis)
    build = functools.partial(_smoother, task.space, roughness)
    return smoothness.settle(build, *operands, **tiling)


@functools.partial(jax.jit, static_argnums=0)
def _solve(roughness: Roughness, task: Task, lam: Lam, lam_status: Array) -> Outcome:
    space = task.space
    operands, tiling = tiled(space, task.data.points, task.basis)

    def kernel(points: Points, basis: Basis, lam: Lam) -> tuple:
        smoother = _smoother(space, roughness, points, basis)
        solution = smoother.equations.solve(lam.strength(smoother.log_unit), smoother.projected)
        coefficients = space.bspline_coefficients(solution.unknowns, smoother.breaks)
        coefficients += smoother.level[None]
        return smoother.screening, solution.status, solution.edf, coefficients.T

    screening, of_solve, edf, coefficients = map_series(kernel, *operands, lam, **tiling)
    return task.outcome(screening, merge(lam_status, of_solve), edf, coefficients)
