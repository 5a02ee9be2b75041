"""The two ends of a stream: tiles out of a source, and finished blocks into a destination."""

from collections.abc import Sequence

import numpy as np

from tilepool.execute.streaming.blocks import Blocks, Panel, Placed, region_shape
from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.source import Source
from tilepool.geometry.shapes import resized
from tilepool.loop.frames import region, tile_shape
from tilepool.loop.passes import Canvas


class Reader:
    """Reads tiles, and decodes each chunk of the source once for all the tiles over it."""

    def __init__(self, source: Source, parts: Sequence[Placed]) -> None:
        self.source, self.chunked = source, bool(source.chunks)
        self.blocks = Blocks(source.shape, parts, dict(enumerate(source.chunks or ())))

    def tile(self, part: int, index: Sequence[int]) -> np.ndarray:
        blocks, frame = self.blocks, self.blocks.frames[part]
        if not self.chunked:
            return self.source.read(region(frame, index, len(blocks.shape)))
        tile = np.empty(tile_shape(blocks.shape, frame), self.source.dtype)
        for key, in_block, in_tile, last in blocks.visit(part, index):
            if key not in blocks.held:
                blocks.held[key] = self.source.read(blocks.region(key))
            tile[in_tile] = (blocks.held.pop(key) if last else blocks.held[key])[in_block]
        return tile


class Writer:
    """Sums tiles into blocks, and writes each block once, when its last tile has come."""

    def __init__(self, out: Destination, canvas: Canvas, parts: Sequence[Placed]) -> None:
        self.out, self.result, self.canvas = out, out.result, canvas
        chunks = out.chunks
        tiled = {old: chunks[new] for old, new in self.result.dims.items()} if chunks else {}
        self.blocks = Blocks(canvas.shape, parts, tiled)
        self._own: list[range | None] = []

    def claim(self, panel: Panel) -> list[int]:
        """Take on the blocks that start in a panel. Returns how far tiles must run to fill them."""
        self._own = [self.blocks.started_by(a, tiles) for a, tiles in enumerate(panel)]
        return [self.blocks.last_tile(a, own) for a, own in enumerate(self._own)]

    def add(self, part: int, index: Sequence[int], pieces: Sequence[np.ndarray]) -> None:
        """Add a tile's result and, if tiles may be skipped, its weights. A skipped one has none."""
        held = self.blocks.held
        for key, in_block, in_tile, last in self.blocks.visit(part, index):
            if not self._owns(key):
                continue
            if pieces and key not in held:
                held[key] = [self._zeros(key, piece) for piece in pieces]
            for total, piece in zip(held.get(key, ()), pieces, strict=False):
                total[in_block] += piece[in_tile]
            if last:
                self._write(key, *held.pop(key, ()))

    def _owns(self, key: Sequence[int]) -> bool:
        return all(own is None or b in own for b, own in zip(key, self._own, strict=False))

    def _zeros(self, key: Sequence[int], piece: np.ndarray) -> np.ndarray:
        block, dims = (
            region_shape(self.blocks.region(key), self.blocks.shape),
            list(self.result.dims),
        )
        return np.zeros(resized(piece.shape, dims, [block[dim] for dim in dims]), piece.dtype)

    def _write(
        self, key: Sequence[int], total: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> None:
        source, result = self.blocks.region(key), self.result
        places = {new: source[old] for old, new in result.dims.items()}
        target = tuple(places.get(dim, slice(None)) for dim in range(len(result.shape)))
        if total is None:
            block = np.full(region_shape(target, result.shape), self.out.fill)
        else:
            block = self._finished(total, weights)
        self.out.write(target, block)

    def _finished(self, total: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        if weights is not None and weights.dtype != bool:
            total /= np.where(weights > 0, weights, 1)
        covered = None if weights is None or weights.all() else self._covered(weights)
        return self.out.finished(self.canvas.settled(total), covered)

    def _covered(self, weights: np.ndarray) -> np.ndarray:
        """Where any tile ran, with the tiled axes where `finish` puts them."""
        olds, news = list(self.result.dims), list(self.result.dims.values())
        front = range(len(olds))
        lengths = [weights.shape[dim] for dim in olds] + [1] * (len(self.result.shape) - len(olds))
        return np.moveaxis(np.moveaxis(weights > 0, olds, front).reshape(lengths), front, news)
