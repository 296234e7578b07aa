"""What all bases share: knots and a domain, placing them, and the design matrix."""

import abc
import functools
from typing import NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxsplines._backend.series_map import map_series
from jaxsplines._backend.settings import own_settings
from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._bspline.evaluation import dense_rows, extrapolated_values
from jaxsplines._bspline.placement import (
    KnotPlacement,
    data_range,
    make_breaks,
    quantile_knots,
    uniform_knots,
)
from jaxsplines._bspline.space import Space
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    BatchIndex,
    batch_shape,
    float_dtype,
    is_traced,
    one_of,
    to_device,
    whole_number,
    with_rank,
)
from jaxsplines._data.axis import Axis
from jaxsplines._data.points import equal_weights
from jaxsplines._data.pytrees import pytree, replace, select_series, static
from jaxsplines._data.samples import as_positions
from jaxsplines._data.status import Status, has
from jaxsplines._solve.roughness import Knots, PenaltyKind, Roughness
from jaxsplines._splines.knots import checked_knots, convert_positions
from jaxsplines._splines.penalty_matrix import penalty_matrix
from jaxsplines._splines.query import as_query, measure
from jaxsplines._splines.spline import MAX_DEGREE, TAILS, Spline, spline_on_axis
from jaxsplines._splines.training import refuse_whole_gradient


class LocalDesign(NamedTuple):
    """A sparse design matrix: row i holds `values[..., i, :]` in `columns[..., i, :]`.

    Both are `(..., m, k)`. Where a column repeats within a row, its values add up.
    """

    columns: Array
    values: Array


@own_settings
@pytree
class Basis(abc.ABC):
    """A space of splines, and the functions that span it.

    A basis is *placed* once its knots and domain are fixed, and they never move again.
    Fitters place a basis on their x, and the result's `basis` is the placed one.
    """

    knot_offsets: AnyArray | None
    domain_offsets: AnyArray | None
    axis: Axis | None
    """None until some position is known; knots without an axis are in the caller's units."""
    n_knots: int = static()
    degree: int = static()
    placement: KnotPlacement = static()
    linear_tails: bool = static()
    """Whether the functions were made to follow their tangents beyond the domain."""

    def __init__(
        self, knots: ArrayInput, degree: int, domain: ArrayInput | None, placement: KnotPlacement
    ) -> None:
        count, positions, ends, axis = convert_positions(knots, domain, self._settled)
        placement = one_of(placement, "placement", get_args(KnotPlacement))
        if positions is None and ends is not None and (placement == "uniform" or count == 0):
            positions = uniform_knots(count, ends)
        vars(self).update(
            knot_offsets=positions,
            domain_offsets=ends,
            axis=axis,
            n_knots=count,
            degree=whole_number(degree, "degree", 0, MAX_DEGREE),
            placement=placement,
            linear_tails=False,
        )

    def _settled(self, knots: AnyArray, domain: AnyArray, axis: Axis) -> AnyArray:
        """Reconcile the sorted knots with the domain that was given along with them."""
        if is_traced(knots, domain) or domain.size > 2:
            return knots
        return checked_knots(knots, domain, axis)

    @property
    @abc.abstractmethod
    def space(self) -> Space:
        """The space that the solver works in."""

    @property
    def size(self) -> int:
        """The number of basis functions, which is the number of coefficients."""
        return self.space.size

    @property
    def knots(self) -> AnyArray:
        """The interior knots, `(..., K)`, in the caller's units; until placed, their count."""
        if self.knot_offsets is None:
            return self.n_knots
        return self.knot_offsets if self.axis is None else self.axis.restore(self.knot_offsets)

    @property
    def domain(self) -> AnyArray:
        """The ends of the domain, `(..., 2)`, in the caller's units; until placed, None."""
        return None if self.domain_offsets is None else self.known_axis.restore(self.domain_offsets)

    @property
    def is_placed(self) -> bool:
        """Whether both the knots and the domain are fixed."""
        return self.knot_offsets is not None and self.domain_offsets is not None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes, along which series have their own positions."""
        return jnp.broadcast_shapes(*(leaf.shape[:-1] for leaf in jax.tree.leaves(self)))

    def place(self, x: ArrayInput, *, weights: ArrayInput | None = None) -> Self:
        """Fix whichever of the knots and domain are still open.

        They come from each series' finite x of positive weight; both are `(..., n)`.
        """
        x, weights = as_positions(x, weights)
        dtype = float_dtype(x)
        return self.place_and_measure(
            x, None if weights is None else to_device(weights, dtype), dtype
        )[0]

    def __call__(self, x: ArrayInput, derivative: int = 0, intercept: bool = True) -> Array:
        """The design matrix at `(..., m)` points, `(..., m, size)`.

        Without the `intercept` there is one column fewer, and constants leave the span: these
        are the default columns of R's `bs` and `ns`. The basis must be placed.
        """
        return self._design(x, derivative, intercept, dense=True)

    def local(self, x: ArrayInput, derivative: int = 0, intercept: bool = True) -> LocalDesign:
        """The design matrix in sparse form, whose width does not grow with the knots."""
        return self._design(x, derivative, intercept, dense=False)

    def penalty(self, kind: PenaltyKind = "derivative", order: int = 2) -> AnyArray:
        """The `(..., size, size)` matrix S for which `c @ S @ c` is `smooth`'s penalty.

        `kind` is `"derivative"`, `"difference"` or `"ridge"`. The basis must be placed.
        """
        roughness = Roughness.checked(self.space, kind, order)
        self._require_placed("Its penalty depends on that")
        basis = self.with_rank(len(self.batch_shape))
        if is_traced(*jax.tree.leaves(basis)):
            return basis._penalty(roughness, float_dtype(self.knot_offsets, self.domain_offsets))
        # NumPy float64, since a power of x's unit may overflow float32.
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return np.array(basis._penalty(roughness, np.dtype(np.float64)))

    def __getitem__(self, index: BatchIndex) -> Self:
        return select_series(self, self.batch_shape, index)

    def __repr__(self) -> str:
        state = "placed" if self.is_placed else "not placed"
        state += ", linear tails" * self.linear_tails
        return f"{type(self).__name__}({self.n_knots} knots, degree {self.degree}, {state})"

    def __post_unflatten__(self) -> None:
        refuse_whole_gradient(self.axis, "basis or Fit")

    # What follows serves the library's fitters, and is not part of the public interface.

    @property
    def tails(self) -> Tails:
        """How the splines continue beyond the domain."""
        if self.space.ends == "periodic":
            return TAILS["periodic"]
        return TAILS["linear" if self.space.linear_tails else "polynomial"]

    def with_linear_tails(self) -> Self:
        """The basis for a penalised fit, whose end pieces say little about what lies beyond."""
        return replace(self, linear_tails=self.space.ends == "free" and self.degree > 1)

    @property
    def known_axis(self) -> Axis:
        """The axis of a basis that is known to have one."""
        assert self.axis is not None
        return self.axis

    def with_rank(self, rank: int) -> Self:
        """The same basis with `rank` batch axes."""
        return jax.tree.map(lambda leaf: with_rank(leaf, rank), self) if rank else self

    def measure(self, x: AnyArray, dtype: DTypeLike) -> AnyArray:
        """Convert positions to offsets on the basis' axis."""
        cycle = self.domain_offsets if self.space.ends == "periodic" else None
        return measure(x, self.known_axis, dtype, cycle)

    def place_and_measure(
        self, x: AnyArray, weights: Array | None, dtype: np.dtype, y: AnyArray | None = None
    ) -> tuple[Self, Array]:
        """The placed basis, and x measured on its axis. Gaps in y move only the origin."""
        rank = len(
            batch_shape(x=x, weights=weights, knots=self.knot_offsets, domain=self.domain_offsets)
        )
        basis = (
            replace(self, axis=self.axis.settled_on(x))
            if self.axis is not None
            else self.on_axis(Axis.for_points(x, y, weights, dtype), dtype)
        )
        basis = basis.with_rank(rank)
        offsets = basis.measure(with_rank(x, rank), dtype)
        if basis.domain_offsets is None and basis.knot_offsets is not None:
            basis = basis.with_domain_of(offsets, weights)
        offsets = to_device(offsets, dtype)
        if basis.is_placed:
            return basis, offsets
        sorts = basis.knot_offsets is None and basis.placement == "quantile" and weights is None
        knots, domain = basis._open_positions(_presorted(offsets) if sorts else offsets, weights)
        return replace(
            basis,
            knot_offsets=knots if basis.knot_offsets is None else basis.knot_offsets,
            domain_offsets=domain if basis.domain_offsets is None else basis.domain_offsets,
        ), offsets

    def on_axis(self, axis: Axis, dtype: np.dtype) -> Self:
        """Give an axis to a basis that has none, and measure any knots on it."""
        knots = (
            None if self.knot_offsets is None else axis.offsets(self.knot_offsets, dtype, "knots")
        )
        return replace(self, axis=axis, knot_offsets=knots)

    def with_domain_of(self, x: AnyArray, weights: Array | None) -> Self:
        """Fix the domain at x's range and check the knots against it, if x is one known series."""
        assert self.knot_offsets is not None
        arrays = [x] if weights is None else [x, weights]
        if is_traced(self.knot_offsets, *arrays) or any(a.size > a.shape[-1] for a in arrays):
            return self
        values = np.asarray(x)
        usable = np.isfinite(values) & (True if weights is None else np.asarray(weights) > 0)
        lowest = values.min(where=usable, initial=np.inf)
        highest = values.max(where=usable, initial=-np.inf)
        if not lowest < highest:
            return self
        domain = with_rank(np.array([lowest, highest]), x.ndim - 1)
        knots = checked_knots(np.asarray(self.knot_offsets), domain, self.known_axis)
        return replace(self, knot_offsets=knots, domain_offsets=domain, n_knots=knots.shape[-1])

    @jax.jit
    def _open_positions(self, x: Array, weights: Array | None) -> tuple[Array | None, Array]:
        count, placement, needs_knots = self.n_knots, self.placement, self.knot_offsets is None
        periodic = self.space.ends == "periodic"

        def kernel(x: Array, weights: Array, domain: Array | None) -> tuple[Array | None, Array]:
            domain = data_range(x, weights) if domain is None else domain
            if not needs_knots:
                return None, domain
            if placement == "uniform" or count == 0:
                return uniform_knots(count, domain), domain
            return quantile_knots(count, x, weights, domain, periodic=periodic), domain

        rank = x.ndim - 1
        weights = with_rank(equal_weights(x) if weights is None else weights, rank)
        domain = None if self.domain_offsets is None else self.domain_offsets.astype(x.dtype)
        return map_series(kernel, x, weights, domain, rank=rank, dtype=x.dtype)

    def breaks(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The `(..., K + 2)` breaks of a placed basis, and a `Status` for each series."""
        return make_breaks(
            jnp.asarray(self.knot_offsets, dtype), jnp.asarray(self.domain_offsets, dtype)
        )

    def layout(self, dtype: DTypeLike) -> Knots:
        """The positions that the solver needs of a placed basis."""
        return Knots(self.breaks(dtype)[0])

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def _penalty(self, roughness: Roughness, dtype: np.dtype) -> Array:
        def kernel(basis: Basis) -> Array:
            knots = basis.layout(jnp.float64)
            matrix = penalty_matrix(roughness, basis.space, knots, basis.own_coefficients)
            return jnp.where(basis.padded_knots(jnp.float64)[1][..., None], jnp.nan, matrix)

        rank = len(self.batch_shape)
        return map_series(kernel, self, rank=rank, dtype=dtype, footprint=self.size**2)

    def padded_knots(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The knot vector, and a `(..., 1)` mask of the series where it is a stand-in."""
        breaks, status = self.breaks(dtype)
        return self.space.knot_vector(breaks), has(status, Status.INVALID_BASIS)[..., None]

    def from_bsplines(self, coefficients: Array) -> Spline:
        """The spline with these B-spline coefficients, which have all the batch axes."""
        knot_vector, invalid = self.padded_knots(coefficients.dtype)
        knot_vector = jnp.where(invalid, jnp.nan, knot_vector)
        return spline_on_axis(self.known_axis, knot_vector, coefficients, self.degree, self.tails)

    def own_coefficients(self, coefficients: Array) -> Array:
        """Finite B-spline coefficients of a spline in this space, in this basis' terms."""
        return coefficients[..., : self.size]

    def split_intercept(self, coefficients: Array) -> tuple[Array, Array]:
        """The same as a `(..., 1)` constant and the coefficients of `self(x, intercept=False)`."""
        constant = coefficients[..., :1]
        return constant, coefficients[..., 1 : self.size] - constant

    def _require_placed(self, consequence: str) -> None:
        if not self.is_placed:
            lacking = "domain" if self.knot_offsets is not None or not self.n_knots else "knots"
            raise ValueError(
                f"This basis has no fixed {lacking} yet. {consequence}. Place it once, on the "
                "training points, with `basis = basis.place(x)`, or use the `basis` of a fit."
            )

    @property
    def _ignores_domain(self) -> bool:
        """Whether the knots alone determine the functions."""
        return self.degree == 0

    def _on_any_domain(self, x: AnyArray, dtype: np.dtype) -> Self:
        """An unplaced basis on a domain around its knots, if its functions do not depend on it."""
        if not self._ignores_domain or (self.knot_offsets is None and self.n_knots):
            self._require_placed("Other points would get other columns")
        basis = self if self.axis else self.on_axis(Axis.for_points(x, None, None, dtype), dtype)
        knots = np.zeros(0) if basis.knot_offsets is None else basis.knot_offsets
        reach = 1 + 2 * abs(knots).max(axis=-1, keepdims=True, initial=0)
        domain = reach * with_rank(np.array([-1, 1], reach.dtype), reach.ndim - 1)
        return replace(basis, knot_offsets=knots, domain_offsets=domain)

    def _design(self, x: ArrayInput, derivative: int, intercept: bool, dense: bool) -> AnyArray:
        points, dtype, scalar = as_query(x, self.batch_shape, None)
        basis = self if self.is_placed else self._on_any_domain(points, dtype)
        derivative = whole_number(derivative, "derivative")
        return basis.design_at(
            basis.measure(points, dtype), derivative, bool(intercept), dense, scalar
        )

    @functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
    def design_at(
        self, x: Array, derivative: int, intercept: bool, dense: bool, scalar: bool
    ) -> AnyArray:
        """The design matrix at offsets: dense or a `LocalDesign`, and for one point if `scalar`."""
        rank = max(x.ndim - 1, len(self.batch_shape))
        size = self.size - (not intercept)

        def design(basis: Basis, x: Array) -> AnyArray:
            undefined = jnp.isnan(x) | basis.padded_knots(x.dtype)[1]
            columns, values = basis._entries(jnp.where(jnp.isnan(x), 0, x), derivative, intercept)
            if dense:
                return jnp.where(undefined[..., None], jnp.nan, dense_rows(columns, values, size))
            values = jnp.where(undefined[None], jnp.nan, jnp.where(columns < 0, 0, values))
            return LocalDesign(*(jnp.moveaxis(a, 0, -1) for a in (jnp.maximum(columns, 0), values)))

        result = with_inferred_sharding(design, self.with_rank(rank), with_rank(x, rank))
        return jax.tree.map(lambda a: a[..., 0, :], result) if scalar else result

    def _entries(self, x: Array, derivative: int, intercept: bool) -> tuple[Array, Array]:
        """`(k, ..., m)` columns and values of the design matrix; negative columns are void."""
        columns, values = self.bspline_entries(x, derivative)
        return columns % self.size - (not intercept), values

    def bspline_entries(self, x: Array, derivative: int) -> tuple[Array, Array]:
        """The B-splines that act at each offset, and their values: `(degree + 1, ..., m)`."""
        knot_vector, _ = self.padded_knots(x.dtype)
        return extrapolated_values(knot_vector, self.degree, self.tails, x, derivative)

    @property
    def solved_size(self) -> int:
        """How many coefficients the solver returns, and `from_bsplines` takes."""
        return self.space.bspline_count

    def solved_entries(self, x: Array) -> tuple[Array, Array]:
        """Which of those act at each offset, and what multiplies them."""
        return self.bspline_entries(x, 0)


def _presorted(x: AnyArray) -> AnyArray:
    """x, in order if NumPy can sort it where it lies: that is 15 times as fast as XLA on a CPU."""
    if is_traced(x) or jax.default_backend() != "cpu" or len(getattr(x, "devices", list)()) > 1:
        return x
    values = np.asarray(x)
    return np.sort(values) if (values[..., 1:] < values[..., :-1]).any() else x


def require_basis(value: object) -> None:
    """Raise unless the caller's `basis` argument is one."""
    if not isinstance(value, Basis):
        raise TypeError(f"basis must be a basis such as js.BSplineBasis(8), got {value!r}.")
