"""What one trace of a network, at the image's size, says about tiling it."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tilepool.locality.graph import Graph, Node, Value, enclosing
from tilepool.locality.patterns import reading_order
from tilepool.locality.refusal import WAYS_OUT, refusal
from tilepool.locality.tracks import Track, Tracker


class TiledAxis(NamedTuple):
    axis: int  # As the user knows it.
    length: int
    dims: Sequence[int]  # Where it lies in each input.


class Analysis:
    """`axes` maps grid axes to tiled axes of the jaxpr's inputs.

    Tiling is exact only if `Twin` also finds the same network at the tile's size.
    """

    def __init__(self, jaxpr: Any, axes: Mapping[int, TiledAxis], derivatives: bool) -> None:
        self.graph = Graph(jaxpr, derivatives)
        self.order = reading_order(self.graph)
        self.trackers: dict[int, Tracker] = {}
        for grid_axis, (axis, length, dims) in axes.items():
            inputs = {
                value: Track(dim, value.shape[dim], Fraction(length, value.shape[dim]))
                for value, dim in zip(self.graph.inputs, dims, strict=True)
            }
            self.trackers[grid_axis] = Tracker(axis, length, self.order, inputs)
        reductions = {node for tracker in self.trackers.values() for node in tracker.reductions}
        self.statistics = [node for node in self.order if node in reductions]
        for node in self.statistics:
            require_open(node, node, "reduces over the whole image")
        self.placed = {
            value: self._placed(value)
            for value in (*self.graph.outputs, *(node.outputs[0] for node in self.statistics))
        }

    def tracks(self, value: Value) -> dict[int, Track]:
        return {a: t.tracks[value] for a, t in self.trackers.items() if value in t.tracks}

    def _placed(self, value: Value) -> dict[int, Track]:
        """The tracks of a value that is assembled from tiles, which needs an axis for each."""
        placed = {}
        for grid_axis in self.tracks(value):
            tracker = self.trackers[grid_axis]
            track = tracker.plain(value)
            if track is None:
                assert value.producer is not None
                reason = f"gives a result in which axis {tracker.axis} is merged with another"
                raise refusal(value.producer, reason, "Reshape after tiling, outside fn.")
            placed[grid_axis] = track
        return placed

    def replace_tracks(self, change: Callable[[int, Track], Track]) -> None:
        """Change the tracks of everything that is assembled from tiles."""
        for tracks in self.placed.values():
            tracks.update({a: change(a, track) for a, track in tracks.items()})
        for operand in {node.inputs[0] for node in self.statistics}:
            for a, track in self.tracks(operand).items():
                self.trackers[a].tracks[operand] = change(a, track)

    @functools.cached_property
    def levels(self) -> dict[Value, int]:
        """How many passes must finish before each value can be computed, if any."""
        levels: dict[Value, int] = {}
        statistics = set(self.statistics)
        for node in self.order if statistics else ():
            level = max((levels.get(value, 0) for value in node.inputs), default=0)
            if level := level + (node in statistics):
                levels.update(dict.fromkeys(node.outputs, level))
        return levels

    def _downstream(self, values: Iterable[Value], but: Collection[Node] = ()) -> set[Value]:
        found = set(values)
        for node in self.order:
            if node not in but and not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    @functools.cached_property
    def from_image(self) -> set[Value]:
        """The values that need the image itself, and not only its statistics."""
        return self._downstream(self.graph.inputs, but=set(self.statistics))

    def depends_on_all(self, value: Value, grid_axis: int) -> bool:
        """Whether `value` depends on a statistic over the whole of an axis."""
        reductions = self.trackers[grid_axis].reductions
        return value in self._downstream(node.outputs[0] for node in reductions)

    def reach(self, grid_axis: int, output: Track) -> tuple[int, int, int]:
        """The most input pixels that a position reads, and how far they lie before and after it."""
        tracker = self.trackers[grid_axis]
        positions = np.arange(int(tracker.align / output.step))
        reads = {output: (positions, positions)}
        for track in reversed(tracker.history):
            for source, link in track.sources if track in reads else ():
                first, last = link.first(reads[track][0]), link.last(reads[track][1])
                if source in reads:
                    first, last = (
                        np.minimum(first, reads[source][0]),
                        np.maximum(last, reads[source][1]),
                    )
                reads[source] = first, last
        inputs = [t for value in self.graph.inputs if (t := tracker.tracks[value]) in reads]
        if not inputs:
            return 0, 0, 0
        start = np.min([reads[track][0] * int(track.step) for track in inputs], 0)
        stop = np.max([(reads[track][1] + 1) * int(track.step) for track in inputs], 0)
        up, down = output.step.denominator, output.step.numerator
        before, after = positions * down // up - start, stop + (positions + 1) * -down // up
        return int((stop - start).max()), int(before.max()), int(after.max())

    def halo(self, grid_axis: int, output: Track) -> tuple[int, int]:
        """The halo of an output, counted from the middle of whatever the network shrinks by."""
        _, before, after = self.reach(grid_axis, output)
        shrinkage = self.trackers[grid_axis].length - output.length * output.step
        whole = math.floor(max(0, shrinkage // output.step) * output.step)
        # Padding after a crop spoils positions that no reach explains.
        before = max(0, before, math.floor((output.low - 1) * output.step) + 1)
        spoiled = math.floor((output.high - 1) * output.step + shrinkage) + 1 if output.high else 0
        return before + whole // 2, max(after, whole, spoiled) - whole // 2


def require_open(item: Node | Value, node: Node, reason: str) -> None:
    """Refuse `node` if tiling would have to take apart a branch or a custom derivative."""
    for scope in enclosing(item):
        if scope.sealed:
            kind = "cond" if scope.name == "cond" else "a function with a custom derivative"
            raise refusal(node, f"{reason} inside {kind}", f"Move it out of there.\n{WAYS_OUT}")
