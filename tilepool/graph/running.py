"""Runs a list of operations, inside the checkpoints and branches that they came from."""

import collections
import itertools
from collections.abc import Hashable, Mapping, MutableMapping, Sequence

import jax
from jax import Array
from jax.typing import ArrayLike

from tilepool.graph.nodes import Branch, Node, Op, Scope, Value
from tilepool.graph.ordering import in_turn, is_heavy
from tilepool.xla.fusion import only_if

_EARLIER = "earlier"


def whole(node: Node) -> Op:
    return Op(node.inputs, node.outputs, node.run, node.origin.scopes, is_heavy(node))


def look_up[Key: Hashable](known: Mapping[Key, ArrayLike], key: Key) -> ArrayLike:
    return key.constant if isinstance(key, Value) and key.constant is not None else known[key]


def run(
    ops: Sequence[Op],
    known: Mapping[Hashable, ArrayLike],
    wanted: Sequence[Hashable],
    earlier: Array | None = None,
) -> list[Array]:
    """The heavy ones do not start before `earlier` exists."""
    if earlier is not None:
        ops = [Op([], [_EARLIER], lambda: [earlier], heavy=True), *ops]
    return _run(in_turn(ops), dict(known), wanted, depth=0)


def _run(
    ops: Sequence[Op],
    known: MutableMapping[Hashable, ArrayLike],
    wanted: Sequence[Hashable],
    depth: int,
) -> list[Array]:
    last_read = {key: i for i, op in enumerate(ops) for key in dependencies(op)}
    last_read.update(dict.fromkeys(wanted, len(ops)))
    done = 0
    for scopes, members in itertools.groupby(ops, lambda op: op.scopes[depth : depth + 1]):
        group = list(members)
        done += len(group)
        if scopes:
            kept = [key for op in group for key in op.writes if last_read.get(key, 0) >= done]
            results = _inside(scopes[0], group, known, kept, depth)
            known.update(zip(kept, results, strict=True))
            continue
        for op in group:
            results = op.fn(*(look_up(known, key) for key in op.reads))
            known.update(zip(op.writes, results, strict=True))
    return [look_up(known, key) for key in wanted]  # type: ignore[misc]


def dependencies(op: Op) -> list[Hashable]:
    return [*op.reads, *(scope.index for scope in op.scopes if isinstance(scope, Branch))]


def _inside(
    scope: Scope,
    ops: Sequence[Op],
    known: MutableMapping[Hashable, ArrayLike],
    wanted: Sequence[Hashable],
    depth: int,
) -> Sequence[Array]:
    def compute() -> list[Array]:
        return _run(ops, collections.ChainMap({}, known), wanted, depth + 1)

    if isinstance(scope, Branch):
        return only_if(look_up(known, scope.index) == scope.number, compute)
    return jax.checkpoint(compute, policy=scope.policy)()
