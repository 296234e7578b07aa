"""Fast, batched and differentiable splines for JAX."""

from jaxsplines import nn
from jaxsplines._edges.chunks import map_chunks
from jaxsplines._edges.files import load, save
from jaxsplines._edges.long_form import PaddedSeries, from_long
from jaxsplines._edges.tidy import curve_table, statistics_table
from jaxsplines._fitting.interpolation import interpolate
from jaxsplines._fitting.regression import fit
from jaxsplines._fitting.report import FitWarning
from jaxsplines._fitting.result import Fit
from jaxsplines._fitting.smoothing import smooth
from jaxsplines._kernels.status import Status
from jaxsplines._searches.adaptive import fit_adaptive
from jaxsplines._searches.additive import fit_additive
from jaxsplines._searches.additive_result import AdditiveFit, Term
from jaxsplines._searches.free_knots import fit_free_knots
from jaxsplines._searches.gauss_newton import gauss_newton
from jaxsplines._searches.knot_loss import knot_loss
from jaxsplines._searches.ordered_knots import ordered_knots, unconstrained_knots
from jaxsplines._searches.selection import Selection, select
from jaxsplines._searches.terms import Factor, Linear, Penalized
from jaxsplines._splines.basis import Basis, LocalDesign
from jaxsplines._splines.bsplines import BSplineBasis, PeriodicBasis
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.r_style import bs, ns
from jaxsplines._splines.spline import Pieces, Spline
from jaxsplines._splines.truncated_power import TruncatedPowerBasis

__version__ = "0.1.0"

__all__ = [
    "AdditiveFit",
    "BSplineBasis",
    "Basis",
    "Factor",
    "Fit",
    "FitWarning",
    "Linear",
    "LocalDesign",
    "NaturalBasis",
    "PaddedSeries",
    "Penalized",
    "PeriodicBasis",
    "Pieces",
    "Selection",
    "Spline",
    "Status",
    "Term",
    "TruncatedPowerBasis",
    "bs",
    "curve_table",
    "fit",
    "fit_adaptive",
    "fit_additive",
    "fit_free_knots",
    "from_long",
    "gauss_newton",
    "interpolate",
    "knot_loss",
    "load",
    "map_chunks",
    "nn",
    "ns",
    "ordered_knots",
    "save",
    "select",
    "smooth",
    "statistics_table",
    "unconstrained_knots",
]
