"""Keep sharded inputs sharded, without the kernels having to know."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec


def explicit_sharding(arrays: Sequence[Array], rank: int) -> NamedSharding | None:
    """How the types of `arrays` split their first `rank` axes, if they split any axis."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    if not split:
        return None
    names = [next(filter(None, (s.spec[i] for s in split)), None) for i in range(rank)]
    return NamedSharding(split[0].mesh, PartitionSpec(*names))


def on_each_shard(function: Callable[..., Any], arrays: Sequence[Array], rank: int) -> Any:
    """Call a function of independent series on every device's own share of the batch."""
    sharding = explicit_sharding(arrays, rank)
    if sharding is None:
        return function(*_varying_alike(arrays))
    specs = [
        PartitionSpec(
            *(
                name if length > 1 else None
                for name, length in zip(sharding.spec, array.shape, strict=False)
            )
        )
        for array in arrays
    ]
    placed = [
        jax.sharding.reshard(array, sharding.update(spec=spec))
        for array, spec in zip(arrays, specs, strict=True)
    ]
    return jax.shard_map(
        lambda *shards: function(*_varying_alike(shards)),
        mesh=sharding.mesh,
        in_specs=tuple(specs),
        out_specs=sharding.spec,
    )(*placed)


def _varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, mark each array as varying wherever any of them does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = functools.reduce(frozenset.union, varying)
    return [
        array if own == union else lax.pcast(array, tuple(union - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]


def with_inferred_sharding(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function whose results lead with the broadcast axes of its last argument.

    Explicit mesh axes would have every gather inside it name its own sharding.
    """
    last = args[-1]
    sharding = explicit_sharding(jax.tree.leaves(args), last.ndim - 1)
    if sharding is None:
        return function(*args)
    spec = PartitionSpec(*sharding.spec, jax.typeof(last).sharding.spec[-1])
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.auto_axes(function, out_sharding=sharding.update(spec=spec))(*args)
