"""Turn `Status` flags into a warning or an error, when a fit runs outside `jit`."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

import numpy as np
from jax import Array

from jaxsplines._data.arrays import is_traced
from jaxsplines._data.status import Status

_CAUSES = {
    Status.NO_DATA: "no data (every point is NaN, masked or of zero weight)",
    Status.CONSTANT_X: "constant x (a fit needs points at two distinct x)",
    Status.NEGATIVE_WEIGHT: "a negative weight",
    Status.INFINITE_VALUE: "an infinite x, y, weight or offset, or one too large for the dtype",
    Status.INVALID_BASIS: "NaN knots, or a domain that is empty or not finite",
    Status.INVALID_SETTING: "a lam, edf or max_rss that is NaN or out of range",
    Status.INVALID_RESPONSE: (
        "a y outside the range of its family: a negative count, or a binomial y above 1, "
        "which must be divided by its trials"
    ),
    Status.TIED_X: (
        "two different y at one x (or at the two ends of a period), which no curve can interpolate"
    ),
    Status.NOT_CONVERGED: "a search that stopped before it converged or reached its target",
    Status.INTERPOLATES: (
        "a chosen lam at which the curve all but interpolates, so that the noise is unknown; "
        "pass lam or edf, or give more points"
    ),
    Status.SEPARATED: "responses that the curve separates, so that its coefficients diverge",
    Status.UNSCORED: "too few points to score any candidate, so the smallest was taken",
    Status.RANK_DEFICIENT: (
        "a rank-deficient design (a gap, too few distinct x for the knots, or terms that repeat "
        "each other), so the data leave part of the fit undetermined"
    ),
    Status.ILL_CONDITIONED: (
        "an ill-conditioned design, so the curve may swing far from the data and lose "
        "digits; try fewer knots or a lower degree. Or free knots whose curve was damped to stop a "
        "spike; allow more of those"
    ),
    Status.KNOT_OUTSIDE: "a knot on or outside the ends of the domain, where it has no effect",
    Status.COARSE_X: (
        "x that float32 has rounded too coarsely for its spacing or its knots; turn x64 on or, "
        "if x is far from zero, pass it as NumPy float64 from outside jit"
    ),
}

_POSTPONED: contextvars.ContextVar[list[tuple[Array, str]]] = contextvars.ContextVar("postponed")


class FitWarning(UserWarning):
    """Some series of an eager fit were flagged; `Fit.status` says which."""


def describe(status: np.ndarray) -> str:
    """Write one line for each flag that occurs, with its count and the first series to have it."""
    lines = []
    for bit, cause in _CAUSES.items():
        flagged = np.argwhere(status & bit.value)
        if len(flagged):
            where = f"{len(flagged)} (first at {flagged[0].tolist()}) with " if status.ndim else ""
            outcome = ", not fitted" if bit in Status.FAILED else ""
            lines.append(f"  {where}{cause} [Status.{bit.name}{outcome}]")
    return "\n".join(lines)


def report(status: Array, where: str = " in fit.status") -> None:
    """Raise if no series could be fitted, and warn once if any is flagged.

    The warning points at the caller of the fitter that calls this, past its `own_settings`.
    """
    if is_traced(status) or not status.is_fully_addressable:
        return
    if (postponed := _POSTPONED.get(None)) is not None:
        postponed.append((status, where))
        return
    bits = np.asarray(status)
    if not bits.any():
        return
    if (bits & Status.FAILED.value).all():
        raise ValueError(f"No series could be fitted:\n{describe(bits)}")
    count = f"{np.count_nonzero(bits)} of {bits.size} series are" if bits.ndim else "The series is"
    warnings.warn(f"{count} flagged{where}:\n{describe(bits)}", FitWarning, stacklevel=4)


def is_postponed() -> bool:
    """Whether a caller reads the flags later, so that a fit need not wait for the device."""
    return _POSTPONED.get(None) is not None


@contextlib.contextmanager
def postponed_reports() -> Iterator[list[tuple[Array, str]]]:
    """Make `report` append its arguments to a list, without waiting for the device or warning."""
    postponed: list[tuple[Array, str]] = []
    token = _POSTPONED.set(postponed)
    try:
        yield postponed
    finally:
        _POSTPONED.reset(token)
