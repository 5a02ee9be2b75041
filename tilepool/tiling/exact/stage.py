"""A stage: the nodes between two cuts, with all that they recompute, and what its tiles own."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tilepool.geometry.link import Interval, ceil_div
from tilepool.graph.nodes import Node, Value, ancestors, leaves
from tilepool.locality.keeping import keep_windows
from tilepool.locality.needs import AxisNeeds
from tilepool.locality.rules import paths_of
from tilepool.locality.tracks import Placement
from tilepool.locality.windows import Need
from tilepool.tiling.exact.outline import Outline

_FINEST_STRIDE = 16  # A resize by a ratio with a larger denominator has no grid worth keeping to.


@dataclasses.dataclass(frozen=True, order=True)
class Division:
    """An axis in `count` tiles. The first and the last own `margins` more, having one halo."""

    count: int
    margins: tuple[int, int] = (0, 0)


class Layout(NamedTuple):
    """Along one axis: what tiles own of each target, and all that they need for it."""

    owned: dict[Value, Need | None]
    needs: AxisNeeds


class Stage:
    """`nodes` make the `targets`, which tiles write into buffers, from what they read.

    Attributes:
        runs_once: Whether a node must not be repeated, so that the stage cannot be tiled.
        placements: For each axis, where the targets have it. A statistic has the one it reduces.
    """

    def __init__(
        self, outline: Outline, nodes: Sequence[Node], targets: Sequence[Value], into_stores: bool
    ) -> None:
        self.outline, self.nodes, self.targets = outline, nodes, targets
        self.leaves = list(leaves(nodes))
        self.makers = {value: node for node in self.leaves for value in node.outputs}
        read = (value for node in self.leaves for value in node.reads)
        self.reads = list(dict.fromkeys(value for value in read if value not in self.makers))
        self.runs_once = any(node in outline.obstacles and not paths_of(node) for node in nodes)
        self.placements: list[dict[Value, Placement]] = []
        for axis in outline.axes:
            blocked = self.runs_once or not axis.obstacles.isdisjoint(nodes)
            found = {} if blocked else {value: axis.placement_of(value) for value in targets}
            free = {v: p for v, p in found.items() if p and self._is_free(v, p, into_stores)}
            self.placements.append(free)

    def _is_free(self, value: Value, placement: Placement, into_stores: bool) -> bool:
        """Whether tiles can own parts of a target along this track, beside the earlier axes'."""
        track, is_output = placement.track, value.producer and value.producer.name == "output"
        if into_stores and is_output and track.extent != value.shape[track.dim]:
            return False
        return not any(
            track.overlaps(other[value].track) for other in self.placements if value in other
        )

    def most_tiles(self, a: int) -> int:
        """Even one position is worth two tiles, as only a cut axis is cropped to what is needed."""
        lengths = (max(2, placement.track.length) for placement in self.placements[a].values())
        return max(lengths, default=1) if self.outline.axes[a].length > 1 else 1

    def extent(self, a: int) -> int:
        """The input pixels over which the targets stretch."""
        spans = (track.length * step for track, step in self.placements[a].values())
        return math.ceil(max(spans, default=self.outline.axes[a].length))

    def alignment(self, a: int) -> int:
        """Tiles that start on multiples of this have no part of a coarse position to repeat."""
        placements, align = self.outline.axes[a].placements, 1
        steps = {placements[value].step for value in self.makers if value in placements}
        for step in sorted(step.numerator for step in steps if step.denominator <= _FINEST_STRIDE):
            if 4 * math.lcm(align, step) <= self.extent(a):
                align = math.lcm(align, step)
        return align

    def lay(
        self, a: int, counts: np.ndarray, tiles: np.ndarray, margins: tuple[int, int] = (0, 0)
    ) -> Layout:
        """For grids of `counts` tiles along an axis, the needs of the `tiles` in each one's row."""
        pixels = self._owned_pixels(a, counts, tiles, margins)
        needs = {p: _owned(p, pixels) for p in set(self.placements[a].values())}
        placed = {value: needs[placement] for value, placement in self.placements[a].items()}
        owned = {value: placed.get(value) for value in self.targets}
        sources = ((self.makers[value], need) for value, need in owned.items())
        return Layout(owned, AxisNeeds(self.leaves, self.makers, sources))

    def own_part(self, a: int, count: int, image: Value) -> Need | None:
        """The part of an image that lies under what each of `count` tiles owns."""
        placement = self.outline.axes[a].placements.get(image)
        if count == 1 or placement is None:
            return None
        pixels = self._owned_pixels(a, np.array([count]), np.arange(count)[None], (0, 0))
        return _owned(placement, pixels)

    def pixels_under(self, a: int, division: Division) -> Interval:
        """Of the image, for what each tile owns: in the same place, unless the net has moved it."""
        count, length = division.count, self.outline.axes[a].length
        owned = self._owned_pixels(a, np.array([count]), np.arange(count)[None], division.margins)
        trimmed = length - self.extent(a)  # A crop or a padding may have moved it that far.
        first = (owned.first[0] + min(trimmed, 0)).clip(0, length)
        stop = (owned.stop[0] + max(trimmed, 0)).clip(0, length)
        if not (reads := self._image_behind(a, division)):
            return Interval(first, stop)
        firsts, stops = np.array(reads).swapaxes(0, 1)
        stays = ((firsts <= first) & (stop <= stops)).any(0) | (stops == 0).all(0)
        return Interval(np.where(stays, first, firsts.min(0)), np.where(stays, stop, stops.max(0)))

    def _image_behind(self, a: int, division: Division) -> list[Interval]:
        """The pixels that the tiles' outputs depend on through all stages, statistics apart."""
        if not (layout := self.lay_all(a, division)):
            return []
        graph, order = self.outline.graph, self.outline.order
        outputs = [value for value in self.targets if value in graph.outputs]
        final = {value for node in order if self.outline.is_final(node) for value in node.outputs}
        nodes = list(leaves(ancestors(outputs, final)))
        makers = {value: node for node in nodes for value in node.outputs}
        needs = AxisNeeds(nodes, makers, ((makers[v], layout.owned[v]) for v in outputs))
        return [
            Interval(*(np.ceil(end[0] * float(step)).astype(np.int64) for end in need.positions))
            for need, step in self.windows_read(a, needs, [v for v in graph.inputs if v.from_image])
        ]

    def _owned_pixels(
        self, a: int, counts: np.ndarray, tiles: np.ndarray, margins: tuple[int, int]
    ) -> Interval:
        counts, extent, align = counts[:, None], self.extent(a), self.alignment(a)
        low, inner = margins[0], extent - sum(margins)
        unit = np.where(counts * align <= inner, align, 1)
        origin, units = low // unit * unit, ceil_div(inner, unit)
        first, stop = (origin + number * units // counts * unit for number in (tiles, tiles + 1))
        return Interval(np.where(tiles == 0, 0, first), np.where(tiles == counts - 1, extent, stop))

    def lay_all(self, a: int, division: Division) -> Layout | None:
        """The layout of every tile along an axis, or None if it is not cut."""
        if division.count == 1:
            return None
        counts, tiles = np.array([division.count]), np.arange(division.count)[None]
        layout = self.lay(a, counts, tiles, division.margins)
        # The parts of a statistic go into their canvas as they are, with no crop.
        cropped = [node for node in self.leaves if node not in self.outline.statistics]
        keep_windows(layout.needs, cropped, self.makers)
        return layout

    def windows_read(
        self, a: int, needs: AxisNeeds, values: Collection[Value]
    ) -> list[tuple[Need, Fraction]]:
        """The windows in which tiles read `values`, with the input pixels of each position."""
        placements, found = self.outline.axes[a].placements, []
        for value in values:
            for need in dict.fromkeys(needs.held.get(value, {}).values()):
                if need and value in placements and need.track.dim == placements[value].track.dim:
                    track, step = placements[value]
                    found.append((need, step * need.track.inner / track.inner))
        return found


def _owned(placement: Placement, pixels: Interval) -> Need:
    first, stop = (np.ceil(edge / float(placement.step) - 1e-6).astype(np.int64) for edge in pixels)
    return Need.of(placement.track, Interval(first, stop))
