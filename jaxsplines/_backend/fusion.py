"""An identity operation that stops XLA's CPU backend from fusing across it."""

from typing import TypeVar

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def materialise(arrays: T) -> T:
    """Store `arrays` and their derivatives, rather than recompute them wherever they are read.

    XLA otherwise fuses the making of a small table into the lookups of a million points.
    """
    return jax.tree.map(_materialise_p.bind, arrays)


def _through_call(array: Array) -> Array:
    """XLA drops a barrier before it fuses, but cannot fuse through a call that it must keep."""
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(array), inlineable="false")


_materialise_p = Primitive("materialise")
_materialise_p.def_impl(lambda array: array)
_materialise_p.def_abstract_eval(lambda array: array)
mlir.register_lowering(_materialise_p, lambda _, array: [array])
mlir.register_lowering(_materialise_p, mlir.lower_fun(_through_call, False), platform="cpu")
batching.defvectorized(_materialise_p)
ad.deflinear2(_materialise_p, lambda cotangent, _: [materialise(cotangent)])
