"""Estimate how far rounding can move a fit at its points.

Points that lie close together and disagree pull hard against each other. If little else holds the
curve there, the last digit of their x can decide it. Each estimate is the first-order effect of
errors that have the size of that rounding, and random signs.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsplines._backend.arithmetic import einsum
from jaxsplines._backend.tangents import change_in
from jaxsplines._data.points import Screening
from jaxsplines._linalg.gram_schmidt import NOISE
from jaxsplines._solve.equations import Inverse
from jaxsplines._solve.model import Inputs, Model
from jaxsplines._solve.row_problem import RowFit, RowProblem

# Knuth's multiplier, which spreads the low bits of a number over all of them.
_SCRAMBLER = 6364136223846793005


def error_from_x(
    model: Model, inputs: Inputs, screening: Screening, inverse: Inverse, state: Array
) -> Array:
    """`(series,)`: about the largest error of a fitted value, if x was rounded to float32."""
    changes = model.changes_in_x(inputs, _rounding)
    push = model.direct_score_change(inputs, screening, state[0], changes)
    loss = model.loss(inputs, screening)

    def curve(arguments: tuple[Inputs, Array]) -> Array:
        return model.loss(arguments[0], screening).design.values(arguments[1].T)

    step = inverse.corrected(jnp.zeros_like(state), push)[0]
    errors = change_in(curve, (inputs, state[0].T), (changes, step.T))
    return jnp.where(loss.weights > 0, jnp.abs(errors), 0).max(axis=1)


def error_of_rows(problem: RowProblem, fit: RowFit, dtype: DTypeLike) -> Array:
    """The same for stiff series, in which the rounding of float64 can show too."""
    design, factors = problem.design, fit.factors
    errors = jnp.where(design != 0, NOISE * _noise(lax.bitcast_convert_type(design, jnp.int64)), 0)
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

    change = change_in(design, problem.inputs, model.changes_in_x(problem.inputs, _rounding))
    return jnp.where(used[:, None], change, 0)


def _rounding(x: Array) -> Array:
    # Points that are tied now may not have been before they were rounded.
    noise = _noise(lax.broadcasted_iota(jnp.int64, x.shape, 1) + 1)
    # Values with few digits, such as years, were exact.
    rounded = jnp.isfinite(x) & (lax.reduce_precision(x, 11, mantissa_bits=12) != x)
    return jnp.where(rounded, noise * jnp.abs(x) * float(jnp.finfo(jnp.float32).eps), 0)


def _noise(keys: Array) -> Array:
    """Numbers from -1 to 1 that look random, and are equal where the integer keys are."""
    bits = keys * _SCRAMBLER
    return 2.0**-63 * ((bits ^ (bits >> 32)) * _SCRAMBLER)
