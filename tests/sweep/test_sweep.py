"""A slice of the sweep: a fit is right, or has a flag."""

import pytest

from tests.sweep.roads import ROADS, verdicts

pytestmark = pytest.mark.filterwarnings("ignore::jaxsplines.FitWarning")
# Besides the first seeds, some that are hard on the solver's rarest paths.
SEEDS = [*range(120), 153, 243, 290, 307, 415, 418, 436, 445, 686, 881, 3234, 4842, 5715]


@pytest.mark.parametrize(
    ("road", "dtype", "least_unflagged"),
    [
        ("fit, degree 1", "float32", 0.3),
        ("P-spline, REML", "float64", 0.85),
        ("P-spline, increasing", "float64", 0.95),
        ("P-spline, Poisson", "float32", 0.8),
        ("smoother, REML", "float64", 0.85),
        ("additive", "float32", 0.85),
    ],
    indirect=["dtype"],
)
def test_no_fit_is_wrong_without_a_flag(road, dtype, least_unflagged):
    unflagged = [verdict for verdict in verdicts(ROADS[road], SEEDS) if not verdict.status]
    assert [verdict for verdict in unflagged if verdict.wrong] == []
    assert len(unflagged) > least_unflagged * len(SEEDS)
