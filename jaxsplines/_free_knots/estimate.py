"""A fit with estimated knots: they count as parameters, and their errors widen its bands.

The errors are those of nonlinear least squares, linearised at the optimum. See Seber and Wild
(1989), Nonlinear Regression.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, einsum, ends_of, safe_sqrt
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import AnyArray, PyTree, with_rank
from jaxsplines._data.pytrees import assemble, pytree, replace, without_shared_axes
from jaxsplines._data.status import Status, flag, has, merge
from jaxsplines._fit.basis_estimate import BasisEstimate, fit_in_basis
from jaxsplines._fit.task import Task
from jaxsplines._free_knots.derivative import at_optimum
from jaxsplines._free_knots.objective import BatchObjective, map_objective
from jaxsplines._free_knots.profile import profile
from jaxsplines._free_knots.spikes import without_spikes
from jaxsplines._free_knots.uncertainty import (
    knot_groups,
    longest_moves,
    refit_after,
    variance_from_knots,
    widened,
)
from jaxsplines._linalg.dense import eliminate
from jaxsplines._results.knot_errors import FreeKnots, critical_values
from jaxsplines._solve.fitted_spline import BandPosterior

Result = TypeVar("Result")


class KnotHistory(NamedTuple):
    """The best knots so far: at the start, after each move of the search, and after each step."""

    rss: Array
    """`(..., entries)`; for shared knots, the total of the batch."""
    knots: AnyArray
    """`(..., entries, K)`."""


class Found(NamedTuple):
    """What a search for knots returns. Positions are on the unit domain."""

    knots: Array
    status: Array
    history: KnotHistory | None = None


class KnotPosterior(NamedTuple):
    """The posterior at fixed knots, plus modes in which the knots move and the fit follows."""

    root: Array
    """As in a `BandPosterior`."""
    knot_modes: Array
    """`(..., K, K)`."""
    coefficient_modes: Array
    """`(..., K, bspline_count)`."""


@pytree
class KnotEstimate(BasisEstimate, FreeKnots):
    """Least squares in the knots as well as the coefficients, linearised at the optimum."""

    recorded: KnotHistory | None
    shared_modes: Array | None
    """The `(..., K, K)` errors of shared knots, which a part of the batch could not tell."""

    def history(self) -> KnotHistory | None:
        if self.recorded is None:
            return None
        rss, offsets = self.recorded
        knots = self.basis.known_axis.restore(offsets.reshape(*offsets.shape[:-2], -1))
        history = KnotHistory(rss, knots.reshape(knots.shape[:-1] + offsets.shape[-2:]))
        own_axes = without_shared_axes(self.basis, self.status.shape).batch_shape
        shared_axes = self.status.ndim - len(own_axes)
        return jax.tree.map(lambda a: a.reshape(a.shape[shared_axes:]), history)

    def posterior(self) -> KnotPosterior:
        root, (fit, noise, unit) = super().posterior().root, _in_own_unit(self)
        if self.shared_modes is not None:
            modes = divide_or_zero(self.shared_modes, safe_sqrt(noise)[..., None, None])
            changes = _refit_after(fit, root, modes)[0]
        else:
            moves = _each(self, longest_moves, self.breaks, self.n_points)
            changes, information = _refit_after(fit, root, moves)
            modes, changes = _each(self, jax.vmap(_modes), information, noise, moves, changes)
        return KnotPosterior(root, modes / unit[..., None, None], changes)

    def variance(self, posterior: PyTree, x: Array, derivative: int) -> Array:
        (root, *modes), basis, rank = posterior, self.basis, max(x.ndim - 1, self.status.ndim)
        added = map_series(
            functools.partial(variance_from_knots, basis.space, basis.tails, derivative),
            *(with_rank(array, rank) for array in (self.breaks, self.coefficients)),
            *(with_rank(array, rank + 1) for array in modes),
            with_rank(x, rank),
            rank=rank,
            dtype=x.dtype,
        )
        return super().variance(BandPosterior(root, None), x, derivative) + added

    def covariance(self, posterior: PyTree) -> Array:
        return super().covariance(BandPosterior(posterior.root, posterior.coefficient_modes))

    def knot_variance(self, posterior: KnotPosterior, sigma: Array) -> Array:
        return ((sigma[..., None, None] * posterior.knot_modes) ** 2).sum(axis=-2)

    @property
    def pools_series(self) -> bool:
        return self.shared_modes is not None

    @jax.jit
    def profile(self, errors: Array) -> Array:
        fit, errors = lax.stop_gradient((self, jnp.nan_to_num(errors)))
        freedom = jnp.where(fit.failed, 0, fit.n_points - fit.edf)
        if fit.shared_modes is not None:
            return _shared_profile(fit, errors, freedom)
        arrays = fit.points, fit.breaks, errors, freedom, critical_values(fit)
        return map_objective(profile, fit.basis.space, *arrays, surplus=0)

    @functools.partial(jax.jit, static_argnums=5)
    def band_variance(
        self, variance: Array, errors: Array, sigma: Array, x: Array, simultaneous: bool
    ) -> Array:
        basis, rank = self.basis, variance.ndim - 1
        arrays = self.breaks, self.coefficients, errors, sigma[..., None], self.n_points[..., None]
        return map_series(
            functools.partial(widened, basis.space, basis.tails, simultaneous),
            *(with_rank(array, rank) for array in (*arrays, x, variance)),
            rank=rank,
            dtype=variance.dtype,
        )

    def error_jumps(self) -> Array:
        # Moving a kink changes the curve by a step.
        space, sizes = self.basis.space, _each(self, knot_groups, self.breaks).sum(axis=-1)
        return (sizes * space.multiplicity >= space.degree).sum(axis=-1)


def fit_found(
    task: Task, found: Found, *, shared: bool = False, counted: bool = False
) -> KnotEstimate:
    """Least squares at the knots that a search found; if `counted`, their number varies."""
    knots, counts, history = _in_domain(task, found)
    task = replace(task, basis=replace(task.basis, knot_offsets=knots))
    fixed = fit_in_basis(task, knot_counts=counts if counted else None, given_knots=False)
    fields = vars(fixed) | _finish(fixed, found.status, shared)
    return assemble(KnotEstimate, **fields, recorded=history)


@jax.jit
def _in_domain(task: Task, found: Found) -> tuple[Array, Array, KnotHistory | None]:
    """The knots as offsets, with their derivatives; their number; and the history as offsets."""
    breaks, status = task.breaks()
    domain = ends_of(breaks)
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
def _finish(fit: BasisEstimate, flags: Array, shared: bool) -> dict[str, Array | None]:
    """The fields that differ from those of least squares at given knots."""
    kernel = functools.partial(without_spikes, fit.basis.space)
    coefficients, damped = _each(fit, kernel, fit.points, fit.breaks, fit.coefficients, fit.failed)
    deficient = has(fit.status, Status.RANK_DEFICIENT)
    status = merge(fit.status, flags & ~flag(deficient, Status.ILL_CONDITIONED))
    status |= flag(damped, Status.ILL_CONDITIONED)
    failed = has(status, Status.FAILED)
    sharers = jnp.maximum((~failed).sum(), 1) if shared else 1
    edf = jnp.minimum(fit.edf + fit.n_knots.astype(fit.edf.dtype) / sharers, fit.n_points)
    fit = replace(fit, status=status, edf=jnp.where(failed, jnp.nan, edf))
    modes = _shared_modes(lax.stop_gradient(fit)) if shared else None
    return {"status": status, "edf": fit.edf, "coefficients": coefficients, "shared_modes": modes}


def _shared_modes(fit: BasisEstimate) -> Array:
    """The sandwich covariance of knots that minimise the total RSS of unequally noisy series."""
    total = functools.partial(jnp.sum, axis=range(fit.status.ndim), keepdims=True)
    moves = _each(fit, longest_moves, fit.breaks, total(fit.n_points))
    scaled, noise, _ = _in_own_unit(fit, shared=True)
    information = _refit_after(scaled, fit.posterior().root, moves)[1]
    loudest = noise.max().reshape((1,) * noise.ndim)
    spread = total(information * divide_or_zero(noise, loudest)[..., None, None])

    def modes(information: Array, spread: Array, loudest: Array, moves: Array) -> Array:
        half = einsum("ij,jk->ik", _modes(spread, loudest, jnp.eye(len(spread)))[0], information)
        return jnp.sqrt(loudest) * _modes(einsum("ij,ik->jk", half, half), loudest, moves)[0]

    return _each(fit, jax.vmap(modes), total(information), spread, loudest, moves)


def _shared_profile(fit: KnotEstimate, errors: Array, freedom: Array) -> Array:
    """The profile of the total RSS, which is never narrower than the sandwich makes it."""
    breaks = fit.breaks
    if breaks.size > breaks.shape[-1]:
        # A `vmap` made several batches, each with knots of its own.
        return jax.vmap(_shared_profile)(fit, errors, freedom)
    objective = BatchObjective.of(fit.basis.space, fit.points, ends_of(breaks))
    errors, freedom = errors.max(axis=range(freedom.ndim))[None], freedom.sum()[None]
    critical = critical_values(replace(fit, n_points=freedom, edf=jnp.zeros_like(freedom)))
    reach = profile(objective, breaks.reshape(1, -1), errors, freedom, critical)
    reach = jnp.maximum(reach, errors[..., None, None] * critical[:, None, None])
    return reach.reshape(breaks.shape[:-1] + reach.shape[1:])


def _modes(information: Array, noise: Array, *changes: Array) -> list[Array]:
    """Mix the changes that go with the `longest_moves` into independent errors, over sigma.

    No error exceeds its move, so that knots which the data hardly place stay finite.
    """
    least = jnp.maximum(noise, 1e-14 * jnp.diag(information).max())
    floors = jnp.full((1, len(information)), jnp.where(least > 0, least, 1))
    (root,) = eliminate(information[None], floors, jnp.maximum).root
    return [einsum("ij,jk->ik", root, change) for change in changes]


def _in_own_unit(fit: BasisEstimate, shared: bool = False) -> tuple[BasisEstimate, Array, Array]:
    """The fit to y over a unit at which its squares stay in range; its sigma**2; and that unit."""
    sums, data = fit.sums(), fit.require_data("errors")
    unit = jnp.where(fit.failed, 0, sums.unit).max(keepdims=True) if shared else sums.unit
    unit = jnp.where(unit > 0, unit, 1)
    rss = jnp.where(fit.failed, 0, sums.residual_squares * (sums.unit / unit) ** 2)
    freedom = fit.n_points - jnp.where(fit.failed, 0, fit.edf)
    y, coefficients = (a / unit[..., None] for a in (data.y, fit.coefficients))
    scaled = replace(fit, data=data._replace(y=y), coefficients=coefficients)
    return scaled, rss / jnp.maximum(freedom, 1), unit


def _refit_after(fit: BasisEstimate, root: Array, moves: Array) -> tuple[Array, Array]:
    kernel = functools.partial(refit_after, fit.basis.space)
    arrays = fit.points, fit.breaks, fit.coefficients, fit.failed, root, moves
    return _each(fit, kernel, *arrays, footprint=fit.basis.n_knots * fit.points.x.shape[-1])


def _each(
    fit: BasisEstimate, kernel: Callable[..., Result], *arrays: PyTree, footprint: int | None = None
) -> Result:
    return map_series(
        kernel, *arrays, rank=fit.status.ndim, dtype=fit.edf.dtype, footprint=footprint
    )
