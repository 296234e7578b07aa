"""Forward derivatives in a kernel, for pytrees of which only some leaves change."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxsplines._backend.series_map import derivative_on_tile

Arguments = TypeVar("Arguments")
Result = TypeVar("Result")


def changing(tangents: Arguments) -> Arguments:
    """The tangents of a `custom_jvp` rule, with None for each leaf that does not change."""

    def or_none(tangent: Array | SymbolicZero) -> Array | None:
        moves = isinstance(tangent, Array) and tangent.dtype != jax.dtypes.float0
        return tangent if moves else None  # type: ignore[return-value]

    return jax.tree.map(or_none, tangents)


def any_change(*changes: object) -> bool:
    """Whether any leaf of these results of `changing` is left."""
    return bool(jax.tree.leaves(changes))


def no_change(results: Result) -> Result:
    """Zero tangents, in which a `custom_jvp` rule then replaces those that are not."""

    def zero(result: Array) -> Array | np.ndarray:
        floating = jnp.issubdtype(result.dtype, jnp.floating)
        return jnp.zeros_like(result) if floating else np.zeros(result.shape, jax.dtypes.float0)

    return jax.tree.map(zero, results)


def change_in(
    function: Callable[[Arguments], Result], arguments: Arguments, changes: Arguments
) -> Result:
    """The first-order change in `function(arguments)`.

    Args:
        changes: Shaped like `arguments`, with None in place of any leaf or subtree that stays
            fixed, which then costs nothing. Series may share an argument but not its change.
    """
    if not any_change(changes):
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, arguments))
    # Each subtree that does not change counts as one leaf.
    tree: Any
    directions, tree = jax.tree.flatten(changes, is_leaf=lambda node: node is None)
    parts = tree.flatten_up_to(arguments)
    return derivative_on_tile(lambda *parts: function(tree.unflatten(parts)), parts, directions)
