"""Data and independent answers that several test files use."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.interpolate import BSpline

ROOT = Path(__file__).parents[1]

# A noisy sine whose fits are known from dense float64 solves, at the points AT.
INDEX = np.arange(40)
X = INDEX / 39
NOISE = ((7 * INDEX * INDEX + 3 * INDEX) % 23 - 11) / 55
Y = np.sin(6 * X) + NOISE
AT = np.array([0.1, 0.5, 0.9])


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


def dataset(name):
    return pd.read_csv(ROOT / "examples" / "data" / f"{name}.csv")


def assert_close(actual, expected, atol=0.0, rtol=0.0):
    """Equal shapes, NaN in the same places, and no tolerance unless one is given."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert expected.ndim == 0 or actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def clamped(knots, domain, degree=3):
    return np.r_[[domain[0]] * (degree + 1), knots, [domain[1]] * (degree + 1)]


def scipy_design(x, knot_vector, degree=3, derivative=0):
    return BSpline(knot_vector, np.eye(len(knot_vector) - degree - 1), degree)(x, derivative)


def dense_solve(design, y, weights=None):
    """Least-squares coefficients by SVD, leaving out rows with NaN."""
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    rows = ~np.isnan(y) & ~np.isnan(design).any(axis=1)
    return np.linalg.lstsq(design[rows] * root[rows, None], (y * root)[rows], rcond=None)[0]


def central_difference(function, point, direction, step=1e-6):
    ahead, behind = function(point + step * direction), function(point - step * direction)
    return (np.asarray(ahead) - np.asarray(behind)) / (2 * step)


@contextlib.contextmanager
def no_compilation():
    compiled = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


def run_python(*arguments, timeout=300, cwd=ROOT, **environment):
    """Run a fresh interpreter that imports this checkout, and return what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
