"""How far a value reaches into those that it is made from, along one axis of an endless image."""

import enum
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tilepool.geometry.link import Interval, Link, Shift, ceil_div
from tilepool.graph.nodes import Node, Value
from tilepool.locality import flow
from tilepool.locality.rules import SAME, Path, paths_of
from tilepool.locality.tracks import Placement, TiledAxis
from tilepool.locality.windows import Track

_MOST_PROBES = 256


class Measure(enum.Enum):
    POSITION = enum.auto()  # What one position reads.
    BLOCK = enum.auto()  # What an aligned block of them reads.
    TILE = enum.auto()  # What one position needs if the whole network is run on a tile.


class Reach(NamedTuple):
    """In input pixels: the most that is read, and how far that lies before and after the reader."""

    size: int = 0
    before: int = 0
    after: int = 0


def alignment(axis: TiledAxis) -> int:
    steps = (step for value, (_, step) in axis.placements.items() if value.from_image)
    return math.lcm(*{step.numerator for step in steps})


def reach(axis: TiledAxis, nodes: Sequence[Node], target: Value, measure: Measure) -> Reach:
    """Of `target`, or of what it reduces, into the values that `nodes` read. They have no inner."""
    placement = plain_placement(axis, target)
    if placement is None:
        return Reach()
    step, period = placement.step, max(1, int(alignment(axis) / placement.step))
    middle = placement.track.length // 2 // period * period
    first: np.ndarray = middle + np.arange(
        1 if measure is Measure.BLOCK else min(period, _MOST_PROBES)
    )
    if measure is Measure.TILE:  # One row of what must be right, and one of what must be there.
        first = np.stack([first, first])
    own = Interval(first, first + (period if measure is Measure.BLOCK else 1))
    reads = list(_read_pixels(axis, nodes, {target: {placement.track: own}}, measure))
    if not reads:
        return Reach()
    start = np.min([read.first for read in reads], 0)
    stop = np.max([read.stop for read in reads], 0)
    own = _in_pixels(own, step)
    return Reach(*(int(side.max()) for side in (stop - start, own.first - start, stop - own.stop)))


def halo(
    axis: TiledAxis, nodes: Sequence[Node], targets: Sequence[Value], measure: Measure
) -> tuple[int, int]:
    """The widest of the targets', each counted from the middle of whatever it has shrunk by."""
    low = high = 0
    for target in targets:
        if placement := plain_placement(axis, target):
            (track, step), (_, before, after) = placement, reach(axis, nodes, target, measure)
            shrinkage = math.floor(max(0, (axis.length - track.length * step) // step) * step)
            low = max(low, max(0, before) + shrinkage // 2)
            high = max(high, max(after, shrinkage) - shrinkage // 2)
    return low, high


def plain_placement(axis: TiledAxis, value: Value) -> Placement | None:
    placement = axis.placement_of(value)
    if placement is None or placement.track.dim < 0:
        return placement
    if placement.track.extent != value.shape[placement.track.dim]:
        return placement
    return Placement(placement.track.regrouped(1), placement.step / placement.track.inner)


def _in_pixels(positions: Interval, step: Fraction) -> Interval:
    first, stop = (end * step.numerator for end in positions)
    return Interval(first // step.denominator, ceil_div(stop, step.denominator))


def _read_pixels(
    axis: TiledAxis,
    nodes: Sequence[Node],
    asked: dict[Value, dict[Track, Interval]],
    measure: Measure,
) -> Iterator[Interval]:
    for node in reversed(nodes):
        for output in node.outputs:
            for track, positions in asked.pop(output, {}).items():
                for value, own, reads in _through(node, track, positions, measure):
                    old = asked.setdefault(value, {}).get(own, reads)
                    first = np.minimum(old.first, reads.first)
                    stop = np.maximum(old.stop, reads.stop)
                    asked[value][own] = Interval(first, stop)
    for value, tracks in asked.items():
        for track, positions in tracks.items():
            placement = axis.placements.get(value)
            if value.from_image and placement and placement.track.dim == track.dim:
                yield _in_pixels(positions, placement.step * track.inner / placement.track.inner)


def _through(
    node: Node, track: Track, positions: Interval, measure: Measure
) -> Iterator[tuple[Value, Track, Interval]]:
    paths = {path.operand: path for path in paths_of(node).get(track.dim, ())}
    hops = flow.upstream(node, track)
    if node.name == "concatenate" and track.dim == node.params["dimension"] and hops:
        # On an endless image there is only the longest operand. The others are its padding.
        longest = max(hops, key=lambda i: hops[i].track.length)
        hops = {longest: hops[longest]}
    for i, hop in hops.items():
        if node.name == "reshape":
            factor = track.length // hop.track.length
            reads = Interval(positions.first // factor, ceil_div(positions.stop, factor))
        elif all(path.link is SAME for path in paths.values()):
            reads = positions
        else:
            plain = Interval(positions.first * track.inner, positions.stop * track.inner)
            reads = _read_by(paths[i], plain, track.extent, hop.track.length, measure)
        yield node.inputs[i], hop.track, reads


def _read_by(
    path: Path, positions: Interval, outputs: int, inputs: int, measure: Measure
) -> Interval:
    link, reads = path.link, path.link.reads(positions)
    if measure is not Measure.TILE or not isinstance(link, Link | Shift):
        return reads
    # A tile must also be long enough to have these positions, which matters after a crop.
    down, up = link.ratio.numerator, link.ratio.denominator
    first = ceil_div(np.min(positions.first, 0) * down, up)
    stop = inputs - ceil_div((outputs - np.max(positions.stop, 0)) * down, up) - (down - 1)
    return Interval(np.stack([reads.first[0], first]), np.stack([reads.stop[0], stop]))
