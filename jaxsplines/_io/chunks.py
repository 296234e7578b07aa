"""Run a function of series over a batch that does not fit in memory."""

import contextlib
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import PyTree, as_array, is_traced, whole_number
from jaxsplines._data.labelled import is_labelled
from jaxsplines._data.report import postponed_reports, report
from jaxsplines._io.gathering import Gathering

T = TypeVar("T")

# Elements of the widest argument in a chunk of the default size.
_CHUNK_ELEMENTS = 2**21


@own_settings
def map_chunks(
    function: Callable[..., T],
    *arrays: PyTree,
    chunk_size: int | None = None,
    progress: bool = True,
    compact: bool = True,
) -> T:
    """`function(*arrays)`, computed a chunk of series at a time and gathered on the host.

    All chunks have one shape, so the function compiles once, and the host prepares each while
    the device computes the last. Flagged series give one warning or error for the whole run.

    Args:
        function: Treats series independently, and returns a `Fit`, a `Spline`, arrays or any
            pytree of these, with series on the first axis. It needs no `jit`.
        *arrays: Those with the most axes are cut along the first; the rest, and those with
            one row, go whole to every chunk. So a value for each series must be a column.
            NumPy, memory-mapped and other arrays that can be sliced are read chunk by chunk.
        chunk_size: Series in a chunk. By default, enough for about two million points.
        progress: Whether to draw a progress bar, where tqdm is installed.
        compact: Whether fits drop their data, as by `Fit.compact`.

    Returns:
        The function's result for the whole batch, with NumPy arrays as its leaves.

    Example:
        >>> import jaxsplines as js
        >>> x, y = [0, 1, 2], [[0, 1, 2], [1, 1, 1], [4, 2, 0]]
        >>> line = js.BSplineBasis(0, degree=1)
        >>> def ends(x, y):
        ...     return js.fit(x, y, line).coefficients
        >>> (js.map_chunks(ends, x, y, chunk_size=2, progress=False).round(3) + 0).tolist()
        [[0.0, 2.0], [1.0, 1.0], [4.0, 0.0]]
    """
    batch = _Batch(arrays)
    size = batch.chunk_size(chunk_size)

    def launch(start: int) -> PyTree:
        with postponed_reports() as reports:
            result = function(*batch.rows(start, start + size))
        if compact:
            result = jax.tree.map(_compacted, result, is_leaf=lambda node: hasattr(node, "compact"))
        return jax.copy_to_host_async((result, reports))

    # The last chunk is padded with the series before it, which need no copy and cannot fail anew.
    starts = [*range(0, batch.count - size, size or 1), batch.count - size]
    gathering = Gathering(batch.count, size)
    with _progress_bar(batch.count, progress) as advance:
        for start, part in _one_ahead((start, launch(start)) for start in starts):
            advance(gathering.add(start, part))
    result, reports = gathering.result(lambda: launch(1))
    for status, where in reports:
        report(jnp.asarray(status), where)
    return result


class _Batch:
    """The arguments of `map_chunks`, and which of their leaves have a row for each series."""

    def __init__(self, arrays: tuple[PyTree, ...]) -> None:
        leaves, self.tree = jax.tree.flatten(arrays, is_leaf=_is_one_argument)
        if is_traced(*jax.tree.leaves([a for a in leaves if not isinstance(a, list)])):
            raise TypeError(
                "map_chunks runs on the host, so it cannot be traced. "
                "Put jit, vmap or grad inside the function instead."
            )
        self.leaves = [
            as_array(a, "A list", dates=True) if isinstance(a, list) else a for a in leaves
        ]
        shapes = [_shape_of(leaf) for leaf in self.leaves]
        rank = max(map(len, shapes), default=0)
        if rank < 2:
            raise ValueError(
                "map_chunks needs an array with series on its first axis and samples on its last, "
                f"but the arguments have shapes {shapes}."
            )
        self.is_cut = [len(shape) == rank and shape[0] != 1 for shape in shapes]
        cut = list(itertools.compress(shapes, self.is_cut))
        if len({shape[0] for shape in cut}) > 1:
            raise ValueError(
                f"The arrays differ in their number of series: they have shapes {cut}. "
                "Let the function close over an array that should not be cut."
            )
        self.count = cut[0][0] if cut else 1
        self.width = max((math.prod(shape[1:]) for shape in cut), default=1)

    def chunk_size(self, asked: int | None) -> int:
        if asked is None:
            chunks = max(1, math.ceil(self.count * self.width / _CHUNK_ELEMENTS))
            asked = max(1, math.ceil(self.count / chunks))
        # A lone series would be taken for one that the whole batch shares.
        size = max(whole_number(asked, "chunk_size", 1), 2)
        # And a square chunk of a labelled array might leave in doubt which axis holds its samples.
        square = any(is_labelled(leaf) and leaf.shape[1:][-1:] == (size,) for leaf in self.leaves)
        return min(size + square, self.count)

    def rows(self, start: int, stop: int) -> tuple[PyTree, ...]:
        pairs = zip(self.leaves, self.is_cut, strict=True)
        return jax.tree.unflatten(self.tree, [a[start:stop] if cut else a for a, cut in pairs])


def _is_one_argument(node: object) -> bool:
    return isinstance(node, list) or hasattr(node, "batch_shape")


def _shape_of(leaf: object) -> tuple[int, ...]:
    """A batch of splines, bases or fits counts as an array with one sample for each."""
    return (*leaf.batch_shape, 1) if hasattr(leaf, "batch_shape") else getattr(leaf, "shape", ())


def _compacted(node: object) -> object:
    return node.compact() if hasattr(node, "compact") else node


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield each item once the next is made, so that the device never waits for the host."""
    padded: Iterator[Any] = itertools.chain(items, [None])
    return (item for item, _ in itertools.pairwise(padded))


@contextlib.contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Callable[[int], object]]:
    """Yield a function that counts finished series. Without tqdm, it does nothing."""
    if not wanted or importlib.util.find_spec("tqdm") is None:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=" series", unit_scale=True) as bar:
        yield bar.update
