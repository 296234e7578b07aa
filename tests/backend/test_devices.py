"""Series split over devices and processes."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsplines as js
from tests.support import AT, assert_close, run_python

ROWS = PartitionSpec("series")


def by_series(axis_type=AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("series",), (axis_type,), devices=jax.devices("cpu"))
    return NamedSharding(mesh, ROWS)


def answers(x, y):
    fit = js.fit(x, y, js.NaturalBasis(4))
    return fit(AT), fit.coefficients, fit.rss, fit.status, fit.interval(AT)[1]


@pytest.fixture(scope="module")
def batch():
    """Enough for each device to cut its share into tiles."""
    rng = np.random.default_rng(0)
    x = rng.random((1200, 256), np.float32)
    y = np.sin(6 * x) + rng.standard_normal(x.shape, np.float32)
    y[5] = np.nan
    return (x, y), jax.jit(answers)(x, y)


@pytest.mark.parametrize("how", ["default mesh", "automatic axes", "shard_map"])
def test_sharded_series_stay_where_they_are(how, batch):
    arrays, expected = batch
    rows = by_series(AxisType.Auto if how == "automatic axes" else AxisType.Explicit)
    function = answers
    if how == "shard_map":
        function = jax.shard_map(answers, mesh=rows.mesh, in_specs=ROWS, out_specs=ROWS)
    arrays = jax.device_put(arrays, rows)
    program = jax.jit(function).lower(*arrays).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    for result, whole in zip(program(*arrays), expected, strict=True):
        assert result.sharding.is_equivalent_to(rows, result.ndim)
        assert_close(result, whole, atol=1e-5, rtol=1e-5)


def test_an_eager_fit_on_a_shared_grid_can_be_indexed_and_differentiated(batch):
    x, y = batch[0][0][0], batch[0][1][8:48]
    rows, basis = by_series(), js.BSplineBasis(2, 1)
    fit, whole = (js.fit(x, each, basis) for each in (jax.device_put(y, rows), y))
    assert_close(fit[13](AT), whole[13](AT), atol=1e-5)
    with jax.set_mesh(rows.mesh):
        gradient = jax.grad(lambda y: js.knot_loss(x, y, basis).sum())(jax.device_put(y, rows))
    assert gradient.sharding.is_equivalent_to(rows, 2)
    assert_close(gradient, 2 * whole.residuals, atol=1e-4)


PROCESS = """
import sys, jax, numpy as np, jaxsplines as js
from scipy.interpolate import make_lsq_spline

address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
rows = jax.NamedSharding(jax.make_mesh((2,), ("series",)), jax.P("series"))
x = np.linspace(0, 1, 50)
mine = np.random.default_rng(index).normal(size=(10, 50))
y = jax.make_array_from_process_local_data(rows, mine)
(shard,) = js.fit(x, y, js.BSplineBasis([0.5], 1)).coefficients.addressable_shards
expected = make_lsq_spline(x, mine.T, [0, 0, 0.5, 1, 1], 1).c.T
print(shard.index[0].start, np.allclose(shard.data, expected, atol=1e-5))
"""


def test_two_processes_each_fit_their_own_series():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(index):
        return run_python("-c", PROCESS, address, index, JAX_PLATFORMS="cpu", no_proxy="127.0.0.1")

    with ThreadPoolExecutor(2) as threads:
        printed = [text.splitlines()[-1] for text in threads.map(run, range(2))]
    assert printed == ["0 True", "10 True"]
