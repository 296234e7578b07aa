"""The closed forms behind the knot search, against refitting by dense least squares."""

import functools

import jax
import numpy as np
import pytest
from scipy.linalg import null_space

from jaxsplines._bspline.space import Space
from jaxsplines._data.points import Points
from jaxsplines._free_knots import changes as knot_changes
from tests.support import assert_close, central_difference, clamped, scipy_design


def refit(x, y, weights, knots, degree, natural):
    knot_vector = clamped(np.sort(knots), (0, 1), degree)
    design = scipy_design(x, knot_vector, degree)
    if natural:
        design = design @ null_space(scipy_design([0, 1], knot_vector, derivative=2))
    root = np.sqrt(weights)
    coefficients = np.linalg.lstsq(design * root[:, None], y * root, rcond=None)[0]
    return weights @ (y - design @ coefficients) ** 2


@pytest.mark.parametrize(
    ("degree", "repeats", "ends"), [(1, 1, "free"), (3, 1, "natural"), (3, 2, "free")]
)
def test_changes_match_refits(x64, rng, degree, repeats, ends):
    x, weights = rng.random(150), rng.random(150)
    y = np.sin(9 * x) + np.abs(x - 0.5) + 0.1 * rng.normal(size=150)
    space = Space(degree, 6, repeats, ends)
    knots = np.array([0.2, 0.45, 0.48, 0.8])

    @jax.jit
    def changes(points, knots):
        data, norm = knot_changes.standardise(points, np.array([[0.0, 1.0]]))
        scores = jax.lax.map(
            lambda flag: knot_changes.change_scores(space, data, knots, flag), np.arange(2) > 0
        )
        slope, trials = knot_changes.slope(space, data, knots), knot_changes.trial_knots(knots)
        results = norm**2, trials, slope, scores[0][0], scores[1][1]
        return jax.tree.map(lambda a: a[0], results)

    total, trials, slope, costs, gains = changes(
        Points(x[None], y[None], weights[None]), np.r_[knots, 1][None]
    )
    rss = functools.partial(refit, x, y, weights / total, degree=degree, natural=ends == "natural")
    full = np.repeat(knots, repeats)
    assert_close(slope.rss, rss(full), rtol=1e-9)
    gradient = [central_difference(rss, full, np.repeat(step, repeats)) for step in np.eye(4)]
    assert_close(slope.gradient, [*gradient, 0], atol=1e-8)
    removed = [rss(np.delete(full, repeats * j)) - rss(full) for j in range(4)]
    assert_close(costs[:4], removed, rtol=1e-6)
    if repeats == 1:
        assert_close(gains, [rss(full) - rss(np.r_[full, t]) for t in trials], atol=1e-7)
