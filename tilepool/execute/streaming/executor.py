"""Runs passes from stores into stores. What lies between two passes is kept in NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import Array

from tilepool.execute.job import Read
from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.ends import Writer
from tilepool.execute.streaming.pipeline import Pipeline
from tilepool.execute.streaming.source import Source
from tilepool.geometry.shapes import Shape
from tilepool.loop.passes import Pass, Role

# A destination stands for an output that has been written.
Stored: TypeAlias = Source | Destination | np.ndarray | Array


class BetweenStores:
    """`skip` is shown the tiles that a pass reads, and `advance` counts those that are done."""

    def __init__(
        self,
        outs: Sequence[Destination],
        skip: Callable[[list[np.ndarray]], object] | None,
        advance: Callable[[int], object],
        needs_every_tile: bool,
    ) -> None:
        self._outs, self._skip, self._advance = outs, skip, advance
        self._needs_every_tile = needs_every_tile

    def run(self, one: Pass, reads: Sequence[Read]) -> list[Stored]:
        outs = {
            i: self._outs[c.number] for i, c in enumerate(one.canvases) if c.role is Role.OUTPUT
        }
        writers = {i: functools.partial(Writer, out) for i, out in outs.items()}
        sources = [self._source(*read) for read in reads]
        kept = Pipeline(one, sources, writers, self._skip, self._needs_every_tile).run(
            self._advance
        )
        return [outs[i] if i in outs else kept[i] for i in range(len(one.canvases))]

    def _source(self, buffer: Stored, shape: Shape) -> Source:
        if isinstance(buffer, Source) and buffer.shape == shape:
            return buffer
        return Source("A stored value", _values(buffer).reshape(shape))

    def whole(self, buffer: Stored, shape: Shape) -> Array:
        return jax.device_put(_values(buffer).reshape(shape))

    def output(self, buffer: Stored, shape: Shape) -> Stored:
        return buffer if isinstance(buffer, Destination) else self.whole(buffer, shape)


def _values(buffer: Stored) -> np.ndarray:
    if isinstance(buffer, Source):
        return buffer.read((slice(None),) * len(buffer.shape))
    return np.asarray(buffer)
