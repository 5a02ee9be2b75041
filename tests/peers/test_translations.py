"""Runs each row of docs/other-libraries.md."""

import functools
import os
import re
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import tilepool as tp
from tests.helpers import noise

os.environ["KERAS_BACKEND"] = "jax"
from keras import layers

PAGE = (Path(__file__).parents[2] / "docs" / "other-libraries.md").read_text()
ROWS = [
    (section.split()[0], theirs.replace("`", ""), ours)
    for section in PAGE.split("\n## ")[1:]
    for theirs, ours in re.findall(r"^\| (.+) \| `(tp\..+)` \|$", section, re.MULTILINE)
]
LAST = abs(noise(2, 7, 11, 3))
FIRST = np.moveaxis(LAST, -1, 1)
INPUTS = {"Equinox": FIRST[0], "PyTorch": FIRST, "ONNX": FIRST, "BigDL": FIRST}


def onnx_operator(name, x, **attributes):
    return ReferenceEvaluator(onnx.helper.make_node(name, ["x"], ["y"], **attributes)).run(
        None, {"x": x}
    )[0]


def by_starts(reduce, rows, columns, height, width):
    """Reduce the windows at these starts, clipped to the image."""
    cells = [
        [LAST[:, max(0, i) : i + height, max(0, j) : j + width] for j in columns] for i in rows
    ]
    return np.moveaxis([[reduce(cell, (1, 2)) for cell in row] for row in cells], 2, 0)


def bigdl(*settings):
    return np.moveaxis(by_starts(*settings), -1, 1)


def weighted(cell, axes):
    return (cell**2).sum(axes) / cell.sum(axes)


BY_RULE = {
    "SpatialMaxPooling(3, 2, 2, 1, 1, 0)": bigdl(np.max, range(6), range(-1, 10, 2), 2, 3),
    "SpatialMaxPooling(2, 2, 2, 2).ceil()": bigdl(np.max, range(0, 7, 2), range(0, 11, 2), 2, 2),
    "SpatialMaxPooling(3, 3, 2, 2, -1, -1)": bigdl(np.max, range(-1, 6, 2), range(-1, 10, 2), 3, 3),
    "SpatialAveragePooling(2, 2, 1, 1, -1, -1)": bigdl(np.sum, range(7), range(11), 2, 2) / 4,
    "SpatialAveragePooling(2, 2, 1, 1, -1, -1).setCountExcludePad()": bigdl(
        np.mean, range(7), range(11), 2, 2
    ),
    "Max pooling, 2 x 2": by_starts(np.max, [0, 2, 4, 5], [0, 2, 4, 6, 8, 9], 2, 2),
    "ImgTileSubnetLayer, tiles of 4 and strides of 3": -np.pad(
        LAST, [(0, 0), (0, 0), (0, 2), (0, 0)]
    )[:, np.r_[:4, 3:7]][:, :, np.r_[:4, 3:7, 6:10, 9:13]],
    "Max subsampling, 4 x 4": by_starts(np.max, [1], [1, 5], 4, 4),
    "Stochastic subsampling, 4 x 4": by_starts(weighted, [1], [1, 5], 4, 4),
    "A subsampling function of your own, 4 x 4": by_starts(np.var, [1], [1, 5], 4, 4),
    "Max pooling of 7 x 11, window 3, padding 1, stride 2": by_starts(
        np.max, 2 * np.arange(9 // 2) - 1, 2 * np.arange(13 // 2) - 1, 3, 3
    ),
}
NAMES = {"tp": tp, "jnp": jnp, "nn": nn, "eqx": eqx, "F": torch.nn.functional, "layers": layers}
NAMES |= {
    name: functools.partial(onnx_operator, name) for name in ("MaxPool", "AveragePool", "LpPool")
}


def test_every_row_is_found():
    assert len(ROWS) == PAGE.count("| `tp.") > 20


@pytest.mark.parametrize(("library", "theirs", "ours"), ROWS)
def test_translation(library, theirs, ours):
    x = INPUTS.get(library, LAST)
    own_x = torch.tensor(x) if library == "PyTorch" else x
    expected = BY_RULE[theirs] if theirs in BY_RULE else eval(theirs, {**NAMES, "x": own_x})
    actual = eval(ours, {**NAMES, "x": x})
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == e.shape
        np.testing.assert_allclose(a, e, rtol=1e-5)
