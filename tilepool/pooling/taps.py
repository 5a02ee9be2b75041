"""The two ways to read one element of every window. Each is the one that its backend fuses well."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import along, index_dtype, take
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


def gathered(x: Array, positions: Mapping[int, Array], on_cpu: bool) -> Array:
    """`x` at a vector of `positions` along each of some axes, clamped to its ends."""
    axes = sorted(positions)
    are_neighbours = axes[-1] - axes[0] == len(axes) - 1
    if on_cpu and are_neighbours and has_long_rows(x.shape, axes[-1]):
        return _whole_rows(x, axes[0], [positions[axis] for axis in axes])
    for axis in axes:
        x = take(x, positions[axis], axis)
    return x


def _whole_rows(x: Array, first: int, positions: list[Array]) -> Array:
    """One gather, with the leading axes as its batch, or XLA would copy to put them back."""
    stop = first + len(positions)
    rows = lax.collapse(x, first, stop)
    dtype, lead = index_dtype(rows.shape[first]), tuple(range(first))
    one_row = x[*[slice(None)] * first, *[slice(1)] * len(positions), *[0] * (x.ndim - stop)]
    # Zeros, sharded as `x` is. Unless a plan must read them, `vmap` should batch them too.
    places = jnp.zeros_like(one_row, dtype)
    places = places if being_read.value else places * (one_row == 0).astype(dtype)
    for axis, own in enumerate(positions, first):
        places = places * x.shape[axis] + along(axis, stop, own.clip(0, x.shape[axis] - 1))
    numbers = lax.GatherDimensionNumbers(tuple(range(stop, x.ndim)), (first,), (first,), lead, lead)
    sizes = (*(jax.core.min_dim(1, n) for n in rows.shape[: first + 1]), *x.shape[stop:])
    return lax.gather(rows, places[..., None], numbers, sizes, mode="promise_in_bounds")
