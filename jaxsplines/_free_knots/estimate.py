"""The `Fit` of estimated knots: they count as parameters, and their errors widen its bands."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, einsum, safe_sqrt
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import with_rank
from jaxsplines._data.pytrees import pytree, replace
from jaxsplines._data.status import Status, flag, has, merge
from jaxsplines._fit.regression import LeastSquares, fit_task
from jaxsplines._free_knots.derivative import at_optimum
from jaxsplines._free_knots.errors import (
    knot_groups,
    longest_moves,
    refit_after,
    variance_from_knots,
)
from jaxsplines._linalg.dense import eliminate
from jaxsplines._results.estimator import BandPosterior, Estimator, Posterior
from jaxsplines._results.fit import Fit
from jaxsplines._results.task import Task


class KnotHistory(NamedTuple):
    """The best knots so far: at the start, after each move of the search, and after each step."""

    rss: Array
    """`(..., entries)`; for shared knots, the total of the batch."""
    knots: Any
    """`(..., entries, K)`."""


class Found(NamedTuple):
    """What a search for knots returns. Positions are on the unit domain."""

    knots: Array
    status: Array
    history: KnotHistory | None = None


@pytree
class KnotPosterior(Posterior):
    """That for fixed knots, plus independent modes in which the knots move and the fit follows."""

    fixed: Posterior
    knot_modes: Array
    """`(..., K, K)`."""
    coefficient_modes: Array
    """`(..., K, bspline_count)`."""

    def variance(self, fit: Fit, x: Array, derivative: int) -> Array:
        basis, rank = fit._basis, max(x.ndim - 1, fit.status.ndim)
        added = map_series(
            functools.partial(variance_from_knots, basis.space, basis.tails, derivative),
            *(with_rank(array, rank) for array in (fit._breaks, fit._coefficients)),
            *(with_rank(array, rank + 1) for array in (self.knot_modes, self.coefficient_modes)),
            with_rank(x, rank),
            rank=rank,
            dtype=x.dtype,
        )
        return self.fixed.variance(fit, x, derivative) + added

    def covariance(self, fit: Fit) -> Array:
        modes = self.coefficient_modes
        return self.fixed.covariance(fit) + einsum("...ki,...kj->...ij", modes, modes)

    def knot_variance(self, fit: Fit) -> Array:
        return (self.knot_modes**2).sum(axis=-2)

    def jumps(self, fit: Fit) -> Array:
        # Moving a kink changes the curve by a step.
        space, sizes = fit._basis.space, _each(fit, knot_groups, fit._breaks).sum(axis=-1)
        return (sizes * space.multiplicity >= space.degree).sum(axis=-1)


@pytree
class KnotEstimator(LeastSquares):
    """Least squares in the knots as well as the coefficients, linearised at the optimum."""

    recorded: KnotHistory | None
    shared_modes: Array | None
    """The `(..., K, K)` errors of shared knots, which a part of the batch could not tell."""

    def history(self, fit: Fit) -> KnotHistory | None:
        if self.recorded is None:
            return None
        rss, offsets = self.recorded
        knots = fit._basis.known_axis.restore(offsets.reshape(*offsets.shape[:-2], -1))
        history = KnotHistory(rss, knots.reshape(knots.shape[:-1] + offsets.shape[-2:]))
        unused = fit._basis.knot_offsets.ndim - fit.basis.knot_offsets.ndim  # type: ignore[union-attr]
        return jax.tree.map(lambda a: a.reshape(a.shape[unused:]), history)

    def posterior(self, fit: Fit) -> Posterior:
        fixed, noise = super().posterior(fit), _noise_variance(fit)
        if self.shared_modes is not None:
            modes = divide_or_zero(self.shared_modes, safe_sqrt(noise)[..., None, None])
            return KnotPosterior(fixed, modes, _refit_after(fit, fixed, modes)[0])
        moves = _each(fit, longest_moves, fit._breaks, fit.n_points)
        changes, information = _refit_after(fit, fixed, moves)
        return KnotPosterior(
            fixed, *_each(fit, jax.vmap(_modes), information, noise, moves, changes)
        )


def fit_found(task: Task, found: Found, *, shared: bool = False, counted: bool = False) -> Fit:
    """Least squares at the knots that a search found; if `counted`, their number varies."""
    knots, counts, history = _in_domain(task, found)
    task = replace(task, basis=replace(task.basis, knot_offsets=knots))
    fit = fit_task(task, counts if counted else None, given_knots=False)
    status, edf, modes = _count_knots(fit, found.status, shared)
    return replace(fit, status=status, edf=edf, _estimator=KnotEstimator(history, modes))


@jax.jit
def _in_domain(task: Task, found: Found) -> tuple[Array, Array, KnotHistory | None]:
    """The knots as offsets, with their derivatives; their number; and the history as offsets."""
    breaks, status = task.breaks()
    domain = jnp.concatenate([breaks[..., :1], breaks[..., -1:]], axis=-1)
    ends = lax.stop_gradient(domain)

    def offsets(unit: Array, lower: Array, upper: Array) -> Array:
        # Rounding must not put a knot on an end, where it would have no effect.
        margin = jnp.finfo(unit.dtype).eps * jnp.maximum(jnp.abs(lower), jnp.abs(upper))
        inside = jnp.clip(lower + unit * (upper - lower), lower + margin, upper - margin)
        return jnp.where(unit < 1, inside, upper)

    knots = offsets(found.knots, ends[..., :1], ends[..., 1:])
    knots = at_optimum(task.space, knots, task.data.points, domain)
    knots = jnp.where(has(status, Status.INVALID_BASIS)[..., None], jnp.nan, knots)
    history = found.history
    if history is not None:
        path = offsets(history.knots, ends[..., None, :1], ends[..., None, 1:])
        history = history._replace(knots=path)
    return knots, (found.knots < 1).sum(axis=-1, dtype=jnp.int32), history


@functools.partial(jax.jit, static_argnums=2)
def _count_knots(fit: Fit, flags: Array, shared: bool) -> tuple[Array, Array, Array | None]:
    """The fit's status, edf and shared modes, given that its knots were estimated."""
    deficient = has(fit.status, Status.RANK_DEFICIENT)
    status = merge(fit.status, flags & ~flag(deficient, Status.ILL_CONDITIONED))
    failed = has(status, Status.FAILED)
    sharers = jnp.maximum((~failed).sum(), 1) if shared else 1
    edf = jnp.minimum(fit.edf + fit.n_knots.astype(fit.edf.dtype) / sharers, fit.n_points)
    fit = replace(fit, status=status, edf=jnp.where(failed, jnp.nan, edf))
    return status, fit.edf, _shared_modes(lax.stop_gradient(fit)) if shared else None


def _shared_modes(fit: Fit) -> Array:
    """The sandwich covariance of knots that minimise the total RSS of unequally noisy series."""
    total = functools.partial(jnp.sum, axis=range(fit.status.ndim), keepdims=True)
    moves = _each(fit, longest_moves, fit._breaks, total(fit.n_points))
    information = _refit_after(fit, Estimator().posterior(fit), moves)[1]
    noise = _noise_variance(fit)
    loudest = noise.max().reshape((1,) * noise.ndim)
    spread = total(information * divide_or_zero(noise, loudest)[..., None, None])

    def modes(information: Array, spread: Array, loudest: Array, moves: Array) -> Array:
        half = einsum("ij,jk->ik", _modes(spread, loudest, jnp.eye(len(spread)))[0], information)
        return jnp.sqrt(loudest) * _modes(einsum("ij,ik->jk", half, half), loudest, moves)[0]

    return _each(fit, jax.vmap(modes), total(information), spread, loudest, moves)


def _modes(information: Array, noise: Array, *changes: Array) -> list[Array]:
    """Mix the changes that go with the `longest_moves` into independent errors, over sigma.

    No error exceeds its move, so that knots which the data hardly place stay finite.
    """
    least = jnp.maximum(noise, 1e-14 * jnp.diag(information).max())
    floors = jnp.full((1, len(information)), jnp.where(least > 0, least, 1))
    (root,) = eliminate(information[None], floors, jnp.maximum).root
    return [einsum("ij,jk->ik", root, change) for change in changes]


def _noise_variance(fit: Fit) -> Array:
    freedom = fit.n_points - jnp.where(fit._failed, 0, fit.edf)
    return jnp.where(fit._failed, 0, fit.rss) / jnp.maximum(freedom, 1)


def _refit_after(fit: Fit, fixed: Posterior, moves: Array) -> tuple[Array, Array]:
    assert isinstance(fixed, BandPosterior)
    kernel = functools.partial(refit_after, fit._basis.space)
    arrays = fit._points, fit._breaks, fit._coefficients, fit._failed, fixed.root, moves
    footprint = fit._basis.n_knots * fit._points.x.shape[-1]
    return _each(fit, kernel, *arrays, footprint=footprint)


def _each(fit: Fit, kernel: Any, *arrays: Any, **options: Any) -> Any:
    return map_series(kernel, *arrays, rank=fit.status.ndim, dtype=fit.edf.dtype, **options)
