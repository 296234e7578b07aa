"""Put the results of chunks of series together, as the whole batch would have given them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsplines._data.arrays import PyTree
from jaxsplines._data.axis import Axis
from jaxsplines._data.times import is_zoned, zoned


class Gathering:
    """Collects pytrees for `size` series each, in order, until it has all `count` series."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size, self.done = count, size, 0
        self.tree: Any = None
        self.leaves: list[_Leaf] = []

    def add(self, start: int, part: PyTree) -> int:
        """Take the chunk that begins at series `start`, and return how many were new."""
        named, tree = jax.tree.flatten_with_path(part)
        if self.tree is None:
            self.tree = tree
            self.leaves = [_Leaf(path, value, self.count) for path, value in named]
        if tree != self.tree:
            raise ValueError(
                "The function's result has another structure for each chunk: "
                f"first {self.tree}, then {tree}."
            )
        moved = self._origin_moved(part)
        for leaf, (_, value) in zip(self.leaves, named, strict=True):
            leaf.add(start, start + self.size, np.asarray(value), moved)
        before, self.done = self.done, start + self.size
        return self.done - before

    def result(self, shifted: Callable[[], PyTree]) -> PyTree:
        """Return the pytree of the whole batch.

        A shared leaf may have a chunk's length by chance. To tell, `shifted` computes the chunk
        that begins at series 1: a leaf that does not shift with it is shared.
        """
        if self.count > self.size and any(leaf.may_be_shared for leaf in self.leaves):
            for leaf, value in zip(self.leaves, jax.tree.leaves(shifted()), strict=True):
                if leaf.may_be_shared and _equal(leaf.first, np.asarray(value)):
                    leaf.whole = None
        return jax.tree.unflatten(self.tree, [leaf.value for leaf in self.leaves])

    def _origin_moved(self, part: PyTree) -> bool:
        """Whether an origin that the chunk's series share is not that of the first chunk."""
        first = jax.tree.unflatten(self.tree, [leaf.first for leaf in self.leaves])
        return not all(map(_equal, _shared_origins(first), _shared_origins(part)))


class _Leaf:
    """One array of the result. While `whole` is None, all series share the first chunk's."""

    def __init__(self, path: jax.tree_util.KeyPath, value: object, count: int) -> None:
        self.name = "result" + jax.tree_util.keystr(path[1:])
        self.first = np.asarray(value)
        self.original = self.first if isinstance(value, jax.Array) else value
        self.count = count
        self.whole: np.ndarray | None = None
        self.never_changed = True

    @property
    def value(self) -> object:
        return self.original if self.whole is None else zoned(self.whole, is_zoned(self.original))

    @property
    def may_be_shared(self) -> bool:
        """Whether its length may match a chunk's by chance, as that of shared knots can."""
        if self.whole is None or not self.never_changed:
            return False
        return not _equal(self.first[1:], self.first[:-1])

    def add(self, start: int, stop: int, part: np.ndarray, origin_moved: bool) -> None:
        self.never_changed = self.never_changed and _equal(self.first, part)
        if self.whole is None:
            # Series can share a leaf in one chunk and not in the next: `interpolate` shares
            # knots until it meets a gap, and an origin lies near the chunk's own points.
            moved = origin_moved and part.shape[:1] == (1,) and not self.never_changed
            if part.shape[:1] == (stop - start,) or moved:
                self.whole = np.empty((self.count, *part.shape[1:]), part.dtype)
                if start:
                    self._write(0, start, self.first)
            elif not self.never_changed:
                raise ValueError(
                    f"{self.name} differs between chunks, but its shape {part.shape} has no row "
                    "for each series. The function must put series on the first axis and treat "
                    "them independently, which shared=True and sums over the batch do not."
                )
        if self.whole is not None:
            self._write(start, stop, part)

    def _write(self, start: int, stop: int, part: np.ndarray) -> None:
        assert self.whole is not None
        row, dtype = self.whole.shape[1:], self.whole.dtype
        if part.shape not in (row, (1, *row), (stop - start, *row)) or part.dtype != dtype:
            raise ValueError(
                f"{self.name} has rows of {dtype}{list(row)} in one chunk, but is "
                f"{part.dtype}{list(part.shape)} in another. Give it one shape and dtype."
            )
        self.whole[start:stop] = part


def _shared_origins(tree: PyTree) -> list[np.ndarray]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Axis))
    return [np.asarray(a.origin) for a in nodes if isinstance(a, Axis) and len(a.origin) == 1]


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fcmM")
