"""Estimate how far rounding can move the fit of a stiff series.

Heavy points that lie close together and disagree pull hard against each other, so the last digit
of their x can decide the curve. The design is perturbed by its rounding, to first order.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.tangents import change_in
from jaxsplines._linalg.gram_schmidt import NOISE
from jaxsplines._solve.model import Inputs
from jaxsplines._solve.row_problem import RowFit, RowProblem

# Knuth's multiplier, which spreads the low bits of a number over all of them.
_SCRAMBLER = 6364136223846793005


def rounding_error(problem: RowProblem, fit: RowFit, dtype: DTypeLike) -> Array:
    """`(series,)`: about the most by which a fitted value may be off, if x is held in `dtype`."""
    design, factors = problem.design, fit.factors
    errors = jnp.where(
        design != 0, NOISE / 4 * _noise(lax.bitcast_convert_type(design, jnp.int64)), 0
    )
    if jnp.dtype(dtype) == jnp.float32:
        errors += _change_from_rounded_x(problem)

    weights, residuals = (problem.by_kind(a)[0] for a in (factors.weights, factors.residuals))
    units = (factors.scales * factors.columns)[..., : problem.points]
    covariances = einsum("skn,skj->sjn", units, problem.spread(fit, undetermined=0.0))
    loads = einsum("sjn,sn->sj", errors, weights * residuals)
    shifts = einsum(
        "skn,sn->sk", units, weights * einsum("sjn,js->sn", errors, problem.unknowns(fit))
    )
    through_pull = einsum("sjn,sj->sn", jnp.abs(covariances), jnp.abs(loads))
    through_values = einsum("skn,sk->sn", jnp.abs(units), jnp.abs(shifts))
    return (through_pull + through_values).max(axis=1)


def _change_from_rounded_x(problem: RowProblem) -> Array:
    model, used = problem.model, problem.loss.weights > 0

    def design(inputs: Inputs) -> Array:
        return jax.vmap(model.design(inputs, used).values, 0, 1)(problem.identity)

    def rounding(x: Array) -> Array:
        # Points that are tied now may not have been before they were rounded.
        noise = _noise(lax.broadcasted_iota(jnp.int64, x.shape, 1) + 1)
        return jnp.where(jnp.isfinite(x), noise * jnp.abs(x) * float(jnp.finfo(jnp.float32).eps), 0)

    change = change_in(design, problem.inputs, model.changes_in_x(problem.inputs, rounding))
    return jnp.where(used[:, None], change, 0)


def _noise(keys: Array) -> Array:
    """Numbers from -1 to 1 that look random, and are equal where the integer keys are."""
    bits = keys * _SCRAMBLER
    return 2.0**-63 * ((bits ^ (bits >> 32)) * _SCRAMBLER)
