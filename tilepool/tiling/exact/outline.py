"""Puts the nodes in an order in which they can be cut into stages, and finds the places to cut."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilepool.graph.nodes import Graph, Node, Value, ancestors, leaves
from tilepool.locality.tracks import TiledAxis
from tilepool.tiling.footprint import work_of

_OPTIONAL_CUTS = 16
_WORK_PER_BYTE = 10  # So that nodes which only move data also get their share of the cuts.
_PINNED_SHARE = 1 / 1024


class Cut(NamedTuple):
    """A place between two nodes. It is `required` if later nodes need whole what came before."""

    position: int
    required: bool


class Outline:
    """The nodes that touch the tiled `axes`. The others are shared by all tiles, and run whole.

    Attributes:
        order: Those nodes. Each comes as late as it can, so that little is waiting at a cut.
        pinned: The small results of statistics and obstacles, which are kept to the end.
        images: The values that need the image itself, and not only what is pinned.
    """

    def __init__(self, graph: Graph, axes: Sequence[TiledAxis]) -> None:
        self.graph, self.axes = graph, axes
        self.obstacles = {
            n for n in graph.nodes if n.effectful or any(n in a.obstacles for a in axes)
        }
        self.statistics = {node for axis in axes for node in axis.reductions}
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        tiled = {
            node
            for node in graph.nodes
            if self.is_final(node) or any(map(self.is_placed, node.outputs))
        }
        levels = self._ordered_levels(tiled)
        self.order = [node for level in levels for node in level]
        self.position = {node: position for position, node in enumerate(self.order)}
        self.last_use = {
            value: position for position, node in enumerate(self.order) for value in node.reads
        }
        self.pinned = self._pinned()
        self.images = {value for value in graph.inputs if value.from_image}
        for node in self.order:
            if not self.images.isdisjoint(node.inputs) or self.is_final(node):
                self.images.update(value for value in node.outputs if value not in self.pinned)
        self.work = np.array([work_of(node) for node in self.order], float)
        self.cuts = self._cuts(list(itertools.accumulate(map(len, levels))))

    def is_placed(self, value: Value) -> bool:
        return any(value in axis.placements for axis in self.axes)

    def is_final(self, node: Node | None) -> bool:
        """Whether its results are stored for as long as they are needed, and never made again."""
        return node in self.obstacles or node in self.statistics

    def mixed(self, node: Node) -> list[Value]:
        """The operands that must be complete before the node starts."""
        return [value for axis in self.axes for value in axis.mixed.get(node, ())]

    def _levels(self) -> dict[Node, int]:
        """Nodes of one level can share a pass. Obstacles have the odd levels to themselves."""
        levels: dict[Node, int] = {}
        last_effect = 0
        for node in self.graph.nodes:
            mixed, level = self.mixed(node), 0
            for value in node.reads:
                if producer := value.producer:
                    is_copy = node.name == "output" and producer in self.obstacles
                    waits = value in mixed or (self.is_final(producer) and not is_copy)
                    level = max(level, levels[producer] + waits)
            if node in self.obstacles:
                level = max(level | 1, last_effect if node.effectful else 0)
                last_effect = level if node.effectful else last_effect
            elif node.name != "output" or node.inputs[0].producer not in self.obstacles:
                level += level % 2
            levels[node] = level
        return levels

    def _ordered_levels(self, tiled: Collection[Node]) -> list[list[Node]]:
        levels = self._levels()
        due: dict[int, list[Node]] = {}
        for node, level in levels.items():
            if self.is_final(node) or node.name == "output":
                due.setdefault(level, []).append(node)
            waited_for = node.reads if node in self.obstacles else self.mixed(node)
            for producer in (value.producer for value in waited_for if value.producer):
                due.setdefault(max(levels[producer], (level - 1) // 2 * 2), []).append(producer)
        done: set[Value] = set()
        ordered = []
        for level in sorted(due):
            wanted = (value for node in due[level] for value in node.outputs)
            nodes = {*ancestors(wanted, done), *(node for node in due[level] if not node.outputs)}
            done.update(value for node in nodes for value in node.outputs)
            ordered.append(sorted((n for n in nodes if n in tiled), key=self._numbers.__getitem__))
        return [level for level in ordered if level]

    def _pinned(self) -> set[Value]:
        largest = max((value.nbytes for node in self.order for value in node.outputs), default=0)
        results = (value for node in self.order if self.is_final(node) for value in node.outputs)
        return {v for v in results if v.nbytes <= largest * _PINNED_SHARE or not self.is_placed(v)}

    def waiting(self, position: int) -> list[Value]:
        """The images that are made before a cut and used after it."""
        made = (value for node in self.order[:position] for value in node.outputs)
        return [v for v in made if v in self.images and self.last_use.get(v, -1) >= position]

    def _cuts(self, required: Sequence[int]) -> list[Cut]:
        """The ends of the levels, and within each share of the work the place where least waits."""
        waiting = np.zeros(len(self.order) + 2)
        for position, node in enumerate(self.order):
            for value in self.images.intersection(node.outputs):
                waiting[position + 1] += value.nbytes
                waiting[self.last_use.get(value, position) + 1] -= value.nbytes
        waiting = waiting.cumsum()
        moved = [sum(value.nbytes for value in node.outputs) for node in self.order]
        effort = np.cumsum([0, *(self.work + _WORK_PER_BYTE * np.array(moved))])
        shares = effort * _OPTIONAL_CUTS / max(effort[-1], 1)
        cuts = []
        for start, end in itertools.pairwise([0, *required]):
            splits = shares[end] - shares[start] >= 2 and self.order[start] not in self.obstacles
            inside = range(start + 1, end) if splits else ()
            for _, places in itertools.groupby(inside, lambda place: int(shares[place])):
                cuts.append(Cut(min(places, key=lambda place: (waiting[place], -place)), False))
            cuts.append(Cut(end, True))
        return cuts

    def makers(
        self, values: Iterable[Value], known: Collection[Value], start: int
    ) -> list[Node] | None:
        """The nodes that make `values` from the `known` ones, in a stage that begins at `start`.

        None if that would repeat a statistic or an obstacle.
        """
        nodes: set[Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            node = value.producer
            if node in nodes or node not in self.position or value in known:
                continue
            assert node is not None
            if self.is_final(node) and self.position[node] < start:
                if value not in self.pinned:
                    return None
            else:
                nodes.add(node)
                pending += node.reads
        return sorted(nodes, key=self.position.__getitem__)

    def shared(self) -> Iterator[Node]:
        """The nodes that run whole, outside any stage."""
        outputs = (v for n in self.graph.nodes if n not in self.position for v in n.outputs)
        yield from leaves(ancestors(outputs, self.pinned))
