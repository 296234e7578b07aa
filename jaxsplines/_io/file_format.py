"""The records that a saved file may hold, as docs/saving.md describes them.

A file that one release wrote must open in every later one. So any change to these names, or
to what a field means, needs a new `VERSION` and a step in `migration.py`.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

VERSION = 2

# Brackets name the axes that follow an array's batch axes. An axis with "?" may have length 1.
# A basis or a grid comes before the arrays whose lengths it settles.
_DECLARATIONS = {
    "spline": """knot_vector[padded] coefficients[bsplines] residue[bsplines] origin[3] axis_kind
        degree extrapolation extrapolation_degree""",
    "basis": """kind knots[knots] domain[2] origin[3] axis_kind n_knots degree continuity
        placement linear_tails""",
    "fit": """method basis status[] edf[] n_points[] coefficients[bsplines] residue[bsplines]
        level[3] knot_counts[] data family penalty lam constraint binding[size] history
        shared_modes[knots,knots] curve sums loocv[] posterior knot_profile[knots,2,7]""",
    "additive_fit": """terms status[] edf[] n_points[] coefficients[total] spread[rows,total]
        level[3] term_edf[terms] data family sums loocv[] offset_column""",
    "term": "name kind levels basis penalty lam x[points]",
    "selection": """criterion sizes scores[candidates] standard_errors[candidates] status[]
        best[] pooled[candidates] fit""",
    "kan_layer": "grid weights[inputs,outputs] coefficients[inputs,bsplines,outputs]",
    "learnable_spline": "grid params[bsplines] constraint extrapolate",
    "grid": "knots knot_params domain degree shape",
    "data": "x[points] y[points] weights[points?] offset[points?]",
    "penalty": "kind order",
    "lam": "mantissa[] exponent[]",
    "history": "rss[entries] knots[entries,knots]",
    "curve": "x[points] spacing[] values[points] slopes[points] curvatures[points]",
    "sums": "residual_squares[] total_squares[] deviance[] pearson[] log_constant[] unit[]",
    "band_posterior": "root[size,band] spread[rows,bsplines]",
    "knot_posterior": "root[size,band] knot_modes[knots,knots] coefficient_modes[knots,bsplines]",
    "exact_posterior": "covariances[10,points] mean_weight[] weights[points]",
}
RECORDS = {
    name: dict(re.findall(r"(\w+)(\S*)", declaration))
    for name, declaration in _DECLARATIONS.items()
}
"""The fields of each type of record, each with its axes in brackets if it is an array."""


class Record(NamedTuple):
    """A result or a part of one, as plain values, arrays and other records."""

    type: str
    fields: dict[str, Any]


def map_children(function: Callable[[Any], Any], node: Any) -> Any:
    """Apply `function` to each item of a record, dict, list or tuple; return others as they are."""
    if isinstance(node, Record):
        return Record(node.type, {name: function(value) for name, value in node.fields.items()})
    if type(node) is dict:
        return {function(key): function(value) for key, value in node.items()}
    return type(node)(map(function, node)) if type(node) in (list, tuple) else node


def check(record: Record, lengths: dict[str, int]) -> tuple[int, ...]:
    """Return a record's batch shape, or raise a `ValueError` if its parts do not fit together.

    `lengths` holds those of the named axes that are known so far, and gains the others.
    """
    if record.type not in RECORDS or set(record.fields) != set(RECORDS[record.type]):
        listed = ", ".join(record.fields)
        raise ValueError(f"the format has no {record.type} with the fields {listed}")
    lengths |= _stated_lengths(record)
    batches = []
    for name, axes in RECORDS[record.type].items():
        value = record.fields[name]
        for part in value if type(value) is tuple else [value]:
            if isinstance(part, Record):
                batches.append(check(part, lengths))
            elif axes and hasattr(part, "shape"):
                batches.append(_batch_of(f"{record.type}.{name}", part.shape, axes, lengths))
    return np.broadcast_shapes(*batches)


def _batch_of(
    name: str, shape: tuple[int, ...], axes: str, lengths: dict[str, int]
) -> tuple[int, ...]:
    named = re.findall(r"(\w+)(\??)", axes)
    rank = len(shape) - len(named)
    if rank < 0:
        raise ValueError(f"{name} has shape {shape}, but needs the axes {axes}")
    for (axis, optional), length in zip(named, shape[rank:], strict=True):
        if optional and length == 1:
            continue
        expected = int(axis) if axis.isdigit() else lengths.setdefault(axis, length)
        if length != expected:
            raise ValueError(f"{name} has shape {shape}, with {length} in place of {expected}")
    return shape[:rank]


def _stated_lengths(record: Record) -> dict[str, int]:
    """The lengths of axes that follow from a record's settings."""
    match record:
        case Record("basis", {"kind": "ragged_periodic", "n_knots": knots}):
            return {"knots": knots, "bsplines": knots + 1, "size": knots + 1}
        case Record("basis", {"kind": kind, "n_knots": knots, "degree": degree} as fields):
            repeats = degree - fields["continuity"] if kind == "bspline" else 1
            count = degree + 1 + knots * repeats
            tied = {"natural": 2, "periodic": degree}.get(kind, 0)
            return {"knots": knots, "bsplines": count, "size": count - tied}
        case Record("spline", {"knot_vector": knots, "degree": degree}) if np.ndim(knots):
            return {"bsplines": knots.shape[-1] - degree - 1}
        case Record("grid", {"knots": fixed, "knot_params": learned, "degree": degree}):
            shape = np.shape(learned if fixed is None else fixed)
            return {"bsplines": shape[-1] + degree + 1} if shape else {}
        case Record("additive_fit", {"terms": terms}):
            counts = [_stated_lengths(term.fields["basis"])["bsplines"] for term in terms]
            return {"terms": len(terms), "total": 1 + sum(counts)}
        case Record("selection", {"sizes": sizes}):
            return {"candidates": len(sizes)}
    return {}
