"""The B-spline and natural bases, with the arguments of `bs` and `ns` in R's splines package."""

from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array, whole_number, with_rank
from jaxsplines._splines.bsplines import BSplineBasis
from jaxsplines._splines.natural import NaturalBasis


def bs(
    *,
    df: int | None = None,
    knots: ArrayInput | None = None,
    degree: int = 3,
    domain: ArrayInput | None = None,
) -> BSplineBasis:
    """R's `bs`: B-splines with `df - degree` knots at quantiles, or with given `knots`.

    `df` excludes the intercept, so the size is `df + 1`; `knots` always means positions;
    and `domain` is R's `Boundary.knots`. R's default columns are
    `basis.place(x)(x, intercept=False)`, and the placed basis stands for R's `predict`.

    Example:
        >>> bs(df=6).size, bs(knots=40).knots
        (7, array([40.]))
    """
    return BSplineBasis(_knots(df, knots, whole_number(degree, "degree")), degree, domain=domain)


def ns(
    *, df: int | None = None, knots: ArrayInput | None = None, domain: ArrayInput | None = None
) -> NaturalBasis:
    """R's `ns`: natural cubic splines with `df - 1` knots at quantiles, or with given `knots`.

    The arguments mean what they do in `bs`.

    Example:
        >>> ns(df=4).size
        5
    """
    return NaturalBasis(_knots(df, knots, 1), domain=domain)


def _knots(df: int | None, knots: ArrayInput | None, df_without_knots: int) -> int | AnyArray:
    """Translate R's `df` and `knots` into a count of knots or an array of positions."""
    if knots is None:
        return 0 if df is None else whole_number(df, "df", df_without_knots) - df_without_knots
    if df is not None:
        raise ValueError("Pass either df or knots, since each determines the other.")
    return with_rank(as_array(knots, "knots", dates=True), 0)
