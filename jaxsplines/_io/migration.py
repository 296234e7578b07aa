"""Bring the manifests of older files up to the current format.

Format 1 stored the classes of release 0.1.0 field by field, and only this module knows their
names. It works on the JSON and the arrays alone, so no change to a class can affect it.
"""

from typing import Any

import numpy as np

Node = dict[str, Any]
Arrays = dict[str, np.ndarray]

# The classes whose fields carry over, less any leading underscore.
_UNCHANGED = {
    "Curve": "curve",
    "ExactPosterior": "exact_posterior",
    "KANLayer": "kan_layer",
    "KnotHistory": "history",
    "Lam": "lam",
    "LearnableSpline": "learnable_spline",
    "PenalisedPosterior": "band_posterior",
    "Roughness": "penalty",
    "Selection": "selection",
}
_BASES = {
    "BSplineBasis": "bspline",
    "NaturalBasis": "natural",
    "PeriodicBasis": "periodic",
    "RaggedPeriodicBasis": "ragged_periodic",
    "TruncatedPowerBasis": "truncated_power",
}
# The classes whose fields their owner takes over, with the new names of those fields.
_MERGED: dict[str, dict[str, str]] = {
    "Tails": {"kind": "extrapolation", "order": "extrapolation_degree"},
    "Kept": {},
    "Data": {},
    "Rows": {},
    "Label": {"roughness": "penalty"},
    "Estimator": {},
    "LeastSquares": {},
    "PenalisedEstimator": {"weight": "lam", "roughness": "penalty"},
}
_BASIS_DEFAULTS = {"continuity": None, "linear_tails": False}
_FIT_DEFAULTS = {"method": "basis", "family": "gaussian"} | dict.fromkeys(
    ("penalty", "lam", "constraint", "binding", "history", "shared_modes", "curve", "residue")
)


def migrate(manifest: Node, arrays: Arrays) -> Node:
    """Return the manifest in the current format, and add to `arrays` any that it now needs."""
    if manifest["version"] == 1:
        manifest = {"version": 2, "result": _from_format_1(manifest["result"], arrays)}
    return manifest


def _from_format_1(node: Any, arrays: Arrays) -> Any:
    match node:
        case {"class": name, "fields": dict(fields)}:
            parts = {key.lstrip("_"): _from_format_1(part, arrays) for key, part in fields.items()}
            return _convert(name, parts, arrays)
        case dict():
            return {key: _from_format_1(part, arrays) for key, part in node.items()}
        case list():
            return [_from_format_1(part, arrays) for part in node]
    return node


def _convert(name: str, fields: Node, arrays: Arrays) -> Node:
    """A class's record, or the fields that it hands to its owner. Its parts are converted."""
    take = fields.pop
    if name in _UNCHANGED:
        return _record(_UNCHANGED[name], fields)
    if name in _MERGED:
        return {_MERGED[name].get(key, key): part for key, part in fields.items()}
    if name in _BASES:
        axis = take("axis") or {"origin": None, "axis_kind": "number"}
        return _record("basis", {"kind": _BASES[name]}, _BASIS_DEFAULTS, axis, fields)
    match name:
        case "Axis":
            return {
                "origin": fields["origin"],
                "axis_kind": "date" if fields["dates"] else "number",
            }
        case "Spline":
            return _record("spline", take("axis"), take("tails"), {"residue": None}, fields)
        case "Grid":
            return _record("grid", {"knots": take("fixed"), "knot_params": take("params")}, fields)
        case "Fit":
            data, offset = take("data"), take("offset")
            fields["data"] = data and _record("data", data, {"offset": offset})
            fields["level"] = _no_level(fields["status"], arrays)
            kept = take("kept") or dict.fromkeys(("sums", "loocv", "posterior"))
            fields["knot_profile"] = None
            return _record("fit", _FIT_DEFAULTS, take("estimator"), kept, fields)
        case "AdditiveFit":
            return _additive_fit(fields | {"level": _no_level(fields["status"], arrays)})
        case "FamilyEstimator":
            return take("linear") | fields
        case "ConstrainedEstimator":
            return take("free") | {"binding": take("bound")} | fields
        case "ExactEstimator":
            return {"method": "exact", "lam": take("weight")} | fields
        case "KnotEstimator":
            return {"method": "free_knots", "history": take("recorded")} | fields
        case "BandPosterior":
            return _record("band_posterior", {"spread": None}, fields)
        case "KnotPosterior":
            return _record("knot_posterior", {"root": take("fixed")["fields"]["root"]}, fields)
        case "Sums":
            logs = take("log_weights")
            fields["deviance"] = fields["pearson"] = fields["residual_squares"]
            fields["log_constant"] = _added(arrays[logs["array"]] / 2, logs, arrays)
            return _record("sums", fields)
        case "LikelihoodSums":
            constant = fields["log_constant"] = take("best_log_likelihood")
            fields["unit"] = _added(np.ones_like(arrays[constant["array"]]), constant, arrays)
            return _record("sums", fields)
    raise ValueError(f"the format has no {name}")


def _additive_fit(fields: Node) -> Node:
    labels, bases, lams = (fields.pop(key)["tuple"] for key in ("labels", "bases", "lams"))
    rows = fields.pop("rows")
    columns = rows.pop("columns")["tuple"] if rows else [None] * len(labels)
    terms = [
        _record("term", label, {"basis": basis, "lam": lam, "x": x})
        for label, basis, lam, x in zip(labels, bases, lams, columns, strict=True)
    ]
    fields["terms"] = {"tuple": terms}
    fields["data"] = rows and _record("data", {"x": None}, rows)
    fields["loocv"] = fields.pop("kept_loocv")
    return _record("additive_fit", fields, {"offset_column": None})


def _no_level(status: Node, arrays: Arrays) -> Node:
    """A level of zero, with as many batch axes as a fit's status."""
    shape = (1,) * arrays[status["array"]].ndim + (3,)
    return _added(np.zeros(shape, np.float32), status, arrays)


def _record(name: str, *parts: Node) -> Node:
    return {"record": name, "fields": {key: part[key] for part in parts for key in part}}


def _added(values: np.ndarray, model: Node, arrays: Arrays) -> Node:
    """Store a new array that derives from `model`, and return a node of the same kind."""
    name = f"from {model['array']}"
    arrays[name] = np.asarray(values)
    return model | {"array": name}
