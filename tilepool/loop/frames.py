"""Where tiles lie in an array, and how a stack of them is cut out or added in."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from tilepool.arrays import along
from tilepool.xla.fusion import unfused


@dataclasses.dataclass(frozen=True)
class Span:
    """Along `axis`, the i-th tile of a grid axis covers `size` positions from `starts[i]`."""

    axis: int
    size: int
    starts: tuple[int, ...] = dataclasses.field(repr=False)

    def inside(self, length: int) -> "Span":
        """The nearest span that does not hang over the ends of the axis."""
        size = min(self.size, length)
        return Span(self.axis, size, tuple(np.clip(self.starts, 0, length - size).tolist()))


# One entry per grid axis: None where all tiles along it see the same part of the array.
type Frame = tuple[Span | None, ...]


def is_shared(frame: Frame) -> bool:
    """Whether every tile sees the whole array. Its piece then has no stacking axis."""
    return not any(frame)


def tile_shape(shape: Sequence[Any], frame: Frame) -> tuple[Any, ...]:
    sizes = {span.axis: span.size for span in frame if span}
    return tuple(sizes.get(axis, n) for axis, n in enumerate(shape))


def inside(frame: Frame, shape: Sequence[int]) -> Frame:
    return tuple(span and span.inside(shape[span.axis]) for span in frame)


def region(frame: Frame, index: Sequence[int], rank: int) -> tuple[slice, ...]:
    """The NumPy slices of one tile."""
    spans = {
        s.axis: slice(s.starts[i], s.starts[i] + s.size)
        for s, i in zip(frame, index, strict=True)
        if s
    }
    return tuple(spans.get(axis, slice(None)) for axis in range(rank))


def look_up(table: ArrayLike, i: Array) -> Array:
    """Entry `i` of a static table of integers."""
    return _entry(_as_int32(table), i[None], 0)


def entry_of_tile(table: ArrayLike, index: Array, a: int) -> Array | np.int32:
    """The same for the tile at `index`, along grid axis `a`. It is static if all tiles agree."""
    table = _as_int32(table)
    return table[0] if (table == table[0]).all() else _entry(table, index, a)


def _as_int32(table: ArrayLike) -> np.ndarray:
    if (largest := np.asarray(table).max()) > np.iinfo(np.int32).max:
        raise ValueError(
            f"A tile starts at position {largest}, but positions must fit in int32.\n"
            "Cut the axis into parts shorter than 2**31."
        )
    return np.asarray(table, np.int32)


@functools.partial(jax.jit, static_argnums=2)  # Traced and lowered once, for thousands of uses.
def _entry(table: Array, index: Array, a: int) -> Array:
    row = lax.index_in_dim(index, a, keepdims=False)
    return lax.dynamic_index_in_dim(table, row, keepdims=False, allow_negative_indices=False)


def reframed(tile: Array, old: Frame, new: Frame, index: Array) -> Array:
    """A tile that lay at `old`, as seen from `new`: zero where it has no data."""
    if old == new:
        return tile
    ends, moved = [(0, 0)] * tile.ndim, []
    for source, target in zip(old, new, strict=True):
        if source and target:
            moves = np.subtract(target.starts, source.starts).clip(-target.size, source.size)
            low, high = max(0, -moves.min()), max(0, moves.max() + target.size - source.size)
            ends[source.axis] = (low, high)
            target = Span(source.axis, target.size, tuple(moves + low))
        moved.append(target)
    # Fused with the slice, the padding would be tested element by element.
    return cut_tile(unfused(lambda tile: jnp.pad(tile, ends), tile), tuple(moved), index)


def _corner(rank: int, frame: Frame, index: Array) -> list[Array | np.int32]:
    starts = {s.axis: entry_of_tile(s.starts, index, a) for a, s in enumerate(frame) if s}
    return [starts.get(axis, np.int32(0)) for axis in range(rank)]


def cut_tile(x: Array, frame: Frame, index: Array) -> Array:
    corner = _corner(x.ndim, frame, index)
    return lax.dynamic_slice(x, corner, tile_shape(x.shape, frame), allow_negative_indices=False)


def cut(x: Array, frame: Frame, indices: Array) -> Array:
    """The stack of the tiles whose grid positions are the rows of `indices`."""
    if is_shared(frame):
        return x
    if len(indices) == 1:
        return cut_tile(x, frame, indices[0])[None]
    return jax.vmap(lambda index: cut_tile(x, frame, index))(indices)


def add(
    canvas: Array,
    stack: Array,
    frame: Frame,
    grid: Sequence[int],
    indices: Array,
    count: Array,
    on_cpu: bool,
) -> Array:
    """Add the first `count` tiles of a stack into `canvas`, in place."""
    if is_shared(frame):
        return canvas + stack

    def add_tile(i: Any, canvas: Array) -> Array:
        total = cut_tile(canvas, frame, indices[i]) + stack[i]
        corner = _corner(canvas.ndim, frame, indices[i])
        return lax.dynamic_update_slice(canvas, total, corner, allow_negative_indices=False)

    if len(indices) == 1:
        return add_tile(0, canvas)
    if on_cpu:
        return lax.fori_loop(np.int32(0), count, add_tile, canvas)
    is_real, periods = (
        jnp.arange(len(indices), dtype=np.int32) < count,
        list(map(_period, frame, grid)),
    )
    if canvas.dtype == bool or math.prod(periods) >= len(indices):  # No scatter adds booleans.
        stack = jnp.where(along(0, stack.ndim, is_real), stack, jnp.zeros((), stack.dtype))
        return lax.fori_loop(0, len(indices), add_tile, canvas)
    # A scatter adds overlapping floats in another order at each run, so each gets tiles that
    # lie apart. The others get a corner outside the canvas, where they are dropped.
    axes = tuple(sorted(span.axis for span in frame if span))
    corners = jax.vmap(lambda index: jnp.stack(_corner(canvas.ndim, frame, index)))(indices)
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, stack.ndim)), (), axes)
    for phase in np.ndindex(*periods):
        chosen = is_real & (
            indices % np.array([periods], np.int32) == np.array([phase], np.int32)
        ).all(1)
        own = jnp.where(chosen[:, None], corners[:, axes], -1)
        canvas = lax.scatter_add(canvas, own, stack, numbers, mode="drop")
    return canvas


def _period(span: Span | None, count: int) -> int:
    """Tiles along a grid axis that are a multiple of this far apart do not overlap."""
    if span is None or {-1, 1} <= {*np.sign(np.diff(span.starts))}:
        return count
    starts = np.sort(span.starts)
    return int((np.searchsorted(starts, starts + span.size) - np.arange(count)).max())
