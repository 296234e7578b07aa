"""Loops of small steps, which XLA's CPU backend compiles to one kernel each.

JAX 0.10 must be asked to, or it dispatches every operation of every step. Such a kernel can
hold no scatter, sort, LAPACK call or communication between devices.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsplines._kernels.tuning import Target, current_target


def _as_one_kernel(loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(loop, *args, **kwargs)
    if jax.__version_info__ >= (0, 11) or current_target() is not Target.ONE_CPU:
        return run()
    # The attributes go on the call that makes these values.
    return set_xla_metadata(jax.jit(run)(), xla_cpu_small_call="true", inlineable="false")


scan = functools.partial(_as_one_kernel, lax.scan)
fori_loop = functools.partial(_as_one_kernel, lax.fori_loop)
