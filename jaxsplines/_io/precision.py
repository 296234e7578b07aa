"""Bring a float64 result into a process that has x64 off."""

import warnings
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsplines._backend.residue import split_on_host
from jaxsplines._bspline.evaluation import domain_of
from jaxsplines._data.axis import Axis
from jaxsplines._io.file_format import Record, map_children
from jaxsplines._io.records import from_records, to_records
from jaxsplines._solve.families import as_family
from jaxsplines._solve.spline_model import has_free_level

T = TypeVar("T")

# The fields that are measured from the origin of the spline, basis, fit or term that holds them.
_POSITIONS = ("knot_vector", "knots", "domain", "x")


def for_current_mode(result: T) -> T:
    """`result`, with its JAX arrays narrowed if x64 is off."""
    return from_records(narrowed(to_records(result)))


def narrowed(node: Any) -> Any:
    """Narrow the JAX arrays in records and containers to the dtypes of the current mode.

    Float64 can measure timestamps from zero and float32 cannot, so origins move first. So
    does the level of y.
    """
    if isinstance(node, Record) and any(map(_is_too_wide, jax.tree.leaves(node))):
        with jax.enable_x64(True):
            node = _with_digits_kept(_with_near_origins(node))
        return jax.tree.map(_narrowed_leaf, node)
    return _narrowed_leaf(map_children(narrowed, node))


def _is_too_wide(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype)


def _narrowed_leaf(leaf: Any) -> Any:
    if not _is_too_wide(leaf):
        return leaf
    wide = np.asarray(leaf)
    with np.errstate(over="ignore"):
        narrow = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype))
    advice = 'Call jax.config.update("jax_enable_x64", True) first to keep them.'
    if wide.dtype.kind in "iu" and (narrow != wide).any():
        raise ValueError(f"Some {wide.dtype} values do not fit in {narrow.dtype}. {advice}")
    if (np.isinf(narrow) & np.isfinite(wide)).any():
        lost = "Some values of this float64 result are too large for float32, and are now infinite."
        warnings.warn(f"{lost} {advice}", RuntimeWarning, stacklevel=1)
    return jax.device_put(narrow)


def _with_near_origins(node: Any) -> Any:
    match node:
        case Record("spline", {"knot_vector": knots, "degree": degree, "origin": origin}):
            return _moved(node, Axis(origin), domain_of(knots, degree))
        case Record("basis", basis) | Record(_, {"basis": Record(_, basis)}):
            domain = basis["domain"]
            return node if domain is None else _moved(node, Axis(basis["origin"]), domain)
    return map_children(_with_near_origins, node)


def _with_digits_kept(node: Any) -> Any:
    """Give splines and fits the levels and residues that they would have had in float32."""
    node = map_children(_with_digits_kept, node)
    has_curve = isinstance(node, Record) and "coefficients" in node.fields
    if not has_curve or node.fields["coefficients"].dtype != np.float64:
        return node
    if node.type in ("fit", "additive_fit"):
        node = _without_level(node)
    if node.type == "spline" or node.fields.get("method") == "exact":
        residue = split_on_host(np.asarray(node.fields["coefficients"]), np.float32)[1]
        return _changed(node, residue=jax.device_put(residue))
    return node


def _without_level(fit: Record) -> Record:
    fields, additive = fit.fields, fit.type == "additive_fit"
    penalty = fields.get("penalty") and from_records(fields["penalty"])
    if not has_free_level(as_family(fields["family"]), fields.get("constraint"), penalty):
        return fit
    coefficients = np.array(fields["coefficients"])
    with_level = coefficients[..., :1] if additive else coefficients
    level = Axis.near(with_level)
    with_level[...] = level.offsets(with_level, np.float64)
    changes = {"level": level.origin, "coefficients": jax.device_put(coefficients)}
    for name, field in (("data", "y"), ("curve", "values")):
        if part := fields.get(name):
            values = level.offsets(np.asarray(part.fields[field]), np.float64)
            changes[name] = _changed(part, **{field: jax.device_put(values)})
    return _changed(fit, **changes)


def _changed(record: Record, **fields: Any) -> Record:
    return Record(record.type, record.fields | fields)


def _moved(record: Record, old: Axis, domain: jax.Array) -> Record:
    """The record with its positions measured from an origin near `domain`."""
    new = Axis.near(old.restore(domain))
    rank = new.origin.ndim - 1

    def move(path: tuple[Any, ...], leaf: Any) -> Any:
        field = getattr(path[-1], "key", None)
        if field not in _POSITIONS:
            return new.origin if field == "origin" else leaf
        rows = np.asarray(leaf).reshape(*leaf.shape[:rank], -1)
        moved = new.offsets(old.restore(rows), leaf.dtype)
        moved = moved.reshape(moved.shape[:rank] + leaf.shape[rank:])
        return jax.device_put(moved) if isinstance(leaf, jax.Array) else moved

    return jax.tree.map_with_path(move, record)
