"""Which rewrites there are for each primitive. The first that applies is taken."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilepool.graph.nodes import Node, Value
from tilepool.xla.internals import zeros_like_aval


class Rewrite(NamedTuple):
    """`fn(*inputs)` gives the node's results."""

    fn: Callable[..., Any]
    inputs: Sequence[Value]


type Rewriter = Callable[[Node], Rewrite | None]
REWRITERS: dict[str, list[Rewriter]] = {}


def rewritten(node: Node) -> Rewrite | None:
    is_empty = node.outputs and all(0 in value.shape for value in node.outputs)
    if is_empty and not node.effectful and any(value.from_image for value in node.inputs):
        return Rewrite(lambda: [zeros_like_aval(value.aval) for value in node.outputs], [])
    offers = (rewriter(node) for rewriter in REWRITERS.get(node.name, ()))
    return next(filter(None, offers), None)


def rewrites(*names: str) -> Callable[[Rewriter], Rewriter]:
    def register(rewriter: Rewriter) -> Rewriter:
        for name in names:
            REWRITERS.setdefault(name, []).append(rewriter)
        return rewriter

    return register
