"""How far each knot can move, while the others follow, before the RSS rises significantly.

These are the profile t intervals of Bates and Watts (1988), Nonlinear Regression Analysis and Its
Applications. Each knot is marched to both ends of the domain, since the RSS may fall again.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, lookup, safe_sqrt
from jaxsplines._free_knots.descent import NEGLIGIBLE_RSS, in_order, settle
from jaxsplines._free_knots.objective import Objective
from jaxsplines._results.knot_errors import LEVELS

# A march stops at these multiples of the linearised error, and at equal steps up to the end.
_NEAR = (0.7, 1.4, 2.1, 3.0, 4.5, 9.0)
_STOPS, _FEWEST_STOPS = 48, 12
# Then it returns to where the profile seems to cross each of these levels.
_REFINED = (0.95, 0.9, 0.99, 0.95, 0.95)
_STEPS_PER_STOP = 3


def profile(
    objective: Objective, breaks: Array, errors: Array, freedom: Array, critical: Array
) -> Array:
    """The distances from each knot to the ends of its intervals, `(rows, K, 2, levels)`.

    Knots are known by their order, so one that is free to pass another widens its interval too.

    Args:
        objective: The RSS.
        breaks: `(rows, K + 2)`, at the optimum.
        errors: The knots' linearised standard errors.
        freedom: `(rows,)`: the residual degrees of freedom.
        critical: `(rows, levels)`: Student's t at the `LEVELS`.
    """
    extent = breaks[:, -1:] - breaks[:, :1]
    knots, errors = (breaks[:, 1:-1] - breaks[:, :1]) / extent, errors / extent
    (rows, count), live = knots.shape, knots < 1
    knots, slots = in_order(knots, live), jnp.arange(count)[None]
    equal = max(_STOPS // count, _FEWEST_STOPS)
    near, far = (np.array(a, knots.dtype)[None] for a in (_NEAR, np.arange(1, equal + 1) / equal))
    # The first stop is the optimum itself.
    marched = 1 + len(_NEAR) + equal
    refined = jnp.array([0] * marched + [LEVELS.index(level) for level in _REFINED])

    def t_of(rss: Array) -> Array:
        least = jnp.maximum(rss[:, :1], 0)
        rounding = NEGLIGIBLE_RSS + 2 * jnp.finfo(rss.dtype).eps * least
        return safe_sqrt((rss - least - rounding) / (least + NEGLIGIBLE_RSS) * freedom[:, None])

    def march(line: Array, reach: Array) -> Array:
        which, side = line // 2, line % 2
        start, sign = knots[:, which], (2 * side - 1).astype(knots.dtype)
        room = jnp.where(side, 1 - start, start)[:, None]
        unit = jnp.minimum(errors[:, which, None], room / (_NEAR[-1] + 1))
        stops = jnp.sort(jnp.concatenate([0 * room, unit * near, room * far], axis=1), axis=1)

        def distances(visited: Array) -> Array:
            return sign * (visited[:, :, which] - start[:, None])

        def visit(stop: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            visited, rss, latest, held = carry
            guess, inner = _crossing(distances(visited), t_of(rss), critical[:, refined[stop]])
            marching = stop < marched
            latest = jnp.where(marching, latest, visited[jnp.arange(rows), inner])
            moving = jnp.where(marching, jnp.abs(latest - held[:, None]).argmin(axis=1), which)
            held = start + sign * jnp.where(
                marching, stops[:, jnp.minimum(stop, marched - 1)], guess
            )
            moved = in_order(jnp.where(slots == moving[:, None], held[:, None], latest), live)
            steps = _STEPS_PER_STOP * (count > 1)
            best = settle(objective, moved, steps, stop_after=steps * (stop > 0), held=held).best
            return (
                visited.at[:, stop].set(best.knots),
                rss.at[:, stop].set(best.rss),
                best.knots,
                held,
            )

        visited = jnp.repeat(knots[:, None], len(refined), axis=1)
        carry = visited, jnp.zeros_like(visited[..., 0]), knots, start
        visited, rss, _, _ = lax.fori_loop(0, len(refined), visit, carry)
        t = t_of(rss)
        own = jax.vmap(lambda c: _crossing(distances(visited), t, c)[0], 1, 1)(critical)
        # Every placement that fits well enough is within the intervals of all its knots.
        moves = (visited - knots[:, None])[..., None] * np.array([-1, 1], knots.dtype)[
            None, None, None
        ]
        plausible = (t[..., None] <= critical[:, None])[:, :, None, None]
        found = jnp.where(plausible, moves[..., None], 0).max(axis=1).at[:, which, side].max(own)
        return jnp.maximum(reach, jnp.where(live[:, which, None, None, None], found, 0))

    none = jnp.zeros((rows, count, 2, len(LEVELS)), knots.dtype)
    return lax.fori_loop(0, 2 * live.sum(axis=1).max(), march, none) * extent[..., None, None]


def _crossing(distances: Array, t: Array, critical: Array) -> tuple[Array, Array]:
    """Interpolate where t last rises through `critical`. Also return the stop just before that."""
    inner = jnp.where(t <= critical[:, None], distances, -1).argmax(axis=1, keepdims=True)
    near, low = lookup(distances, inner), lookup(t, inner)
    beyond = distances > near
    outer = jnp.where(beyond, distances, 2).argmin(axis=1, keepdims=True)
    share = divide_or_zero(critical[:, None] - low, lookup(t, outer) - low)
    rest = jnp.where(
        beyond.any(axis=1, keepdims=True), share * (lookup(distances, outer) - near), 0
    )
    return (near + rest)[:, 0], inner[:, 0]
