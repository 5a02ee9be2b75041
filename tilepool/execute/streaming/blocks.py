"""Regular blocks of a store, each held in memory only while tiles still need it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilepool.geometry.link import ceil_div
from tilepool.loop.frames import Frame, Span, region

Region: TypeAlias = tuple[slice, ...]
# Per grid axis: the tiles that a panel is responsible for, or those that it runs.
Panel: TypeAlias = Sequence[range]
_LARGEST_CHUNK = 2**28  # Elements. Larger chunks are handled in pieces.


class Blocks:
    """Blocks are whole chunks, about a tile in size. `frames` has one entry for each part."""

    def __init__(
        self, shape: Sequence[int], frames: Sequence[Frame], chunks: dict[int, int]
    ) -> None:
        self.shape, self.frames = shape, frames
        chunks = chunks if math.prod(chunks.values()) <= _LARGEST_CHUNK else {}
        self.lengths = {}
        for a, span in enumerate(frames[0]):
            if span:
                unit = chunks.get(span.axis, 1)
                self.lengths[a] = unit * max(1, span.size // unit)
        self.held: dict[tuple[int, ...], Any] = {}
        self._users: list[list[Any]] = []
        self._left: dict[tuple[int, ...], int] = {}

    def _under(self, a: int, span: Span, i: int) -> range:
        return range(
            span.starts[i] // self.lengths[a], ceil_div(span.starts[i] + span.size, self.lengths[a])
        )

    def started_by(self, a: int, tiles: range) -> range | None:
        """The blocks along a grid axis whose first tile is one of `tiles`."""
        if not (span := self.frames[0][a]):
            return None
        first = self._under(a, span, tiles.start - 1).stop if tiles.start else 0
        return range(first, self._under(a, span, tiles.stop - 1).stop)

    def last_tile(self, a: int, blocks: range | None) -> int:
        """One past the last tile along a grid axis that reaches into `blocks`."""
        span = self.frames[0][a]
        return (
            int(np.searchsorted(span.starts, blocks.stop * self.lengths[a]))
            if span and blocks
            else 0
        )

    def expect(self, panels: Sequence[Panel]) -> None:
        """Count the tiles that will visit each block, given a panel of each part."""
        self._users = []
        for frame, panel in zip(self.frames, panels, strict=True):
            counts: list[Any] = []
            for a, (span, tiles) in enumerate(zip(frame, panel, strict=True)):
                row = np.zeros(ceil_div(self.shape[span.axis], self.lengths[a]) if span else 1, int)
                for i in tiles:
                    blocks = self._under(a, span, i) if span else range(1)
                    row[blocks.start : blocks.stop] += 1
                counts.append(row)
            self._users.append(counts)

    def visit(self, part: int, index: Sequence[int]) -> Iterator[tuple[Any, Region, Region, bool]]:
        """Per block under a tile: its key, their overlap in the block and in the tile, and
        whether this tile is its last."""
        frame = self.frames[part]
        rows = [
            self._under(a, s, i) if s else range(1)
            for a, (s, i) in enumerate(zip(frame, index, strict=True))
        ]
        tile = region(frame, index, len(self.shape))
        for key in itertools.product(*rows):
            if key not in self._left:
                users = (zip(counts, key, strict=True) for counts in self._users)
                self._left[key] = sum(math.prod(row[b] for row, b in pairs) for pairs in users)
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
