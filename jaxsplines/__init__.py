"""Fast, batched and differentiable splines for JAX."""

from jaxsplines import nn
from jaxsplines._additive.fit_additive import fit_additive
from jaxsplines._additive.fitted_term import Term
from jaxsplines._additive.result import AdditiveFit
from jaxsplines._additive.terms import Factor, Linear, Penalized
from jaxsplines._data.report import FitWarning
from jaxsplines._data.status import Status
from jaxsplines._fit.fit import fit
from jaxsplines._free_knots.adaptive import fit_adaptive
from jaxsplines._free_knots.free_knots import fit_free_knots
from jaxsplines._free_knots.knot_loss import knot_loss
from jaxsplines._interpolate.interpolate import interpolate
from jaxsplines._io.chunks import map_chunks
from jaxsplines._io.files import load, save
from jaxsplines._io.long_form import PaddedSeries, from_long
from jaxsplines._io.tidy import curve_table, statistics_table
from jaxsplines._optimise.gauss_newton import gauss_newton
from jaxsplines._results.fit import Fit
from jaxsplines._select.select import Selection, select
from jaxsplines._smooth.smooth import smooth
from jaxsplines._splines.basis import Basis, LocalDesign
from jaxsplines._splines.bsplines import BSplineBasis
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.ordered_knots import ordered_knots, unconstrained_knots
from jaxsplines._splines.periodic import PeriodicBasis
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
