"""The code in the docs and the examples runs."""

import re
import runpy

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

import jaxsplines as js
from tests.support import ROOT

matplotlib.use("Agg")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::jaxsplines.FitWarning")


@pytest.fixture
def as_a_user(tmp_path, monkeypatch):
    """An empty working directory and JAX's default settings."""
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield tmp_path
    jax.config.update("jax_enable_x64", False)
    plt.close("all")


@pytest.mark.manual
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_resolve(page, as_a_user):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", re.sub(r"(?s)`+.*?`+", "", text)
    ):
        assert (page.parent / target).exists()
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.manual
@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_an_example_runs(script, as_a_user, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out or list(as_a_user.glob("*.png"))


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in js.__all__:
        assert getattr(js, name).__doc__
        assert re.search(rf"`(js\.)?{name}\b", reference), name
