"""Regression splines: weighted least squares, or maximum likelihood, in a given basis."""

from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import ArrayInput
from jaxsplines._data.report import report
from jaxsplines._data.samples import read_samples
from jaxsplines._fit.basis_estimate import fit_in_basis
from jaxsplines._fit.task import prepare
from jaxsplines._results.fit import Fit
from jaxsplines._results.response import as_response
from jaxsplines._solve.cones import Constraint
from jaxsplines._solve.families import FamilyName, as_family
from jaxsplines._solve.spline_model import has_free_level
from jaxsplines._splines.basis import Basis


@own_settings
def fit(
    x: ArrayInput,
    y: ArrayInput,
    basis: Basis,
    *,
    weights: ArrayInput | None = None,
    family: FamilyName = "gaussian",
    offset: ArrayInput | None = None,
    constraint: Constraint | None = None,
) -> Fit:
    """For each series, the spline f in `basis` that minimises `sum(w * (y - f(x))**2)`.

    Points may be unsorted and tied. A point with NaN, a mask or a zero weight is absent.
    Where the points leave f undetermined, it bridges the gap smoothly and is flagged.

    Args:
        x: `(n,)` or `(..., n)`: numbers, timestamps or dates.
        y: `(..., n)`. The leading axes of all arguments index series, and broadcast.
        basis: The spline space. It is placed on x if its knots or domain are open.
        weights: `(n,)` or `(..., n)`. These are the squares of SciPy's `w`.
        family: `"gaussian"`, or else minimise the deviance of `"poisson"` counts, with f their
            logarithm, or of `"binomial"` shares of `weights` trials, with f their logit.
        offset: `(n,)` or `(..., n)`: added to f, such as the logarithm of an exposure.
        constraint: A shape for f to keep on its whole domain: `"increasing"`, `"decreasing"`,
            `"convex"`, `"concave"` or `"nonnegative"`.

    Raises:
        ValueError: In an eager call, if no series could be fitted. If only some could
            not, those are NaN and flagged in `status`, and a `FitWarning` counts them.

    Example:
        >>> import jaxsplines as js, numpy as np
        >>> y = [[0, 1, 2, 1, 0], [4, 3, float("nan"), 1, 0]]
        >>> lines = js.fit([0, 1, 2, 3, 4], y, js.BSplineBasis([2], degree=1))
        >>> np.array(lines([0.5, 2.0]), float).round(3).tolist()
        [[0.5, 2.0], [3.5, 2.0]]
    """
    distribution = as_family(family)
    binary = family == "binomial"
    x, y, weights, offset = read_samples(x, y, binary=binary, weights=weights, offset=offset)
    y, offset = as_response(y, distribution, offset)
    task = prepare(
        x, y, weights, basis, offset, free_level=has_free_level(distribution, constraint)
    )
    estimate = fit_in_basis(task, distribution, constraint)
    report(estimate.status)
    return Fit(estimate)
