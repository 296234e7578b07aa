import json
import os
import stat

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplines as js
from jaxsplines._io.file_format import VERSION
from tests.saved import FOLDER
from tests.support import AT, X, Y, assert_close, no_compilation, run_python

HAT = js.Spline([0, 0, 1, 2, 2], [0, 1, 0], degree=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


def rewrite(path, change):
    with np.load(path) as file:
        arrays = dict(file)
    manifest = json.loads(arrays["jaxsplines"].item())
    change(manifest)
    np.savez(path, **arrays | {"jaxsplines": json.dumps(manifest).encode()})


def test_a_fit_comes_back_compact_and_exact_and_serves_either_mode(path):
    fit = js.fit(X, Y, js.BSplineBasis(3))
    expected = fit(AT), fit.standard_error(AT), fit.loocv
    js.save(path, fit)
    with no_compilation():
        loaded = js.load(path)
        assert_close(loaded(AT), expected[0])
        assert_close(loaded.standard_error(AT), expected[1])
    assert loaded.loocv == expected[2]
    with pytest.raises(ValueError, match="compact fit has no data"):
        _ = loaded.residuals
    with jax.enable_x64(True):
        assert_close(js.load(path)(AT), expected[0], 1e-6)
        assert_close(js.load(path).standard_error(AT), expected[1], 1e-6)
    js.save(path, fit, compact=False)
    assert_close(js.load(path).residuals, fit.residuals)


def test_plain_values_and_containers_keep_their_types(path):
    plain = {"a/b": [None, True, 2**70, -0.1, float("inf"), "ü"], (1, 2): (np.float32(0.1),)}
    arrays = [np.array(["2020-01-01"], "M8[D]"), np.array([0.1]), jnp.ones(2, jnp.bfloat16)]
    js.save(path, [plain, arrays, np.array(["id", "other"], object)])
    loaded = js.load(path)
    assert repr(loaded[:2]) == repr([plain, arrays]) and loaded[2].tolist() == ["id", "other"]


def test_values_beyond_float32_are_not_lost_in_silence(path):
    with jax.enable_x64(True):
        js.save(path, js.Spline([0, 0, 1, 1], [0, 1e100], degree=1))
    with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
        js.load(path)


def test_integers_beyond_32_bits_are_refused_rather_than_wrapped(path):
    with jax.enable_x64(True):
        js.save(path, [jnp.array([-(2**31), 5]), np.array([2**40])])
    assert [array.tolist() for array in js.load(path)] == [[-(2**31), 5], [2**40]]
    with jax.enable_x64(True):
        js.save(path, jnp.array([2**40]))
        assert js.load(path).tolist() == [2**40]
    with pytest.raises(ValueError, match=r"^Some int64 values.*jax_enable_x64"):
        js.load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_permissions(path, mode):
    js.save(path, "old")
    path.chmod(mode)
    js.save(path, "new")
    assert js.load(path) == "new" and stat.S_IMODE(path.stat().st_mode) == mode


def test_a_failed_save_leaves_the_old_file_alone(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    js.save(path, HAT)
    before = path.read_bytes()
    with pytest.raises(TypeError, match=r"result\['model'\]\[1\], which is a function"):
        js.save(path, {"model": [HAT, full_disk]})
    with pytest.raises(TypeError, match="not a plain array"):
        js.save(path, np.array([None, 1]))
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda spline: js.save(path, spline), HAT)
    with pytest.raises(ValueError, match=r"spline\.coefficients has shape"):
        js.save(path, jax.tree.map(lambda leaf: leaf[:3], HAT))
    with pytest.raises(TypeError, match="path comes first"):
        js.save(HAT, path)
    with pytest.raises(FileNotFoundError, match="no directory"):
        js.save(path.parent / "absent" / "result.npz", HAT)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        js.save(path, HAT.coefficients)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_damaged_file_is_refused_or_else_unharmed(path):
    js.save(path, HAT)
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated or damaged"):
            js.load(path)
    refused = 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            jax.tree.map(assert_close, js.load(path), HAT)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > len(whole) / 6


def test_damage_to_the_header_of_a_long_array_is_noticed(path):
    js.save(path, np.zeros((3000, 2)))
    path.write_bytes(path.read_bytes().replace(b"(3000, 2)", b"(1000, 2)"))
    with pytest.raises(ValueError, match="truncated or damaged"):
        js.load(path)


@pytest.mark.parametrize(
    "kind", ["spline", "with data", "smoothing spline", "free knots", "selection", "additive"]
)
def test_arrays_that_disagree_in_shape_are_refused(path, kind):
    js.save(path, js.load(FOLDER / f"format-{VERSION}.npz")[kind], compact=False)
    with np.load(path) as file:
        arrays = dict(file)
    for name, array in arrays.items():
        # Nothing else states the width of a band, so it loses a row.
        is_band = kind in ("free knots", "selection") and array.ndim == 3
        if array.ndim and array.shape[-1] > 1:
            np.savez(path, **arrays | {name: array[:, 1:] if is_band else array[..., 1:]})
            with pytest.raises(ValueError, match=r"damaged.*shape"):
                js.load(path)


def test_foreign_and_newer_files_are_told_apart(path):
    path.write_text("x,y\n1,2\n")
    with pytest.raises(ValueError, match=r"not an \.npz file"):
        js.load(path)
    np.savez(path, x=X)
    with pytest.raises(ValueError, match="some other archive"):
        js.load(path)
    np.savez(path, jaxsplines=np.array({}, object))
    with pytest.raises(ValueError, match="allow_pickle"):
        js.load(path)
    js.save(path, HAT)
    rewrite(path, lambda manifest: manifest["result"].update(record="fractions.Fraction"))
    with pytest.raises(ValueError, match=r"format has no fractions\.Fraction"):
        js.load(path)
    rewrite(path, lambda manifest: manifest.update(version=VERSION + 1))
    with pytest.raises(ValueError, match=f"version {VERSION + 1}.*Upgrade"):
        js.load(path)


def test_optional_packages_load_late_and_name_their_extra():
    script = """
import sys
import jaxsplines as js
optional = ["matplotlib", "narwhals", "pandas", "polars", "sklearn"]
assert not set(optional) & set(sys.modules)
sys.modules.update(dict.fromkeys(optional))
table = "js.from_long(None, series=0, x=1, y=2)"
for use in ["import jaxsplines.plot", "import jaxsplines.sklearn", table]:
    try:
        exec(use)
    except ImportError as error:
        print(str(error).split()[-1])
"""
    extras = [f'"jaxsplines[{extra}]"' for extra in ("plot", "sklearn", "tables")]
    assert run_python("-c", script).split() == extras
