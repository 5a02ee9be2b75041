"""The part of a value that each tile needs, and the window of fixed length that holds it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tilepool.geometry.link import Interval, ceil_div
from tilepool.geometry.shapes import Shape


class Track(NamedTuple):
    """Where a tiled axis lies in a value: index i of `dim` is at position i // inner % length.

    After a reshape, one `dim` can hold several axes. A negative `dim` is one that a reduction
    removes.
    """

    dim: int
    length: int
    inner: int = 1

    @property
    def extent(self) -> int:
        return self.length * self.inner

    def regrouped(self, inner: int) -> "Track":
        """The same elements, with `inner` of them to a position."""
        return Track(self.dim, self.extent // inner, inner)

    def overlaps(self, other: "Track") -> bool:
        return self.dim == other.dim and self.inner < other.extent and other.inner < self.extent


class Window(NamedTuple):
    """The i-th tile along an axis holds `size` positions of a track, from `starts[i]`."""

    track: Track
    size: int
    starts: np.ndarray

    def refined(self, inner: int) -> "Window":
        factor = self.track.inner // inner
        return Window(self.track.regrouped(inner), self.size * factor, self.starts * factor)


@dataclasses.dataclass(frozen=True, eq=False)
class Need:
    """Positions of a track that must hold their untiled values, from `first` up to `stop`.

    The arrays have a column for each tile, and a row for each grid that a planner tries. A tile
    that needs nothing has `first` at the track's end and `stop` at 0. The window is the shortest
    that holds them, unless one grid has been given a `wider` one.
    """

    track: Track
    first: np.ndarray
    stop: np.ndarray
    wider: Window | None = None

    @classmethod
    def of(cls, track: Track, positions: Interval, idle: np.ndarray | bool = False) -> "Need":
        """Those `positions` that exist, in the tiles that are not `idle`."""
        first, stop = np.maximum(positions.first, 0), np.minimum(positions.stop, track.length)
        empty = idle | (stop <= first)
        if empty.any():
            first, stop = np.where(empty, track.length, first), np.where(empty, 0, stop)
        return cls(track, first, stop)

    @property
    def positions(self) -> Interval:
        return Interval(self.first, self.stop)

    @property
    def idle(self) -> np.ndarray:
        return self.stop == 0

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The length of the window, for each grid."""
        if self.wider:
            return np.array([self.wider.size])
        return (self.stop - self.first).max(1, initial=0)

    @functools.cached_property
    def shares(self) -> np.ndarray:
        return self.sizes / self.track.length

    @property
    def filled(self) -> "Need":
        """All of the window. It starts where the need does, unless it would pass the end."""
        sizes = self.sizes[:, None]
        first = np.minimum(self.first, self.track.length - sizes)
        return Need.of(self.track, Interval(first, first + sizes), self.idle)

    @functools.cached_property
    def window(self) -> Window:
        if self.wider:
            return self.wider
        (size,), (first,) = self.sizes.tolist(), self.first
        return Window(self.track, size, np.minimum(first, self.track.length - size))

    @property
    def has_slack(self) -> bool:
        """Whether some tile's window holds positions that it does not need."""
        return bool((self.stop - self.first < self.window.size).any())

    def on(self, track: Track) -> "Need":
        """The same positions of another track."""
        return self if track == self.track else Need(track, self.first, self.stop)

    def within(self, window: Window) -> "Need":
        """The same positions in a window that holds them, perhaps one of another value."""
        own = window if window.track == self.track else window._replace(track=self.track)
        return Need(self.track, self.first, self.stop, own)

    def regrouped(self, inner: int) -> "Need":
        """The positions that hold the same elements, with `inner` of them to a position."""
        if inner == self.track.inner:
            return self
        first, stop = self.first * self.track.inner, self.stop * self.track.inner
        return Need(self.track.regrouped(inner), first // inner, ceil_div(stop, inner))

    def regrouped_as(self, dim: int, length: int) -> "Need":
        """The same need, in a view that gives its track a `dim` of that `length` to itself."""
        factor = length // self.track.length
        return Need(Track(dim, length), self.first * factor, self.stop * factor)

    def joined(self, other: "Need", most_gap: float) -> "Need | None":
        """One need for both, unless a tile would have to bridge `most_gap` of the track."""
        if (self.track.dim, self.track.extent) != (other.track.dim, other.track.extent):
            return None
        if self.first is other.first and self.stop is other.stop and self.track == other.track:
            return self
        inner = math.lcm(self.track.inner, other.track.inner)
        one, two = self.regrouped(inner), other.regrouped(inner)
        first, stop = np.minimum(one.first, two.first), np.maximum(one.stop, two.stop)
        gaps = np.maximum(one.first, two.first) - np.minimum(one.stop, two.stop)
        gap = gaps.max(initial=0, where=~(one.idle | two.idle))
        return Need(one.track, first, stop) if gap <= most_gap * one.track.length + 1 else None


# One entry for each grid axis. None stands for all of the value along that axis.
type Needs = tuple[Need | None, ...]
type Windows = Sequence[Window | None]


def windows_of(needs: Iterable[Need | None]) -> list[Window | None]:
    return [None if need is None else need.window for need in needs]


def window_shape(shape: Shape, windows: Windows) -> Shape:
    """What a tile holds of a value of `shape`."""
    lengths = list(shape)
    for window in windows:
        if window and (dim := window.track.dim) >= 0:
            lengths[dim] = lengths[dim] // window.track.length * window.size
    return tuple(lengths)


class View(NamedTuple):
    """A shape in which each window has a dim of its own."""

    shape: Shape
    dims: list[int | None]


def view_of(shape: Shape, windows: Windows) -> View:
    """The view of what a tile holds of a value of `shape`."""
    lengths: list[int] = []
    dims: list[int | None] = [None] * len(windows)
    for dim, rest in enumerate(shape):
        here = [(w.track.inner, a, w) for a, w in enumerate(windows) if w and w.track.dim == dim]
        for inner, a, window in sorted(here, key=lambda entry: entry[:2], reverse=True):
            if (between := rest // window.track.extent) != 1:
                lengths.append(between)
            dims[a], rest = len(lengths), inner
            lengths.append(window.size)
        if not here or rest != 1:
            lengths.append(rest)
    return View(tuple(lengths), dims)


def whole_window(track: Track, tiles: int) -> Window:
    return Window(track, track.length, np.zeros(tiles, int))
