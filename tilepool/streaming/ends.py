"""The two ends of a stream: tiles out of a source, and finished blocks into a destination."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilepool.loop.frames import Frame, tile_shape
from tilepool.loop.passes import Canvas
from tilepool.streaming.blocks import Blocks, Panel, region, region_shape
from tilepool.streaming.stores import chunk_shape, converted
from tilepool.tiling.finish import Finished


class Reader:
    """Reads tiles, and decodes each chunk of the source once for all the tiles over it."""

    def __init__(self, source: Any, dtype: Any, frames: Sequence[Frame]) -> None:
        self.source, self.dtype = source, dtype
        chunks = chunk_shape(source, writing=False)
        self.chunked = bool(chunks)
        self.blocks = Blocks(source.shape, frames, dict(enumerate(chunks or ())))

    def tile(self, part: int, index: Sequence[int]) -> np.ndarray:
        blocks, frame = self.blocks, self.blocks.frames[part]
        if not self.chunked:
            return np.array(self.source[region(frame, index, len(blocks.shape))], self.dtype)
        tile = np.empty(tile_shape(blocks.shape, frame), self.dtype)
        for key, in_block, in_tile, last in blocks.visit(part, index):
            if key not in blocks.held:
                blocks.held[key] = np.asarray(self.source[blocks.region(key)])
            tile[in_tile] = (blocks.held.pop(key) if last else blocks.held[key])[in_block]
        return tile


class Writer:
    """Sums tiles into blocks, and writes each block once, when its last tile has come."""

    def __init__(
        self, out: Any, result: Finished, fill_value: Any, canvas: Canvas, frames: Sequence[Frame]
    ) -> None:
        self.out, self.result, self.fill_value, self.canvas = out, result, fill_value, canvas
        chunks = chunk_shape(out, writing=True)
        tiled = {old: chunks[new] for old, new in result.dims.items()} if chunks else {}
        self.blocks = Blocks(canvas.shape, frames, tiled)
        self._own: list[range | None] = []

    def claim(self, panel: Panel | None) -> list[int]:
        """Take on the blocks that start in a panel. Returns how far tiles must run to fill them."""
        self._own = [self.blocks.started_by(a, tiles) for a, tiles in enumerate(panel or ())]
        return [self.blocks.last_tile(a, own) for a, own in enumerate(self._own)]

    def add(self, part: int, index: Sequence[int], pieces: Sequence[np.ndarray]) -> None:
        """Add a tile's result and, if tiles may be skipped, its weights. A skipped one has none."""
        blocks = self.blocks
        for key, in_block, in_tile, last in blocks.visit(part, index):
            if any(
                own is not None and b not in own for b, own in zip(key, self._own, strict=False)
            ):
                continue
            if pieces and key not in blocks.held:
                shape = region_shape(blocks.region(key), blocks.shape)
                blocks.held[key] = [
                    np.zeros(
                        [n if i in self.result.dims else p.shape[i] for i, n in enumerate(shape)],
                        p.dtype,
                    )
                    for p in pieces
                ]
            for total, piece in zip(blocks.held.get(key, ()), pieces, strict=False):
                total[in_block] += piece[in_tile]
            if last:
                self._write(key, *blocks.held.pop(key, ()))

    def _write(self, key: Sequence[int], total: Any = None, weights: Any = None) -> None:
        source, result = self.blocks.region(key), self.result
        places = {new: source[old] for old, new in result.dims.items()}
        target = tuple(places.get(dim, slice(None)) for dim in range(len(result.shape)))
        if total is None:
            self.out[target] = np.full(
                region_shape(target, result.shape), self.fill_value, self.out.dtype
            )
            return
        if weights is not None and weights.dtype != bool:
            total /= np.where(weights > 0, weights, 1)
        block = self.canvas.settled(total)
        block = converted(
            result.finish(block) if result.finish else block, self.out.dtype, "The result"
        )
        if weights is not None and not weights.all():
            olds, news = list(result.dims), list(result.dims.values())
            covered = np.moveaxis(weights > 0, olds, range(len(olds))).reshape(
                [weights.shape[d] for d in olds] + [1] * (block.ndim - len(olds))
            )
            block = np.where(np.moveaxis(covered, range(len(news)), news), block, self.fill_value)
        self.out[target] = block
