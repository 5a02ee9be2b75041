"""Makes the branches of a network run one after another, as estimates of memory assume.

On a CPU, XLA starts every operation as early as it can, so an ensemble would hold the activations
of all its members at once.
"""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from jax import Array

from tilepool.geometry.shapes import static_size
from tilepool.graph.nodes import Node, Op, Value
from tilepool.xla.fusion import after

_HEAVY = ("conv_general_dilated", "dot_general", "pooling", "banded")


def is_heavy(node: Node) -> bool:
    """Whether it is a kernel of its own, whose result is stored."""
    return node.name in _HEAVY or node.name.startswith("reduce_window")


def earliest_first(nodes: Sequence[Node]) -> list[Node]:
    """The order that they get if nothing holds them back."""
    depths: dict[Value, int] = {}

    def depth(node: Node) -> int:
        own = max((depths.get(value, 0) for value in node.inputs), default=0) + is_heavy(node)
        depths.update(dict.fromkeys(node.outputs, own))
        return own

    return sorted(nodes, key=depth)


def in_turn(ops: Sequence[Op]) -> list[Op]:
    """The first heavy op of each branch waits for the last one before it."""
    waiting = dict(_branch_starts(ops))
    return [_waiting_for(waiting[i], op) if i in waiting else op for i, op in enumerate(ops)]


def _branch_starts(ops: Sequence[Op]) -> Iterator[tuple[int, Op]]:
    """A branch of a single heavy op, such as a shortcut, has nothing inside it to hold."""
    heavy: list[int] = []
    # For each array, the heavy ops that it depends on, with a bit for each.
    behind: dict[Hashable, int] = {}
    for i, op in enumerate(ops):
        own = 0
        for key in op.reads:
            own |= behind.get(key, 0)
        if op.heavy:
            if len(heavy) >= 2 and own >> (len(heavy) - 2) == 0b10:  # The last, not the one before.
                yield heavy[-1], ops[heavy[-2]]
            own |= 1 << len(heavy)
            heavy.append(i)
        behind.update(dict.fromkeys(op.writes, own))


def _waiting_for(earlier: Op, op: Op) -> Op:
    def later(result: Array, *operands: Array) -> Sequence[Array]:
        largest = max(operands, key=lambda x: static_size(np.shape(x)))
        return op.fn(*(after(result, x) if x is largest else x for x in operands))

    return op._replace(reads=[earlier.writes[0], *op.reads], fn=later)
