"""Choose each series' domain and knots from its x.

Quantiles are those of R's and NumPy's defaults, which is type 7 of Hyndman and Fan (1996), Sample
quantiles in statistical packages.
"""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import lookup
from jaxsplines._backend.sorting import first_of_each, sort_rows
from jaxsplines._bspline.tails import Tails, onto_domain
from jaxsplines._data.arrays import AnyArray, with_rank
from jaxsplines._data.status import Status, flag

KnotPlacement: TypeAlias = Literal["quantile", "uniform"]


def usable(x: Array, weights: Array) -> Array:
    """Mark the x that have a say in the knots and the domain, whatever their y is."""
    return jnp.isfinite(x) & (weights > 0)


@jax.jit
def data_range(x: Array, weights: Array) -> Array:
    """Find the least and greatest usable x, `(series, 2)`, or NaN where there is none."""
    counted = usable(x, weights)
    lowest = jnp.where(counted, x, jnp.inf).min(axis=1)
    highest = jnp.where(counted, x, -jnp.inf).max(axis=1)
    ends = jnp.stack([lowest, highest], axis=1)
    return jnp.where(jnp.isfinite(ends), ends, jnp.nan)


def _steps(count: int | AnyArray, slots: int | None, rank: int) -> AnyArray:
    """Count from 1 to `count`, behind `rank` axes.

    An array of counts needs `slots`, and the spare ones repeat its last step.
    """
    steps = with_rank(np.arange(1, (count if slots is None else slots) + 1), rank)
    return steps if slots is None else jnp.minimum(steps, count)


def uniform_knots(count: int | Array, domain: Array, slots: int | None = None) -> Array:
    """Place `count` knots that divide each `(..., 2)` domain evenly. It may be a NumPy array."""
    lower, upper = domain[..., :1], domain[..., 1:]
    steps = _steps(count, slots, domain.ndim - 1)
    return lower + (upper - lower) * steps.astype(domain.dtype) / (count + 1)


def quantile_knots(
    count: int | Array,
    x: Array,
    weights: Array,
    domain: Array,
    slots: int | None = None,
    *,
    periodic: bool = False,
) -> Array:
    """Place `count` distinct knots strictly inside the domain, at quantiles of the x there.

    Where ties would repeat a knot or put one on an end, the quantiles are those of the
    distinct values; with fewer than two of these, the knots are uniform. If the domain is
    `periodic`, each x counts at its phase.
    """
    if periodic:
        x = jnp.where(jnp.isfinite(x), onto_domain(domain, Tails("periodic"), jnp.nan_to_num(x)), x)
    counted = usable(x, weights) & (x >= domain[:, :1]) & (x <= domain[:, 1:])
    ordered = sort_rows(jnp.where(counted, x, jnp.inf))
    steps = _steps(count, slots, 1)
    knots = _quantiles(ordered, steps, count + 1)
    valid = jnp.isfinite(domain).all(axis=1, keepdims=True)
    domain = jnp.where(valid, domain, 0)

    def are_distinct(knots: Array) -> Array:
        before = knots[:, :1] > domain[:, :1]
        after = knots[:, -1:] < domain[:, 1:]
        rising = (knots[:, 1:] > knots[:, :-1]) | (steps[:, 1:] == steps[:, :-1])
        return before & after & rising.all(axis=1, keepdims=True)

    def from_distinct_values() -> Array:
        distinct = first_of_each(ordered, ordered[:, 1:] > ordered[:, :-1], jnp.inf)
        spread = _quantiles(distinct, steps, count + 1)
        spread = jnp.where(are_distinct(spread), spread, uniform_knots(count, domain, slots))
        return jnp.where(are_distinct(knots), knots, spread)

    settled = are_distinct(knots) | (domain[:, :1] == domain[:, 1:])
    return jnp.where(valid, lax.cond(settled.all(), lambda: knots, from_distinct_values), jnp.nan)


def _quantiles(ordered: Array, steps: Array, parts: int | Array) -> Array:
    """Compute the quantiles at `steps / parts` of rows that are sorted and padded with inf."""
    last = jnp.maximum(jnp.isfinite(ordered).sum(axis=1, keepdims=True) - 1, 0)
    # In integers, so that a quantile which falls on a point is exactly that point.
    below, excess = jnp.divmod(last * steps, parts)
    left, right = (lookup(ordered, index) for index in (below, jnp.minimum(below + 1, last)))
    left, right = (jnp.where(jnp.isfinite(side), side, 0) for side in (left, right))
    return left + (right - left) * excess.astype(ordered.dtype) / parts


@jax.jit
def make_breaks(knots: Array, domain: Array) -> tuple[Array, Array]:
    """Put the sorted knots between the domain's ends, and return a `Status` per series too.

    Knots outside the domain move onto its ends, where they have no effect. An invalid
    series gets finite stand-ins, which keep NaN out of every gradient.
    """
    lower, upper = domain[..., :1], domain[..., 1:]
    valid = jnp.isfinite(upper - lower) & (lower < upper)
    valid &= ~jnp.isnan(knots).any(axis=-1, keepdims=True)
    lower, upper = jnp.where(valid, lower, 0), jnp.where(valid, upper, 1)
    knots = sort_rows(jnp.where(valid, knots, 0.5))
    outside = ((knots <= lower) | (knots >= upper)).any(axis=-1)
    knots = jnp.where(knots <= lower, lower, jnp.where(knots >= upper, upper, knots))
    status = flag(~valid[..., 0], Status.INVALID_BASIS) | flag(outside, Status.KNOT_OUTSIDE)
    return jnp.concatenate([lower, knots, upper], axis=-1), status
