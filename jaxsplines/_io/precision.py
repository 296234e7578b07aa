"""Bring a float64 result into a process that has x64 off."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsplines._additive.result import AdditiveFit
from jaxsplines._bspline.evaluation import domain_of
from jaxsplines._data.axis import Axis
from jaxsplines._data.pytrees import replace
from jaxsplines._free_knots.estimate import KnotHistory
from jaxsplines._results.fit import Fit
from jaxsplines._results.task import Data
from jaxsplines._smooth.exact import Curve
from jaxsplines._splines.basis import Basis
from jaxsplines._splines.spline import Spline


class _Column(NamedTuple):
    basis: Basis
    x: jax.Array


# The fields that hold offsets on the axis of the spline, basis or fit that contains them.
_POSITIONS: dict[type, tuple[str, ...]] = {
    Spline: ("knot_offsets",),
    Basis: ("knot_offsets", "domain_offsets"),
    Data: ("x",),
    Curve: ("x",),
    _Column: ("x",),
    KnotHistory: ("knots",),
}


def for_current_mode(tree: Any) -> Any:
    """`tree`, with its JAX arrays narrowed if x64 is off.

    Float64 can measure timestamps from zero and float32 cannot, so origins move first.
    """
    # JAX would sort a dict's keys, and refuses those that it cannot.
    if isinstance(tree, dict):
        return {key: for_current_mode(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(for_current_mode, tree))
    if not any(map(_is_too_wide, jax.tree.leaves(tree))):
        return tree
    with jax.enable_x64(True):
        tree = jax.tree.map(_with_near_origin, tree, is_leaf=_has_axis)
    return jax.tree.map(lambda leaf: _narrowed(leaf) if _is_too_wide(leaf) else leaf, tree)


def _is_too_wide(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype)


def _narrowed(leaf: jax.Array) -> jax.Array:
    wide = np.asarray(leaf)
    with np.errstate(over="ignore"):
        narrow = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype))
    if (np.isinf(narrow) & np.isfinite(wide)).any():
        warnings.warn(
            "Some values of this float64 result are too large for float32, and are now "
            'infinite. Call jax.config.update("jax_enable_x64", True) first to keep them.',
            RuntimeWarning,
            stacklevel=1,
        )
    return jax.device_put(narrow)


def _has_axis(node: Any) -> bool:
    return isinstance(node, Spline | Basis | Fit | AdditiveFit)


def _with_near_origins(fit: AdditiveFit) -> AdditiveFit:
    """Each term has an axis of its own."""
    if fit._rows is None:
        return replace(fit, _bases=tuple(map(_with_near_origin, fit._bases)))
    pairs = zip(fit._bases, fit._rows.columns, strict=True)
    terms = [_with_near_origin(_Column(*pair)) for pair in pairs]
    rows = fit._rows._replace(columns=tuple(term.x for term in terms))
    return replace(fit, _bases=tuple(term.basis for term in terms), _rows=rows)


def _with_near_origin(owner: Any) -> Any:
    if isinstance(owner, AdditiveFit):
        return _with_near_origins(owner)
    if isinstance(owner, Spline):
        axis, domain = owner.axis, domain_of(owner.knot_offsets, owner.degree)
    else:
        basis = owner._basis if isinstance(owner, Fit) else getattr(owner, "basis", owner)
        if not isinstance(basis, Basis) or basis.domain_offsets is None:
            return owner
        axis, domain = basis.known_axis, basis.domain_offsets
    old = Axis(axis.origin)
    new = Axis.near(old.restore(domain))
    rank = new.origin.ndim - 1

    def move_offsets(offsets: Any) -> Any:
        rows = np.asarray(offsets).reshape(*offsets.shape[:rank], -1)
        moved = new.offsets(old.restore(rows), offsets.dtype)
        moved = moved.reshape(moved.shape[:rank] + offsets.shape[rank:])
        return jax.device_put(moved) if isinstance(offsets, jax.Array) else moved

    def move(node: Any) -> Any:
        if isinstance(node, Axis):
            return Axis(new.origin, axis.dates)
        if jax.tree_util.all_leaves([node]):
            return node
        names = next((names for cls, names in _POSITIONS.items() if isinstance(node, cls)), ())

        def move_child(path: Any, child: Any) -> Any:
            is_position = getattr(path[0], "name", None) in names
            return jax.tree.map(move_offsets, child) if is_position else move(child)

        return jax.tree.map_with_path(move_child, node, is_leaf=lambda child: child is not node)

    return move(owner)
