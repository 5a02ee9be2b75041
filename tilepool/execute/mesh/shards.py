"""One pass, as each device of a mesh axis runs it: its own rows of tiles, on its own shard.

A tile that reaches past the shard is pieced together from the shard and a margin on each side, and
is written back the same way. So the shard is never copied, and only margins travel.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape, resized
from tilepool.loop.frames import Frame, Span
from tilepool.loop.passes import Canvas, Part, Pass, Role
from tilepool.loop.primitive import Body, Route, sweep
from tilepool.xla.internals import ShapedArray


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
    """A row of tiles goes to the device that holds its middle. Arrays with no shard are whole.

    Args:
        padded: The inputs that come padded to equal shards, with the axis of each.

    Attributes:
        thin: A shard whose margin is more than its neighbour has. Such an array is whole too.
        local: The pass over the pieces that one device has.
    """

    def __init__(
        self, one: Pass, shapes: Sequence[Shape], padded: Mapping[int, int], devices: int
    ) -> None:
        self._one, self._devices = one, devices
        self._owners = [self._owners_of(part, shapes) for part in one.parts]
        self.thin: Shard | None = None
        self.reads = [self._read_shard(i, shape, padded.get(i)) for i, shape in enumerate(shapes)]
        self.writes = [self._write_shard(i, canvas) for i, canvas in enumerate(one.canvases)]
        written = zip(one.canvases, self.writes, strict=True)
        self._canvas_shapes = [_shapes_of_pieces(canvas.shape, shard) for canvas, shard in written]
        # Sums stay wide until the neighbours' shares are in.
        canvases = [Canvas(shape) for shape in _joined(self._canvas_shapes)]
        parts = list(map(self._local, one.parts, self._owners))
        self.local = Pass(parts, canvases, one.step_sizes, budgeted=one.budgeted)

    def _read_shard(self, i: int, shape: Shape, padded_axis: int | None) -> Shard | None:
        frames = [part.reads[i] for part in self._one.parts]
        return self._shard(frames, shape, lambda axis: axis == padded_axis)

    def _write_shard(self, i: int, canvas: Canvas) -> Shard | None:
        if canvas.role is Role.STATISTIC:
            return None
        frames = [part.writes[i].frame for part in self._one.parts]
        return self._shard(frames, canvas.shape, lambda _: canvas.role is Role.SCRATCH)

    def _owners_of(self, part: Part, shapes: Sequence[Shape]) -> np.ndarray:
        if part.evenly_spread:
            return np.arange(part.grid[0]) * self._devices // part.grid[0]
        span = part.reads[0][0]
        assert span is not None
        starts, stops = _clipped(span, shapes[0])
        owners = (starts + stops - 1) * self._devices // (2 * shapes[0][span.axis])
        return np.minimum(owners, self._devices - 1)

    def _shard(
        self, frames: Sequence[Frame], shape: Shape, can_pad: Callable[[int], bool]
    ) -> Shard | None:
        spans = [span for frame in frames if (span := frame[0])]
        if not spans or (shape[spans[0].axis] % self._devices and not can_pad(spans[0].axis)):
            return None
        length, low, high = ceil_div(shape[spans[0].axis], self._devices), 0, 0
        for span, owners in zip(spans, self._owners, strict=True):
            starts, stops = _clipped(span, shape) - owners * length
            low, high = max(low, -starts.min()), max(high, stops.max() - length)
        shard = Shard(spans[0].axis, length, int(low), int(high))
        if max(low, high) <= length:
            return shard
        self.thin = self.thin or shard
        return None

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

    def local_types(self, types: Sequence[ShapedArray]) -> list[ShapedArray]:
        pairs = zip(types, self.reads, strict=True)
        return [
            t.update(shape=shape)
            for t, shard in pairs
            for shape in _shapes_of_pieces(t.shape, shard)
        ]

    def run(
        self, routes: Sequence[Route], bodies: Sequence[Body], inputs: Sequence[Array], name: str
    ) -> list[Array]:
        """The steps of the `local` pass, on one device's shards."""
        devices = range(self._devices + 1)
        bounds = np.array([owners.searchsorted(devices) for owners in self._owners])
        rows = lax.dynamic_slice_in_dim(bounds.astype(np.int32), lax.axis_index(name), 2, 1)
        most_rows = zip(routes, np.diff(bounds).max(1).tolist(), strict=True)
        routes = [dataclasses.replace(route, most_rows=most) for route, most in most_rows]
        pairs = zip(inputs, self.reads, strict=True)
        operands = [_with_margins(x, shard, name) if shard else [x] for x, shard in pairs]
        shapes = _joined(self._canvas_shapes)
        handed_on = [sum(map(len, operands[:i])) for i in self._one.handed_on]
        results = sweep(routes, bodies, _joined(operands), shapes, rows=rows, handed_on=handed_on)
        groups = _grouped(results, self._canvas_shapes)
        settled = [
            canvas.settled(_with_spill(group, shard, name) if shard else _summed(group[0], name))
            for canvas, shard, group in zip(self._one.canvases, self.writes, groups, strict=True)
        ]
        return settled + results[len(shapes) :]


def _summed(x: Array, name: str) -> Array:
    return lax.psum(x, name).astype(x.dtype)  # Booleans come back as counts.


def _shapes_of_pieces(shape: Shape, shard: Shard | None) -> list[Shape]:
    if shard is None:
        return [shape]
    return [resized(shape, [shard.axis], [piece.size]) for piece in shard.pieces]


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
    neighbours = [(i, i + towards) for i in range(count) if 0 <= i + towards < count]
    return lax.ppermute(x, name, neighbours)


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
