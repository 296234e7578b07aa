"""Read each of SciPy's kinds of spline as B-splines, and suit ours to SciPy's conventions."""

from typing import Any, NamedTuple

import numpy as np

from jaxsplines._bspline.tails import Tails

# FITPACK's `ext`: extrapolate, return zero, raise an error, or keep the end values.
_FITPACK_TAILS = Tails("polynomial"), Tails("taylor", -1), Tails("nan"), Tails("taylor", 0)


class BSplineForm(NamedTuple):
    """A curve as `Spline` takes it, with the coefficients on the last axis."""

    knot_vector: np.ndarray
    coefficients: np.ndarray
    degree: int
    tails: Tails


def from_scipy(spline: Any) -> BSplineForm:
    """Convert any spline of one variable that SciPy can make."""
    if isinstance(spline, tuple | list) and len(spline) == 3:
        return _from_tck(spline, Tails("polynomial"))
    from scipy.interpolate import BPoly, BSpline, PPoly, UnivariateSpline

    if isinstance(spline, UnivariateSpline):
        breaks, coefficients = spline.get_knots(), spline.get_coeffs()
        degree = len(coefficients) - len(breaks) + 1
        knot_vector = np.pad(breaks, degree, mode="edge")
        return BSplineForm(knot_vector, coefficients, degree, _FITPACK_TAILS[spline.ext])
    if not isinstance(spline, BSpline | PPoly | BPoly):
        raise TypeError(
            "from_scipy takes a BSpline, a PPoly such as CubicSpline, a BPoly, a UnivariateSpline "
            f"or a (t, c, k) tuple; got {type(spline).__name__}."
        )
    mode = spline.extrapolate
    tails = Tails("periodic" if mode == "periodic" else "polynomial" if mode else "nan")
    if isinstance(spline, BSpline):
        return _from_tck(spline.tck, tails)
    pieces = BPoly.from_power_basis(spline) if isinstance(spline, PPoly) else spline
    return _from_bernstein(pieces.x, pieces.c, tails)


def _from_tck(tck: Any, tails: Tails) -> BSplineForm:
    knot_vector, coefficients, degree = tck
    # splprep lists one array per coordinate, where BSpline puts such axes last.
    listed = isinstance(coefficients, list)
    coefficients = np.asarray(coefficients) if listed else np.moveaxis(coefficients, 0, -1)
    coefficients = coefficients[..., : len(knot_vector) - degree - 1]
    knot_vector = np.array(knot_vector, float)
    if degree == 0 and knot_vector[-1] == knot_vector[-2] and tails.kind != "periodic":
        # SciPy takes the value at the end from this empty span, so it needs some width.
        knot_vector[-1] += 4 * np.finfo(np.float32).eps * np.ptp(knot_vector)
    return BSplineForm(knot_vector, coefficients, degree, tails)


def _from_bernstein(breaks: np.ndarray, terms: np.ndarray, tails: Tails) -> BSplineForm:
    """Between knots that stand `degree + 1` times, B-splines are the Bernstein polynomials."""
    if breaks[0] > breaks[-1]:
        breaks, terms = breaks[::-1], terms[::-1, ::-1]
    by_span = terms.swapaxes(0, 1)[np.diff(breaks) > 0]
    coefficients = np.moveaxis(by_span.reshape(-1, *terms.shape[2:]), 0, -1)
    return BSplineForm(
        np.repeat(np.unique(breaks), len(terms)), coefficients, len(terms) - 1, tails
    )


def to_scipy(form: BSplineForm, offsets: np.ndarray) -> Any:
    """Build a `BSpline` from series that share a knot vector, which is stored as `offsets`."""
    from scipy.interpolate import BSpline

    rows, coefficients, degree, tails = form
    knot_vector, offsets = (a.reshape(-1, a.shape[-1])[0] for a in (rows, offsets))
    if not (rows == knot_vector).all():
        raise ValueError(
            "SciPy needs one knot vector for all series. Pick one: spline[i].to_scipy()."
        )
    # How far from each knot an x may lie, and yet be rounded onto it.
    rounding = np.spacing(np.abs(offsets)).astype(np.float64) / 2 * (offsets.dtype == np.float32)
    breaks = knot_vector[degree : len(knot_vector) - degree]
    mode = {Tails("polynomial"): True, Tails("periodic"): "periodic"}.get(tails, False)
    # SciPy would evaluate to zero on empty spans at the ends of the domain.
    first, last = (int((breaks == end).sum()) - 1 for end in (breaks[0], breaks[-1]))
    kept = slice(first, -last or None)
    knots, terms, room = knot_vector[kept], np.moveaxis(coefficients, -1, 0)[kept], rounding[kept]
    # SciPy does not round x, so where that would decide the value, the knots make up for it.
    if degree == 0:
        knots = np.r_[knots[0], knots[1:-1] - room[1:-1], knots[-1]]
    if not mode:
        for distance in (room[0], room[-1]):
            knots, terms = _extended(knots, terms, degree, distance)
            knots, terms = -knots[::-1], terms[::-1]
    return BSpline(knots, terms, degree, extrapolate=mode)


def _extended(
    knots: np.ndarray, coefficients: np.ndarray, degree: int, distance: float
) -> tuple[np.ndarray, np.ndarray]:
    """If the left end is clamped, move it out by `distance` with de Boor's algorithm."""
    start, knots, coefficients = knots[0], knots.copy(), coefficients.copy()
    if knots[degree] > start:
        return knots, coefficients
    for count in range(degree, 0, -1):
        for j in range(count):
            share = distance / (knots[degree + j + 1] - start)
            coefficients[j] -= share * (coefficients[j + 1] - coefficients[j])
    knots[: degree + 1] -= distance
    return knots, coefficients
