"""What users run: JAX's default settings, with XLA's optimiser on."""

import jax
import pytest

from tests.optimised import CHECKS
from tests.support import run_python


@pytest.mark.parametrize("name", CHECKS)
def test_optimised_programs_agree_with_scipy(name):
    cache = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
    assert run_python("-m", "tests.optimised", name, XLA_FLAGS="", **cache).strip() == "agreed"
