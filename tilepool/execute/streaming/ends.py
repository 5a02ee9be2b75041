"""The two ends of a pass: tiles out of a store, and whole blocks into one."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tilepool.execute.streaming.blocks import Blocks, Place
from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.panels import Panel
from tilepool.geometry.shapes import resized
from tilepool.loop.passes import Canvas
from tilepool.stores.regions import Region, region_shape, within
from tilepool.stores.reshaped import Readable

# Gets a block with the sums of its tiles' results and weights, or with none if no tile ran.
type Deliver = Callable[[Place, Sequence[np.ndarray]], None]


class Reader:
    """Reads tiles. If it `caches`, each chunk is decoded once for all of a panel's tiles."""

    def __init__(self, store: Readable, blocks: Blocks, caches: bool) -> None:
        self._store, self._blocks, self._caches = store, blocks, caches
        self._held: dict[Place, np.ndarray] = {}
        self._expiries: list[tuple[Place, Place]] = []  # A heap of last tiles and their blocks.

    def forget(self) -> None:
        self._held.clear()
        self._expiries.clear()

    def tile(self, place: Place, panel: Panel) -> np.ndarray:
        window = self._blocks.window(place)
        if not self._caches:
            return self._store.read(window)
        while self._expiries and self._expiries[0][0] < place:
            self._held.pop(heapq.heappop(self._expiries)[1], None)
        tile = np.empty(region_shape(window, self._store.shape), self._store.dtype)
        for block in self._blocks.under(place):
            region = self._blocks.region(block)
            ends = (tiles[-1] for tiles in panel.running)
            last = tuple(map(min, self._blocks.last_tile(block), ends))
            if block not in self._held:
                self._held[block] = self._store.read(region)
                heapq.heappush(self._expiries, (last, block))
            values = self._held.pop(block) if last == place else self._held[block]
            tile[within(window, region)] = values[within(region, window)]
        return tile


class Writer:
    """Sums tiles into blocks, and delivers each block once, when its last tile has come."""

    def __init__(self, blocks: Blocks, deliver: Deliver) -> None:
        self._blocks, self._deliver = blocks, deliver
        self._held: dict[Place, list[np.ndarray]] = {}

    def open_blocks(self, place: Place, panel: Panel, done: Place) -> list[Place]:
        """The panel's blocks under a tile, but for those whose last tile is `done`."""
        axes = zip(self._blocks.axes, panel.own, strict=True)
        firsts = [(axis.first_tile, own) for axis, own in axes]
        return [
            block
            for block in self._blocks.under(place)
            if all(
                own.start <= first[b] < own.stop
                for (first, own), b in zip(firsts, block, strict=True)
            )
            and self._blocks.last_tile(block) > done
        ]

    def add(self, place: Place, blocks: Sequence[Place], pieces: Sequence[np.ndarray]) -> None:
        """A tile that was left out has no `pieces`."""
        for block in blocks:
            if pieces:
                self._add_to(block, place, pieces)
            if self._blocks.last_tile(block) == place:
                self._deliver(block, self._held.pop(block, ()))

    def _add_to(self, block: Place, place: Place, pieces: Sequence[np.ndarray]) -> None:
        region, window = self._blocks.region(block), self._blocks.window(place)
        parts = [np.asarray(piece[within(window, region)]) for piece in pieces]
        if self._blocks.has_one_tile(block):
            self._held[block] = parts
            return
        if block not in self._held:
            dims = [dim for dim, own in enumerate(region) if own.start is not None]
            lengths = [region[dim].stop - region[dim].start for dim in dims]
            self._held[block] = [np.zeros(resized(p.shape, dims, lengths), p.dtype) for p in parts]
        for total, part in zip(self._held[block], parts, strict=True):
            total[within(region, window)] += part


class Finisher:
    """Turns the sums of a block of an output into what its destination gets."""

    def __init__(self, out: Destination, canvas: Canvas, blocks: Blocks) -> None:
        self._out, self._result, self._canvas, self._blocks = out, out.result, canvas, blocks

    def __call__(self, block: Place, sums: Sequence[np.ndarray]) -> None:
        region = self._blocks.region(block)
        for slab in self._slabs(region):
            self._write(slab, [np.asarray(total[within(region, slab)]) for total in sums])

    def _slabs(self, region: Region) -> Iterator[Region]:
        """Parts of a block, where `finish` makes it larger, that take no more than it does."""
        result, given = self._result, self._result.given
        growth = math.prod(result.shape) * self._out.dtype.itemsize // max(1, 4 * given.size)
        if growth <= 2 or not result.dims:
            yield region
            return
        (old, new), *_ = result.dims.items()
        edges = np.linspace(region[old].start, region[old].stop, growth + 1).astype(int)
        if chunks := self._out.chunks:
            inner = chunks[new][np.searchsorted(chunks[new], edges[1:-1])].clip(max=edges[-1])
            edges = np.array([edges[0], *inner, edges[-1]])
        for start, stop in itertools.pairwise(np.unique(edges).tolist()):
            yield (*region[:old], slice(start, stop), *region[old + 1 :])

    def _write(self, source: Region, sums: Sequence[np.ndarray]) -> None:
        result = self._result
        places = {new: source[old] for old, new in result.dims.items()}
        target = tuple(places.get(dim, slice(None)) for dim in range(len(result.shape)))
        if sums:
            self._out.write(target, self._finished(*sums))
        else:
            self._out.write(target, np.full(region_shape(target, result.shape), self._out.fill))

    def _finished(self, total: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        if weights is not None and weights.dtype != bool:
            total = total / np.where(weights > 0, weights, 1)
        covered = None if weights is None or weights.all() else self._covered(weights)
        # A block of one tile is a view of what JAX gave, but `finish` may work in place.
        total = np.require(total, requirements="W") if self._result.finish else total
        return self._out.finished(self._canvas.settled(total), covered)

    def _covered(self, weights: np.ndarray) -> np.ndarray:
        """Where any tile ran, with the tiled axes where `finish` puts them."""
        olds, news = list(self._result.dims), list(self._result.dims.values())
        front = range(len(olds))
        lengths = [weights.shape[dim] for dim in olds] + [1] * (len(self._result.shape) - len(olds))
        return np.moveaxis(np.moveaxis(weights > 0, olds, front).reshape(lengths), front, news)
