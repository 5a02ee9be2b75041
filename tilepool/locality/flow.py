"""Follows an axis through one node: forwards as a track, and backwards as a need."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tilepool.geometry.link import Interval, Link, Shift
from tilepool.geometry.shapes import Shape
from tilepool.graph.nodes import Node
from tilepool.locality.rules import SAME, Path, makes_windows, paths_of
from tilepool.locality.windows import Need, Track


class Hop(NamedTuple):
    """A track on the other side of a node, and the operand's positions per result position."""

    track: Track
    ratio: Fraction | int = 1


def reshaped(track: Track, old: Shape, new: Shape) -> Track | None:
    """The track after a reshape. It is coarser if its positions would straddle two axes."""
    stride = track.inner * math.prod(old[track.dim + 1 :])
    extent = stride * track.length
    # A symbolic batch must stay out of comparisons, so only divisibility is tested.
    for dim in reversed(range(len(new))):
        behind = math.prod(new[dim + 1 :])
        if behind * new[dim] % extent == 0 and extent % behind == 0:
            if stride % behind != 0:
                stride = math.lcm(stride, behind) if isinstance(stride * behind, int) else behind
            length, inner = extent // stride, stride // behind
            return Track(dim, length, inner) if isinstance(length * inner, int) else None
    return None


def _is_plain(track: Track, shape: Shape) -> bool:
    """Whether a window of the track is one interval of its dim."""
    return track.extent == shape[track.dim]


def _moves(paths: Sequence[Path]) -> bool:
    for path in paths:  # noqa: SIM110  A planner comes here millions of times.
        if path.link is not SAME:
            return True
    return False


def downstream(node: Node, operand: int, track: Track) -> Iterator[Hop]:
    """Where a track of an operand lies in the results, if anywhere."""
    shape = node.inputs[operand].shape
    if node.name == "reshape":
        if new := reshaped(track, shape, node.outputs[0].shape):
            yield Hop(new, Fraction(track.length, new.length))
        return
    for out_dim, paths in paths_of(node).items():
        for path in paths:
            if (path.operand, path.dim) != (operand, track.dim):
                continue
            if not _moves(paths):
                yield Hop(track._replace(dim=out_dim))
            elif _is_plain(track, shape) and (length := node.outputs[0].shape[out_dim]):
                yield Hop(Track(out_dim, length), path.link.ratio / track.inner)


def upstream(node: Node, track: Track) -> dict[int, Hop]:
    """Where a track of the results lies in those operands that have it."""
    if node.name == "reshape":
        old = reshaped(track, node.outputs[0].shape, node.inputs[0].shape)
        return {0: Hop(old, Fraction(old.length, track.length))} if old else {}
    paths = paths_of(node).get(track.dim, [])
    if not _moves(paths):
        return {path.operand: Hop(track._replace(dim=path.dim)) for path in paths}
    if not _is_plain(track, node.outputs[0].shape):
        return {}
    return {p.operand: Hop(_track_of(node, p), p.link.ratio * track.inner) for p in paths}


def _track_of(node: Node, path: Path) -> Track:
    return Track(path.dim, node.inputs[path.operand].shape[path.dim])


class Demand(NamedTuple):
    """What a node computes to meet a need, and what it asks of its operands. None is everything.

    An operand that no tile needs is left out.
    """

    computed: Need | None
    asked: dict[int, Need | None]


def demand(node: Node, need: Need | None) -> Demand:
    asked: dict[int, Need | None] = dict.fromkeys(range(len(node.inputs)))
    if need is None:
        return Demand(None, asked)
    if node.name == "reshape":
        if not (old := reshaped(need.track, node.outputs[0].shape, node.inputs[0].shape)):
            return Demand(None, asked)
        need = need.regrouped(need.track.extent // old.length)
        return Demand(need, {0: need.on(old)})
    paths = paths_of(node).get(need.track.dim, [])
    if not _moves(paths):
        for path in paths:
            same = path.dim == need.track.dim
            asked[path.operand] = need if same else need.on(need.track._replace(dim=path.dim))
        return Demand(need if paths or makes_windows(node) else None, asked)
    if not _is_plain(need.track, node.outputs[0].shape):
        return Demand(None, asked)
    need = need.regrouped(1)
    links = [path.link for path in paths if isinstance(path.link, Link)]
    if len(links) == len(paths):
        return _on_a_shorter_input(node, need, paths, links, asked)
    if len(paths) == 1 and isinstance(paths[0].link, Shift):
        need = need.filled  # So that the operand's window is exactly the result's.
    for path in paths:
        reads = Need.of(_track_of(node, path), path.link.reads(need.positions), need.idle)
        asked[path.operand] = reads
        if reads.idle.all():
            del asked[path.operand]
    return Demand(need, asked)


def _on_a_shorter_input(
    node: Node,
    need: Need,
    paths: Sequence[Path],
    links: Sequence[Link],
    asked: dict[int, Need | None],
) -> Demand:
    """The operation runs as it is, on operands that are shortened at both ends by whole periods.

    Its own padding is then right at the image's border, and elsewhere spoils nothing needed.
    """
    length, idle = need.track.length, need.idle
    tracks = [_track_of(node, path) for path in paths]
    before, after = need.first, length - need.stop  # The outputs that can be left out.
    for link, track in zip(links, tracks, strict=True):
        reads = link.reads(need.positions)
        first = np.minimum(reads.first, track.length - 1)
        stop = np.maximum(reads.stop, np.maximum(first, 0) + 1)
        before = np.minimum(before, first // link.down * link.up)
        after = np.minimum(after, (track.length - stop) // link.down * link.up)
    period = math.lcm(*(link.up for link in links))
    before, after = (np.maximum(side, 0) // period * period for side in (before, after))
    computed = Need.of(need.track, Interval(before, length - after), idle)
    for path, link, track in zip(paths, links, tracks, strict=True):
        if link.down == link.up and track.length == length:
            asked[path.operand] = computed.on(track)
        else:
            lead, trail = (side // link.up * link.down for side in (before, after))
            asked[path.operand] = Need.of(track, Interval(lead, track.length - trail), idle)
    return Demand(computed, asked)
