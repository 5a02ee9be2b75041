"""A store seen in another shape, of which little more is read than is asked for."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tilepool.geometry.shapes import Shape
from tilepool.stores.regions import Region, ranges

_MOST_WASTE = 2  # Elements read for each that is wanted.
_FEW_ELEMENTS = 4096


class Readable(Protocol):
    """`chunks` has the edges of its chunks along each axis, if it is read in such."""

    shape: Shape
    dtype: np.dtype
    chunks: Sequence[np.ndarray] | None

    def read(self, region: Region) -> np.ndarray: ...


class _Group(NamedTuple):
    """Axes of the two shapes that hold the same elements."""

    old: slice
    new: slice


def reshaped(store: Readable, shape: Shape) -> Readable:
    return store if store.shape == shape else _Reshaped(store, shape)


class _Reshaped:
    def __init__(self, store: Readable, shape: Shape) -> None:
        self._store, self.shape, self.dtype = store, shape, store.dtype
        self.chunks: Sequence[np.ndarray] | None = None
        # For each count of elements, the most leading axes that have it.
        old, new = (
            {math.prod(lengths[:rank]): rank for rank in range(1, len(lengths) + 1)}
            for lengths in (store.shape, shape)
        )
        ends = [(0, 0), *((old[size], new[size]) for size in old if size in new)]
        pairs = itertools.pairwise(ends)
        self._groups = [_Group(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairs]

    def read(self, region: Region) -> np.ndarray:
        return self._read(ranges(region, self.shape))

    def _read(self, wanted: list[range]) -> np.ndarray:
        box, picks, wastes = [], [], []
        for old, new in self._groups:
            flat = np.ravel_multi_index(np.ix_(*wanted[new]), self.shape[new]).ravel()
            places = np.unravel_index(flat, self._store.shape[old])
            lengths = [np.ptp(place) + 1 for place in places]
            box += [slice(int(place.min()), int(place.max()) + 1) for place in places]
            picks.append(np.ravel_multi_index([p - p.min() for p in places], lengths))
            wastes.append(math.prod(lengths) / len(flat))
        shape = tuple(map(len, wanted))
        if math.prod(wastes) * math.prod(shape) > _MOST_WASTE * math.prod(shape) + _FEW_ELEMENTS:
            worst = range(len(shape))[self._groups[np.argmax(wastes)].new]
            return self._in_halves(wanted, next(dim for dim in worst if shape[dim] > 1))
        values = self._store.read(tuple(box))
        values = values.reshape([math.prod(values.shape[old]) for old, _ in self._groups])
        for axis, pick in enumerate(picks):
            values = values if len(pick) == values.shape[axis] else values.take(pick, axis)
        return values.reshape(shape)

    def _in_halves(self, wanted: list[range], dim: int) -> np.ndarray:
        middle = len(wanted[dim]) // 2
        halves = wanted[dim][:middle], wanted[dim][middle:]
        parts = [self._read([*wanted[:dim], half, *wanted[dim + 1 :]]) for half in halves]
        return np.concatenate(parts, dim)
