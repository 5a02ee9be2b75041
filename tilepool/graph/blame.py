"""Names a node as its author knows it: the operation, and its line in their code."""

import functools
import os
import sysconfig

from tilepool.graph.nodes import Node
from tilepool.xla.equations import Kind, body_of, frames_of, is_jaxs_own, kind_of, source_file
from tilepool.xla.internals import JaxprEqn

_TILEPOOL = os.path.dirname(os.path.dirname(__file__))
# fmt: off
_LIBRARIES = (
    "tilepool", "jax", "flax", "equinox", "einops", "jaxtyping", "keras", "torch", "torchax",
)
# fmt: on


@functools.cache
def is_library(path: str) -> bool:
    _, installed, rest = path.rpartition("-packages" + os.sep)
    if installed:
        return rest.split(os.sep)[0] in _LIBRARIES
    return path.startswith((_TILEPOOL + os.sep, sysconfig.get_path("stdlib"), "<frozen"))


def is_tilepools_function(eqn: JaxprEqn) -> bool:
    is_jit = eqn.primitive.name == "jit"
    return is_jit and source_file(body_of(eqn)).startswith(_TILEPOOL + os.sep)


def _is_jaxs_function(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and is_jaxs_own(body_of(eqn))


def blame(node: Node) -> str:
    """Such as "sort in percentile at model.py:41"."""
    eqns, name = node.origin.eqns, node.name
    if "call" in node.params:
        name = getattr(node.params["call"], "name", name)
    elif eqns and kind_of(eqns[-1]) in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP):
        name = "the custom derivative"
    # A library's jitted function is traced once, so the lines inside it may be another caller's.
    is_named = "call" in node.params
    functions = (_is_jaxs_function(e) or (is_tilepools_function(e) and not is_named) for e in eqns)
    outermost = next((i for i, is_function in enumerate(functions) if is_function), None)
    if outermost is not None:
        eqns, function = eqns[: outermost + 1], eqns[outermost].params["name"].strip("_")
        name = name if function == name else f"{name} in {function}"
    for eqn in reversed(eqns):
        for frame in frames_of(eqn):
            if not is_library(frame.file_name):
                return f"{name} at {os.path.basename(frame.file_name)}:{frame.line_num}"
    return name
