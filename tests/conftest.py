import gc
import os
from importlib.metadata import version
from pathlib import Path
from unittest import mock

# Nearly all of the suite's time is compilation, and its arrays are small.
QUICK_COMPILATION = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"
    " --xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
)
if version("jaxlib").startswith("0.10."):
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)
# Otherwise the first worker takes most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

from jaxsplines._backend import compiled_code
from jaxsplines._data import repairs

gc.set_threshold(100_000)  # Tracing makes millions of small objects.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The workers share each program that either compiles, and a second run compiles only what changed.
if jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _set_x64(enabled):
    previous = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    yield np.dtype(np.float64 if enabled else np.float32)
    jax.config.update("jax_enable_x64", previous)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test with x64 off and on; the value is the dtype that results should have."""
    yield from _set_x64(request.param == "float64")


@pytest.fixture
def x64():
    yield from _set_x64(True)


@pytest.fixture
def tol(dtype):
    """The promised accuracy, as a multiple of std(y)."""
    return 1e-4 if dtype == np.float32 else 1e-9


@pytest.fixture(autouse=True)
def room_to_compile():
    """Drop compiled programs between tests, since within one that would look like recompiling."""
    with mock.patch.multiple(compiled_code, _RESERVE=30_000, _SECONDS_BETWEEN_CHECKS=2.1):
        compiled_code.make_room_to_compile()


@pytest.fixture(autouse=True)
def no_repairs_yet():
    """Which program an eager fit runs must not depend on the tests that came before."""
    repairs._HAVE_NEEDED.clear()


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("manual")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
