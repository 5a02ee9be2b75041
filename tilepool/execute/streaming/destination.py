"""The way out of a stream: a store that is known to take a result and to keep it."""

import math
import mmap
import zlib
from typing import NamedTuple

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import ArrayLike

from tilepool.execute.streaming.finish import Finished
from tilepool.geometry.shapes import resized
from tilepool.stores.adapters import adapted
from tilepool.stores.backing import Backing, bases
from tilepool.stores.casts import converted, richness, unmasked
from tilepool.stores.kinds import Foreign, Store, chunk_edges, is_from, wrapped
from tilepool.stores.regions import Region, everything, ranges

_MOST_LANDMARKS = 4


class Landmark(NamedTuple):
    """A block that was written, by which a resumed stream knows its `out` again."""

    ends: list[tuple[int, int]]
    checksum: int

    def packed(self) -> np.ndarray:
        return np.array([self.checksum, *np.ravel(self.ends)], np.int64)

    @classmethod
    def unpacked(cls, numbers: np.ndarray) -> "Landmark":
        return cls(numbers[1:].reshape(-1, 2).tolist(), int(numbers[0]))


class Destination:
    """A leaf of `out`. `fill` is `fill_value` in its dtype, where tiles may be skipped.

    If it is `watched`, it keeps `landmarks`: the first block that holds different values, and
    the first of each value that fills a block.
    """

    def __init__(
        self,
        name: str,
        store: Store,
        result: Finished,
        fill_value: ArrayLike | None,
        watched: bool,
    ) -> None:
        store = adapted(name, store)
        _require_a_fit(name, store, result)
        if _is_read_only(store):
            raise ValueError(
                f'{name} is read-only.\nOpen it with mode "r+", or pass a NumPy array.'
            )
        if loss := _how_writes_are_lost(store):
            raise ValueError(f"{name} {loss}")
        self.name, self.result, self._store = name, result, store
        self.dtype, self.landmarks = np.dtype(store.dtype), dict[str, Landmark]()
        self._keeps_landmarks = watched and hasattr(store, "__getitem__")
        self.chunks = chunk_edges(store, writing=True)
        self.backing = Backing(store, _backing)
        self.fill = (
            np.zeros((), store.dtype) if fill_value is None else self._checked_fill(fill_value)
        )

    def _checked_fill(self, fill_value: ArrayLike) -> np.ndarray:
        repair = f"Choose a number that {self.name} can hold."
        fill = unmasked(fill_value, "fill_value", repair)
        tiled = list(self.result.dims.values())
        position = resized(self.result.shape, tiled, [1] * len(tiled))
        lengths = zip(reversed(fill.shape), reversed(position), strict=False)
        if fill.ndim > len(position) or any(own not in (1, n) for own, n in lengths):
            raise ValueError(
                f"fill_value has shape {fill.shape}, but one position of {self.name} has "
                f"{position}.\nGive one number, or an array that broadcasts to that shape."
            )
        return converted(fill, self._store.dtype, "fill_value", repair)

    def finished(self, block: np.ndarray, covered: np.ndarray | None = None) -> np.ndarray:
        """A block as it is stored: after `finish`, and with `fill` where it is not `covered`."""
        if self.result.finish:
            repair = "Fill them inside finish, as in block.filled(0)."
            block = unmasked(self.result.finish(block), "The result of finish", repair)
        if covered is not None:  # What finish makes of an empty position need not fit.
            block = np.where(covered, block, np.zeros((), block.dtype))
        repair = f"Give {self.name} a wider dtype, or convert on purpose with finish=."
        block = converted(block, self._store.dtype, "The result", repair)
        return block if covered is None else np.where(covered, block, self.fill)

    def write(self, region: Region, block: np.ndarray) -> None:
        with self.backing.lock:
            self._store[region] = block
        if self._keeps_landmarks and block.size and "varied" not in self.landmarks:
            first = block.flat[0]
            is_even = (block == first).all() or (block != block).all()
            kind = str(first) if is_even else "varied"
            if kind not in self.landmarks and (
                len(self.landmarks) < _MOST_LANDMARKS or not is_even
            ):
                ends = [(own.start, own.stop) for own in ranges(region, self.result.shape)]
                self.landmarks[kind] = Landmark(ends, self._checksum(ends))

    def _checksum(self, ends: list[tuple[int, int]]) -> int:
        with self.backing.lock:
            return zlib.crc32(np.asarray(self._store[tuple(slice(*e) for e in ends)]).tobytes())

    def best_landmark(self) -> Landmark:
        """Its ends are all zero if there is none."""
        nowhere = Landmark([(0, 0)] * len(self.result.shape), 0)
        return self.landmarks.get("varied", next(iter(self.landmarks.values()), nowhere))

    def still_has(self, landmark: Landmark) -> bool:
        return not np.any(landmark.ends) or self._checksum(landmark.ends) == landmark.checksum

    def write_whole(self, value: ArrayLike) -> None:
        self.write(everything(self.result.shape), self.finished(np.asarray(value)))


def _require_a_fit(name: str, store: Store, result: Finished) -> None:
    if tuple(getattr(store, "shape", (None,))) != result.shape:
        raise ValueError(
            f"{name} has shape {getattr(store, 'shape', None)}, but the result has {result.shape}."
            "\nAllocate it with the output_shape and output_dtype of plan_tiles(...)."
        )
    if richness(store.dtype) < richness(result.dtype):
        raise ValueError(
            f"{name} has dtype {store.dtype}, which would truncate the {result.dtype} result.\n"
            f"Allocate {result.dtype}, or convert on purpose with finish=."
        )


def _is_read_only(store: Store) -> bool:
    if isinstance(store, np.ndarray):
        return not store.flags.writeable
    if isinstance(store, jax.Array) or not hasattr(store, "__setitem__"):
        return True
    return (
        getattr(store, "read_only", False)
        or getattr(getattr(store, "file", None), "mode", "") == "r"
    )


def _backing(store: Store) -> list[Store]:
    """What a wrapper may write to. A smaller array, such as a table of colours, is not that."""
    return [inner for inner in wrapped(store) if math.prod(inner.shape) >= math.prod(store.shape)]


def _how_writes_are_lost(store: Foreign, outer: tuple[int, ...] = ()) -> str | None:
    """The cause and its repair, if the store accepts values that it does not then keep."""
    if isinstance(store, np.ndarray):
        return _how_an_array_loses_writes(store)
    if is_from(store, "dask"):
        return (
            "is a dask array, which records writes in its graph and stores nothing.\n"
            "Pass the array behind it, such as zarr.open(path, mode='r+')."
        )
    # Only the lazy arrays inside a variable have this method.
    if is_from(store, "xarray") and hasattr(type(store), "get_duck_array"):
        return (
            "is an xarray variable opened from a file, and xarray writes to a copy in memory.\n"
            "Open the array itself for writing, with zarr, h5py or netCDF4."
        )
    if is_from(store, "netCDF4") and store.scale and not richness(store.dtype):
        attributes = vars(store)
        if attributes.get("scale_factor", 1) != 1 or attributes.get("add_offset", 0) != 0:
            return (
                "packs values into integers, where those out of range wrap around.\n"
                "Call its set_auto_scale(False), and pack the result with finish=."
            )
    outer = (*outer, id(store))
    losses = [_how_writes_are_lost(s, outer) for s in _backing(store) if id(s) not in outer]
    return losses[0] if losses and all(losses) else None


def _how_an_array_loses_writes(array: np.ndarray) -> str | None:
    # An mmap tells its access mode only in its repr.
    if any(isinstance(base, mmap.mmap) and "ACCESS_COPY" in repr(base) for base in bases(array)):
        return 'is mapped copy-on-write, so nothing would reach its file.\nOpen it with mode "r+".'
    if isinstance(array, np.ma.MaskedArray) and array.hardmask and np.ma.is_masked(array):
        return "has a hard mask, under which writes are dropped.\nCall its soften_mask() first."
    low, high = byte_bounds(array)
    repeats = any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
    if array.size and (repeats or high - low < array.nbytes):
        return "is a view whose elements share memory with each other.\nPass a copy of it."
    return None
