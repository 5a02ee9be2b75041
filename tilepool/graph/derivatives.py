"""Which custom derivatives can be split among tiles.

Tiles add up their gradients, which gives the untiled one only if the backward rule is linear.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import numpy as np
from jax import Array

from tilepool.graph.nodes import Graph, Node, Value
from tilepool.xla.custom_rules import CustomRule
from tilepool.xla.equations import Kind, kind_of
from tilepool.xla.internals import ClosedJaxpr

# A rule may call its own function, so it can be unfolded only so often.
HIGHEST_ORDER = 4

# Primitives that are linear in several operands at once, and those operands.
_JOINTLY_LINEAR = {
    **dict.fromkeys(["add", "add_any", "sub", "complex", "concatenate", "stack"], slice(None)),
    **dict.fromkeys(["pad", "dynamic_update_slice"], slice(2)),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], slice(0, 3, 2)),
    **dict.fromkeys(["select_n", "cond"], slice(1, None)),
    **dict.fromkeys(["scan", "while", "fma", "fmuladd", "polynomial"], slice(None)),
}
# fmt: off
_KEEPS_ZERO = (
    "broadcast_in_dim", "convert_element_type", "mul", "neg", "pvary", "reshape", "reshard",
    "stage", "transpose",
)
# fmt: on


def linear_pushforward(
    rule: CustomRule, build_graph: Callable[[ClosedJaxpr, int, bool], Graph]
) -> ClosedJaxpr | None:
    """The rule's pushforward, unless it has effects or its backward rule is not linear."""
    try:
        pushforward = rule.pushforward()
    except Exception:  # Transposing fails in many ways, all of which mean "not linear".
        return None
    if kind_of(rule.eqn) is Kind.CUSTOM_VJP:
        pullback = build_graph(rule.pullback(), 0, False)
        cotangents = pullback.inputs[len(rule.eqn.invars) :]
        if _only_seems_linear(pullback, cotangents, pullback.outputs[len(rule.eqn.outvars) :]):
            return None
    return None if pushforward.effects - rule.eqn.effects else pushforward


def _only_seems_linear(
    graph: Graph, cotangents: Sequence[Value], gradients: Sequence[Value]
) -> bool:
    """Whether it is not linear in a way that transposing overlooks, as `g + offset` is."""
    linear = set(cotangents)
    for node in graph.nodes:
        if linear.isdisjoint(node.inputs):
            continue
        terms = node.inputs[_JOINTLY_LINEAR.get(node.name, slice(0))]
        if not all(term in linear or _is_zero(term) for term in terms) or _fills(node):
            return True
        if _rounds(node):
            return True
        linear.update(node.outputs)
    return not all(gradient in linear or _is_zero(gradient) for gradient in gradients)


def _rounds(node: Node) -> bool:
    coarse = (not value.inexact or value.dtype.itemsize < 2 for value in node.outputs)
    return node.name == "reduce_precision" or any(coarse)


def _fills(node: Node) -> bool:
    fill_value = node.params.get("fill_value")
    return fill_value is not None and fill_value == fill_value and fill_value != 0


def _is_zero(value: Value) -> bool:
    if node := value.producer:
        return node.name in (*_KEEPS_ZERO, "output") and any(map(_is_zero, node.inputs))
    return value.static and not np.any(value.constant)


@jax.custom_jvp
def last_order(x: Array) -> list[Array]:
    """The identity, for a value whose own rule was not unfolded."""
    return [x]


@last_order.defjvp
def _refuse(*_: object) -> NoReturn:
    raise ValueError(
        f"Exact follows a custom derivative, such as relu's, up to order {HIGHEST_ORDER}.\n"
        "Write the function without one, or use Exact(halo=..., align=...)."
    )
