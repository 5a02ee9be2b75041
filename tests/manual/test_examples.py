"""Runs every example in the README, the docs and the docstrings."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(tp.__path__, "tilepool.")]


def run_examples(page, with_torchax=False):
    """The names that the examples define. From the first that needs torchax on, they run apart."""
    before, word, rest = page.read_text().partition("import torchax")
    start = before.rfind("```python") if word else len(before)
    text = before[start:] + word + rest if with_torchax else before[:start]
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    names = {"__name__": "example"}
    exec(compile("\n".join(blocks), page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings_show_true_results(name):
    names = {"tp": tp, "jax": jax, "jnp": jnp, "np": np}
    assert not doctest.testmod(importlib.import_module(name), extraglobs=names).failed


@pytest.mark.parametrize(
    "notebook", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name
)
def test_notebooks_are_stored_with_their_pictures_and_stay_small(notebook):
    assert "image/png" in notebook.read_text()
    assert notebook.stat().st_size < 1_000_000
