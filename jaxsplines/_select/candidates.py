"""Stack bases that differ only in their knots and domain, so that they share one compile."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.sorting import sort_rows
from jaxsplines._bspline.placement import (
    data_range,
    make_breaks,
    quantile_knots,
    uniform_knots,
    usable,
)
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    array_module,
    is_traced,
    to_device,
    with_rank,
)
from jaxsplines._data.axis import Axis
from jaxsplines._data.points import Data
from jaxsplines._data.pytrees import pytree, replace, static
from jaxsplines._data.status import Status, flag
from jaxsplines._fit.task import Task, prepare
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.bsplines import BSplineBasis
from jaxsplines._splines.periodic import PeriodicBasis

_GIVEN, _UNIFORM, _QUANTILE = range(3)


def measure_data(
    x: ArrayInput, y: ArrayInput, weights: ArrayInput | None, like: Basis | None = None
) -> Task:
    """Convert the data once for all candidates: from an origin near x, or that of `like`."""
    plain = BSplineBasis(0)
    if like is not None:
        plain = replace(plain, axis=like.axis, domain_offsets=like.domain_offsets)
    return prepare(x, y, weights, plain)


@pytree
class Stack:
    """Placed candidates of one kind and degree, each with its spare knots on the right end."""

    basis: Basis
    """An unplaced basis of their kind, as large as the largest, on the axis that they share."""
    x: Array
    """The points, on that axis."""
    rounded_from: Array
    knots: Array
    """`(..., candidates, K)`."""
    domains: Array
    """`(..., candidates, 2)`."""
    counts: tuple[int, ...] = static()

    @property
    def sizes(self) -> list[int]:
        """Each candidate's number of coefficients."""
        return [replace(self.basis, n_knots=count).size for count in self.counts]

    @property
    def _counts(self) -> np.ndarray:
        return with_rank(np.array(self.counts, np.int32), self.x.ndim - 1)

    def breaks(self) -> tuple[Array, Array]:
        """Each candidate's breaks and `Status`; parked knots raise no flag."""
        breaks, status = make_breaks(self.knots, self.domains)
        inside = (self.knots > self.domains[..., :1]) & (self.knots < self.domains[..., 1:])
        outside = flag(inside.sum(axis=-1) < self._counts, Status.KNOT_OUTSIDE)
        outside = 0 * outside if isinstance(self.basis, PeriodicBasis) else outside
        return breaks, status & ~Status.KNOT_OUTSIDE.value | outside

    def pick(self, chosen: Array) -> tuple[Basis, Array]:
        """The basis and knot counts for a `(..., candidates)` mask with one choice a row."""
        knots, domain = (
            jnp.where(chosen[..., None], a, 0).sum(axis=-2) for a in (self.knots, self.domains)
        )
        counts = jnp.where(chosen, self._counts, 0).sum(axis=-1, dtype=jnp.int32)
        return replace(self.basis, knot_offsets=knots, domain_offsets=domain), counts


def kind_of(basis: Basis) -> Hashable:
    """What bases must have in common to be the bases of one `Fit`."""
    return type(basis), basis.degree, basis.space.multiplicity, basis.tails


def _on_axis(basis: Basis, axis: Axis, data: Data) -> Basis:
    """The same basis with its positions measured on the data's axis, and checked against x."""
    basis = basis.with_rank(data.rank)
    if basis.axis is None:
        return basis.on_axis(axis, data.x.dtype)
    basis.axis.require(axis.kind)
    theirs, ours = (
        a if is_traced(a) else np.asarray(a, np.float64) for a in (basis.axis.origin, axis.origin)
    )
    shift = (theirs - ours).sum(axis=-1, keepdims=True)
    knots, domain = (
        None if a is None else a + shift for a in (basis.knot_offsets, basis.domain_offsets)
    )
    basis = replace(basis, axis=axis, knot_offsets=knots, domain_offsets=domain)
    if domain is None and knots is not None:
        return basis.with_domain_of(data.x, data.weights)
    return basis


def stack(candidates: Sequence[Basis], x: AnyArray, task: Task) -> Stack:
    """Place candidates of one kind, given `measure_data` and x as the caller gave it."""
    first = candidates[0]
    if periodic := isinstance(first, PeriodicBasis):
        # The data may lie many periods from the domain, which must not lose its digits.
        task = measure_data(x, task.data.y, task.data.weights, like=first)
    data, rank, dtype = task.data, task.data.rank, task.data.x.dtype
    candidates = [_on_axis(candidate, task.basis.known_axis, data) for candidate in candidates]
    if periodic and _have_one_domain(candidates):
        data = data._replace(x=to_device(candidates[0].measure(with_rank(x, rank), dtype), dtype))
    counts = tuple(candidate.n_knots for candidate in candidates)
    rules = [_rule(candidate) for candidate in candidates]
    knots, domains = _place(
        data,
        _stacked([candidate.knot_offsets for candidate in candidates], max(counts), rank, dtype),
        _stacked([candidate.domain_offsets for candidate in candidates], 2, rank, dtype),
        *(with_rank(np.array(a, np.int32), rank) for a in (rules, counts)),
        _QUANTILE in rules,
        _QUANTILE in rules or any(candidate.domain_offsets is None for candidate in candidates),
        periodic,
    )
    basis = replace(candidates[0], knot_offsets=None, domain_offsets=None, n_knots=max(counts))
    basis = replace(basis, ragged=True) if periodic else basis
    return Stack(basis, data.x, task.rounded_from, knots, domains, counts)


def _rule(basis: Basis) -> int:
    if basis.knot_offsets is not None or basis.n_knots == 0:
        return _GIVEN
    return _UNIFORM if basis.placement == "uniform" else _QUANTILE


def _have_one_domain(candidates: Sequence[Basis]) -> bool:
    domains: list[AnyArray] = [candidate.domain_offsets for candidate in candidates]
    return not is_traced(*domains) and all(np.array_equal(a, domains[0]) for a in domains)


def _stacked(rows: Sequence[AnyArray], length: int, rank: int, dtype: np.dtype) -> AnyArray:
    """`(..., len(rows), length)`, with infinity where a row is short or None."""
    module = array_module(*rows)
    rows = [with_rank(np.zeros(0) if row is None else row, rank) for row in rows]
    widths = [[(0, 0)] * rank + [(0, length - row.shape[-1])] for row in rows]
    padded = [module.pad(a, w, constant_values=np.inf) for a, w in zip(rows, widths, strict=True)]
    return module.stack(module.broadcast_arrays(*padded), axis=-2).astype(dtype)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _place(
    data: Data,
    knots: Array,
    domains: Array,
    rules: Array,
    counts: Array,
    quantiles: bool,
    needs_x: bool,
    periodic: bool,
) -> tuple[Array, Array]:
    slots = knots.shape[-1]

    def kernel(
        knots: Array, domains: Array, rules: Array, counts: Array, x: Array, weights: Array
    ) -> tuple[Array, Array]:
        if needs_x:
            domains = jnp.where(domains == jnp.inf, data_range(x, weights)[:, None], domains)
        if quantiles:
            x = sort_rows(jnp.where(usable(x, weights), x, jnp.inf))

        def place(candidate: tuple[Array, ...]) -> Array:
            given, domain, rule, count = candidate
            placed = jnp.where(rule == _GIVEN, given, uniform_knots(count, domain, slots))
            if quantiles:
                at_quantiles = quantile_knots(
                    jnp.maximum(count, 1), x, jnp.ones((1, 1)), domain, slots, periodic=periodic
                )
                placed = jnp.where(rule == _QUANTILE, at_quantiles, placed)
            return jnp.where(jnp.arange(slots)[None] < count, placed, domain[:, 1:])

        candidates = (knots.swapaxes(0, 1), domains.swapaxes(0, 1), rules[0], counts[0])
        return lax.map(place, candidates).swapaxes(0, 1), domains

    points = (data.x, data.points.weights) if needs_x else (None, None)
    arrays = (knots, domains, rules, counts, *points)
    return map_series(kernel, *arrays, rank=data.rank, dtype=data.x.dtype)
