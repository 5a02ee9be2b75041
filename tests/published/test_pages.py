import re

import torch

import tilepool as tp
from benchmarks import models
from benchmarks.published import MODELS
from tests.manual.test_examples import ROOT, run_examples
from tests.published.comparing import most_tiles, relative_error


def test_the_pytorch_example_is_tiled_and_returns_what_pytorch_does():
    example = run_examples(ROOT / "docs" / "pytorch.md", with_torchax=True)
    image, memory = example["image"], example["memory"]
    plan = tp.plan_tiles(example["net"], image, memory=memory, args=[example["weights"]])
    assert most_tiles(plan) > 1
    with torch.no_grad():
        expected = example["module"](torch.from_numpy(image)).numpy()
    assert relative_error(example["logits"], expected) < 1e-4


def test_the_pytorch_recipe_runs():
    assert run_examples(ROOT / "docs" / "recipes.md", with_torchax=True)["weights"]


def test_the_page_of_models_lists_every_model_with_its_budget():
    table = models.TABLE_ON_THE_PAGE.search((ROOT / "docs" / "models.md").read_text()).group()
    rows = [line.split(" | ") for line in re.findall(r"^\| (.*) \|$", table, re.MULTILINE)[1:]]
    budget = models.COLUMNS.index("`memory`")
    assert {row[0]: row[budget] for row in rows} == {n: m.memory for n, m in MODELS.items()}
