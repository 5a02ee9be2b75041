"""One pass, as each device of a mesh axis runs it: its own rows of tiles, on its own shard.

A tile that reaches past the shard is pieced together from the shard and a margin on each side, and
is written back the same way. So the shard is never copied, and only margins travel.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.shapes import resized
from tilepool.loop.frames import Frame, Span
from tilepool.loop.passes import Canvas, Part, Pass


class Shard(NamedTuple):
    """A device's `length` positions along `axis`, and how far its tiles reach beyond them."""

    axis: int
    length: int
    low: int
    high: int

    @property
    def pieces(self) -> list["Piece"]:
        margins = [Piece(-self.low, self.low, -1), Piece(self.length, self.high, 1)]
        return [Piece(0, self.length, 0), *(margin for margin in margins if margin.size)]


class Piece(NamedTuple):
    """The shard itself, or a margin that belongs to the device on `side`."""

    start: int
    size: int
    side: int


class Split:
    """A row of tiles goes to the device that holds its middle. Arrays with no shard are whole."""

    def __init__(self, one: Pass, shapes: Sequence[Any], devices: int) -> None:
        self.one, self.devices = one, devices
        self.owners = [self._owners(part.reads[0][0], shapes[0]) for part in one.parts]
        self.reads = [
            self._shard([part.reads[i] for part in one.parts], shape)
            for i, shape in enumerate(shapes)
        ]
        self.writes = [
            self._shard([part.writes[i].frame for part in one.parts], canvas.shape)
            if canvas.image
            else None
            for i, canvas in enumerate(one.canvases)
        ]

    def _owners(self, span: Span | None, shape: Sequence[int]) -> np.ndarray:
        assert span is not None
        starts, stops = _clipped(span, shape)
        return np.minimum(
            (starts + stops - 1) * self.devices // (2 * shape[span.axis]), self.devices - 1
        )

    def _shard(self, frames: Sequence[Frame], shape: Sequence[int]) -> Shard | None:
        spans = [span for frame in frames if (span := frame[0])]
        if not spans or shape[spans[0].axis] % self.devices:
            return None
        length, low, high = shape[spans[0].axis] // self.devices, 0, 0
        for span, owners in zip(spans, self.owners, strict=True):
            starts, stops = _clipped(span, shape) - owners * length
            low, high = max(low, -starts.min()), max(high, stops.max() - length)
        return Shard(spans[0].axis, length, int(low), int(high))

    @property
    def thin(self) -> Shard | None:
        """A shard whose margin is more than its neighbour has, if there is one."""
        shards = filter(None, (*self.reads, *self.writes))
        return next((shard for shard in shards if max(shard.low, shard.high) > shard.length), None)

    def _local(self, part: Part, owners: np.ndarray) -> Part:
        def frames(frame: Frame, shard: Shard | None) -> list[Frame]:
            if not shard or not (span := frame[0]):
                return [frame]
            starts = np.array(span.starts) - owners * shard.length
            spans = (
                Span(span.axis, span.size, tuple((starts - p.start).tolist())) for p in shard.pieces
            )
            return [(span, *frame[1:]) for span in spans]

        reads = list(map(frames, part.reads, self.reads))
        writes = [
            [write._replace(frame=frame) for frame in frames(write.frame, shard)]
            for write, shard in zip(part.writes, self.writes, strict=True)
        ]

        def fn(index: Array, *pieces: Array) -> list[Array]:
            tiles = (functools.reduce(jnp.add, group) for group in _grouped(pieces, reads))
            pairs = zip(part.fn(index, *tiles), writes, strict=True)
            return [result for result, group in pairs for _ in group]

        return dataclasses.replace(part, reads=_joined(reads), writes=_joined(writes), fn=fn)

    def run(self, inputs: Sequence[Array], step: int | None, name: str) -> list[Array]:
        bounds = np.array([owners.searchsorted(range(self.devices + 1)) for owners in self.owners])
        rows = lax.dynamic_slice_in_dim(bounds.astype(np.int32), lax.axis_index(name), 2, 1)
        operands = [
            _with_margins(x, s, name) if s else [x] for x, s in zip(inputs, self.reads, strict=True)
        ]
        pairs = list(zip(self.one.canvases, self.writes, strict=True))
        shapes = [
            [resized(c.shape, [s.axis], [p.size]) for p in s.pieces] if s else [c.shape]
            for c, s in pairs
        ]
        # Sums stay wide until the neighbours' shares are in.
        canvases = [Canvas(shape, None, True) for shape in _joined(shapes)]
        local = Pass(list(map(self._local, self.one.parts, self.owners)), canvases)
        totals = _grouped(local.run(_joined(operands), step, rows), shapes)
        return [
            canvas.settled(_with_spill(group, shard, name) if shard else lax.psum(group[0], name))
            for (canvas, shard), group in zip(pairs, totals, strict=True)
        ]


def _clipped(span: Span, shape: Sequence[int]) -> np.ndarray:
    """The starts and the stops of tiles, within the array."""
    return np.add.outer([0, span.size], span.starts).clip(0, shape[span.axis])


def _joined(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(groups))


def _grouped(items: Sequence[Any], like: Sequence[Sequence[Any]]) -> list[list[Any]]:
    remaining = iter(items)
    return [[next(remaining) for _ in group] for group in like]


def _sent(x: Array, name: str, towards: int) -> Array:
    """Pass `x` to the next device. The one that has no neighbour behind it gets zeros."""
    count = lax.axis_size(name)
    return lax.ppermute(
        x, name, [(i, i + towards) for i in range(count) if 0 <= i + towards < count]
    )


def _with_margins(x: Array, shard: Shard, name: str) -> list[Array]:
    pieces = [x]
    for start, size, side in shard.pieces[1:]:
        edge = lax.dynamic_slice_in_dim(x, start - side * shard.length, size, shard.axis)
        pieces.append(_sent(edge, name, -side))
    return pieces


def _with_spill(totals: Sequence[Array], shard: Shard, name: str) -> Array:
    """The transpose of `_with_margins`: add to a shard what its neighbours wrote for it."""
    total = totals[0]
    for (start, size, side), spill in zip(shard.pieces[1:], totals[1:], strict=True):
        at = start - side * shard.length
        edge = lax.dynamic_slice_in_dim(total, at, size, shard.axis) + _sent(spill, name, side)
        total = lax.dynamic_update_slice_in_dim(total, edge, at, shard.axis)
    return total
