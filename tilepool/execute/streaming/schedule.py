"""The order in which one process runs the tiles of a pass, within the memory for its buffers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilepool.execute.streaming.blocks import Blocks
from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.panels import Buffered, Columns, Panel, Panelling, share_of
from tilepool.execute.streaming.survey import Surveyed
from tilepool.execute.streaming.team import Team
from tilepool.stores.source import Source

_MOST_WORK = 2  # With no budget to keep to, panels are not narrowed beyond this.
_LARGEST_CHUNK = 2**28  # Elements. One process writes a larger chunk in pieces.


class Schedule(NamedTuple):
    """`inputs` and `outputs` are the blocks of those of the pass, and `nbytes` what they take."""

    inputs: list[Blocks]
    outputs: dict[int, Blocks]
    cached: list[bool]  # For each input, whether decoded chunks are kept for the next tiles.
    panels: list[Panel]
    nbytes: int

    def count(self, flags: np.ndarray, until: tuple[int, ...] = ()) -> int:
        """Of this process's own tiles, up to the number of a panel and a place in it."""
        total = 0
        for number, panel in enumerate(self.panels):
            own = flags[*(slice(tiles.start, tiles.stop) for tiles in panel.own)]
            if until and number == until[0]:
                places = np.argwhere(own) + [tiles.start for tiles in panel.own]
                return total + sum(tuple(place) <= until[1:] for place in places.tolist())
            total += int(own.sum())
        return total


def schedule(
    surveyed: Surveyed, outs: Sequence[Destination], team: Team, room: float, is_strict: bool
) -> Schedule:
    """The widest panels that fit in `room`, or else those that come nearest."""
    chunks = [
        buffer.chunks if isinstance(buffer, Source) and buffer.shape == shape else None
        for buffer, shape, _ in surveyed.inputs
    ]
    inputs, read = [], []
    for (buffer, shape, rows), own in zip(surveyed.inputs, chunks, strict=True):
        inputs.append(Blocks(shape, rows, dict(enumerate(own or ()))))
        if buffer and own:
            read.append(Buffered(inputs[-1], buffer.dtype.itemsize, written=False))
    outputs, written = {}, []
    for i, rows in surveyed.outputs.items():
        canvas = surveyed.one.canvases[i]
        outputs[i] = Blocks(canvas.shape, rows, _chunks_of(outs[canvas.number], team))
        written.append(Buffered(outputs[i], surveyed.element_bytes[i], written=True))
    tiles = share_of(surveyed.runs, team.number, team.size)
    if not all(tiles):
        return Schedule(inputs, outputs, [False] * len(inputs), [], 0)
    options = Panelling(tiles, read + written).narrower_and_narrower()
    caches = _best(options, room, is_strict).nbytes <= room or not is_strict
    if not caches:
        options = Panelling(tiles, written).narrower_and_narrower()
    best = _best(options, room, is_strict)
    cached = [caches and bool(own) for own in chunks]
    return Schedule(inputs, outputs, cached, best.panels, best.nbytes)


def _chunks_of(out: Destination, team: Team) -> dict[int, np.ndarray] | None:
    """The edges of its chunks, by the dims that they have before `finish`."""
    if not out.chunks:
        return None
    edges = {old: out.chunks[new] for old, new in out.result.dims.items()}
    size = math.prod(int(np.diff(own).max()) for own in edges.values())
    return edges if size <= _LARGEST_CHUNK or team.size > 1 else None


def _best(options: Sequence[Columns], room: float, is_strict: bool) -> Columns:
    allowed = [c for c in options if is_strict or c.work <= _MOST_WORK] or options[:1]
    return min(allowed, key=lambda columns: (max(columns.nbytes, room), columns.work))
