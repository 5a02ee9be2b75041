"""Where the tiles of a pass lie in an array, and the blocks in which it is read or written.

Tiles run in row-major order, so a block is in use from its first tile to its last, and that is
known in advance along each axis.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilepool.geometry.link import Interval
from tilepool.geometry.shapes import Shape
from tilepool.loop.frames import Frame
from tilepool.loop.passes import Part
from tilepool.stores.regions import Region

type Place = tuple[int, ...]  # Of a tile in the grid of a whole pass, or of a block.


class Row(NamedTuple):
    """The tiles along a grid axis, in an array. If that lacks the axis, it has one position."""

    dim: int | None
    length: int
    window: Interval  # What each tile holds.
    used: Interval  # What it reads or gives, which is perhaps less.


def rows_of(
    shape: Shape,
    parts: Sequence[Part],
    frames: Sequence[Frame],
    owned: Sequence[Interval | None] = (),
) -> list[Row]:
    """From the frame of each part. Only a pass of one part says what its tiles have `owned`."""
    rows = []
    for a, count in enumerate(grid_of(parts)):
        first, stop, dim = np.zeros(count, np.int64), np.ones(count, np.int64), None
        for part, frame in zip(parts, frames, strict=True):
            if span := frame[a]:
                own, dim = part.box[a], span.axis
                first[own], stop[own] = span.starts, np.add(span.starts, span.size)
        window = Interval(first, stop)
        used = (owned and owned[a]) or window
        rows.append(Row(dim, 1 if dim is None else shape[dim], window, used))
    return rows


def grid_of(parts: Sequence[Part]) -> tuple[int, ...]:
    return tuple(np.max([np.add(part.corner, part.grid) for part in parts], 0).tolist())


class AxisBlocks:
    """The blocks between some `edges`, and the tiles of a row that use each."""

    def __init__(self, row: Row, edges: np.ndarray) -> None:
        self.row, self.edges, self.lengths = row, edges, np.diff(edges)
        firsts = np.searchsorted(edges, row.used.first, "right") - 1
        stops = np.where(row.used.stop > row.used.first, np.searchsorted(edges, row.used.stop), 0)
        self.under = list(map(range, firsts.tolist(), stops.tolist()))
        self.first_tile = np.full(len(self.lengths), len(self.under))
        self.last_tile = np.full(len(self.lengths), -1)
        for tile, blocks in enumerate(self.under):
            own = slice(blocks.start, blocks.stop)
            self.first_tile[own] = np.minimum(self.first_tile[own], tile)
            self.last_tile[own] = tile

    def widest_under_a_tile(self) -> int:
        return max(int(self.lengths[blocks.start : blocks.stop].sum()) for blocks in self.under)

    def widest_left_open(self) -> int:
        """The most positions in blocks that one tile has used and a later one will."""
        used, count = self.last_tile >= 0, len(self.under)
        opened, closed = (
            np.bincount(tiles[used], self.lengths[used], count)
            for tiles in (self.first_tile, self.last_tile)
        )
        return int((opened - closed).cumsum().max())

    def started_by(self, tiles: range) -> np.ndarray:
        """For each block, whether its first tile is among these."""
        return (self.first_tile >= tiles.start) & (self.first_tile < tiles.stop)

    def used_by(self, tiles: range) -> np.ndarray:
        return (self.last_tile >= tiles.start) & (self.first_tile < tiles.stop)


def _edges(row: Row, chunk_edges: np.ndarray | None) -> np.ndarray:
    """Blocks end where tiles do, or else at the chunks' edges on either side of that."""
    ends = np.concatenate([[0, row.length], *row.used]).clip(0, row.length)
    if chunk_edges is None:
        return np.unique(ends)
    above = np.searchsorted(chunk_edges, ends)
    return np.unique(chunk_edges[[*above, *(above - (chunk_edges[above] > ends))]])


class Blocks:
    """An array of `shape` in blocks of whole chunks. `chunks` has their edges, by dim."""

    def __init__(
        self, shape: Shape, rows: Sequence[Row], chunks: dict[int, np.ndarray] | None = None
    ) -> None:
        self.shape = shape
        edges = (None if row.dim is None else (chunks or {}).get(row.dim) for row in rows)
        self.axes = [AxisBlocks(r, _edges(r, own)) for r, own in zip(rows, edges, strict=True)]
        dims = {row.dim for row in rows}
        self.position_size = math.prod(n for dim, n in enumerate(shape) if dim not in dims)

    def under(self, tile: Place) -> Iterator[Place]:
        return itertools.product(*(a.under[i] for a, i in zip(self.axes, tile, strict=True)))

    def last_tile(self, block: Place) -> Place:
        return tuple(int(a.last_tile[b]) for a, b in zip(self.axes, block, strict=True))

    def has_one_tile(self, block: Place) -> bool:
        return all(a.first_tile[b] == a.last_tile[b] for a, b in zip(self.axes, block, strict=True))

    def region(self, block: Place) -> Region:
        return self._region(
            [axis.edges[b : b + 2] for axis, b in zip(self.axes, block, strict=True)]
        )

    def window(self, tile: Place) -> Region:
        windows = (axis.row.window for axis in self.axes)
        return self._region([(w.first[i], w.stop[i]) for w, i in zip(windows, tile, strict=True)])

    def _region(self, ends: Sequence[Sequence[int] | np.ndarray]) -> Region:
        slices = [slice(None)] * len(self.shape)
        for axis, (first, stop) in zip(self.axes, ends, strict=True):
            if axis.row.dim is not None:
                slices[axis.row.dim] = slice(int(first), int(stop))
        return tuple(slices)
