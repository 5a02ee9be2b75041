"""Cuts a wide grid into columns of tiles, so that the blocks held in memory stay few."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilepool.execute.streaming.blocks import Panel
from tilepool.execute.streaming.ends import Reader, Writer
from tilepool.geometry.link import ceil_div
from tilepool.loop.passes import Part

_BAND_BYTES = 64 * 2**20
_NARROWEST = 16  # Tiles. Those on a panel's edge are computed twice.
_ROWS_PER_TURN = 16


def _edges(a: int, count: int, width: int, writers: Sequence[Writer]) -> list[int]:
    """Edges about `width` apart, where the fewest later tiles reach back over them."""

    def repeated(edge: int) -> int:
        ends = (w.blocks.last_tile(a, w.blocks.started_by(a, range(edge))) for w in writers)
        return max([edge, *ends]) - edge

    near = (range(edge, edge - ceil_div(width, 2), -1) for edge in range(width, count, width))
    return [0, *(min(edges, key=repeated) for edges in near), count]


def _columns(
    grid: Sequence[int], readers: Sequence[Reader], writers: Sequence[Writer]
) -> Iterator[Panel]:
    band = sum(r.blocks.band(r.source.dtype.itemsize) for r in readers if r.chunked)
    band += sum(writer.blocks.band(4) for writer in writers)
    widths = list(grid)
    while band > _BAND_BYTES and max(widths[1:], default=0) >= 2 * _NARROWEST:
        a = 1 + int(np.argmax(widths[1:]))
        widths[a], band = ceil_div(widths[a], 2), band // 2
    edges = [_edges(a, *pair, writers) for a, pair in enumerate(zip(grid, widths, strict=True))]
    return itertools.product(*([range(*pair) for pair in itertools.pairwise(row)] for row in edges))


class Stretch(NamedTuple):
    """Tiles of one part that are `running`, in its own grid. Those not its `own` are repeats."""

    part: int
    own: Panel
    running: Panel


def stretches(
    parts: Sequence[Part], readers: Sequence[Reader], writers: Sequence[Writer]
) -> Iterator[Stretch]:
    """All tiles, panel by panel, with both ends ready for them.

    A panel writes the blocks that start in it, so it also runs the later tiles that reach them.
    """
    ends: list[Reader | Writer] = [*readers, *writers]
    grid = np.max([np.add(part.corner, part.grid) for part in parts], 0).tolist()
    for own in _columns(grid, readers, writers):
        stops = np.max([[tiles.stop for tiles in own], *(w.claim(own) for w in writers)], 0)
        rows, *rest = [range(tiles.start, stop) for tiles, stop in zip(own, stops, strict=True)]
        for end in ends:
            end.blocks.expect([rows, *rest])
        # Shorter tiles on the edge share blocks with the others, so they must not lag far behind.
        height = len(rows) if len(parts) == 1 else _ROWS_PER_TURN
        for top, (number, part) in itertools.product(range(0, len(rows), height), enumerate(parts)):
            running = _within(part, [rows[top : top + height], *rest])
            if all(running):
                yield Stretch(number, _within(part, own), running)


def _within(part: Part, panel: Panel) -> Panel:
    axes = zip(panel, part.corner, part.grid, strict=True)
    return [range(max(t.start - first, 0), min(t.stop - first, count)) for t, first, count in axes]
