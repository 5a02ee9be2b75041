"""Cuts the grid of a pass into panels, so that the blocks held in memory stay few.

A panel writes the blocks that start in it, so it also runs the later tiles that reach into them.
It needs nothing from any other, and so processes can share the panels out.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilepool.execute.streaming.blocks import Blocks
from tilepool.geometry.link import ceil_div

_COPIES_OF_A_BLOCK = 3  # While a store decodes it, or while it is finished and encoded.
_NARROWING = 0.75


class Panel(NamedTuple):
    """Tiles along each grid axis. Those that are `running` but not its `own` are repeats."""

    own: Sequence[range]
    running: Sequence[range]


class Buffered(NamedTuple):
    """An array whose blocks are held in memory, with the bytes of an element."""

    blocks: Blocks
    itemsize: float
    written: bool


class Panelling:
    """The ways to cut a box of `tiles` into panels."""

    def __init__(self, tiles: Sequence[range], buffered: Sequence[Buffered]) -> None:
        self._tiles, self._buffered = tiles, buffered
        self._written = [array.blocks for array in buffered if array.written]

    def narrower_and_narrower(self) -> list["Columns"]:
        widths, options = list(map(len, self._tiles)), []
        while True:
            options.append(self._columns(widths))
            if max(widths[1:], default=1) <= 1:
                return options
            a = 1 + int(np.argmax(widths[1:]))
            count = math.ceil(len(self._tiles[a]) / widths[a] / _NARROWING)
            widths[a] = min(widths[a] - 1, ceil_div(len(self._tiles[a]), count))

    def _columns(self, widths: Sequence[int]) -> "Columns":
        own = [self._divided(a, width) for a, width in enumerate(widths)]
        running = [
            [range(tiles.start, self._reach(a, tiles)) for tiles in row]
            for a, row in enumerate(own)
        ]
        sizes = (_held(array, own if array.written else running) for array in self._buffered)
        return Columns(own, running, sum(sizes))

    def _divided(self, a: int, width: int) -> list[range]:
        """At most `width` tiles each, ending where the fewest later tiles reach back."""
        tiles, edges = self._tiles[a], [self._tiles[a].start]
        while edges[-1] + width < tiles.stop:
            near = range(edges[-1] + width, edges[-1] + width - ceil_div(width, 4), -1)
            edges.append(min(near, key=lambda e: self._reach(a, range(edges[-1], e)) - e))
        return [range(*pair) for pair in itertools.pairwise([*edges, tiles.stop])]

    def _reach(self, a: int, tiles: range) -> int:
        """One past the last tile that reaches into a block which these tiles start."""
        axes = (blocks.axes[a] for blocks in self._written)
        lasts = (axis.last_tile.max(initial=0, where=axis.started_by(tiles)) for axis in axes)
        return max([tiles.stop, *(int(last) + 1 for last in lasts)])


class Columns(NamedTuple):
    """Panels as ranges along each axis, and the most bytes that their blocks take at once."""

    own: Sequence[Sequence[range]]
    running: Sequence[Sequence[range]]
    nbytes: int

    @property
    def panels(self) -> list[Panel]:
        return list(map(Panel, itertools.product(*self.own), itertools.product(*self.running)))

    @property
    def work(self) -> float:
        """The tiles that run, over those that there are."""
        running, own = (
            math.prod(sum(map(len, row)) for row in x) for x in (self.running, self.own)
        )
        return running / max(own, 1)


def _held(array: Buffered, ranges: Sequence[Sequence[range]]) -> int:
    """For each axis, the band of blocks that waits for the next tiles along it."""
    axes, across = array.blocks.axes, []
    for axis, row in zip(axes, ranges, strict=True):
        chosen = axis.started_by if array.written else axis.used_by
        across.append(max(int(axis.lengths.sum(where=chosen(tiles))) for tiles in row))
    deep = [min(axis.widest_under_a_tile(), most) for axis, most in zip(axes, across, strict=True)]
    bands = (
        math.prod([*deep[:a], min(axis.widest_left_open(), across[a]), *across[a + 1 :]])
        for a, axis in enumerate(axes)
    )
    block = math.prod(int(axis.lengths.max()) for axis in axes)
    positions = sum(bands) + _COPIES_OF_A_BLOCK * block
    return math.ceil(positions * array.blocks.position_size * array.itemsize)


def share_of(weights: np.ndarray, number: int, count: int) -> list[range]:
    """The box of tiles that falls to one of `count` processes, by the weight of each tile."""
    a = int(np.argmax(weights.shape))
    totals = weights.sum(tuple(b for b in range(weights.ndim) if b != a)) + 1e-3
    middles = (totals.cumsum() - totals / 2) / totals.sum()
    start, stop = np.searchsorted(middles, [number / count, (number + 1) / count]).tolist()
    return [range(start, stop) if b == a else range(n) for b, n in enumerate(weights.shape)]
