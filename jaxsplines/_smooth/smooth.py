"""Smoothing splines: least squares plus a penalty on roughness."""

from typing import Any

import jax
import numpy as np

from jaxsplines._data.arrays import batch_shape, with_rank
from jaxsplines._data.pytrees import replace
from jaxsplines._data.report import report
from jaxsplines._data.samples import as_samples
from jaxsplines._data.status import Status, flag
from jaxsplines._fit.constraints import check_constraint, constrain, smoothing_basis
from jaxsplines._fit.generalised import smooth_family, with_offset
from jaxsplines._fit.penalised import smooth_in_basis
from jaxsplines._results.fit import Fit
from jaxsplines._results.response import as_response
from jaxsplines._results.task import prepare
from jaxsplines._smooth.exact_fit import smooth_exactly
from jaxsplines._solve.lam import Smoothness
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.penalty import Roughness


def smooth(
    x: Any,
    y: Any,
    basis: Basis | None = None,
    *,
    weights: Any = None,
    lam: Any = None,
    edf: Any = None,
    criterion: str = "reml",
    penalty: str = "derivative",
    order: int = 2,
    shared: bool = False,
    family: str = "gaussian",
    offset: Any = None,
    constraint: str | None = None,
) -> Fit:
    """For each series, the f that minimises `sum(w * (y - f(x))**2) + lam * penalty(f)`.

    Points may be unsorted and tied. A point with NaN, a mask or a zero weight is absent.
    Unless `lam` or `edf` is given, each series gets the lam that is best by `criterion`.

    Args:
        x: `(n,)` or `(..., n)`: numbers, timestamps or dates.
        y: `(..., n)`. The leading axes of all arguments index series, and broadcast.
        basis: The spline space. Without one, f is the exact cubic smoothing spline: a
            natural spline with a knot at each distinct x.
        weights: `(n,)` or `(..., n)`, as in SciPy's `make_smoothing_spline`.
        lam: `(...)`, from 0 to infinity, in x's own units (seconds, for dates).
        edf: `(...)`: the effective degrees of freedom that lam should give.
        criterion: `"reml"`, `"gcv"` or `"loocv"`.
        penalty: `"derivative"` integrates a squared derivative over the domain.
            With a basis, also `"difference"` (P-splines) or `"ridge"`.
        order: Of the derivative or the differences.
        shared: Whether to choose one lam for the whole batch.
        family: With a basis, `"binomial"` or `"poisson"` puts the deviance in place of the
            sum of squares, as in `fit`. `"gcv"` then means UBRE.
        offset: `(n,)` or `(..., n)`: added to f, such as the logarithm of an exposure.
        constraint: A shape for f to keep on its whole domain: `"increasing"`, `"decreasing"`,
            `"convex"`, `"concave"` or `"nonnegative"`. lam is chosen without it.

    Raises:
        ValueError: In an eager call, if no series could be fitted. If only some could
            not, those are NaN and flagged in `status`, and a `FitWarning` counts them.

    Example:
        >>> import jaxsplines as js
        >>> x, y = [0, 1, 2, 3, 4], [0, 2, 1, 3, 4]
        >>> fits = js.smooth(x, y, lam=[0, float("inf")])
        >>> [round(value, 3) for value in fits(1.0).tolist() + fits.edf.tolist()]
        [2.0, 1.1, 5.0, 2.0]
    """
    smoothness = Smoothness.checked(lam, edf, criterion, shared)
    y, offset = as_response(y, family, offset)
    x, y, weights = as_samples(x, y, weights)
    settings = {"edf" if lam is None else "lam": np.empty((*smoothness.batch_shape, 0))}
    y = with_rank(y, len(batch_shape(x=x, y=y, weights=weights, **settings)))
    if basis is None and constraint is not None:
        basis = smoothing_basis(x.shape[-1])
    if basis is None:
        if (penalty, order) != ("derivative", 2):
            raise ValueError(
                f"penalty={penalty!r} with order={order!r} needs a basis, such as "
                "js.BSplineBasis(20). Without one, the penalty is on the second derivative."
            )
        if family != "gaussian":
            raise ValueError(f"family={family!r} needs a basis, such as js.BSplineBasis(20).")
        result = smooth_exactly(x, y, weights, smoothness)
    else:
        task = prepare(x, y, weights, basis)
        roughness = Roughness.checked(task.basis, penalty, order)
        check_constraint(constraint, task.basis)
        if family == "gaussian":
            result = smooth_in_basis(task, roughness, smoothness)
        else:
            result = smooth_family(task, family, offset, roughness, smoothness)
    if family == "gaussian":
        result = with_offset(result, offset)
        if lam is None and edf is None and not shared:
            result = replace(result, status=_flag_interpolation(result._curve))
    result = constrain(result, constraint)
    report(result.status)
    return result


@jax.jit
def _flag_interpolation(fit: Any) -> jax.Array:
    """On a few points, even an interior minimum may leave no freedom to measure the noise."""
    bent = fit._estimator.weight.mantissa < np.inf
    return fit.status | flag(bent & (fit.n_points - fit.edf < 1), Status.INTERPOLATES)
