"""Solve a batch of problems, and differentiate the solution implicitly.

At the solution `score(c) - lam S c - P c` is zero, whatever the inputs. So when the inputs change,
c changes by `(B'WB + lam S + P)^-1` times the change that they make in that expression. This costs
one solve however the solution was found, and is itself differentiable. The choices that the solver
made stay fixed: which series are bridged, and which unknowns are held.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import for_each_series
from jaxsplines._backend.tangents import any_change, change_in, changing, no_change
from jaxsplines._data.arrays import PyTree
from jaxsplines._data.status import Status, has
from jaxsplines._solve.equations import Equations, Inverse, Prior
from jaxsplines._solve.loss import Quadratic
from jaxsplines._solve.model import Inputs, Model, Optimum
from jaxsplines._solve.problem import Problem, Solution, edf_of, solve_rows, strength_of
from jaxsplines._solve.rank import bridge_weights
from jaxsplines._solve.row_problem import RowProblem
from jaxsplines._solve.shared_grid import SolutionOperator
from jaxsplines._solve.stiff import Stiff

# The changes in a solution's `results`, `edf` and `unknowns`.
Tangents = tuple[PyTree, Array, Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve(model: Model, inputs: Inputs) -> Solution:
    """Fit every series of a batch. The result has derivatives of every order in the inputs."""
    dtype = inputs.points.y.dtype

    def kernel(inputs: Inputs) -> Solution:
        def in_general() -> Solution:
            solution = Problem(model, inputs).solve(dtype)
            return for_each_series(inputs.series, solution)

        operator = SolutionOperator.of(model, inputs)
        if operator is None:
            return in_general()
        complete, solution = operator.apply(dtype)
        return lax.cond(complete, lambda: for_each_series(inputs.series, solution()), in_general)

    return model.map(kernel, inputs)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    model: Model, primals: tuple[Inputs], tangents: tuple[Inputs]
) -> tuple[Solution, Solution]:
    # Calling `solve` makes the derivatives of this rule implicit too.
    solution = solve(model, *primals)

    def kernel(inputs: Inputs, solution: Solution, changes: Inputs) -> Tangents:
        in_general = _Linearisation(model, inputs, solution, changes).tangents
        y_change = changes.points.y
        only_y = len(jax.tree.leaves(changes)) == 1 and y_change is not None
        operator = SolutionOperator.of(model, inputs) if only_y else None
        if operator is None:
            return in_general()
        return lax.cond(
            operator.applies_to(solution), lambda: operator.tangents(y_change), in_general
        )

    fixed = solution._replace(screening=lax.stop_gradient(solution.screening))
    needed = fixed._replace(results=None, edf=None)  # type: ignore[arg-type]
    results, edf, unknowns = model.map(kernel, *primals, needed, *changing(tangents))
    return solution, no_change(solution)._replace(results=results, edf=edf, unknowns=unknowns)


class _Linearisation:
    """In a kernel: how the solution of a tile responds to some `changes` in its inputs."""

    def __init__(self, model: Model, inputs: Inputs, solution: Solution, changes: Inputs) -> None:
        self.model, self.inputs, self.solution, self.changes = model, inputs, solution, changes
        self.unknowns = solution.unknowns.T

    def tangents(self) -> Tangents:
        """The change in the unknowns, and from it those in the results and the edf."""
        model, solution = self.model, self.solution
        quadratic, push = model.score_change(
            self.inputs, solution.screening, self.unknowns, self.changes
        )
        # Without an optimum there is nothing that the equations would keep at zero.
        unsettled = has(solution.status, Status.SEPARATED | Status.NOT_CONVERGED)
        change = jnp.where(unsettled[None], 0, self._unknowns_change(quadratic, push))

        def outputs(arguments: tuple[Inputs, Array]) -> tuple[PyTree, Array]:
            inputs, unknowns = arguments[0], arguments[1].T
            loss, equations = model.loss(inputs, solution.screening), model.equations(inputs)
            prior = self._prior(inputs, equations, quadratic.gram)

            @functools.cache
            def curvature() -> tuple[Array, Inverse]:
                gram = loss.gram(unknowns)
                return gram, equations.constrained_inverse(quadratic._replace(gram=gram), prior)

            edf = jnp.zeros(len(unsettled))
            if inputs.lam is not None:
                edf = edf_of(prior, curvature()[1], curvature()[0], rank=edf)
            deficient = has(solution.status, Status.RANK_DEFICIENT)
            parts = inputs, solution.screening, loss, equations, prior, unknowns, deficient
            return model.results(Optimum(*parts, curvature)), edf

        arguments, changes = (self.inputs, solution.unknowns), (self.changes, change.T)
        tangents = *change_in(outputs, arguments, changes), change.T
        if not model.light_points:
            return tangents
        stiff = Stiff(
            model,
            self.inputs,
            model.equations(self.inputs),
            solution.screening.failed,
            lambda: quadratic.gram,
        )

        def of_rows(problem: RowProblem) -> Tangents:
            return solve_rows(jnp.float64, problem)[:3]

        return stiff.repaired_change(tangents, of_rows, self.changes)

    def _unknowns_change(self, quadratic: Quadratic, push: Array) -> Array:
        """The change in the unknowns, given the change `push` in the score alone."""
        model, inputs, gram = self.model, self.inputs, quadratic.gram
        of_prior = self.changes._replace(points=None, offset=None)  # type: ignore[arg-type]

        def solve_at(inputs: Inputs, load: Array) -> Array:
            equations = model.equations(inputs)
            prior = self._prior(inputs, equations, gram)
            assert prior.bridge is not None
            matrix = equations.add(gram, equations.bridge(prior.bridge))
            inverse = equations.constrained_inverse(quadratic, prior)
            return equations.solve(inverse, prior.strength, matrix, load)

        if any_change(of_prior.layout) and model.equations(inputs).moves_with_knots:
            # A null space or a cone moves with the knots, so the small solve is differentiated.
            moved = change_in(lambda inputs: solve_at(inputs, quadratic.score), inputs, of_prior)
            return solve_at(inputs, push)[0] + moved[0]

        def pull(state: Array, inputs: Inputs) -> Array:
            equations = model.equations(inputs)
            return equations.pull(self._prior(inputs, equations, gram).strength, state)

        def bending(inputs: Inputs) -> Array:
            equations = model.equations(inputs)
            weights = bridge_weights(equations, gram, self.solution.bridged)
            return equations.multiply(equations.bridge(weights), self.unknowns)

        if inputs.lam is not None and any_change(of_prior):
            # The stored unknowns are too coarse for a stiff penalty to act on.
            state = solve_at(inputs, quadratic.score)
            push -= change_in(functools.partial(pull, state), inputs, of_prior)
        if any_change(of_prior.layout):
            push -= lax.cond(
                self.solution.bridged.any(),
                lambda: change_in(bending, inputs, of_prior),
                lambda: jnp.zeros_like(push),
            )
        return solve_at(inputs, push)[0]

    def _prior(self, inputs: Inputs, equations: Equations, gram: Array) -> Prior:
        held = self.solution.held
        return Prior(
            strength_of(inputs.lam, equations, gram),
            bridge_weights(equations, gram, self.solution.bridged),
            None if held is None else held.T,
        )
