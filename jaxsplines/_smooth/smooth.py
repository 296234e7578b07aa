"""Smoothing splines: least squares plus a penalty on roughness."""

import numpy as np

from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import ArrayInput, batch_shape, with_rank
from jaxsplines._data.pytrees import replace
from jaxsplines._data.report import report
from jaxsplines._data.samples import as_samples, read_samples
from jaxsplines._fit.basis_estimate import fit_in_basis
from jaxsplines._fit.task import prepare
from jaxsplines._results.estimate import CurveEstimate
from jaxsplines._results.fit import Fit
from jaxsplines._results.response import as_response
from jaxsplines._smooth.default_knots import flags_at_zero_lam, with_default_knots
from jaxsplines._smooth.exact_estimate import smooth_exactly
from jaxsplines._solve.cones import Constraint, check_constraint
from jaxsplines._solve.criteria import Criterion
from jaxsplines._solve.families import FamilyName, as_family
from jaxsplines._solve.lam_search import Smoothness
from jaxsplines._solve.roughness import PenaltyKind, Roughness
from jaxsplines._solve.spline_model import has_free_level
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.natural import NaturalBasis


@own_settings
def smooth(
    x: ArrayInput,
    y: ArrayInput,
    basis: Basis | None = None,
    *,
    weights: ArrayInput | None = None,
    lam: ArrayInput | None = None,
    edf: ArrayInput | None = None,
    criterion: Criterion = "reml",
    penalty: PenaltyKind = "derivative",
    order: int = 2,
    shared: bool = False,
    family: FamilyName = "gaussian",
    offset: ArrayInput | None = None,
    constraint: Constraint | None = None,
) -> Fit:
    """For each series, the f that minimises `sum(w * (y - f(x))**2) + lam * penalty(f)`.

    Points may be unsorted and tied. A point with NaN, a mask or a zero weight is absent.
    Unless `lam` or `edf` is given, each series gets the lam that is best by `criterion`.
    Beyond its domain, f follows its tangents unless it is periodic.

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
    distribution = as_family(family)
    binary = family == "binomial"
    x, y, weights, offset = read_samples(x, y, binary=binary, weights=weights, offset=offset)
    y, offset = as_response(y, distribution, offset)
    positions, values, weights = as_samples(x, y, weights)
    settings = {"edf" if lam is None else "lam": np.empty((*smoothness.batch_shape, 0))}
    values = with_rank(values, len(batch_shape(x=positions, y=values, weights=weights, **settings)))
    free_level = has_free_level(distribution, constraint, Roughness(penalty, order))
    task = prepare(
        positions,
        values,
        weights,
        NaturalBasis(0) if basis is None else basis,
        offset,
        free_level=free_level,
    )
    estimate: CurveEstimate
    if basis is None and constraint is None:
        if (penalty, order) != ("derivative", 2):
            raise ValueError(
                f"penalty={penalty!r} with order={order!r} needs a basis, such as "
                "js.BSplineBasis(20). Without one, the penalty is on the second derivative."
            )
        if not distribution.is_quadratic:
            raise ValueError(f"family={family!r} needs a basis, such as js.BSplineBasis(20).")
        estimate = smooth_exactly(task, smoothness)
    else:
        if criterion == "loocv" and not distribution.is_quadratic:
            raise ValueError(
                f'criterion="loocv" needs Gaussian errors. For {family!r} use "reml" or "gcv".'
            )
        counts = interpolating = None
        if basis is None and constraint is not None:
            check_constraint(constraint, task.space)
            task, counts, interpolating = with_default_knots(task, constraint, smoothness.lam)
        task = replace(task, basis=task.basis.with_linear_tails())
        smoothing = Roughness.checked(task.space, penalty, order), smoothness
        estimate = fit_in_basis(task, distribution, constraint, smoothing, knot_counts=counts)
        if interpolating is not None and smoothness.lam is not None:
            status = flags_at_zero_lam(estimate.status, smoothness.lam.mantissa, interpolating)
            estimate = replace(estimate, status=status)
    report(estimate.status)
    return Fit(estimate)
