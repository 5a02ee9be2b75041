"""Lays out every window's elements, a block at a time, for a reducer that needs them all."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MOST_UNROLLED, along, take
from tilepool.geometry.link import ceil_div
from tilepool.geometry.windows import Windows
from tilepool.loop.frames import Span, look_up
from tilepool.loop.passes import Canvas, Part, Pass, Write
from tilepool.pooling.entry import presence, readable

# Unfolded elements per block: what a CPU's cache holds, and what keeps an accelerator busy.
_BLOCK_ON_CPU = 2**20
_BLOCK = 2**23


def _block_shape(shape: Sequence[Any], windows: Sequence[Windows]) -> list[int]:
    """Windows per block along each pooled axis. The last stays long, for vector instructions."""
    pooled = {w.axis for w in windows}
    others = math.prod(
        n for axis, n in enumerate(shape) if axis not in pooled and isinstance(n, int)
    )
    budget = _BLOCK_ON_CPU if jax.default_backend() == "cpu" else _BLOCK
    room = budget // max(1, others * math.prod(w.size for w in windows))
    block = []
    for w in reversed(windows):
        block.append(ceil_div(w.count, ceil_div(w.count, max(1, room))))
        room //= block[-1]
    return block[::-1]


def _unfold(x: Array, w: Windows, starts: Array, count: int) -> Array:
    """From a stack of taps, the stack of their taps along one more axis, which changes slowest."""
    axis = w.axis + 1
    if w.shift or w.size > MOST_UNROLLED:
        positions = (starts - starts[0])[None] + w.dilation * jnp.arange(w.size)[:, None]
        return lax.collapse(jnp.moveaxis(take(x, positions, axis), axis, 0), 0, 2)
    firsts, reach = range(0, w.extent, w.dilation), (count - 1) * w.stride + 1
    return jnp.concatenate([lax.slice_in_dim(x, i, i + reach, w.stride, axis) for i in firsts])


def reduce_unfolded(
    reduce: Callable[..., Array],
    windows: Sequence[Windows],
    x: Array,
    mask: Array | None,
) -> Array:
    """Apply `reduce(taps, present)`, which removes the leading axis of the taps.

    Taps are in row-major order. Absent ones are zero, and `present` is None if there are none.
    """
    block, operands = _block_shape(x.shape, windows), [readable(x, windows)]
    present = presence(mask, x, windows)
    operands += [] if present is None else [present]
    # The last block slides back, so that every window in it is a real one.
    firsts = [
        np.minimum(np.arange(0, w.count, b), w.count - b)
        for w, b in zip(windows, block, strict=True)
    ]
    rows = list(zip(windows, block, firsts, strict=True))
    read = tuple(
        Span(w.axis, (b - 1) * w.stride + w.extent, tuple(w.starts(f).tolist())) for w, b, f in rows
    )
    written = tuple(Span(w.axis, b, tuple(f.tolist())) for w, b, f in rows)

    def numbers(index: Array) -> list[Array]:
        return [look_up(f, i) + jnp.arange(b) for (_, b, f), i in zip(rows, index, strict=True)]

    def on_block(index: Array, *tiles: Array) -> list[Array]:
        stacks = [tile[None] for tile in tiles]
        starts = [w.starts(own) for w, own in zip(windows, numbers(index), strict=True)]
        if present is None and not all(w.complete for w in windows):
            inside = jnp.ones((1,) * x.ndim, bool)
            for w, span, own in zip(windows, read, starts, strict=True):
                positions = own[0] + jnp.arange(span.size)
                inside &= along(w.axis, x.ndim, (positions >= 0) & (positions < w.length))
            stacks.append(inside[None])
        for w, b, own in reversed(list(zip(windows, block, starts, strict=True))):
            stacks = [_unfold(stack, w, own, b) for stack in stacks]
        taps, there = stacks if len(stacks) == 2 else (stacks[0], None)
        if there is not None and present is not None:
            taps = jnp.where(there, taps, jnp.zeros((), taps.dtype))
        return [reduce(taps, there)]

    def is_new(index: Array) -> Array:
        pairs = zip(rows, numbers(index), index, strict=True)
        new = (along(w.axis, x.ndim, own >= i * b) for (w, b, _), own, i in pairs)
        return functools.reduce(jnp.logical_and, new)

    part = Part(tuple(map(len, firsts)), [read] * len(operands), [Write(written, is_new)], on_block)
    counts = {w.axis: w.count for w in windows}
    canvas = Canvas(tuple(counts.get(*pair) for pair in enumerate(x.shape)), None, True)
    return Pass([part], [canvas]).run(operands, 1)[0]
