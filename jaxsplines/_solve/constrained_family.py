"""Counts and proportions under a shape constraint.

Each Newton step minimises the usual quadratic over the cone. The cone is convex, so a
halved step stays inside it.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero
from jaxsplines._linalg import banded
from jaxsplines._optimise.newton import Trial, descend, without_derivative
from jaxsplines._solve.constrained import ConstrainedEquations
from jaxsplines._solve.reweighting import TOLERANCE, Reweighting

# At the optimum, two full steps make the first three orders of derivatives exact.
_FINAL_STEPS = 2


def most_likely(
    problem: Reweighting,
    equations_of: Callable[[Array], ConstrainedEquations],
    failed: Array,
    lowest: float,
) -> tuple[Array, Array, Array, Array]:
    """The unknowns with the least deviance plus penalty, what binds them, the edf and flags.

    The search starts from a constant, and `lowest` is the lowest that lies in the cone.
    """
    weights, y = problem.weights, problem.y

    def trial(state: Array) -> Trial:
        unknowns = state[0]
        link = problem.link(unknowns)
        cumulant, mean, variance = problem.family.moments(link)
        gram, score = problem.model.normal_equations(weights * variance, weights * (y - mean))
        equations = equations_of(gram)
        target, face, status = equations.solve(banded.multiply(gram, unknowns) + score)
        step = target - unknowns
        value = 2 * ((weights * (cumulant - y * link)).sum(axis=1) + problem.constant)
        decrement = (step * banded.multiply(gram, step)).sum(axis=0)
        if equations.stiffness is not None:
            value += (unknowns * equations.bending(unknowns)).sum(axis=0)
            decrement += (step * equations.bending(step)).sum(axis=0)
        return Trial(value, step[None], decrement, (face.bound, equations.edf(face), status))

    def search() -> tuple[Array, tuple[Array, ...], Array]:
        first = equations_of(problem.first_gram)
        constant = jnp.broadcast_to(first.live, problem.first_projected.shape).astype(y.dtype)
        total = banded.multiply(problem.first_gram, constant).sum(axis=0)
        level = divide_or_zero(problem.first_projected.sum(axis=0), total)[None]
        start = constant * jnp.maximum(level, lowest)
        tolerance = TOLERANCE * problem.mean_weight
        state, last = descend(
            trial, start[None], waiting=~failed, tolerance=tolerance, rounding=problem.rounding
        )
        return state, last.details, problem.diagnose(last)

    state, details, of_search = without_derivative(search)

    def refine(_: Array, previous: tuple[Array, tuple]) -> tuple[Array, tuple]:
        last = trial(previous[0])
        return previous[0] + jnp.where(of_search[None, None] == 0, last.step, 0), last.details

    state, (bound, edf, of_solve) = lax.fori_loop(0, _FINAL_STEPS, refine, (state, details))
    return state[0], bound, edf, jnp.where(of_search == 0, of_solve, of_search)
