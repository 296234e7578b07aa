"""What was saved once must open for good."""

import ast
import functools
import json
import re

import jax
import numpy as np
import pytest

import jaxsplines as js
from jaxsplines._io.file_format import RECORDS, VERSION, Record, map_children
from jaxsplines._io.records import from_records, to_records
from tests.saved import EVERY_KIND, FOLDER, answer
from tests.support import ROOT

CHANGED = "Saved files would change. See 'Changing the format' in docs/saving.md."
CURRENT = f"format-{VERSION}"
RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}


@functools.cache
def opened(name, x64):
    with jax.enable_x64(x64):
        return js.load(FOLDER / f"{name}.npz")


def layout(result):
    """The structure of a result and the shapes of its arrays."""
    return jax.tree.structure(result), [np.shape(leaf) for leaf in jax.tree.leaves(result)]


def manifest_of(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        return file["jaxsplines"].item().decode()


def source_of(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_every_file_gives_the_answers_that_it_gave(kind, dtype, tol):
    narrow = kind.startswith("float32")
    files = [name for name, record in RECORDED.items() if kind in record["answers"]]
    assert CURRENT in files
    for name in files:
        result = opened(name, dtype == np.float64)[kind]
        for question, expected in RECORDED[name]["answers"][kind].items():
            # Format 1 kept this fit's data, from which its errors are now profiled.
            if (name, kind, question) == (
                "format-1-more",
                "shared free knots",
                "knot_standard_errors",
            ):
                assert np.all(answer(result, question)[:2] >= np.array(expected)[:2])
                continue
            actual = answer(result, question)
            if question == "values" and not narrow:
                assert actual.dtype == dtype
            expected = np.array(expected, float)
            size = np.abs(expected[np.isfinite(expected)]).max()
            allowed = (1e-4 if narrow else tol) * size
            np.testing.assert_allclose(actual, expected, 0, allowed, err_msg=f"{name} {question}")


@pytest.mark.parametrize("name", RECORDED)
def test_every_kind_of_result_is_saved_bit_for_bit(name, dtype, tmp_path):
    results = opened(name, dtype == np.float64)
    js.save(tmp_path / "again.npz", results, compact=False)
    again = js.load(tmp_path / "again.npz")
    assert layout(again) == layout(results)
    for new, old in zip(jax.tree.leaves(again), jax.tree.leaves(results), strict=True):
        assert (type(new), new.dtype, new.tobytes()) == (type(old), old.dtype, old.tobytes())


@pytest.mark.parametrize("name", RECORDED)
def test_the_flags_keep_their_bits(name):
    for flag, bit in RECORDED[name]["flags"].items():
        assert js.Status[flag] == bit, CHANGED


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_saved_result_is_laid_out_as_a_fresh_one(kind):
    wide = not kind.startswith("float32")
    with jax.enable_x64(wide):
        fresh = jax.eval_shape(EVERY_KIND[kind][0])
    assert layout(opened(CURRENT, wide)[kind]) == layout(fresh), CHANGED
    for name, record in RECORDED.items():
        if kind in record["answers"]:
            assert layout(as_in_format_1(opened(name, wide)[kind])) == layout(as_in_format_1(fresh))


def as_in_format_1(result):
    """Without what only later formats hold."""

    def older(node):
        node = map_children(older, node)
        if isinstance(node, Record):
            later = {"residue": None, "level": np.zeros(3), "linear_tails": False}
            later["offset_column"] = None
            if node.fields.get("axis_kind") in ("naive", "zoned"):
                later["axis_kind"] = "date"
            later["knot_profile"] = None
            node.fields.update((key, later[key]) for key in later.keys() & node.fields.keys())
        return node

    return from_records(older(to_records(result)))


def test_the_current_file_uses_every_field_and_every_kind_of_basis():
    used, kinds = set(), set()

    def note(node):
        if "record" in node:
            used.update((node["record"], k) for k, v in node["fields"].items() if v is not None)
            kinds.update([node["fields"]["kind"]] if node["record"] == "basis" else [])
        return node

    def descendants(cls):
        return {cls}.union(*map(descendants, cls.__subclasses__()))

    json.loads(manifest_of(CURRENT), object_hook=note)
    assert used == {(name, field) for name in RECORDS for field in RECORDS[name]}, CHANGED
    assert len(kinds - {"ragged_periodic"}) == len(descendants(js.Basis) - {js.Basis}), CHANGED


def test_a_manifest_names_no_class_and_no_private_field():
    nodes = [node for path in (ROOT / "jaxsplines").rglob("*.py") for node in source_of(path)]
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    words = set(re.findall(r'"(\w+)"', manifest_of(CURRENT)))
    assert "Fit" in classes and "fit" in words
    assert not words & classes
    assert not [word for word in words if word.startswith("_")]


def test_every_record_and_field_is_documented_with_its_axes():
    page = (ROOT / "docs" / "saving.md").read_text(encoding="utf-8")
    documented = {}
    for name, table in re.findall(r"(?ms)^### `(\w+)`$(.*?)(?=^#)", page):
        first_column = " ".join(re.findall(r"(?m)^\| (`.*?) \|", table))
        documented[name] = dict(re.findall(r"`(\w+)(.*?)`", first_column))
    assert documented == RECORDS


def test_the_migration_imports_nothing_from_the_library():
    nodes = source_of(ROOT / "jaxsplines" / "_io" / "migration.py")
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "jaxsplines" in line or "from ." in line]
