"""Damped Gauss-Newton steps for nonlinear least squares, as an Optax transformation.

With large residuals, `2 J'J` is a poor model of the Hessian. As in NL2SOL, secant updates estimate
the rest of it; here they are symmetric and of rank one.

References:
    Marquardt (1963), An algorithm for least-squares estimation of nonlinear parameters.
    Dennis, Gay and Welsch (1981), An adaptive nonlinear least-squares algorithm.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsplines._backend.arithmetic import divide_or_zero, einsum
from jaxsplines._data.arrays import PyTree, is_traced
from jaxsplines._linalg.dense import solve_definite

# A change in the gradient tells of curvature only if its cosine with the step exceeds this.
_LEAST_ALIGNMENT = 0.1
# Every parameter is damped as if its gradient were at least this share of the largest.
_LEAST_DAMPING = 0.03
# A direction is flat if its curvature would change the loss by less than this share in a full step.
_FLAT = 1e-5


class Iterate(NamedTuple):
    """Flattened parameters, with the loss, its gradient and the matrix `2 J'J` there."""

    params: Array
    value: Array
    gradient: Array
    curvature: Array


class GaussNewtonState(NamedTuple):
    best: Iterate
    correction: Array
    """An estimate of the curvature that the Gauss-Newton matrix leaves out."""
    radius: Array


def rounding_of(value: Array) -> Array:
    """Bound the change in a sum of squares that rounding in its evaluation could cause."""
    return jnp.finfo(value.dtype).eps ** (2 / 3) * jnp.abs(value)


def gauss_newton(radius: float = 0.5) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt steps for a loss `sum(r**2)` of a few parameters.

    Each step solves `(2 J'J + D) step = -gradient`, where J is the Jacobian of the residuals r.
    The damping D learns, from changes in the gradient, where the loss curves more than `J'J`
    says. A step that raises the loss is taken back by the next update, so there is no inner
    loop, and the last parameters need not be the best: `state.best.params` are, flattened.

    `update` needs the keyword `value`, the loss, and one of `curvature`, the matrix `2 J'J` of
    the flattened parameters, and `residual_fn`, which maps parameters to r.

    Args:
        radius: Roughly the farthest that a parameter moves in one step.

    Example:
        >>> def residuals(p):
        ...     return jnp.array([p[0] ** 2 - 2, p[0] * p[1] - 1])
        >>> optimizer, params = gauss_newton(), jnp.ones(2)
        >>> state = optimizer.init(params)
        >>> update = jax.jit(optimizer.update, static_argnames="residual_fn")
        >>> for _ in range(10):
        ...     value, gradient = jax.value_and_grad(lambda p: (residuals(p) ** 2).sum())(params)
        ...     step, state = update(gradient, state, params, value=value, residual_fn=residuals)
        ...     params = optax.apply_updates(params, step)
        >>> [round(float(p), 4) for p in params]
        [1.4142, 0.7071]
    """
    if not is_traced(radius) and not radius > 0:
        raise ValueError(f"radius must be positive, got {radius}.")

    def init(params: PyTree) -> GaussNewtonState:
        flat = ravel_pytree(params)[0]
        zeros = jnp.zeros_like(flat)
        matrix, scalar = jnp.outer(zeros, zeros), zeros.sum()
        return GaussNewtonState(
            Iterate(flat, scalar + jnp.inf, zeros, matrix), matrix, scalar + radius
        )

    def update(
        updates: PyTree,
        state: GaussNewtonState,
        params: PyTree = None,
        *,
        value: Array | None = None,
        curvature: Array | None = None,
        residual_fn: Callable[[PyTree], Array] | None = None,
        **unused: object,
    ) -> tuple[PyTree, GaussNewtonState]:
        if params is None or value is None or (curvature is None and residual_fn is None):
            raise TypeError(
                "gauss_newton needs more than a gradient: call update(gradient, state, params, "
                "value=loss, residual_fn=...), or pass curvature in place of residual_fn."
            )
        flat, unflatten = ravel_pytree(params)
        if curvature is None:
            assert residual_fn is not None
            jacobian = jax.jacfwd(lambda p: residual_fn(unflatten(p)).ravel())(flat)
            curvature = 2 * einsum("ni,nj->ij", jacobian, jacobian)
        trial = Iterate(flat, jnp.asarray(value), ravel_pytree(updates)[0], curvature)
        state = _update_state(state, jax.tree.map(lambda a: a.astype(flat.dtype), trial), radius)
        return unflatten(_propose(state, radius) - flat), state

    return optax.GradientTransformationExtraArgs(init, update)


def _update_state(
    state: GaussNewtonState, trial: Iterate, largest_radius: float
) -> GaussNewtonState:
    """Keep the trial if it is better. Either way, update the correction and the trust radius."""
    best = state.best
    step = trial.params - best.params
    # Where rounding hides the change in the loss, the gradients still show it.
    downhill = ((trial.gradient + best.gradient) * step).sum() < 0
    better = trial.value < best.value + jnp.where(downhill, rounding_of(trial.value), 0)

    def along_step(matrix: Array) -> Array:
        return (matrix * step[None]).sum(axis=1)

    def rank_one(change: Array) -> Array:
        secant_product = (change * step).sum()
        aligned = secant_product > _LEAST_ALIGNMENT * jnp.sqrt((change**2).sum() * (step**2).sum())
        return jnp.where(aligned, divide_or_zero(jnp.outer(change, change), secant_product), 0)

    change = trial.gradient - best.gradient - along_step((best.curvature + trial.curvature) / 2)
    correction = state.correction * jnp.where(better, 0.5, 1)
    correction += rank_one(change - along_step(correction))
    shorter = jnp.minimum(state.radius / 4, jnp.abs(step).max() / 2)
    radius = jnp.where(better, jnp.minimum(2 * state.radius, largest_radius), shorter)
    best = jax.tree.map(lambda new, old: jnp.where(better, new, old), trial, best)
    return GaussNewtonState(best, correction, radius)


def _propose(state: GaussNewtonState, largest_radius: float) -> Array:
    """Take a step from the best iterate, damped so that it moves by about the radius at most."""
    params, value, gradient, curvature = state.best
    magnitude = jnp.abs(gradient)
    damping = divide_or_zero(jnp.maximum(magnitude, _LEAST_DAMPING * magnitude.max()), state.radius)
    # Where the loss is flat, the gradient is rounding error and must not move the parameters.
    damping += _FLAT * jnp.abs(value) / largest_radius**2
    matrix = curvature + state.correction + jnp.diag(damping)
    least = 1e3 * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)
    return params - solve_definite(matrix, gradient, least)
