"""Keeps NaN out of the slack of windows.

All tiles have windows of one length, so some hold positions that they do not need, and there the
values are not the untiled ones. No result uses them, but a zero cotangent times an infinite slope
is NaN, which would reach the weights. So any operation that is not known to be tame gets harmless
operands there, and gives zeros.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.graph.nodes import Node, Value
from tilepool.locality.families.elementwise import ELEMENTWISE, TAME
from tilepool.locality.patches import Place
from tilepool.locality.rules import Site

_HARMLESS = 0.5
_LAYOUT = {"broadcast_in_dim", "concatenate", "iota", "reshape", "rev", "slice", "squeeze"}
_LAYOUT |= {"stack", "transpose", "unstack"}
_SUMS = "banded conv_general_dilated cumsum dot_general reduce_sum reduce_window_sum"
_TAME = {*TAME, *_LAYOUT, *_SUMS.split(), "reduce_max", "reduce_min"}


def is_tame(site: Site) -> bool:
    node = site.node
    if any(map(_overflows_easily, node.outputs)):
        return node.name in _LAYOUT
    return (
        node.name in _TAME
        or not any(value.inexact for value in node.outputs)
        or (node.name == "integer_pow" and node.params["y"] >= 0)
        or (node.name == "div" and not any(site.operands[1].needs))
    )


def _overflows_easily(value: Value) -> bool:
    """In float16, the square of 256 is already infinite."""
    return value.inexact and jnp.finfo(value.dtype).maxexp < np.finfo(np.float32).maxexp


def may_let_nan_through(node: Node) -> bool:
    """A mask is wrong in the slack, so a selection may pass the NaNs that it is there to stop.

    That cannot be where it selects by the very value that it passes, as a leaky ReLU does.
    """
    if node.name != "select_n":
        return False
    return len({_root(value) for value in node.inputs if not _is_one_number(value)}) > 1


def _root(value: Value) -> Value:
    """The earliest array that `value` is an elementwise function of, with no other."""
    while (maker := value.producer) and maker.name in ELEMENTWISE:
        arrays = [operand for operand in maker.inputs if not _is_one_number(operand)]
        if len(arrays) != 1:
            break
        (value,) = arrays
    return value


def _is_one_number(value: Value) -> bool:
    if (maker := value.producer) and maker.name == "broadcast_in_dim":
        value = maker.inputs[0]
    return not value.shape


def with_harmless_slack(site: Site) -> Site:
    arrays = [
        place.masked(array, _HARMLESS) if value.inexact else array
        for value, place, array in zip(site.node.inputs, site.operands, site.arrays, strict=True)
    ]
    return dataclasses.replace(site, arrays=arrays)


def without_slack(site: Site, places: Sequence[Place], results: Sequence[Array]) -> list[Array]:
    outputs = zip(site.node.outputs, places, results, strict=True)
    return [place.masked(y, 0) if value.inexact else y for value, place, y in outputs]
