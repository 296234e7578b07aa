"""Carry an Optax transformation into a kernel, although it may close over traced values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from jaxsplines._data.arrays import PyTree
from jaxsplines._free_knots.descent import update_arguments
from jaxsplines._free_knots.objective import Objective


def hoisted(
    optimizer: optax.GradientTransformation, row: Objective, count: int
) -> optax.GradientTransformationExtraArgs:
    """The optimiser for `count` knots of one row, as a pytree of the arrays that it closes over."""
    with jax.enable_x64(True):
        params = jax.ShapeDtypeStruct((count,), jnp.float64)
        init, state = _converted(optimizer.init, params)
        update = optax.with_extra_args_support(optimizer).update
        extras = update_arguments(row, params)
        return optax.GradientTransformationExtraArgs(
            init, _converted(update, params, state, params, **extras)[0]
        )


def _converted(
    function: Callable[..., PyTree], *args: PyTree, **kwargs: PyTree
) -> tuple[Partial, PyTree]:
    """Like `jax.closure_convert`, which leaves integers behind. Also gives the result's shapes."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args, **kwargs)
    jaxpr, tree = closed.jaxpr, jax.tree.structure(shapes)

    def call(constants: list[Array], *args: PyTree, **kwargs: PyTree) -> PyTree:
        # A kernel widens its floats.
        constants = [
            a.astype(v.aval.dtype) for a, v in zip(constants, jaxpr.constvars, strict=True)
        ]
        results = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(tree, results)

    return Partial(call, [jnp.asarray(constant) for constant in closed.consts]), shapes
