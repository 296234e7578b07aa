"""Turn results into the records of `file_format.py`, and back."""

from typing import Any

from jaxsplines._additive.estimate import AdditiveEstimate, Rows
from jaxsplines._additive.result import AdditiveFit
from jaxsplines._additive.terms import Label
from jaxsplines._bspline.tails import Tails
from jaxsplines._data.axis import Axis
from jaxsplines._data.points import Data
from jaxsplines._data.pytrees import assemble
from jaxsplines._fit.basis_estimate import BasisEstimate
from jaxsplines._free_knots.estimate import KnotEstimate, KnotHistory, KnotPosterior
from jaxsplines._io.file_format import RECORDS, Record, map_children
from jaxsplines._results.estimate import CurveEstimate
from jaxsplines._results.fit import CompactStatistics, Fit
from jaxsplines._select.select import Selection
from jaxsplines._smooth.curve import Curve
from jaxsplines._smooth.exact_estimate import ExactEstimate, ExactPosterior
from jaxsplines._solve.families import as_family
from jaxsplines._solve.fitted_spline import BandPosterior
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.roughness import Roughness
from jaxsplines._solve.sums import Sums
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.bsplines import BSplineBasis
from jaxsplines._splines.natural import NaturalBasis
from jaxsplines._splines.periodic import PeriodicBasis
from jaxsplines._splines.spline import Spline
from jaxsplines._splines.truncated_power import TruncatedPowerBasis
from jaxsplines.nn._grid import Grid
from jaxsplines.nn._kan import KANLayer
from jaxsplines.nn._learnable import LearnableSpline

Fields = dict[str, Any]

# Classes with an attribute for each field of a record, and the attributes that are named otherwise.
_PLAIN: dict[str, tuple[type, dict[str, str]]] = {
    "selection": (
        Selection,
        {
            "best": "choices",
            "pooled": "pooled_scores",
            "fit": "chosen_fit",
            "sizes": "candidate_sizes",
        },
    ),
    "kan_layer": (KANLayer, {}),
    "learnable_spline": (LearnableSpline, {}),
    "grid": (Grid, {"knots": "fixed", "knot_params": "params"}),
    "penalty": (Roughness, {}),
    "lam": (Lam, {}),
    "history": (KnotHistory, {}),
    "curve": (Curve, {}),
    "data": (Data, {}),
    "sums": (Sums, {}),
    "band_posterior": (BandPosterior, {}),
    "knot_posterior": (KnotPosterior, {}),
    "exact_posterior": (ExactPosterior, {}),
}
_METHODS: dict[str, type[CurveEstimate]] = {
    "basis": BasisEstimate,
    "free_knots": KnotEstimate,
    "exact": ExactEstimate,
}
# The attributes of those classes that a "fit" record names otherwise.
_RECORD_NAMES = {"roughness": "penalty", "recorded": "history"}
_BASES: dict[str, type[Basis]] = {
    "bspline": BSplineBasis,
    "natural": NaturalBasis,
    "ragged_periodic": PeriodicBasis,
    "periodic": PeriodicBasis,
    "truncated_power": TruncatedPowerBasis,
}
_TYPES = {cls: name for name, (cls, _) in _PLAIN.items()}
_METHOD_NAMES = {cls: name for name, cls in _METHODS.items()}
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
    """A record whose fields are those `given`, or else the attributes of `source`."""
    fields = {key: given[key] if key in given else getattr(source, key) for key in RECORDS[name]}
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
            name = "ragged_periodic" if vars(node).get("ragged") else _KINDS[type(node)]
            kind = {"kind": name, "continuity": vars(node).get("continuity")}
            return _record("basis", node, **kind, **positions, **_origin(node.axis))
        case Spline():
            tails = {"extrapolation": node.tails.kind, "extrapolation_degree": node.tails.order}
            return _record(
                "spline", node, knot_vector=node.knot_offsets, **tails, **_origin(node.axis)
            )
        case Fit():
            return _describe_fit(node)
        case AdditiveFit():
            return _describe_additive(node)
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
            fields = fields | {"ragged": fields["kind"] == "ragged_periodic"}
            values = {key: fields[key] for key in cls.__dataclass_fields__ if key in fields}
            positions = {"knot_offsets": fields["knots"], "domain_offsets": fields["domain"]}
            return assemble(cls, **values, **positions, axis=_axis(fields))
        case "spline":
            return assemble(
                Spline,
                coefficients=fields["coefficients"],
                residue=fields["residue"],
                knot_offsets=fields["knot_vector"],
                axis=_axis(fields),
                degree=fields["degree"],
                tails=Tails(fields["extrapolation"], fields["extrapolation_degree"]),
            )
        case "fit":
            return _build_fit(fields)
        case "additive_fit":
            return _build_additive(fields)
    return record


def _origin(axis: Axis | None) -> Fields:
    return {"origin": axis and axis.origin, "axis_kind": "number" if axis is None else axis.kind}


def _axis(fields: Fields) -> Axis | None:
    return None if fields["origin"] is None else Axis(fields["origin"], fields["axis_kind"])


def _describe_fit(fit: Fit) -> Record:
    estimate = fit.estimate
    fields = {_RECORD_NAMES.get(key, key): value for key, value in vars(estimate).items()}
    fields |= {"method": _METHOD_NAMES[type(estimate)], "family": fit.family}
    fields["level"] = estimate.level.origin
    # Each method has only some of the fields, and only a compact fit has those that are kept.
    unused = dict.fromkeys(RECORDS["fit"])
    return _record("fit", **unused | fields | (fit.kept._asdict() if fit.kept else {}))


def _build_fit(fields: Fields) -> Fit:
    cls = _METHODS[fields["method"]]
    values = {key: fields[_RECORD_NAMES.get(key, key)] for key in cls.__dataclass_fields__}
    values |= {"family": as_family(fields["family"]), "level": Axis(fields["level"])}
    estimate = assemble(cls, **values)
    kept = CompactStatistics(*(fields[key] for key in CompactStatistics._fields))
    return Fit(estimate, None if kept.sums is None else kept)


def _describe_additive(fit: AdditiveFit) -> Record:
    estimate, data = fit.estimate, fit.estimate.data
    columns = [None] * len(estimate.labels) if data is None else data.columns
    parts = zip(estimate.labels, estimate.bases, estimate.lams, columns, strict=True)
    terms = tuple(
        _record("term", label, basis=basis, penalty=label.roughness, lam=lam, x=x)
        for label, basis, lam, x in parts
    )
    others: Fields = {"data": data and _record("data", data, x=None), "loocv": fit.kept_loocv}
    others |= {"level": estimate.level.origin, "offset_column": fit.offset_column}
    return _record("additive_fit", estimate, terms=terms, family=fit.family, **others)


def _build_additive(fields: Fields) -> AdditiveFit:
    def of_terms(name: str) -> tuple[Any, ...]:
        return tuple(term.fields[name] for term in fields["terms"])

    plain = ("status", "edf", "n_points", "coefficients", "spread", "term_edf", "sums")
    estimate = AdditiveEstimate(
        **{key: fields[key] for key in plain},
        level=Axis(fields["level"]),
        family=as_family(fields["family"]),
        lams=of_terms("lam"),
        bases=of_terms("basis"),
        labels=tuple(map(Label, *map(of_terms, ("name", "kind", "levels", "penalty")))),
        data=fields["data"] and Rows(of_terms("x"), *fields["data"][1:]),
    )
    return AdditiveFit(estimate, fields["offset_column"], fields["loocv"])
