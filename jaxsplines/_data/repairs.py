"""Compile the solver's rare repairs only once some series needs them.

Refinement, stiff weights and the checks on rounding take longer to compile than the fit itself. So
an eager fit first runs without them, and only marks the series that they would have touched. If
there is one, it runs again with them. A traced fit cannot look, and always includes them.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsplines._data.arrays import PyTree, is_traced
from jaxsplines._data.report import is_postponed
from jaxsplines._data.status import Status


class Flagged(Protocol):
    @property
    def status(self) -> Array: ...


Result = TypeVar("Result", bound=Flagged)

# A bit of the status that no caller ever sees.
_MARK = 1 << 30
# JAX keys its caches on this, so that the two versions of a function never mix.
_SKIPPED = jax.make_user_context(default_value=False)
# The kinds of fit that have needed repairs, and whose first run would likely be wasted.
_HAVE_NEEDED: set[Hashable] = set()


def are_skipped() -> bool:
    """Whether the function that is being traced is to leave its repairs out."""
    return _SKIPPED.value


def skipped(condition: bool) -> contextlib.AbstractContextManager[None]:
    """Leave the repairs out, if it is known that no series needs them."""
    return _SKIPPED(condition)


def mark(needy: Array) -> Array:
    """The status with which a trace that skips repairs asks for them."""
    return jnp.where(needy, jnp.int32(_MARK), jnp.int32(0))


def flags_if(suspect: Array, check: Callable[[], Array]) -> Array:
    """The flags that a costly check gives the `suspect` series. A tile with none is spared it."""
    if are_skipped():
        return mark(suspect)
    none = jnp.zeros_like(suspect, jnp.int32)
    return lax.cond(suspect.any(), lambda: jnp.where(suspect, check(), none), lambda: none)


def can_look_at(arrays: PyTree) -> bool:
    """Whether the host can wait for a result of these arrays, and read all of it."""
    return not (is_traced(*jax.tree.leaves(arrays)) or is_postponed() or jax.process_count() > 1)


def when_needed(kind: Hashable, run: Callable[[], Result], arguments: PyTree) -> Result:
    """Return `run()`, which is a fit of some `kind` to these arguments."""
    if kind not in _HAVE_NEEDED and can_look_at(arguments):
        with skipped(True):
            result = run()
        if is_traced(result.status):
            return run()
        # A series that fails keeps no other flag, and a stiff one can fail its search for lam.
        if not (np.asarray(result.status) & (_MARK | Status.INVALID_SETTING.value)).any():
            return result
        _HAVE_NEEDED.add(kind)
    return run()
