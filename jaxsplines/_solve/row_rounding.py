"""Estimate how far rounding can move the fit of a stiff series.

Heavy points that lie close together and disagree pull hard against each other, so the last digit
of their x can decide the curve. The design is perturbed by its rounding, to first order.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._linalg.gram_schmidt import NOISE
from jaxsplines._solve.row_problem import RowFit, RowProblem

# Knuth's multiplier, which spreads the low bits of a number over all of them.
_SCRAMBLER = 6364136223846793005


def rounding_error(problem: RowProblem, fit: RowFit, dtype: DTypeLike) -> Array:
    """`(series,)`: about the most by which a fitted value may be off, if x is held in `dtype`."""
    design, factors = problem.design, fit.factors
    bits, size = lax.bitcast_convert_type(design, jnp.int64), NOISE / 4
    if jnp.dtype(dtype) == jnp.float32:
        # Points that are tied now may not have been before they were rounded.
        bits ^= lax.broadcasted_iota(jnp.int64, design.shape, 2)
        size = float(jnp.finfo(dtype).eps) * design.shape[1] / 2
    bits *= _SCRAMBLER
    errors = jnp.where(design != 0, size * 2.0**-63 * ((bits ^ (bits >> 32)) * _SCRAMBLER), 0)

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
