"""Runs the code in the README, the docs, the docstrings and the examples."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest
from helpers import ROOT

import keras_nntrf

pytestmark = pytest.mark.tensorflow

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]
# For each example, what stands before a number that it prints, and the least that this may be.
RESULTS = {
    "compare": {"nntrf": 0.9},
    "convolutional": {"accuracy:": 0.9},
    "deep_search": {"Held-out accuracy:": 0.85},
    "digits": {"Network accuracy:": 0.9, "dimensions:": 0.85},
    "map_questions": {"accuracy is": 80, "Flagged:": 50, "recognises": 60},
    "quickstart": {"NonlinearLayer: held-out accuracy": 0.95},
    "search": {"Held-out accuracy:": 0.92},
}


def name(path):
    return path.name


@pytest.mark.parametrize("page", WITH_CODE, ids=name)
@pytest.mark.slow
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    (tmp_path / "examples").symlink_to(ROOT / "examples")  # for the data, as in a clone
    exec(compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", BLOCK.sub("", page.read_text("utf-8")))
    for file, section in links:
        target = page.parent / file if file else page
        assert target.exists(), file
        if section:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=name)
def test_example_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    for pattern, least in RESULTS[script.stem].items():
        assert float(re.search(rf"{pattern} +([\d.]+)", printed)[1]) >= least, pattern


@pytest.mark.slow
def test_docstring_examples():
    modules = pkgutil.walk_packages(keras_nntrf.__path__, "keras_nntrf.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
