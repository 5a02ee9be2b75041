"""How a primitive is taught to tilepool: what it reads, and how to compute a window of it.

A rule says where each axis of each operand goes. An operand that has no path to a tiled axis of the
result is passed whole, so a partial rule costs memory and nothing else.
"""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from jax import Array

from tilepool.geometry.link import Link, Reach
from tilepool.graph.nodes import Node
from tilepool.locality.patches import Place

SAME = Link()


class Path(NamedTuple):
    """Axis `dim` of an operand becomes axis `out_dim` of the results."""

    operand: int
    dim: int
    out_dim: int  # Negative for an axis that is reduced: see `reduced`.
    link: Reach = SAME


def reduced(number: int) -> int:
    """The `out_dim` of the first, second or any further axis that an operation reduces."""
    return -1 - number


@dataclasses.dataclass(frozen=True)
class Site:
    """A node in one tile: the windows that it has of its operands, and those that it must give."""

    node: Node
    arrays: Sequence[Array]  # None for an operand that no tile needs.
    operands: Sequence[Place]
    result: Place

    @property
    def reduced_axes(self) -> list[int]:
        """The grid axes along which each tile reduces only its own part."""
        return [a for a, need in enumerate(self.result.needs) if need and need.track.dim < 0]


type Rule = Callable[[Node], Iterable[Path]]
type Emitter = Callable[[Site], Sequence[Array]]
RULES: dict[str, Rule] = {}
EMITTERS: dict[str, Emitter] = {}
# Primitives that can make any window of their result, also along axes that no operand has.
MAKERS: dict[str, Callable[[Node], bool]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register the paths of some primitives. By default they are simply run on windows."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def emitter(*names: str) -> Callable[[Emitter], Emitter]:
    """Register how to compute a window, for primitives whose parameters depend on it."""

    def register(function: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(names, function))
        return function

    return register


def paths_of(node: Node) -> dict[int, list[Path]]:
    """The node's paths by `out_dim`. A link `is SAME` only if no position moves."""
    if "paths" not in node.memo:
        paths: dict[int, list[Path]] = {}
        has_rule = node.name in RULES and not node.effectful
        for path in RULES[node.name](node) if has_rule else ():
            if path.link == SAME and path.out_dim >= 0:
                old = node.inputs[path.operand].shape[path.dim]
                new = node.outputs[0].shape[path.out_dim]
                path = path._replace(link=SAME if old == new else Link())
            paths.setdefault(path.out_dim, []).append(path)
        node.memo["paths"] = paths
    return node.memo["paths"]


def makes_windows(node: Node) -> bool:
    return node.name in MAKERS and MAKERS[node.name](node)


def emit(site: Site) -> Sequence[Array]:
    if site.node.name in EMITTERS and any(site.result.needs):
        return EMITTERS[site.node.name](site)
    return site.node.run(*site.arrays)


def kept(
    node: Node, operands: Iterable[int] | None = None, but: Container[int] = ()
) -> Iterator[Path]:
    """Paths for the axes that keep their place and their length."""
    for i in range(len(node.inputs)) if operands is None else operands:
        lengths = zip(node.inputs[i].shape, node.outputs[0].shape, strict=False)
        for dim, (old, new) in enumerate(lengths):
            if old == new and dim not in but:
                yield Path(i, dim, dim)


def others(rank: int, dims: Container[int]) -> list[int]:
    return [dim for dim in range(rank) if dim not in dims]
