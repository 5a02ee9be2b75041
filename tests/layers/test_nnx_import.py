import importlib
import re
import sys
from pathlib import Path

import flax
import pytest


def test_a_flax_without_nnx_gets_the_pin_that_the_docs_give(monkeypatch):
    monkeypatch.delattr(flax, "nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delitem(sys.modules, "tilepool.nnx", raising=False)
    with pytest.raises(ImportError, match="cannot import NNX") as caught:
        importlib.import_module("tilepool.nnx")
    (command,) = re.findall("pip install .*", str(caught.value))
    for page in ("README.md", "docs/flax.md"):
        assert command in (Path(__file__).parents[2] / page).read_text()
