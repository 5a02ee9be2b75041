"""The error that exact tiling gives instead of a wrong answer."""

import functools
import os
import sysconfig
from typing import Any

import jax

from tilepool.locality.graph import TILEPOOL, Node, enclosing, is_defined_in

WAYS_OUT = (
    "Use stitch=Blend() to average overlapping tiles, "
    "or stitch=Concat() to treat tiles as separate images."
)
_LIBRARIES = ("tilepool", "jax", "flax", "equinox", "einops", "jaxtyping")
_NAMES = {
    "either": "cond",
    "nonlinear": "a custom derivative",
    "random_bits": "a random draw",
    "rev": "a flip",
    "scan_row": "scan",
}


class NotLocalError(ValueError):
    """`Exact` cannot show that tiling would give the untiled result.

    The message names the operation, its line in your code, and the ways out.
    """


@functools.cache
def _is_library(path: str) -> bool:
    _, installed, rest = path.rpartition("-packages" + os.sep)
    if installed:
        return rest.split(os.sep)[0] in _LIBRARIES
    return path.startswith((TILEPOOL + os.sep, sysconfig.get_path("stdlib"), "<frozen"))


def _source_line(node: Node) -> str:
    # A library's jitted function is traced once, so the lines inside it may be another caller's.
    for scope in enclosing(node):
        if scope.name == "jit" and is_defined_in(scope.params["jaxpr"], TILEPOOL, *jax.__path__):
            node = scope
    for candidate in (node, *enclosing(node)):
        traceback: Any = candidate.eqn.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if not _is_library(frame.file_name):
                return f" at {os.path.basename(frame.file_name)}:{frame.line_num}"
    return ""


def refusal(node: Node, reason: str, ways_out: str = WAYS_OUT) -> NotLocalError:
    name = node.params.get("operation") or _NAMES.get(node.name, node.name)
    return NotLocalError(f"{name}{_source_line(node)} {reason}.\n{ways_out}")
