"""What was saved once must open for good."""

import json
import re

import jax
import numpy as np
import pytest

import jaxsplines as js
from jaxsplines._io.file_format import CLASSES, VERSION
from jaxsplines._results.estimator import Estimator, Posterior
from tests.saved import FOLDER, KINDS, answers, layout, schema

CHANGED = "Saved files would change. See 'Changing the format' in docs/saving.md."


def recorded(version):
    return json.loads((FOLDER / f"format-{version}.json").read_text())


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_gives_the_answers_that_it_gave(version, dtype, tol):
    results = js.load(FOLDER / f"format-{version}.npz")
    for kind, expected in recorded(version)["answers"].items():
        actual = answers(results[kind])
        assert actual["values"].dtype == dtype, kind
        for name, values in expected.items():
            size = np.nanmax(np.abs(values))
            np.testing.assert_allclose(
                actual[name], values, 0, tol * size, err_msg=f"{kind} {name}"
            )


def test_every_kind_of_result_is_saved_bit_for_bit(dtype, tmp_path):
    results = js.load(FOLDER / f"format-{VERSION}.npz")
    js.save(tmp_path / "again.npz", results, compact=False)
    again = js.load(tmp_path / "again.npz")
    assert layout(again) == layout(results)
    for new, old in zip(jax.tree.leaves(again), jax.tree.leaves(results), strict=True):
        assert (type(new), new.dtype, new.tobytes()) == (type(old), old.dtype, old.tobytes())


def test_the_flags_are_those_of_this_version():
    record = recorded(VERSION)
    assert schema()["flags"] == record["flags"], CHANGED


@pytest.mark.parametrize("kind", KINDS)
def test_a_fresh_result_is_laid_out_as_this_version_says(kind, x64):
    saved = js.load(FOLDER / f"format-{VERSION}.npz")[kind]
    assert layout(jax.eval_shape(KINDS[kind])) == layout(saved), CHANGED


def test_no_class_is_missing_from_the_format_or_from_its_file():
    def descendants(cls):
        return {cls}.union(*map(descendants, cls.__subclasses__()))

    classes = set().union(*map(descendants, (js.Basis, Estimator, Posterior)))
    concrete = {cls for cls in classes if not getattr(cls, "__abstractmethods__", None)}
    assert concrete - set(CLASSES.values()) == set(), CHANGED
    with np.load(FOLDER / f"format-{VERSION}.npz") as file:
        manifest = file["jaxsplines"].item().decode()
    assert set(re.findall(r'"class": "(\w+)"', manifest)) == set(CLASSES)
