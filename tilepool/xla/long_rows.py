"""Gives a thin convolution rows long enough for a CPU under jaxlib 0.10 to use all its threads.

That version shares out the columns of a convolution, but not its rows or its batch, so a narrow
tile runs on one thread. Here its planes, and bands of their rows, are laid side by side:

    a a a
    a a a       a a a . b b b .     The gaps hold the zeros that pad both neighbours,
    b b b  ->   a a a . b b b .     and each band repeats the rows that it shares with the next.
    b b b
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array, lax

from tilepool.arrays import take
from tilepool.geometry.link import ceil_div

Convolve: TypeAlias = Callable[[Array, Array, Mapping[str, Any]], Array]
_SHARES_ONLY_COLUMNS = jaxlib.__version__.startswith("0.10.")
_MOST_CHANNELS_OF_ANOTHER_KERNEL = 16  # XLA has its own for so few, which does share out rows.
# In multiplications for one row of the result. A thread takes about two million at a time.
_ROW_FOR_TWO_THREADS, _SHORT_ROW, _LONG_ROW = 2**22, 2**23, 2**25
_LOWEST_BAND = 8
_MOST_WASTE = 0.25  # Of repeated rows and of gaps. The plan's margin must cover their memory.


@dataclasses.dataclass(frozen=True)
class _Axis:
    length: int
    extent: int
    stride: int
    low: int
    high: int

    @property
    def count(self) -> int:
        return (self.low + self.length + self.high - self.extent) // self.stride + 1

    @property
    def is_pointwise(self) -> bool:
        return (self.extent, self.stride, self.low, self.high) == (1, 1, 0, 0)

    @property
    def pitch(self) -> int:
        """From the results of one piece to those of the next, if they lie side by side."""
        return max(self.count, ceil_div(self.length + max(0, self.low, self.high), self.stride))


def in_long_rows(
    convolve: Convolve, planes: Array, kernel: Array, params: Mapping[str, Any]
) -> Array | None:
    """An ungrouped 2-d convolution of (batch, planes, rows, columns, channels), if it pays."""
    if not _may_run_on_one_thread(planes, kernel, params):
        return None
    down, across = (_axis(planes, kernel, params, number) for number in range(2))
    work, count = across.count * kernel.size, planes.shape[1]
    if not 0 < work < _SHORT_ROW or down.count < 1:
        return None
    if down.is_pointwise and across.is_pointwise:
        row = convolve(lax.collapse(planes, 1, 4)[:, None], kernel, params)
        return row.reshape(*planes.shape[:4], kernel.shape[-1])
    if across.pitch > (1 + _MOST_WASTE) * across.count:
        return None
    lowest = max(_LOWEST_BAND, (down.extent / down.stride - 1) / _MOST_WASTE)
    bands = max(1, min(ceil_div(_LONG_ROW, work * count), int(down.count / lowest)))
    if count * bands == 1 or count * bands * work < _ROW_FOR_TWO_THREADS:
        return None
    height = ceil_div(down.count, bands)
    ends = (0, 0), (across.low, max(0, across.extent - across.stride - across.low))
    joined = _joined(_cut(planes, down, height), across)
    result = convolve(joined, kernel, {**params, "padding": ends})
    return _put_back(result, count, down, across)


def _may_run_on_one_thread(planes: Array, kernel: Array, params: Mapping[str, Any]) -> bool:
    return (
        _SHARES_ONLY_COLUMNS
        and set(params["lhs_dilation"]) == {1}
        and not any(map(jax.export.is_symbolic_dim, planes.shape[1:]))
        and max(kernel.shape[2:]) > _MOST_CHANNELS_OF_ANOTHER_KERNEL
    )


def _axis(planes: Array, kernel: Array, params: Mapping[str, Any], number: int) -> _Axis:
    extent = (kernel.shape[number] - 1) * params["rhs_dilation"][number] + 1
    stride, ends = params["window_strides"][number], params["padding"][number]
    return _Axis(planes.shape[2 + number], extent, stride, *ends)


def _cut(planes: Array, down: _Axis, height: int) -> Array:
    """As (batch, rows, planes, bands, columns, channels), for results of `height` rows."""
    firsts = np.arange(0, down.count, height) * down.stride - down.low
    rows = np.arange((height - 1) * down.stride + down.extent)[:, None] + firsts
    exists = (rows >= 0) & (rows < down.length)
    bands = take(planes, rows.astype(np.int32), 2)
    bands = jnp.where(exists[None, None, ..., None, None], bands, np.zeros((), planes.dtype))
    return bands.swapaxes(1, 2)


def _joined(pieces: Array, across: _Axis) -> Array:
    gaps = [(0, 0, 0)] * 4 + [(0, across.pitch * across.stride - across.length, 0), (0, 0, 0)]
    return lax.collapse(lax.pad(pieces, np.zeros((), pieces.dtype), gaps), 2, 5)


def _put_back(joined: Array, planes: int, down: _Axis, across: _Axis) -> Array:
    batch, height, _, channels = joined.shape
    bands = ceil_div(down.count, height)
    pieces = joined[:, :, : planes * bands * across.pitch]
    pieces = pieces.reshape(batch, height, planes, bands, across.pitch, channels)
    return lax.collapse(jnp.moveaxis(pieces, 1, 3), 2, 4)[:, :, : down.count, : across.count]
