"""Splines as scikit-learn estimators.

They follow scikit-learn's conventions rather than JAX's: results are NumPy arrays, and are
float64 unless the input is float32, whether or not x64 is on.
"""

from jaxsplines._io.extras import require

require("sklearn", extra="sklearn", purpose="jaxsplines.sklearn")

from jaxsplines._io.estimators import SplineFeatures, SplineRegressor  # noqa: E402

__all__ = ["SplineFeatures", "SplineRegressor"]
