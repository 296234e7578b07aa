"""How the score and the RSS of a spline change with its knots, while its unknowns stay fixed.

Moving a knot only changes the polynomial that each span holds. So its effect follows from the
spans' moments, and a gradient in the knots needs no further pass over the points. `products` and
`loads` are as `SpanDesign.moments` gives them, and `moves` are shaped like the breaks.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import add_rows
from jaxsplines._backend.fusion import materialise
from jaxsplines._bspline.space import Space
from jaxsplines._linalg import banded
from jaxsplines._solve.design import SpanDesign, times


def moments_suffice(space: Space) -> bool:
    """They do not for steps, or if moving an end of the domain moves points or bends a tail."""
    bends_tail = space.ends == "free" and space.linear_tails and space.points_outside
    return space.ends != "periodic" and space.degree > 0 and not bends_tail


def score_change(
    design: SpanDesign, products: Array, loads: Array, unknowns: Array, moves: Array
) -> Array:
    """The change in `B'W (y - B c)`, `(size, series)`."""
    space = design.space
    misfit = materialise(loads - times(products, design.polynomials(unknowns)))

    def rate_in_knot(slope: Array) -> Array:
        moved = materialise(times(slope.swapaxes(0, 1), design.local(unknowns)))
        resisted = materialise(times(products, moved))
        return times(slope, misfit) - times(design.extraction, resisted)

    rates = materialise(jax.vmap(rate_in_knot)(space.extraction_slopes(design.breaks)))
    # Row by row, since XLA is slow at the sum that a broadcast would become in a gradient.
    windows = space.windows(moves)
    blocks = jnp.stack([add_rows(rate * windows) for rate in jnp.unstack(rates, axis=1)])
    return banded.add_up_vector(blocks, space.columns, space.size)


def rss_change(
    design: SpanDesign, products: Array, loads: Array, unknowns: Array, moves: Array
) -> Array:
    """The change in `sum(w * (y - B c)**2)`, `(series,)`."""
    space = design.space
    misfit = loads - times(products, design.polynomials(unknowns))
    pulls = jax.vmap(times, (0, None), 1)(space.extraction_slopes(design.breaks), misfit)
    rates = -2 * add_rows(pulls * design.local(unknowns)[:, None])
    return (rates * space.windows(moves)).sum(axis=(0, 1))
