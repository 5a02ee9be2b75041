"""Follows one tiled axis through a graph, and finds which positions of a tile can be trusted."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from tilepool.geometry.link import Link
from tilepool.locality.graph import Node, Value
from tilepool.locality.refusal import WAYS_OUT, NotLocalError, refusal
from tilepool.locality.rules import RULES, SAME, STATISTICS, Path


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Track:
    """Where a tiled axis lies in one value of the untiled network.

    In a tile, the first `low` and the last `high` positions differ from the untiled ones, except
    at the image's own border.
    """

    dim: int
    length: int
    step: Fraction  # Input pixels per position.
    low: int = 0
    high: int = 0
    inner: int = 1  # After a reshape, index i of `dim` is at position i // inner % length.
    sources: tuple[tuple["Track", Link], ...] = ()

    def length_in(self, tile: int, image: int) -> int:
        """The number of positions, if the input has length `tile` in place of `image`."""
        return int(self.length - (image - tile) / self.step)

    def overlap(self, image: int) -> Fraction:
        """How many input pixels of any tile give no trusted position."""
        return image - (self.length - self.low - self.high) * self.step


class Tracker:
    """The tracks of one axis, whose input has `length` pixels, in every value that it reaches."""

    def __init__(
        self, axis: int, length: int, order: Sequence[Node], inputs: Mapping[Value, Track]
    ) -> None:
        self.axis, self.length = axis, length
        self.least_tile = 1
        self._producers = {value: node for node in order for value in node.outputs}
        self._seeds, seen = dict(inputs), 0
        # A uniform value is found where it meets the image, which may be after its other uses.
        while seen < len(self._seeds):
            seen = len(self._seeds)
            self.tracks = dict(self._seeds)
            self.history = list(self._seeds.values())
            self.reductions: list[Node] = []
            for node in order:
                if any(value in self.tracks for value in node.inputs):
                    self._follow(node)

    @property
    def align(self) -> int:
        return math.lcm(*{track.step.numerator for track in self.history})

    def _mixes(self, node: Node) -> NotLocalError:
        if reason := node.params.get("reason"):
            return refusal(node, f"{reason}, along axis {self.axis}")
        if node.name == "nonlinear":
            return refusal(node, "is not linear, so the gradients of tiles do not add up")
        if node.name in RULES or node.name in ("reshape", "scan"):
            return refusal(
                node, f"mixes every position along axis {self.axis}, so no halo makes tiling exact"
            )
        trust = "If it is local, give its reach as stitch=Exact(halo=..., align=...).\n"
        reason = f"acts on axis {self.axis}, and tilepool has no rule for what it reads"
        return refusal(node, reason, trust + WAYS_OUT)

    def _positional(self, node: Node) -> NotLocalError:
        if "random" in node.name or "threefry" in node.name or "rng" in node.name:
            reason = f"varies along axis {self.axis}, so tiles cannot repeat the untiled draw"
            return refusal(node, reason, "Draw the noise outside and pass it in x.\n" + WAYS_OUT)
        reason = f"involves values that depend on the position along axis {self.axis}"
        return refusal(node, reason, "Compute them outside and pass them in x.\n" + WAYS_OUT)

    def _joined(
        self, dim: int, length: int, inner: int, sources: Sequence[tuple[Track, Link]]
    ) -> Track:
        ranges = [link.within(old.low, old.length - old.high) for old, link in sources]
        low = max(0, *(start for start, _ in ranges))
        high = max(0, *(length - stop for _, stop in ranges))
        self.history.append(
            Track(dim, length, _step(*sources[0]), low, high, inner, tuple(sources))
        )
        return self.history[-1]

    def _regrouped(self, track: Track, inner: int) -> Track:
        """The same elements, with `inner` of them to a position."""
        if inner == track.inner:
            return track
        length = track.length * track.inner // inner
        return self._joined(track.dim, length, inner, [(track, Link.blocks(inner, track.inner))])

    def plain(self, value: Value) -> Track | None:
        """The value's track with one element per position, unless its axis holds other things."""
        track = self.tracks[value]
        alone = track.length * track.inner == value.shape[track.dim]
        return self._regrouped(track, 1) if alone else None

    def _follow(self, node: Node) -> None:
        if node.name == "reshape":
            self.tracks[node.outputs[0]] = self._reshaped(node, self.tracks[node.inputs[0]])
            return
        if node.name in STATISTICS and self.tracks[node.inputs[0]].dim in node.params["axes"]:
            self.reductions.append(node)
            return
        paths = list(RULES[node.name](node)) if node.name in RULES else []
        by_operand = {(path.operand, path.dim): path for path in paths}
        tracked = [(i, self.tracks[v]) for i, v in enumerate(node.inputs) if v in self.tracks]
        taken = [by_operand.get((i, track.dim)) for i, track in tracked]
        if not taken[0] or any(not path or path.out_dim != taken[0].out_dim for path in taken):
            raise self._mixes(node)
        out_dim, (_, first) = taken[0].out_dim, tracked[0]
        moves = taken[0].link != SAME or node.outputs[0].shape[out_dim] != _size(node, taken[0])
        # An operand of length 1 is broadcast, even where the image is down to one position too.
        paths = [p for p in paths if p.out_dim == out_dim and (p in taken or _size(node, p) != 1)]
        for path in paths:
            if node.inputs[path.operand] not in self.tracks:
                self._adopt(node.inputs[path.operand], _at(first, path.dim), node)
        operands = [node.inputs[path.operand] for path in paths]
        inner = 1 if moves else math.gcd(*(self.tracks[value].inner for value in operands))
        sources: list[tuple[Track, Link]] = []
        for path, value in zip(paths, operands, strict=True):
            track = self.plain(value) if moves else self._regrouped(self.tracks[value], inner)
            if not track or (sources and _step(track, path.link) != _step(*sources[0])):
                raise self._mixes(node)
            sources.append((track, path.link))
            if any(path.mirrored):
                least = max(path.mirrored[0] + track.high, path.mirrored[1] + track.low)
                tile = self.length - (track.length - least) * track.step
                self.least_tile = max(self.least_tile, math.ceil(tile))
        length = node.outputs[0].shape[out_dim] if moves else sources[0][0].length
        self.tracks.update(
            dict.fromkeys(node.outputs, self._joined(out_dim, length, inner, sources))
        )

    def _reshaped(self, node: Node, track: Track, backwards: bool = False) -> Track:
        """Find the axis of the new shape that holds the slowest-changing part of the position."""
        old, new = node.inputs[0].shape, node.outputs[0].shape
        old, new = (new, old) if backwards else (old, new)
        stride = track.inner * math.prod(old[track.dim + 1 :])
        extent = stride * track.length
        # A symbolic batch must stay out of comparisons, so only divisibility is tested.
        for dim in reversed(range(len(new)) if node.params["dimensions"] is None else ()):
            behind = math.prod(new[dim + 1 :])
            if behind * new[dim] % extent == 0 and extent % behind == 0:
                if stride % behind == 0:
                    return self._joined(dim, track.length, int(stride // behind), [(track, SAME)])
                link = Link.blocks(*Fraction(behind, stride).as_integer_ratio())
                return self._joined(dim, int(extent // behind), 1, [(track, link)])
        raise self._mixes(node)

    def _adopt(self, value: Value, like: Track, consumer: Node) -> None:
        """Give a track to a value that meets the image, if it is the same at every position."""
        node = self._producers.get(value)
        if node is None:
            raise self._positional(consumer)
        if node.name == "reshape":
            starts = [(node.inputs[0], self._reshaped(node, like, backwards=True))]
        else:
            paths = RULES[node.name](node) if node.name in RULES else []
            starts = [
                (node.inputs[path.operand], _before(like, path, node))
                for path in paths
                if path.out_dim == like.dim
            ]
        if starts:
            for operand, track in starts:
                if operand not in self.tracks:
                    self._adopt(operand, track, node)
            self._follow(node)
        elif node.name == "broadcast_in_dim" or (
            node.name == "tile" and node.inputs[0].shape[like.dim] == 1
        ):
            self.tracks[value] = self._seeds[value] = _at(like, like.dim)
            self.history.append(self.tracks[value])
        else:
            raise self._positional(node)


def _step(track: Track, link: Link) -> Fraction:
    return track.step if link.down == link.up else track.step * link.down / link.up


def _size(node: Node, path: Path) -> int:
    return node.inputs[path.operand].shape[path.dim]


def _at(track: Track, dim: int) -> Track:
    """A track with the same positions, all of which can be trusted."""
    return Track(dim, track.length, track.step, inner=track.inner)


def _before(track: Track, path: Path, node: Node) -> Track:
    if path.link == SAME and _size(node, path) == node.outputs[0].shape[path.out_dim]:
        return _at(track, path.dim)
    step = track.step / track.inner * path.link.up / path.link.down
    return Track(path.dim, _size(node, path), step)
