"""Keep sharded inputs sharded, without the kernels having to know."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

T = TypeVar("T")


def explicit_sharding(arrays: Sequence[Array], rank: int) -> NamedSharding | None:
    """Read from their types how `arrays` split their first `rank` axes; None if unsharded."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    if not split:
        return None
    names = [next(filter(None, (s.spec[i] for s in split)), None) for i in range(rank)]
    return NamedSharding(split[0].mesh, PartitionSpec(*names))


def _automatic_sharding(arrays: Sequence[Array], rank: int) -> NamedSharding | None:
    """On a mesh whose axes are all automatic, split the first batch axis that divides evenly.

    Types do not show how such inputs are split, and left to itself the compiler would gather
    the whole batch on every device in order to cut it into tiles.
    """
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    mesh = next((mesh for mesh in meshes if mesh.size > 1 and mesh.are_all_axes_auto), None)
    if mesh is None:
        return None
    batch = jnp.broadcast_shapes(*(array.shape[:rank] for array in arrays))
    for count in range(len(mesh.axis_names), 0, -1):
        for axis, length in enumerate(batch):
            if length > 1 and length % math.prod(mesh.axis_sizes[:count]) == 0:
                names = [mesh.axis_names[:count] if i == axis else None for i in range(rank)]
                return NamedSharding(mesh, PartitionSpec(*names))
    return None


def on_each_shard(function: Callable[..., T], arrays: Sequence[Array], rank: int) -> T:
    """Call a function of independent series on every device's own share of the batch."""
    explicit = explicit_sharding(arrays, rank)
    sharding = explicit or _automatic_sharding(arrays, rank)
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
    if explicit:
        arrays = jax.sharding.reshard(list(arrays), [explicit.update(spec=spec) for spec in specs])
    return jax.shard_map(
        lambda *shards: function(*_varying_alike(shards)),
        mesh=sharding.mesh,
        in_specs=tuple(specs),
        out_specs=sharding.spec,
    )(*arrays)


def _varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, mark each array as varying wherever any of them does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = functools.reduce(frozenset.union, varying)
    return [
        array if own == union else lax.pcast(array, tuple(union - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]


def with_inferred_sharding(function: Callable[..., T], *args: Any) -> T:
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
