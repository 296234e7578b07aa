"""Run a kernel over a batch of series, in float64 and a cache-sized *tile* of series at a time.

Normal equations square the condition number, so kernels compute in float64 even when
x64 is off. `jax.enable_x64` alone cannot provide that, because JAX applies its
differentiation and batching rules after the context has closed. The call is therefore a
primitive whose rules transform the *kernel* and map the result. As a bonus, `vmap` only
adds series to the batch, and a gradient needs the scratch memory of one tile.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypedDict, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxsplines._backend.compiled_code import make_room_to_compile
from jaxsplines._backend.settings import own_settings
from jaxsplines._backend.sharding import on_each_shard
from jaxsplines._backend.tuning import Tuned, on_cpu, tracing_for

T = TypeVar("T")

# Elements of the largest operand in one tile. A GPU is tiled only to bound memory.
TILE = Tuned(cpu=2**16, accelerator=2**26)
# A tile is a multiple of this many series, so that vector instructions leave no remainder.
_VECTOR_LANES = 16
# The series in a tile, if a program is exported for batches of any size.
_TILE_OF_ANY_BATCH = Tuned(cpu=64, accelerator=4096)


class Tiling(TypedDict):
    """The keyword arguments of `map_series`."""

    rank: int
    dtype: DTypeLike
    footprint: int


def map_series(
    kernel: Callable[..., T],
    *args: object,
    rank: int,
    dtype: DTypeLike,
    footprint: int | None = None,
) -> T:
    """Apply `kernel` to every series of a batch.

    Args:
        kernel: Takes and returns pytrees whose leaves lead with one axis of series,
            which it must treat independently. That axis has length 1 where all series
            share the leaf. Floats arrive as float64. It may not close over tracers.
        *args: Pytrees whose leaves lead with `rank` batch axes that broadcast.
        rank: The number of batch axes.
        dtype: The dtype of the floating results. Integer results are int32.
        footprint: What one series counts towards the size of a tile; by default, the
            elements of its largest operand.

    Returns:
        The kernel's results, with the broadcast batch axes in front.
    """
    make_room_to_compile()
    leaves, tree = jax.tree.flatten(args)
    if any(is_symbolic_dim(size) for leaf in leaves for size in leaf.shape[rank:]):
        raise ValueError(
            "Only the number of series may be symbolic, and only if each is fitted alone. "
            "The points, the knots and a batch with shared=True need known sizes."
        )
    result_trees = []

    def flat_kernel(*tiles: Array) -> list[Array]:
        wide = [_convert(tile, jnp.float64) for tile in tiles]
        results, result_tree = jax.tree.flatten(kernel(*jax.tree.unflatten(tree, wide)))
        result_trees.append(result_tree)
        return _fill_tile([_convert(result, dtype) for result in results], tiles)

    if footprint is None:
        footprint = max(math.prod(leaf.shape[rank:]) for leaf in leaves)
    results = _Map(flat_kernel, rank, max(footprint, 1))(*leaves)
    return jax.tree.unflatten(result_trees[0], results)


def derivative_on_tile(
    function: Callable[..., T], primals: Sequence[Array], tangents: Sequence[Array | None]
) -> T:
    """Compute the tangent of `jax.jvp`, where series may share a primal but not its tangent.

    A tangent of None holds its primal fixed, at no cost.
    """
    perturbed = [tangent is not None for tangent in tangents]
    moving, fixed = _partition(primals, perturbed)
    pairs = list(map(jnp.broadcast_arrays, moving, [t for t in tangents if t is not None]))
    moving, directions = ([pair[i] for pair in pairs] for i in (0, 1))
    return jax.jvp(_partial(function, fixed, perturbed), moving, directions)[1]


def _convert(array: Array, float_dtype: DTypeLike) -> Array:
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float_dtype)
    return array.astype(jnp.int32) if array.dtype == jnp.int64 else array


def _fill_tile(results: Sequence[Array], tiles: Sequence[Array]) -> list[Array]:
    """Broadcast results that all series share to one row for each series of the tile."""
    series = max(len(tile) for tile in tiles)
    return [jnp.broadcast_to(a, (series, *a.shape[1:])) for a in results]


@dataclasses.dataclass(frozen=True)
class _Map:
    """The primitive's one parameter: a kernel on flat lists of arrays, and its tiling."""

    kernel: Callable[..., Sequence[Array]]
    rank: int
    footprint: int

    def __call__(self, *operands: Array) -> list[Array]:
        bind = functools.partial(_series_map_p.bind, call=self)
        return on_each_shard(bind, operands, self.rank)

    @functools.cached_property
    def _traces(self) -> dict[Hashable, ClosedJaxpr]:
        return {}

    def batch_shape(self, operands: Sequence[Array | ShapedArray]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(a.shape[: self.rank] for a in operands))

    def is_shared(self, operand: Array | ShapedArray) -> bool:
        return math.prod(operand.shape[: self.rank]) == 1

    def tile_length(self, series: int) -> int:
        """Return the series per tile, using the fewest equal tiles that are small enough."""
        longest = max(1, TILE() // self.footprint)
        if is_symbolic_dim(series):
            return min(longest, _TILE_OF_ANY_BATCH())
        tiles = max(1, math.ceil(series / longest))
        length = math.ceil(series / tiles)
        if length > _VECTOR_LANES:
            length += -length % _VECTOR_LANES
        return max(1, min(length, series))

    def trace(self, operands: Sequence[Array | ShapedArray], length: int) -> ClosedJaxpr:
        """Trace the kernel on one tile. This is slow, so shape inference and lowering share it."""
        tiles = tuple(
            jax.ShapeDtypeStruct(
                (1 if self.is_shared(a) else length, *a.shape[self.rank :]), a.dtype
            )
            for a in operands
        )
        key = tiles, on_cpu()
        if key not in self._traces:
            with jax.enable_x64(True), jax.disable_jit(False), tracing_for(cpu=on_cpu()):
                self._traces[key] = own_settings(jax.make_jaxpr(self.kernel))(*tiles)
        return self._traces[key]

    def run(self, *operands: Array) -> list[Array]:
        """Loop over the tiles. This is the computation that the primitive lowers to."""
        batch = self.batch_shape(operands)
        series = math.prod(batch)
        length = self.tile_length(series)
        traced = self.trace(operands, length)
        # A batch of unknown size may be shorter than a tile.
        spare = length if is_symbolic_dim(series) else 0

        def flatten(operand: Array) -> Array:
            core = operand.shape[self.rank :]
            if self.is_shared(operand):
                return operand.reshape(1, *core)
            rows = jnp.broadcast_to(operand, batch + core).reshape(series, *core)
            if spare:
                return jnp.concatenate([rows, jnp.broadcast_to(rows[:1], (spare, *core))])
            return rows

        def run_tile(step: Array, results: list[Array]) -> list[Array]:
            # The last tile overlaps its neighbour, which spares a padded copy.
            start = jnp.minimum(step * length, series + spare - length)
            tiles = [
                a if a.shape[0] == 1 else lax.dynamic_slice_in_dim(a, start, length) for a in rows
            ]
            return [
                lax.dynamic_update_slice_in_dim(whole, part, start, 0)
                for whole, part in zip(results, jaxpr_as_fun(traced)(*tiles), strict=True)
            ]

        rows = [flatten(operand) for operand in operands]
        if length == series:
            results = jaxpr_as_fun(traced)(*rows)
        else:
            results = [
                jnp.zeros((series + spare, *part.shape[1:]), part.dtype)
                for part in traced.out_avals
            ]
            if series != 0:
                results = lax.fori_loop(0, -(-series // length), run_tile, results)
        return [result[:series].reshape(batch + result.shape[1:]) for result in results]


def _abstract_eval(*operands: ShapedArray, call: _Map) -> list[ShapedArray]:
    batch = call.batch_shape(operands)
    parts = call.trace(operands, call.tile_length(math.prod(batch))).out_avals
    like = operands[0]
    sharding = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(batch + part.shape[1:], part.dtype, False, sharding=sharding) for part in parts
    ]


def _lower(context: Any, *operands: Any, call: _Map, cpu: bool) -> Any:
    # Types have been checked by now, so the kernel need not track what varies by device.
    plain = [ShapedArray(a.shape, a.dtype) for a in context.avals_in]
    # An exported program passes its platform and its sizes around, in integers of x64's width.
    wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(wide, size) for size in context.dim_var_values]
    with jax.enable_x64(True), tracing_for(cpu=cpu):
        # A new function each time, or JAX would reuse the other device's trace.
        return mlir.lower_fun(lambda *arrays: call.run(*arrays))(
            context.replace(avals_in=plain, dim_var_values=sizes), *operands
        )


def _evaluate(*operands: Array, call: _Map) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(call)(*operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: _Map
) -> tuple[list[Array], list[int]]:
    moved = [
        operand[None] if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    results = dataclasses.replace(call, rank=call.rank + 1)(*moved)
    return results, [0] * len(results)


def _partial(
    kernel: Callable[..., T], fixed: Sequence[Array], is_free: Sequence[bool]
) -> Callable[..., T]:
    """Make `kernel` a function of the operands marked `is_free`; `fixed` supplies the rest."""

    def partial_kernel(*free: Array) -> T:
        sources = {True: iter(free), False: iter(fixed)}
        return kernel(*(next(sources[flag]) for flag in is_free))

    return partial_kernel


def _partition(items: Sequence[T], mask: Sequence[bool]) -> tuple[list[T], list[T]]:
    """Return the items where `mask` is true, and then the others."""
    pairs = list(zip(items, mask, strict=True))
    return [a for a, keep in pairs if keep], [a for a, keep in pairs if not keep]


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, call: _Map
) -> tuple[list[Array], list[Any]]:
    """Compute the tangents with a second map, whose kernel is the derivative of the first's."""
    results = call(*operands)
    floating = [jnp.issubdtype(result.dtype, jnp.floating) for result in results]
    perturbed = [type(tangent) is not ad.Zero for tangent in tangents]
    moving, fixed = _partition(operands, perturbed)

    def tangent_kernel(*tiles: Array) -> list[Array]:
        function = _partial(call.kernel, tiles[: len(fixed)], perturbed)
        primals, directions = tiles[len(fixed) : len(operands)], tiles[len(operands) :]
        changes = _partition(derivative_on_tile(function, primals, directions), floating)[0]
        return _fill_tile(changes, tiles)

    tangent_map = dataclasses.replace(call, kernel=tangent_kernel)
    derivatives = iter(tangent_map(*fixed, *moving, *_partition(tangents, perturbed)[0]))
    return results, [
        next(derivatives) if is_float else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, is_float in zip(results, floating, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Map) -> list[Any]:
    """Map the kernel's transpose, then sum each cotangent over the series that shared it."""
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    unknown, fixed = _partition(operands, linear)
    cores = [(a.aval.shape[call.rank :], a.aval.dtype) for a in unknown]
    used = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    if not any(used):
        return [None] * len(operands)

    def transposed_kernel(*tiles: Array) -> list[Array]:
        function = _partial(call.kernel, tiles[: len(fixed)], linear)
        filled = _fill_tile(tiles[len(fixed) :], tiles)
        zeros = [jnp.zeros((len(filled[0]), *core), dtype) for core, dtype in cores]
        _, pull_back = jax.vjp(lambda *free: _partition(function(*free), used)[0], *zeros)
        return list(pull_back(filled))

    def unbroadcast(cotangent: Array, operand: ad.UndefinedPrimal) -> Array:
        shared = [axis for axis in range(call.rank) if operand.aval.shape[axis] == 1]
        return cotangent.sum(shared, keepdims=True)

    transposed = dataclasses.replace(call, kernel=transposed_kernel)
    per_series = transposed(*fixed, *_partition(cotangents, used)[0])
    results = map(unbroadcast, per_series, unknown)
    return [next(results) if is_linear else None for is_linear in linear]


_series_map_p = Primitive("series_map")
_series_map_p.multiple_results = True
_series_map_p.def_impl(_evaluate)
_series_map_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_series_map_p, functools.partial(_lower, cpu=False))
mlir.register_lowering(_series_map_p, functools.partial(_lower, cpu=True), platform="cpu")
batching.primitive_batchers[_series_map_p] = _batch
ad.primitive_jvps[_series_map_p] = _jvp
ad.primitive_transposes[_series_map_p] = _transpose
