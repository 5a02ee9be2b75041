"""The two ways to read one element of every window. Each is the one that its backend fuses well."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import index_dtype, take
from tilepool.geometry.windows import Windows
from tilepool.graph.calls import being_read

_SHORTEST_ROW = 16


def padding_read(w: Windows, tap: int) -> tuple[int, int]:
    """How far a tap of the first window lies before the input, and that of the last one past it."""
    first = w.start + tap * w.dilation
    return max(0, -first), max(0, first + (w.count - 1) * w.stride + 1 - w.length)


def strided(x: Array, taps: Mapping[Windows, int]) -> Array:
    """A tap of evenly spaced windows along each of some axes, with zeros for their padding."""
    for w, tap in taps.items():
        low, high = padding_read(w, tap)
        if low or high:
            ends = [(low, high, 0) if axis == w.axis else (0, 0, 0) for axis in range(x.ndim)]
            x = lax.pad(x, np.zeros((), x.dtype), ends)
        first = w.start + tap * w.dilation + low
        x = lax.slice_in_dim(x, first, first + (w.count - 1) * w.stride + 1, w.stride, w.axis)
    return x


def has_long_rows(shape: tuple[int, ...], axis: int, shortest: int = _SHORTEST_ROW) -> bool:
    """Whether what lies behind `axis` can fill a CPU's vector instructions by itself."""
    length = math.prod(shape[axis + 1 :])
    return isinstance(length, int) and length >= shortest


def reads_rows(shape: tuple[int, ...], axes: Sequence[int]) -> bool:
    """Whether a CPU can read positions along these axes as long rows."""
    return max(axes) - min(axes) == len(axes) - 1 and has_long_rows(shape, max(axes))


def gathered(x: Array, positions: Mapping[int, Array], on_cpu: bool) -> Array:
    """`x` at a vector of `positions` along each of some axes, clamped to its ends."""
    if on_cpu and reads_rows(x.shape, list(positions)):
        return stacked_rows(x, {axis: own[:, None] for axis, own in positions.items()})[..., 0]
    for axis in sorted(positions):
        x = take(x, positions[axis], axis)
    return x


def beside_taps(axis: int, rank: int, table: Array | np.ndarray) -> Array:
    """Shape a table of windows by taps to broadcast along one axis and the last."""
    return jnp.expand_dims(table, [dim for dim in range(rank - 1) if dim != axis])


def stacked_rows(x: Array, positions: Mapping[int, Array]) -> Array:
    """From tables of windows by taps for neighbouring axes, all the taps, on a new last axis.

    It is one gather, with the leading axes as its batch, or XLA would copy to put them back.
    """
    first, stop = min(positions), max(positions) + 1
    rows = lax.collapse(x, first, stop)
    dtype, lead = index_dtype(rows.shape[first]), tuple(range(first))
    corner = x[*[slice(None)] * first, *[slice(1)] * len(positions)]
    one_row = corner.astype(bool).any(range(stop, x.ndim))[..., None]
    # Zeros, sharded as `x` is. Unless a plan must read them, `vmap` should batch them too.
    places = jnp.zeros_like(one_row, dtype)
    places = places if being_read.value else places * one_row.astype(dtype)
    for axis in range(first, stop):
        own = positions[axis].clip(0, x.shape[axis] - 1).astype(dtype)
        places = places * x.shape[axis] + beside_taps(axis, stop + 1, own)
    numbers = lax.GatherDimensionNumbers(tuple(range(stop, x.ndim)), (first,), (first,), lead, lead)
    sizes = (*(jax.core.min_dim(1, n) for n in rows.shape[: first + 1]), *x.shape[stop:])
    return lax.gather(rows, places[..., None], numbers, sizes, mode="promise_in_bounds")
