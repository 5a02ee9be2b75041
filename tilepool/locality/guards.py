"""Keeps NaN out of the slack of windows.

All tiles have windows of one length, so some hold positions that they do not need, and there the
values are not the untiled ones. No result uses them, but a zero cotangent times an infinite slope
is NaN, which would reach the weights. So any operation that is not known to be tame gets harmless
operands there, and gives zeros.
"""

import dataclasses
from collections.abc import Sequence

from jax import Array

from tilepool.locality.families.elementwise import TAME
from tilepool.locality.patches import Place
from tilepool.locality.rules import Site

_HARMLESS = 0.5
_LAYOUT = "broadcast_in_dim concatenate iota reshape rev slice squeeze stack transpose unstack"
_SUMS = "banded conv_general_dilated cumsum dot_general reduce_sum reduce_window_sum"
_TAME = {*TAME, *_LAYOUT.split(), *_SUMS.split(), "reduce_max", "reduce_min"}
# A mask is wrong in the slack, so a selection would let through the NaNs that it is there to stop.
_TAME.remove("select_n")


def is_tame(site: Site) -> bool:
    node = site.node
    return (
        node.name in _TAME
        or not any(value.inexact for value in node.outputs)
        or (node.name == "integer_pow" and node.params["y"] >= 0)
        or (node.name == "div" and not any(site.operands[1].needs))
    )


def with_harmless_slack(site: Site) -> Site:
    arrays = [
        place.masked(array, _HARMLESS) if value.inexact else array
        for value, place, array in zip(site.node.inputs, site.operands, site.arrays, strict=True)
    ]
    return dataclasses.replace(site, arrays=arrays)


def without_slack(site: Site, places: Sequence[Place], results: Sequence[Array]) -> list[Array]:
    outputs = zip(site.node.outputs, places, results, strict=True)
    return [place.masked(y, 0) if value.inexact else y for value, place, y in outputs]
