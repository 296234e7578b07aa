import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import measure, table
from benchmarks.gpu_baselines import dense_design
from benchmarks.job import Case, Job, Peer, assert_agree
from benchmarks.jobs import gpu
from tests.support import X, assert_close, clamped, scipy_design


def measured(monkeypatch, make):
    monkeypatch.setattr(measure, "jobs_of", lambda group: [Job("job", make)])
    return measure.measure("group", 0, x64=False)


def test_an_absent_peer_is_skipped_and_a_wrong_one_is_refused(monkeypatch):
    def absent():
        raise ImportError("not installed")

    peers = [Peer("absent", absent, assert_agree), Peer("right", lambda: lambda: X, assert_agree)]
    assert list(measured(monkeypatch, lambda: Case(lambda: X, peers)).peers) == ["right"]
    with pytest.raises(AssertionError):
        measured(monkeypatch, lambda: Case(lambda: X + 1e-3, peers))


def test_the_gpu_job_runs_anywhere(monkeypatch):
    result = measured(monkeypatch, lambda: gpu.own_x(20))
    assert "dense `vmap`" in result.peers
    assert measured(monkeypatch, lambda: gpu.interpolate(20)).peers
    knot_vector = clamped([0.3], (0, 1))
    design = dense_design(jnp.asarray(knot_vector), 3, jnp.asarray(X[:-1]), jnp.where)
    assert_close(design, scipy_design(X[:-1], knot_vector), 1e-6)


def test_writing_a_table_replaces_the_last_one(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "PAGE", tmp_path / "page.md")
    table.PAGE.write_text("Introduction\n")
    for seconds in np.array([0.5, 0.25]):
        result = measure.Measurement("cpu", 2.0, seconds, 1e6, {"peer": 1.0})
        table.write("fits", table.rows("job", result, result))
    assert table.PAGE.read_text().count("| job |") == 1
    assert (
        "| job | 250 ms | 250 ms | peer | 1 s | 4x | 4x | 2.0 s | 1 MB |" in table.PAGE.read_text()
    )
