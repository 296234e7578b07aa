"""Find the series whose equations are singular, bridge them, and count what the data determine.

A series is bridged only if its equations cannot be solved without that, so every other series
gets exactly the answer that was asked for. With H the bridged matrix and P the bridge,
`trace(H^-1 P)` counts the directions that only the bridge determines: each adds nearly 1, and
every other nearly 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._solve.equations import Equations, FreeInverse, Inverse, Prior

# A Gram matrix is accurate to about 1e-15, so beyond this condition it may well be singular, and
# refinement may not converge. It is the square of the design's condition, about 3e6.
SINGULAR_CONDITION = 1e13

# The bridge's weight over the Gram matrix's scale. The faint one is safely above rounding. Bands
# use the firm one, so that the vast variance in a gap does not leak into that at the points.
_FAINT_BRIDGE, _FIRM_BRIDGE = 1e-12, 1e-8


class Factorisation(NamedTuple):
    """What factoring each series' equations showed."""

    prior: Prior
    """With the bridge, and the aliased unknowns."""
    inverse: FreeInverse
    bridged: Array
    condition: Array
    """By how much a solve magnifies the rounding of the Gram matrix."""


def bridge_weights(
    equations: Equations, gram: Array, bridged: Array, share: float = _FAINT_BRIDGE
) -> Array:
    """The `bridge` of a `Prior`, for a `(series,)` mask."""
    return jnp.where(bridged[None], share * equations.scales(gram), 0)


def firm_prior(equations: Equations, gram: Array, strength: Array, deficient: Array) -> Prior:
    """What a posterior adds to the Gram matrix."""
    return Prior(strength, bridge_weights(equations, gram, deficient, _FIRM_BRIDGE))


def factor_with_bridge(
    equations: Equations, gram: Array, strength: Array, failed: Array, cancelled: Array | float = 1
) -> Factorisation:
    """Factor the equations, with a bridge for the series that need one.

    Args:
        cancelled: By what factor `gram` is less accurate than a sum of positive terms would be.
    """
    plain = equations.invert(gram, Prior(strength))
    condition, of_gram = plain.conditions(gram)
    bridged = ~(condition * cancelled < SINGULAR_CONDITION) & ~failed
    prior = Prior(strength, bridge_weights(equations, gram, bridged))
    inverse = lax.cond(bridged.any(), lambda: equations.invert(gram, prior), lambda: plain)
    return Factorisation(prior._replace(held=inverse.held), inverse, bridged, of_gram)


def rank_of(equations: Equations, inverse: Inverse, factored: Factorisation) -> Array:
    """`(series,)`: in how many directions the data and the penalties determine the solution."""

    def undetermined() -> Array:
        assert factored.prior.bridge is not None
        return jnp.round(inverse.trace(equations.bridge(factored.prior.bridge))).astype(jnp.int32)

    none = jnp.zeros_like(factored.bridged, jnp.int32)
    return inverse.dimension - lax.cond(factored.bridged.any(), undetermined, lambda: none)
