"""What a saved file may hold.

A file that one release wrote must open in every later one. So any change to the names below,
to the fields of these classes, or to what a field means needs a new `VERSION`, and code in
`load` that brings older files up to date. docs/saving.md has the steps.
"""

import dataclasses

from jaxsplines._additive.model import Rows
from jaxsplines._additive.result import AdditiveFit
from jaxsplines._additive.terms import Label
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.axis import Axis
from jaxsplines._fit.constraints import ConstrainedEstimator
from jaxsplines._fit.generalised import FamilyEstimator
from jaxsplines._fit.penalised import PenalisedEstimator, PenalisedPosterior
from jaxsplines._fit.regression import LeastSquares
from jaxsplines._free_knots.estimate import KnotEstimator, KnotHistory, KnotPosterior
from jaxsplines._results.estimator import BandPosterior, Estimator
from jaxsplines._results.fit import Fit, _Kept
from jaxsplines._results.task import Data
from jaxsplines._select.select import Selection
from jaxsplines._smooth.exact import Curve
from jaxsplines._smooth.exact_fit import ExactEstimator, ExactPosterior
from jaxsplines._solve.families import LikelihoodSums
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.bsplines import BSplineBasis, PeriodicBasis
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.penalty import Roughness
from jaxsplines._splines.ragged_periodic import RaggedPeriodicBasis
from jaxsplines._splines.spline import Spline
from jaxsplines._splines.truncated_power import TruncatedPowerBasis
from jaxsplines.nn._grid import Grid
from jaxsplines.nn._kan import KANLayer
from jaxsplines.nn._learnable import LearnableSpline

VERSION = 1

# The names are the file's, and stay as they are if a class is renamed or moved.
CLASSES: dict[str, type] = {
    "AdditiveFit": AdditiveFit,
    "Axis": Axis,
    "BSplineBasis": BSplineBasis,
    "BandPosterior": BandPosterior,
    "ConstrainedEstimator": ConstrainedEstimator,
    "Curve": Curve,
    "Data": Data,
    "Estimator": Estimator,
    "ExactEstimator": ExactEstimator,
    "ExactPosterior": ExactPosterior,
    "FamilyEstimator": FamilyEstimator,
    "Fit": Fit,
    "Grid": Grid,
    "KANLayer": KANLayer,
    "Kept": _Kept,
    "KnotEstimator": KnotEstimator,
    "KnotHistory": KnotHistory,
    "KnotPosterior": KnotPosterior,
    "Label": Label,
    "Lam": Lam,
    "LearnableSpline": LearnableSpline,
    "LeastSquares": LeastSquares,
    "LikelihoodSums": LikelihoodSums,
    "NaturalBasis": NaturalBasis,
    "PenalisedEstimator": PenalisedEstimator,
    "PenalisedPosterior": PenalisedPosterior,
    "PeriodicBasis": PeriodicBasis,
    "RaggedPeriodicBasis": RaggedPeriodicBasis,
    "Roughness": Roughness,
    "Rows": Rows,
    "Selection": Selection,
    "Spline": Spline,
    "Sums": Sums,
    "Tails": Tails,
    "TruncatedPowerBasis": TruncatedPowerBasis,
}


def fields_of(cls: type) -> tuple[str, ...]:
    """The fields of a dataclass or named tuple."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return cls._fields  # type: ignore[attr-defined]
