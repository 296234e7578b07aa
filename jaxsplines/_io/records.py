"""Turn results into the records of `file_format.py`, and back."""

from typing import Any

import jax
import numpy as np

from jaxsplines._additive.model import Rows
from jaxsplines._additive.result import AdditiveFit
from jaxsplines._additive.terms import Label
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.arrays import is_traced
from jaxsplines._data.axis import Axis
from jaxsplines._data.pytrees import assemble
from jaxsplines._fit.constraints import ConstrainedEstimator
from jaxsplines._fit.generalised import FamilyEstimator
from jaxsplines._fit.penalised import PenalisedEstimator, PenalisedPosterior
from jaxsplines._fit.regression import LeastSquares
from jaxsplines._free_knots.estimate import KnotEstimator, KnotHistory, KnotPosterior
from jaxsplines._io.file_format import RECORDS, Record, map_children
from jaxsplines._results.estimator import BandPosterior, Estimator
from jaxsplines._results.fit import Fit, _Kept
from jaxsplines._results.task import Data
from jaxsplines._select.select import Selection
from jaxsplines._smooth.exact import Curve
from jaxsplines._smooth.exact_fit import ExactEstimator, ExactPosterior
from jaxsplines._solve.families import LikelihoodSums
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.bsplines import BSplineBasis, PeriodicBasis
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.penalty import Roughness
from jaxsplines._splines.ragged_periodic import RaggedPeriodicBasis
from jaxsplines._splines.spline import Spline
from jaxsplines._splines.truncated_power import TruncatedPowerBasis
from jaxsplines.nn._grid import Grid
from jaxsplines.nn._kan import KANLayer
from jaxsplines.nn._learnable import LearnableSpline

Fields = dict[str, Any]

# Classes with an attribute for each field of a record, and the attributes that are named otherwise.
_PLAIN: dict[str, tuple[type, dict[str, str]]] = {
    "selection": (Selection, {name: f"_{name}" for name in ("best", "pooled", "fit", "sizes")}),
    "kan_layer": (KANLayer, {}),
    "learnable_spline": (LearnableSpline, {}),
    "grid": (Grid, {"knots": "fixed", "knot_params": "params"}),
    "penalty": (Roughness, {}),
    "lam": (Lam, {}),
    "history": (KnotHistory, {}),
    "curve": (Curve, {}),
    "exact_posterior": (ExactPosterior, {}),
}
_BASES: dict[str, type[Basis]] = {
    "bspline": BSplineBasis,
    "natural": NaturalBasis,
    "periodic": PeriodicBasis,
    "ragged_periodic": RaggedPeriodicBasis,
    "truncated_power": TruncatedPowerBasis,
}
_TYPES = {cls: name for name, (cls, _) in _PLAIN.items()}
_KINDS = {cls: kind for kind, cls in _BASES.items()}


def to_records(node: Any, compact: bool = False) -> Any:
    """Replace each result in `node` by its record; if `compact`, fits drop their data first."""
    if compact and isinstance(node, Fit | AdditiveFit):
        node = node.compact()
    return map_children(lambda child: to_records(child, compact), _describe(node))


def from_records(node: Any) -> Any:
    """Replace each record in `node` by the result that it describes."""
    node = map_children(from_records, node)
    return _build(node) if isinstance(node, Record) else node


def _record(name: str, source: object = None, /, **given: Any) -> Record:
    """A record whose fields are those `given`, or else the attributes of `source`, or None."""
    fields = {
        key: given[key] if key in given else getattr(source, key, None) for key in RECORDS[name]
    }
    return Record(name, fields)


def _describe(node: Any) -> Any:
    """The record of one object, with its parts as they are. Other values pass through."""
    match node:
        case _ if type(node) in _TYPES:
            name = _TYPES[type(node)]
            renamed = {key: getattr(node, other) for key, other in _PLAIN[name][1].items()}
            return _record(name, node, **renamed)
        case Basis() if type(node) in _KINDS:
            positions = {"knots": node.knot_offsets, "domain": node.domain_offsets}
            return _record(
                "basis", node, kind=_KINDS[type(node)], **positions, **_origin(node.axis)
            )
        case Spline():
            tails = {"extrapolation": node.tails.kind, "extrapolation_degree": node.tails.order}
            return _record(
                "spline", node, knot_vector=node.knot_offsets, **tails, **_origin(node.axis)
            )
        case Fit():
            return _describe_fit(node)
        case AdditiveFit():
            return _describe_additive(node)
        case Sums(squares, _, log_weights, _):
            half = _scaled(log_weights, 0.5)
            return _record("sums", node, deviance=squares, pearson=squares, log_constant=half)
        case LikelihoodSums(deviance=deviance, best_log_likelihood=constant):
            unit = np.ones(deviance.shape, deviance.dtype)
            return _record("sums", node, log_constant=constant, unit=_like(deviance, unit))
        case BandPosterior():
            return _record("band_posterior", node)
        case KnotPosterior(fixed=BandPosterior(root=root)):
            return _record("knot_posterior", node, root=root)
    return node


def _build(record: Record) -> Any:
    """The object of one record, whose parts have been built. Its owner builds any other record."""
    name, fields = record
    if name in _PLAIN:
        cls, renamed = _PLAIN[name]
        values = {renamed.get(key, key): value for key, value in fields.items()}
        return cls(**values) if issubclass(cls, tuple) else assemble(cls, **values)
    match name:
        case "basis":
            cls = _BASES[fields["kind"]]
            values = {key: fields[key] for key in cls.__dataclass_fields__ if key in fields}
            positions = {"knot_offsets": fields["knots"], "domain_offsets": fields["domain"]}
            return assemble(cls, **values, **positions, axis=_axis(fields))
        case "spline":
            return assemble(
                Spline,
                coefficients=fields["coefficients"],
                knot_offsets=fields["knot_vector"],
                axis=_axis(fields),
                degree=fields["degree"],
                tails=Tails(fields["extrapolation"], fields["extrapolation_degree"]),
            )
        case "fit":
            return _build_fit(fields)
        case "additive_fit":
            return _build_additive(fields)
        case "band_posterior":
            root, spread = fields["root"], fields["spread"]
            return BandPosterior(root) if spread is None else PenalisedPosterior(root, spread)
        case "knot_posterior":
            modes = fields["knot_modes"], fields["coefficient_modes"]
            return KnotPosterior(BandPosterior(fields["root"]), *modes)
    return record


def _origin(axis: Axis | None) -> Fields:
    return {"origin": axis and axis.origin, "dates": axis is not None and axis.dates}


def _axis(fields: Fields) -> Axis | None:
    return None if fields["origin"] is None else Axis(fields["origin"], fields["dates"])


def _describe_fit(fit: Fit) -> Record:
    return _record(
        "fit",
        fit._kept,
        **_describe_estimator(fit._estimator),
        basis=fit._basis,
        status=fit.status,
        edf=fit.edf,
        n_points=fit.n_points,
        coefficients=fit._coefficients,
        knot_counts=fit._knot_counts,
        data=fit._data and _record("data", fit._data, offset=fit._offset),
        family=fit.family,
    )


def _build_fit(fields: Fields) -> Fit:
    data = offset = kept = None
    if fields["data"] is not None:
        samples = fields["data"].fields
        data, offset = Data(samples["x"], samples["y"], samples["weights"]), samples["offset"]
    if fields["sums"] is not None:
        kept = _Kept(_build_sums(fields), fields["loocv"], fields["posterior"])
    return Fit(
        status=fields["status"],
        edf=fields["edf"],
        n_points=fields["n_points"],
        _coefficients=fields["coefficients"],
        _basis=fields["basis"],
        _estimator=_build_estimator(fields),
        _data=data,
        _knot_counts=fields["knot_counts"],
        _kept=kept,
        _offset=offset,
    )


def _describe_estimator(estimator: Estimator) -> Fields:
    match estimator:
        case FamilyEstimator(linear=linear):
            return _describe_estimator(linear)
        case ConstrainedEstimator(free=free, bound=bound, constraint=constraint):
            return _describe_estimator(free) | {"constraint": constraint, "binding": bound}
        case PenalisedEstimator(weight=lam, roughness=penalty):
            return {"method": "basis", "lam": lam, "penalty": penalty}
        case ExactEstimator(weight=lam, curve=curve):
            return {"method": "exact", "lam": lam, "curve": curve}
        case KnotEstimator(recorded=history, shared_modes=modes):
            return {"method": "free_knots", "history": history, "shared_modes": modes}
    return {"method": "basis"}


def _build_estimator(fields: Fields) -> Estimator:
    match fields:
        case {"method": "exact"}:
            return ExactEstimator(fields["lam"], fields["curve"])
        case {"method": "free_knots"}:
            return KnotEstimator(fields["history"], fields["shared_modes"])
        case {"method": method} if method != "basis":
            raise ValueError(f"the format has no method {method!r}")
        case {"family": "gaussian", "penalty": None, "constraint": None}:
            return LeastSquares()
    penalty, constraint, family = fields["penalty"], fields["constraint"], fields["family"]
    estimator = Estimator() if penalty is None else PenalisedEstimator(fields["lam"], penalty)
    if constraint is not None:
        estimator = ConstrainedEstimator(estimator, fields["binding"], constraint)
    return estimator if family == "gaussian" else FamilyEstimator(estimator, family)


def _describe_additive(fit: AdditiveFit) -> Record:
    columns = [None] * len(fit._labels) if fit._rows is None else fit._rows.columns
    terms = tuple(
        _record("term", label, basis=basis, penalty=label.roughness, lam=lam, x=x)
        for label, basis, lam, x in zip(fit._labels, fit._bases, fit._lams, columns, strict=True)
    )
    return _record(
        "additive_fit",
        fit,
        terms=terms,
        coefficients=fit._coefficients,
        spread=fit._spread,
        term_edf=fit._term_edf,
        data=fit._rows and _record("data", fit._rows),
        sums=fit._sums,
        loocv=fit._kept_loocv,
    )


def _build_additive(fields: Fields) -> AdditiveFit:
    def of_terms(name: str) -> tuple[Any, ...]:
        return tuple(term.fields[name] for term in fields["terms"])

    data = fields["data"] and fields["data"].fields
    return AdditiveFit(
        status=fields["status"],
        edf=fields["edf"],
        n_points=fields["n_points"],
        _coefficients=fields["coefficients"],
        _spread=fields["spread"],
        _term_edf=fields["term_edf"],
        _lams=of_terms("lam"),
        _sums=_build_sums(fields),
        _bases=of_terms("basis"),
        _labels=tuple(map(Label, *map(of_terms, ("name", "kind", "levels", "penalty")))),
        family=fields["family"],
        _rows=data and Rows(of_terms("x"), data["y"], data["weights"], data["offset"]),
        _kept_loocv=fields["loocv"],
    )


def _build_sums(fit: Fields) -> Sums | LikelihoodSums:
    sums = fit["sums"].fields
    squares = sums["residual_squares"], sums["total_squares"]
    if fit["family"] == "gaussian":
        return Sums(*squares, _scaled(sums["log_constant"], 2), sums["unit"])
    return LikelihoodSums(*squares, sums["deviance"], sums["pearson"], sums["log_constant"])


def _scaled(array: Any, factor: float) -> Any:
    """Multiply on the host, which compiles nothing."""
    return array * factor if is_traced(array) else _like(array, np.asarray(array) * factor)


def _like(model: Any, values: np.ndarray) -> Any:
    with jax.enable_x64(True):
        return jax.device_put(values) if isinstance(model, jax.Array) else np.asarray(values)
