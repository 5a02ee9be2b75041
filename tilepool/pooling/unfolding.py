"""Lays out every window's elements, a block at a time, for a reducer that needs them all."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MOST_UNROLLED, along, take, widened
from tilepool.geometry.clipping import (
    clipped,
    is_mostly_padding,
    leading_padding,
    without_idle_steps,
)
from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import resized, static_size
from tilepool.geometry.windows import Windows
from tilepool.graph.calls import being_read
from tilepool.loop.frames import Span, look_up
from tilepool.loop.passes import Canvas, Part, Pass, StepSizes, Write
from tilepool.pooling.entry import presence, readable
from tilepool.pooling.tap_rows import TapRows
from tilepool.xla.fusion import on_each_backend

# Unfolded elements per block: what a CPU's cache holds, and what keeps an accelerator busy.
_BLOCK_ON_CPU = 2**20
_BLOCK = 2**23
_MOST_TAPS_PER_ELEMENT = 16


def _block_shape(shape: Sequence[Any], windows: Sequence[Windows], on_cpu: bool) -> list[int]:
    """Windows per block along each pooled axis. The last stays long, for vector instructions."""
    pooled = {w.axis for w in windows}
    others = static_size(n for axis, n in enumerate(shape) if axis not in pooled)
    budget = _BLOCK_ON_CPU if on_cpu else _BLOCK
    room = budget // max(1, others * math.prod(w.size for w in windows))
    block = []
    for w in reversed(windows):
        block.append(ceil_div(w.count, ceil_div(w.count, max(1, room))))
        room //= block[-1]
    return block[::-1]


@dataclasses.dataclass(frozen=True)
class _Runs:
    """The windows along one axis, in runs of `size`. A block has one run along each axis."""

    windows: Windows
    size: int

    @property
    def firsts(self) -> np.ndarray:
        """The last run slides back, so that every window in it is a real one."""
        count = self.windows.count
        return np.minimum(np.arange(0, count, self.size), count - self.size)

    @property
    def written(self) -> Span:
        return Span(self.windows.axis, self.size, tuple(self.firsts.tolist()))

    @property
    def read(self) -> Span:
        w = self.windows
        reach = (self.size - 1) * w.stride + w.extent
        return Span(w.axis, reach, tuple(w.starts(self.firsts).tolist()))

    def numbers(self, run: Array) -> Array:
        return look_up(self.firsts, run) + jnp.arange(self.size, dtype=np.int32)

    def is_new(self, run: Array) -> Array:
        """Which windows of a run are in no earlier one."""
        return self.numbers(run) >= run * self.size

    def inside(self, run: Array) -> Array:
        """Which of the positions that a run reads are not padding."""
        positions = look_up(self.read.starts, run) + jnp.arange(self.read.size, dtype=np.int32)
        return (positions >= 0) & (positions < self.windows.length)

    def unfold(self, stack: Array, run: Array) -> Array:
        """From a stack of taps, the stack of their taps along this axis, which changes slowest."""
        w = self.windows
        if w.shift or w.size > MOST_UNROLLED:
            starts = w.starts(self.numbers(run))
            depth = min(self.size, ceil_div(w.extent, w.stride) + 1)
            sizes = jnp.full_like(starts, w.size)
            rows = TapRows(starts - starts[0], 0 * sizes, sizes, w.size, w.dilation, depth)
            return self._gathered(stack, rows)
        reach = (self.size - 1) * w.stride + 1
        return jnp.concatenate(
            [
                lax.slice_in_dim(stack, first, first + reach, w.stride, w.axis + 1)
                for first in range(0, w.extent, w.dilation)
            ]
        )

    def _gathered(self, stack: Array, rows: TapRows) -> Array:
        axis = self.windows.axis + 1
        return lax.collapse(jnp.moveaxis(rows.read(stack, axis), axis, 0), 0, 2)


class _ClippedRuns(_Runs):
    """Runs that read the whole axis, and all their padding from one place just past it."""

    @property
    def read(self) -> Span:
        return Span(self.windows.axis, self.windows.length + 1, (0,) * len(self.firsts))

    def unfold(self, stack: Array, run: Array) -> Array:
        w, held = self.windows, clipped(self.windows)
        skipped, firsts, sizes = (
            take(jnp.asarray(table), self.numbers(run), 0)
            for table in (leading_padding(w).astype(int), held.firsts, held.sizes)
        )
        rows = TapRows(firsts, skipped, sizes, w.size, held.dilation, self.size)
        return self._gathered(stack, rows)


def _refuse_vast_padding(windows: Sequence[Windows]) -> None:
    """A reducer may tell taps apart by their place, so those in the padding cannot be left out."""
    taps = math.prod(w.size for w in windows)
    most_held = math.prod(min(w.size, ceil_div(w.length, w.dilation)) for w in windows)
    if taps > max(_BLOCK_ON_CPU, _MOST_TAPS_PER_ELEMENT * most_held):
        raise ValueError(
            f"window_shape gives each window {taps} places, all of which reduce would get, but at "
            f"most {most_held} of them hold an element of the input.\n"
            "Use a smaller window: one that spans twice an axis reaches all of it from anywhere."
        )


def reduce_unfolded(
    reduce: Callable[..., Array],
    windows: Sequence[Windows],
    x: Array,
    mask: Array | None,
) -> Array:
    """Apply `reduce(taps, present)`, which removes the leading axis of the taps.

    Taps are in row-major order. Absent ones are zero, and `present` is None if there are none.
    """
    _refuse_vast_padding(windows)
    windows = [without_idle_steps(w) for w in windows]
    in_blocks = functools.partial(_in_blocks, reduce, windows, x, mask)
    # Exact tiling must see what the reducer does, and has its own tiles in place of blocks.
    if being_read.value:
        return in_blocks([w.count for w in windows])
    blocks = {on_cpu: _block_shape(x.shape, windows, on_cpu) for on_cpu in (True, False)}
    if blocks[True] == blocks[False]:
        return in_blocks(blocks[True])
    return on_each_backend(lambda on_cpu: in_blocks(blocks[on_cpu]))


def _in_blocks(
    reduce: Callable[..., Array],
    windows: Sequence[Windows],
    x: Array,
    mask: Array | None,
    block: Sequence[int],
) -> Array:
    present = presence(mask, x, windows)
    # An element's gradient is a sum over its windows, which needs 32 bits.
    values = widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    operands = [readable(values, windows)] + ([] if present is None else [present])
    axes = [
        (_ClippedRuns if is_mostly_padding(w) else _Runs)(w, size)
        for w, size in zip(windows, block, strict=True)
    ]

    def along_all_axes(test: Callable[[_Runs, Array], Array], index: Array) -> Array:
        masks = (
            along(runs.windows.axis, x.ndim, test(runs, run))
            for runs, run in zip(axes, index, strict=True)
        )
        return functools.reduce(jnp.logical_and, masks)

    def on_block(index: Array, *tiles: Array) -> list[Array]:
        stacks = [tile[None] for tile in tiles]
        if present is None and not all(w.complete for w in windows):
            stacks.append(along_all_axes(_Runs.inside, index)[None])
        for runs, run in reversed(list(zip(axes, index, strict=True))):
            stacks = [runs.unfold(stack, run) for stack in stacks]
        taps, there = stacks if len(stacks) == 2 else (stacks[0], None)
        if there is not None and present is not None:
            taps = jnp.where(there, taps, jnp.zeros((), taps.dtype))
        return [reduce(taps.astype(x.dtype), there)]

    read = tuple(runs.read for runs in axes)
    if being_read.value:
        tiles = (_with_overhang(operand, read) for operand in operands)
        return on_block(jnp.zeros(len(axes), np.int32), *tiles)[0]
    written = tuple(runs.written for runs in axes)
    write = Write(written, functools.partial(along_all_axes, _Runs.is_new))
    grid = tuple(len(runs.firsts) for runs in axes)
    part = Part(grid, (0,) * len(grid), [read] * len(operands), [write], on_block)
    counts = {w.axis: w.count for w in windows}
    canvas = Canvas(resized(x.shape, counts.keys(), counts.values()))
    return Pass([part], [canvas], StepSizes.always(1)).run(operands)[0]


def _with_overhang(x: Array, spans: Sequence[Span]) -> Array:
    ends = {s.axis: (-s.starts[0], s.starts[0] + s.size - x.shape[s.axis], 0) for s in spans}
    return lax.pad(x, np.zeros((), x.dtype), [ends.get(axis, (0, 0, 0)) for axis in range(x.ndim)])
