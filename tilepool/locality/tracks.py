"""Finds where one tiled axis lies in every value of a graph, and where it meets an obstacle.

Tracks guide the planner. They cannot make a result wrong, because what a tile computes follows
from the rules alone.
"""

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from tilepool.graph.nodes import Graph, Node, Value, leaves
from tilepool.locality import flow
from tilepool.locality.rules import makes_windows
from tilepool.locality.windows import Track

# A value without the image in it is worth making tile by tile from this many elements.
_LARGE = 2**16


class Placement(NamedTuple):
    track: Track
    step: Fraction  # Input pixels per position.

    def through(self, hop: flow.Hop, forwards: bool) -> "Placement":
        if hop.ratio == 1:
            return Placement(hop.track, self.step)
        return Placement(hop.track, self.step * hop.ratio if forwards else self.step / hop.ratio)


class TiledAxis:
    """An axis of `length` input pixels, which lies along `dims` in the graph's first inputs.

    Attributes:
        placements: Of each value that has the axis.
        reductions: The nodes that reduce over it, with the placement of the axis that they remove.
        obstacles: The nodes that can only run on all of it.
        mixed: The operands that a node needs all of, along it.
    """

    def __init__(self, graph: Graph, dims: Mapping[Value, int], length: int) -> None:
        self.length = length
        self.placements: dict[Value, Placement] = {}
        self.reductions: dict[Node, Placement] = {}
        self.obstacles: set[Node] = set()
        self.mixed: dict[Node, list[Value]] = {}
        # After attention's first product, an axis lies along the queries and along the keys.
        self._candidates = {
            value: [Placement(Track(dim, value.shape[dim]), Fraction(length, value.shape[dim]))]
            for value, dim in dims.items()
        }
        self._by_shape = {value.shape: found[0] for value, found in self._candidates.items()}
        nodes = list(leaves(graph.nodes))
        for node in nodes:
            self._follow(node)
        for node in reversed(nodes):
            self._settle(node)
        for value, found in self._candidates.items():
            self.placements.setdefault(value, found[0])
        for node in graph.nodes:
            if node.inner is not None:
                self._block_custom_derivative(node)

    @property
    def waiting_bytes(self) -> int:
        """Of the values that must be complete before the nodes after them can start."""
        results = (value for node in self.reductions for value in node.outputs)
        return sum(value.nbytes for value in {*results}.union(*self.mixed.values()))

    def placement_of(self, value: Value) -> Placement | None:
        """Where a value has the axis. A statistic has the one that it reduces."""
        if value.producer is not None and value.producer in self.reductions:
            return self.reductions[value.producer]
        return self.placements.get(value)

    def _follow(self, node: Node) -> None:
        """Forwards: every place that the axis can have in the node's results."""
        tracked = False
        found: dict[tuple[int, int], Placement] = {}
        for i, value in enumerate(node.inputs):
            for placement in self._candidates.get(value, ()):
                tracked = True
                for hop in flow.downstream(node, i, placement.track):
                    key = hop.track.dim, hop.track.extent
                    found.setdefault(key, placement.through(hop, forwards=True))
        kept = [placement for placement in found.values() if placement.track.dim >= 0]
        if kept:
            self._candidates.update(dict.fromkeys(node.outputs, kept))
            self._by_shape.setdefault(node.outputs[0].shape, kept[0])
        elif found:
            self.reductions[node] = next(iter(found.values()))
        elif tracked:
            self.obstacles.add(node)
            self._guess(node)
        elif makes_windows(node) and node.outputs[0].size >= _LARGE:
            self._guess(node)

    def _guess(self, node: Node) -> None:
        """A result has the axis where an earlier value of its shape, or an operand, has it."""
        operands = [(v.shape, self._candidates[v][0]) for v in node.inputs if v in self._candidates]
        for value in node.outputs:
            guess = self._by_shape.get(value.shape)
            for shape, (track, step) in operands:
                is_alike = len(shape) == len(value.shape) and track.extent == shape[track.dim]
                if is_alike and not guess:
                    length = value.shape[track.dim]
                    if isinstance(length, int) and length > 1:
                        guess = Placement(Track(track.dim, length), step * track.length / length)
            if guess:
                self._candidates[value] = [guess]

    def _settle(self, node: Node) -> None:
        """Backwards: keep the place that the results are used along, and give it to operands."""
        placement = self._place_results(node)
        is_blocked = node in self.obstacles
        hops = flow.upstream(node, placement.track) if placement and not is_blocked else {}
        for i, value in enumerate(node.inputs):
            candidates, hop = self._candidates.get(value, []), hops.get(i)
            if placement and hop and not candidates:
                if self._can_be_windowed(value, hop.track):
                    self.placements.setdefault(value, placement.through(hop, forwards=False))
                continue
            place = hop and (hop.track.dim, hop.track.extent)
            same = [c for c in candidates if (c.track.dim, c.track.extent) == place]
            if same:
                self.placements.setdefault(value, same[0])
            elif candidates:
                self.mixed.setdefault(node, []).append(value)

    def _place_results(self, node: Node) -> Placement | None:
        if node in self.reductions:
            return self.reductions[node]
        placed = [self.placements[value] for value in node.outputs if value in self.placements]
        placed += [found[0] for value in node.outputs if (found := self._candidates.get(value))]
        if placed and node not in self.obstacles:
            self.placements.update(dict.fromkeys(node.outputs, placed[0]))
        return placed[0] if placed else None

    def _can_be_windowed(self, value: Value, track: Track) -> bool:
        """Whether a value that meets the image along `track` is best made tile by tile as well."""
        node = value.producer
        if node is None or track.length == 1 or node in self.reductions or node in self.obstacles:
            return False
        return node.inner is not None or makes_windows(node) or bool(flow.upstream(node, track))

    def _block_custom_derivative(self, node: Node) -> None:
        """A function and its rule cannot be cut apart, so what holds up one part holds up all."""
        held_up = (self.reductions, self.obstacles, self.mixed)
        if any(leaf in nodes for leaf in leaves([node]) for nodes in held_up):
            self.obstacles.add(node)
            self.mixed[node] = [value for value in node.inputs if value in self._candidates]
