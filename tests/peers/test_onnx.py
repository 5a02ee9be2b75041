"""The node cases that ship with the `onnx` package."""

import importlib
import math

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as registry

import tilepool as tp

for module in ("maxpool", "averagepool", "lppool", "maxunpool"):
    importlib.import_module(f"{registry.__name__}.{module}")
CASES = {case.name: case for case in registry._NodeTestCases}

KNOWN_DIFFERENCES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the overhang in the divisor. PyTorch and onnxruntime do not."
    ),
}
PADDINGS = {b"SAME_UPPER": "SAME", b"SAME_LOWER": "SAME_LOWER", b"VALID": "VALID"}


def run(node, x, indices=None, output_shape=None):
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    sizes, axes = given["kernel_shape"], range(2, x.ndim)
    pads, strides = (
        np.reshape(given.get("pads", [0] * 2 * len(sizes)), (2, -1)).T,
        given.get("strides", 1),
    )
    if node.op_type == "MaxUnpool":
        lengths = (np.array(x.shape[2:]) - 1) * strides + sizes - pads.sum(1)
        lengths = lengths if output_shape is None else output_shape[2:]
        return [tp.max_unpool(x, indices % math.prod(lengths), lengths, axes=axes)]
    arguments = x, sizes, strides, PADDINGS.get(given.get("auto_pad"), pads)
    remainder = "partial" if given.get("ceil_mode") else "drop"
    options = {"dilation": given.get("dilations", 1), "remainder": remainder, "axes": axes}
    if node.op_type == "AveragePool":
        return [
            tp.avg_pool(*arguments, **options, count_include_pad=given.get("count_include_pad", 0))
        ]
    if node.op_type == "LpPool":
        return [tp.lp_pool(*arguments, **options, p=given.get("p", 2))]
    values, indices = tp.max_pool_with_indices(*arguments, **options)
    # ONNX counts through the whole tensor, and by columns if `storage_order` is set.
    order, plane = "F" if given.get("storage_order") else "C", x.shape[2:]
    indices = np.ravel_multi_index(np.unravel_index(indices, plane), plane, order=order)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(plane))
    return [values, indices + planes * math.prod(plane)]


def test_cases_of_all_four_operators_are_registered():
    operators = {case.model.graph.node[0].op_type for case in CASES.values()}
    assert operators == {"MaxPool", "AveragePool", "LpPool", "MaxUnpool"}


@pytest.mark.parametrize("name", CASES)
def test_node_case(name, request):
    if name in KNOWN_DIFFERENCES:
        marker = pytest.mark.xfail(
            reason=KNOWN_DIFFERENCES[name], raises=AssertionError, strict=True
        )
        request.applymarker(marker)
    case = CASES[name]
    for inputs, outputs in case.data_sets:
        for actual, expected in zip(run(case.model.graph.node[0], *inputs), outputs, strict=False):
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=1e-6)
