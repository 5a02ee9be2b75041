"""Lets compiled passes read their tiles from stores on the host, which are never held whole."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array

from tilepool.execute.job import Buffer, Executor, Read
from tilepool.geometry.shapes import Shape
from tilepool.loop import frames
from tilepool.loop.frames import Frame
from tilepool.loop.passes import Part, Pass
from tilepool.stores.reshaped import Readable, reshaped
from tilepool.stores.source import Source


class FromStores:
    """Takes the reads of each `Source` into the tiles, and leaves the rest to `executor`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def run(self, one: Pass, reads: Sequence[Read]) -> list[Buffer]:
        stores = {i: reshaped(*r) for i, r in enumerate(reads) if isinstance(r.buffer, Source)}
        arrays = [i for i in range(len(reads)) if i not in stores]
        rest = one._replace(
            parts=[_reading(stores, part) for part in one.parts],
            handed_on=tuple(arrays.index(i) for i in one.handed_on if i in arrays),
        )
        results = self._executor.run(rest, [reads[i] for i in arrays])
        canvases, handed_on = results[: len(one.canvases)], iter(results[len(one.canvases) :])
        return canvases + [
            reads[i].buffer if i in stores else next(handed_on) for i in one.handed_on
        ]

    def whole(self, buffer: Buffer, shape: Shape) -> Array:
        return self._executor.whole(loaded(buffer), shape)

    def output(self, buffer: Buffer, shape: Shape) -> Buffer:
        return self._executor.output(loaded(buffer), shape)


def loaded(buffer: Buffer) -> Buffer:
    """An array in place of a store."""
    return _tile(buffer, (), np.zeros(0, np.int32)) if isinstance(buffer, Source) else buffer


def _reading(stores: Mapping[int, Readable], part: Part) -> Part:
    def on_tile(index: Array, *others: Array) -> Sequence[Array]:
        tiles = list(others)
        for i, store in stores.items():
            inside = frames.inside(part.reads[i], store.shape)
            tiles.insert(
                i, frames.reframed(_tile(store, inside, index), inside, part.reads[i], index)
            )
        return part.fn(index, *tiles)

    reads = [frame for i, frame in enumerate(part.reads) if i not in stores]
    return dataclasses.replace(part, reads=reads, fn=on_tile)


@dataclasses.dataclass(frozen=True)
class _TileReader:
    """Equal from one trace to the next, so that an eager call compiles once."""

    store: Readable
    frame: Frame

    def __call__(self, index: Array) -> np.ndarray:
        place = np.asarray(index).tolist()
        return self.store.read(frames.region(self.frame, place, len(self.store.shape)))


def _tile(store: Readable, frame: Frame, index: Array | np.ndarray) -> Array:
    tile = jax.ShapeDtypeStruct(frames.tile_shape(store.shape, frame), store.dtype)
    return jax.pure_callback(_TileReader(store, frame), tile, index, vmap_method="sequential")
