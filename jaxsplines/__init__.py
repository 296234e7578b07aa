"""Fast, batched and differentiable splines for JAX."""

from jaxsplines._fitting.regression import fit
from jaxsplines._fitting.report import FitWarning
from jaxsplines._fitting.result import Fit
from jaxsplines._kernels.status import Status
from jaxsplines._splines.basis import Basis, LocalDesign
from jaxsplines._splines.bsplines import BSplineBasis, PeriodicBasis
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.r_style import bs, ns
from jaxsplines._splines.spline import Pieces, Spline
from jaxsplines._splines.truncated_power import TruncatedPowerBasis

__version__ = "0.1.0"

__all__ = [
    "BSplineBasis",
    "Basis",
    "Fit",
    "FitWarning",
    "LocalDesign",
    "NaturalBasis",
    "PeriodicBasis",
    "Pieces",
    "Spline",
    "Status",
    "TruncatedPowerBasis",
    "bs",
    "fit",
    "ns",
]
