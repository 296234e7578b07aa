"""Frozen pytrees whose leaves share their leading batch axes.

Every leaf of a spline, basis or fit has the same number of batch axes, of length 1 where
the series share it. That is what lets a result of `vmap` work like a batched one.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplines._backend.settings import own_settings
from jaxsplines._backend.sharding import explicit_sharding
from jaxsplines._data.arrays import AnyArray, PyTree, array_module, is_traced

T = TypeVar("T")


def static() -> Any:
    """Mark a field as part of the tree's structure, rather than a leaf."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a frozen dataclass a pytree that JAX rebuilds without calling `__init__`.

    A constructor can then convert and check its arguments, and never meets the tracers
    and placeholders with which transformations unflatten trees. A class that must see
    those defines `__post_unflatten__`.
    """
    cls = dataclasses.dataclass(
        frozen=True, eq=False, repr=False, init="__init__" not in vars(cls)
    )(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]
    check = getattr(cls, "__post_unflatten__", None)

    def flatten(tree: T) -> tuple[list[PyTree], tuple[Hashable, ...]]:
        values = vars(tree)
        return [values[name] for name in leaves], tuple([values[name] for name in fixed])

    def flatten_with_keys(tree: T) -> tuple[list[PyTree], tuple[Hashable, ...]]:
        children, structure = flatten(tree)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Hashable, ...], children: Iterable[PyTree]) -> T:
        tree = assemble(cls, **dict(zip(fixed + leaves, (*structure, *children), strict=True)))
        if check is not None:
            check(tree)
        return tree

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def assemble(cls: type[T], **fields: object) -> T:
    """Create an instance with exactly these fields, bypassing the checks in `__init__`."""
    tree = object.__new__(cls)
    vars(tree).update(fields)
    return tree


def replace(tree: T, **fields: object) -> T:
    """Copy an instance with some fields changed, bypassing the checks in `__init__`."""
    kept = {name: vars(tree)[name] for name in tree.__dataclass_fields__}  # type: ignore[attr-defined]
    return assemble(type(tree), **(kept | fields))


class remembered(Generic[T]):
    """Like `functools.cached_property`, except that it never caches a tracer."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = own_settings(compute), compute.__doc__

    def __get__(self, tree: object, owner: type | None = None) -> T:
        if tree is None:
            return self  # type: ignore[return-value]
        value = self.compute(tree)
        if not is_traced(*jax.tree.leaves(value)):
            vars(tree)[self.compute.__name__] = value
        return value


def select_series(tree: T, batch: tuple[int, ...], index: Any) -> T:
    """Index the batch axes of every leaf. A leaf that all series share stays shared."""
    if not batch:
        raise TypeError("This is a single series, so it cannot be indexed.")
    index = index if isinstance(index, tuple) else (index,)
    index = tuple(np.asarray(i) if isinstance(i, list) or hasattr(i, "iloc") else i for i in index)
    traced = is_traced(*index)
    # NumPy raises for an index that is out of range, where JAX would clamp it.
    module = array_module(*index)
    chosen = [
        module.asarray(module.broadcast_to(grid, batch)[index])
        for grid in module.indices(batch, sparse=True)
    ]

    def select(leaf: AnyArray) -> AnyArray:
        if leaf.shape[: len(batch)] != batch and set(leaf.shape[: len(batch)]) == {1}:
            return leaf.reshape((1,) * chosen[0].ndim + leaf.shape[len(batch) :])
        rows = tuple(i * (length > 1) for i, length in zip(chosen, leaf.shape, strict=False))
        if isinstance(leaf, np.ndarray) and not traced:
            return leaf[rows]
        split = explicit_sharding([leaf], rank=0)
        return jnp.asarray(leaf).at[rows].get(out_sharding=split)

    return jax.tree.map(select, tree)


def without_shared_axes(tree: T, batch: tuple[int, ...]) -> T:
    """Drop the leading axes along which a batch shares all of `tree`."""
    leaves = jax.tree.leaves(tree)
    shared = [
        length != 1 and all(a.shape[i] == 1 for a in leaves) for i, length in enumerate(batch)
    ]
    count = [*shared, False].index(False)
    return jax.tree.map(lambda a: a.reshape(a.shape[count:]), tree) if count else tree
