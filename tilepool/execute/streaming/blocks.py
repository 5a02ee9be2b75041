"""Regular blocks of a store, each held in memory only while tiles still need it."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilepool.geometry.link import ceil_div
from tilepool.loop.frames import Frame, region

Region: TypeAlias = tuple[slice, ...]
# Per grid axis: the tiles that a panel is responsible for, or those that it runs.
Panel: TypeAlias = Sequence[range]
_LARGEST_CHUNK = 2**28  # Elements. Larger chunks are handled in pieces.


class Placed(NamedTuple):
    """The frame of one part of a pass, and where the part begins in the grid of all tiles."""

    frame: Frame
    corner: Sequence[int]


class Blocks:
    """Blocks are whole chunks, about a tile in size."""

    def __init__(
        self, shape: Sequence[int], parts: Sequence[Placed], chunks: dict[int, int]
    ) -> None:
        self.shape, self.frames = shape, [part.frame for part in parts]
        chunks = chunks if math.prod(chunks.values()) <= _LARGEST_CHUNK else {}
        self.lengths = {}
        self._under: dict[int, list[range]] = {}  # The blocks under each tile along a grid axis.
        for a, span in enumerate(self.frames[0]):
            if span:
                unit = chunks.get(span.axis, 1)
                self.lengths[a] = unit * max(1, span.size // unit)
                under = {
                    corner[a] + i: self._between(a, start, start + own.size)
                    for frame, corner in parts
                    if (own := frame[a])
                    for i, start in enumerate(own.starts)
                }
                self._under[a] = [under[i] for i in range(len(under))]
        self.held: dict[tuple[int, ...], Any] = {}
        self._users: list[Counter[int]] = []
        self._left: dict[tuple[int, ...], int] = {}

    def _between(self, a: int, start: int, stop: int) -> range:
        return range(start // self.lengths[a], ceil_div(stop, self.lengths[a]))

    def started_by(self, a: int, tiles: range) -> range | None:
        """The blocks along a grid axis whose first tile is one of `tiles`."""
        if not (under := self._under.get(a)):
            return None
        return range(under[tiles.start - 1].stop if tiles.start else 0, under[tiles.stop - 1].stop)

    def last_tile(self, a: int, blocks: range | None) -> int:
        """One past the last tile along a grid axis that reaches into `blocks`."""
        if not blocks:
            return 0
        return bisect.bisect_left(self._under[a], blocks.stop, key=lambda under: under.start)

    def expect(self, panel: Panel) -> None:
        """Count the tiles that will visit each block."""
        self._users = [
            Counter(b for i in tiles for b in (self._under[a][i] if a in self._under else [0]))
            for a, tiles in enumerate(panel)
        ]

    def visit(self, part: int, index: Sequence[int]) -> Iterator[tuple[Any, Region, Region, bool]]:
        """Per block under a tile: its key, their overlap in the block and in the tile, and
        whether this tile is its last."""
        frame = self.frames[part]
        rows = [
            self._between(a, s.starts[i], s.starts[i] + s.size) if s else range(1)
            for a, (s, i) in enumerate(zip(frame, index, strict=True))
        ]
        tile = region(frame, index, len(self.shape))
        for key in itertools.product(*rows):
            if key not in self._left:
                self._left[key] = math.prod(map(Counter.__getitem__, self._users, key))
            self._left[key] -= 1
            if last := not self._left[key]:
                del self._left[key]
            block = self.region(key)
            yield key, _within(block, tile), _within(tile, block), last

    def region(self, key: Sequence[int]) -> Region:
        slices = [slice(None)] * len(self.shape)
        for a, span in enumerate(self.frames[0]):
            if span:
                start = key[a] * self.lengths[a]
                slices[span.axis] = slice(
                    start, min(start + self.lengths[a], self.shape[span.axis])
                )
        return tuple(slices)

    def band(self, itemsize: int) -> int:
        """The bytes in one row of blocks."""
        span = self.frames[0][0]
        rows = self.shape[span.axis] // min(self.lengths[0], self.shape[span.axis]) if span else 1
        return itemsize * math.prod(self.shape) // rows


def _within(outer: Region, other: Region) -> Region:
    """The overlap of two regions, counted from the corner of `outer`."""
    return tuple(
        a
        if a.start is None
        else slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)
        for a, b in zip(outer, other, strict=True)
    )


def region_shape(where: Region, shape: Sequence[int]) -> list[int]:
    return [len(range(n)[s]) for s, n in zip(where, shape, strict=True)]
