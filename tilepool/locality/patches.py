"""What one tile holds of a value: array code for the windows of `windows.py`."""

import dataclasses
import functools
import math
from collections.abc import Container

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import along
from tilepool.geometry.shapes import Shape
from tilepool.locality.windows import (
    Needs,
    Window,
    Windows,
    view_of,
    whole_window,
    window_shape,
    windows_of,
)
from tilepool.loop.frames import entry_of_tile


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """The windows for `needs` in a value of `shape`, in the tile at grid position `index`."""

    shape: Shape
    needs: Needs
    index: Array

    @property
    def window_shape(self) -> Shape:
        return window_shape(self.shape, windows_of(self.needs))

    def start(self, a: int) -> Array | np.int32:
        need = self.needs[a]
        return entry_of_tile(need.window.starts, self.index, a) if need else np.int32(0)

    def axis_on(self, dim: int) -> int | None:
        """The grid axis that has a window along `dim`."""
        return next((a for a, n in enumerate(self.needs) if n and n.track.dim == dim), None)

    def coordinates(self, dim: int) -> Array:
        """The index in the whole value of each element along `dim`."""
        windows = [w if w and w.track.dim == dim else None for w in windows_of(self.needs)]
        own = [w and w._replace(track=w.track._replace(dim=0)) for w in windows]
        view = view_of(self.shape[dim : dim + 1], own)
        whole = view_of(self.shape[dim : dim + 1], [w and whole_window(w.track, 1) for w in own])
        total = jnp.zeros((1,) * len(view.shape), np.int32)
        for i, length in enumerate(view.shape):
            start = self.start(view.dims.index(i)) if i in view.dims else 0
            positions = along(i, total.ndim, jnp.arange(length, dtype=np.int32) + start)
            total += positions * math.prod(whole.shape[i + 1 :])
        return total.ravel()

    def needed(self, axes: Container[int] | None = None) -> Array | None:
        """A mask of the positions that hold untiled values along some grid axes, unless all do."""
        masks = []
        for a, need in enumerate(self.needs):
            if need and need.track.dim >= 0 and need.has_slack and (axes is None or a in axes):
                offsets = (end[0] - need.window.starts for end in need.positions)
                first, stop = (entry_of_tile(offset, self.index, a) for offset in offsets)
                positions = self._positions(a)
                masks.append((positions >= first) & (positions < stop))
        return functools.reduce(jnp.logical_and, masks) if masks else None

    def masked(self, array: Array, filler: object, axes: Container[int] | None = None) -> Array:
        """`array` with `filler` wherever it is not needed."""
        mask = self.needed(axes)
        return array if mask is None else jnp.where(mask, array, np.array(filler, array.dtype))

    def _positions(self, a: int) -> Array:
        """Each element's position in the window along a grid axis."""
        windows, lengths = windows_of(self.needs), self.window_shape
        window = windows[a]
        assert window is not None
        track, size, _ = window
        inner = track.inner
        for other in windows:
            if other and other.track.dim == track.dim and other.track.extent <= track.inner:
                inner = inner // other.track.length * other.size
        elements = jnp.arange(lengths[track.dim], dtype=np.int32)
        positions = elements if lengths[track.dim] == size else elements // inner % size
        return along(track.dim, len(lengths), positions)


def cropped(array: Array, held: Windows, place: Place) -> Array:
    """What `place` needs, from an array that has it in the windows `held`."""
    wanted = windows_of(place.needs)
    # Along a dim that holds two axes, a window may have to be cut before the other can be seen.
    for was_whole in (False, True):
        axes = [
            a
            for a, (old, new) in enumerate(zip(held, wanted, strict=True))
            if new and new.track.dim >= 0 and old is not new and (old is None) == was_whole
        ]
        if axes:
            array = _moved(array, held, place, axes)
            held = [wanted[a] if a in axes else old for a, old in enumerate(held)]
    return array


def _moved(array: Array, held: Windows, place: Place, axes: list[int]) -> Array:
    old, new, offsets = list(held), list(held), {}
    for a in axes:
        need = place.needs[a]
        assert need is not None
        source: Window = held[a] or whole_window(need.track, len(need.window.starts))
        inner = math.gcd(source.track.inner, need.track.inner)
        source, target = source.refined(inner), need.window.refined(inner)
        moves, busy = target.starts - source.starts, ~need.idle[0]
        old[a], new[a], offsets[a] = source, target, np.where(busy, moves, moves[busy][0])
    view, target_view = view_of(place.shape, old), view_of(place.shape, new)
    ends = [(0, 0, 0)] * len(view.shape)
    corner: list[Array | np.int32] = [np.int32(0)] * len(view.shape)
    for a, moves in offsets.items():
        dim = view.dims[a]
        assert dim is not None
        # Only positions that no tile needs can lie outside what is held.
        low = max(0, -int(moves.min()))
        high = max(0, int(moves.max()) + target_view.shape[dim] - view.shape[dim])
        ends[dim], corner[dim] = (low, high, 0), entry_of_tile(moves + low, place.index, a)
    array = array.reshape(view.shape)
    if any(low or high for low, high, _ in ends):
        array = lax.pad(array, lax.full_like(array, 0, shape=()), ends)
    fixed = [int(start) for start in corner if isinstance(start, np.int32)]
    if len(fixed) == len(corner):
        stops = [start + n for start, n in zip(fixed, target_view.shape, strict=True)]
        array = array if array.shape == target_view.shape else lax.slice(array, fixed, stops)
    else:
        array = lax.dynamic_slice(array, corner, target_view.shape, allow_negative_indices=False)
    return array.reshape(window_shape(place.shape, new))
