"""One pass of a stream. Reading, computing and writing overlap, each in its own thread."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tilepool.geometry.link import ceil_div
from tilepool.loop.frames import is_shared
from tilepool.loop.passes import Canvas, Part, Pass
from tilepool.streaming.blocks import Panel, region
from tilepool.streaming.ends import Reader, Writer

_BAND_BYTES = 64 * 2**20
_NARROWEST_PANEL = 16  # Tiles. Those on a panel's edge are computed twice.
_STEPS_IN_FLIGHT = 2


class Tile(NamedTuple):
    place: tuple[int, ...]
    counted: bool  # Whether it adds to statistics and aux, which it must do in one panel only.
    skipped: bool
    arrays: list[np.ndarray] | None  # None if there is no need to compute it.


def with_weights(one: Pass) -> Pass:
    """The pass, with a further canvas per image for the weights of the tiles that did run."""
    images = [i for i, canvas in enumerate(one.canvases) if canvas.image]

    def extended(part: Part) -> Part:
        def fn(index: Any, *tiles: Any) -> list[Any]:
            results = list(part.fn(index, *tiles))
            for i in images:
                dims = {span.axis for span in part.writes[i].frame if span}
                shape = [n if dim in dims else 1 for dim, n in enumerate(results[i].shape)]
                results.append(jnp.ones(shape, bool))
            return results

        return dataclasses.replace(
            part, fn=fn, writes=[*part.writes, *(part.writes[i] for i in images)]
        )

    canvases = [*one.canvases, *(one.canvases[i] for i in images)]
    return Pass([extended(part) for part in one.parts], canvases)


def _compiled(body: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`body` under jit, with the weights that it closes over as arguments, not as constants."""
    closed = jax.make_jaxpr(body)(*example)
    step = jax.jit(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))
    return functools.partial(step, jax.device_put(closed.consts))


class Pipeline:
    """`destinations[i](frames)` makes the writer of canvas i. The others are summed in memory."""

    def __init__(
        self,
        one: Pass,
        sources: Sequence[tuple[Any, Any]],
        destinations: dict[int, Callable[..., Writer]],
        step: int | None,
        skip: Callable[[list[np.ndarray]], Any] | None,
        needs_every_tile: bool,
    ) -> None:
        self.skip, self.needs_every_tile = skip if destinations else None, needs_every_tile
        self.canvases: Sequence[Canvas] = one.canvases
        running = with_weights(one) if self.skip else one
        self.routes, self.bodies = running.steps([leaf for _, leaf in sources], step)
        self.readers = [
            Reader(source, leaf.dtype, [route.reads[i] for route in self.routes])
            for i, (source, leaf) in enumerate(sources)
        ]
        self.writers = {
            i: make(one.canvases[i], [route.writes[i] for route in self.routes])
            for i, make in destinations.items()
        }
        self.kept = {
            i: np.zeros(c.shape, c.dtype)
            for i, c in enumerate(one.canvases)
            if i not in destinations
        }
        self._steps: dict[int, Callable[..., Any]] = {}
        self._stopped = threading.Event()

    def _panels(self) -> Iterator[list[Panel]]:
        """Columns of the grid, narrow enough that a band of blocks across one stays small."""
        band = sum(r.blocks.band(r.source.dtype.itemsize) for r in self.readers if r.chunked)
        band += sum(writer.blocks.band(4) for writer in self.writers.values())
        grid = self.routes[0].grid
        widths = list(grid)
        while (
            len(self.routes) == 1
            and band > _BAND_BYTES
            and max(widths[1:], default=0) >= 2 * _NARROWEST_PANEL
        ):
            a = 1 + int(np.argmax(widths[1:]))
            widths[a], band = ceil_div(widths[a], 2), band // 2
        rows = [
            [range(i, min(i + w, n)) for i in range(0, n, w)]
            for n, w in zip(grid, widths, strict=True)
        ]
        for panel in itertools.product(*rows):
            yield [panel, *([range(n) for n in route.grid] for route in self.routes[1:])]

    def _read(self, part: int, own: Panel, indices: Iterator[tuple[int, ...]]) -> list[Tile]:
        """The next tiles, until a step is full. Skipped ones take no room in it."""
        tiles: list[Tile] = []
        room = self.routes[part].step
        for index in indices:
            arrays = [reader.tile(part, index) for reader in self.readers]
            counted = all(i in tiles_along for i, tiles_along in zip(index, own, strict=True))
            skipped = bool(self.skip and self.skip(arrays))
            needed = not skipped or (self.needs_every_tile and bool(self.kept))
            tiles.append(Tile(index, counted, skipped, arrays if needed else None))
            room -= needed
            if not room or self._stopped.is_set() or len(tiles) == 64 * self.routes[part].step:
                break
        return tiles

    def _compute(self, part: int, tiles: Sequence[Tile]) -> Sequence[Any]:
        real = [(tile.place, *tile.arrays) for tile in tiles if tile.arrays is not None]
        if not real:
            return []
        filled = real + real[-1:] * (self.routes[part].step - len(real))
        indices, *stacks = (
            np.stack(c) if len(c) > 1 else np.asarray(c[0])[None] for c in zip(*filled, strict=True)
        )
        arguments = indices.astype(np.int32), np.int32(len(real)), *stacks
        if part not in self._steps:
            self._steps[part] = _compiled(self.bodies[part], *arguments)
        return self._steps[part](*arguments)

    def _write(
        self, part: int, tiles: Sequence[Tile], results: Sequence[Any], advance: Any
    ) -> None:
        frames = self.routes[part].writes
        stacks = [
            np.asarray(r)[None] if is_shared(f) else np.asarray(r)
            for r, f in zip(results, frames, strict=False)
        ]
        computed = zip(*stacks, strict=True)
        for tile in tiles:
            if self._stopped.is_set():
                return
            pieces = () if tile.arrays is None else next(computed)
            for i, total in self.kept.items() if pieces and tile.counted else ():
                total[region(frames[i], tile.place, total.ndim)] += pieces[i]
            weights = pieces[len(self.canvases) :]
            for n, (i, writer) in enumerate(self.writers.items()):
                writer.add(
                    part, tile.place, () if tile.skipped else (pieces[i], *weights[n : n + 1])
                )
            advance(int(tile.counted))

    @contextlib.contextmanager
    def _threads(self) -> Iterator[list[ThreadPoolExecutor]]:
        pools = [ThreadPoolExecutor(1, f"tilepool-{name}") for name in ("read", "write")]
        try:
            yield pools
        finally:
            self._stopped.set()
            for pool in pools:
                pool.shutdown(cancel_futures=True)

    def run(self, advance: Callable[[int], Any]) -> list[Any]:
        """Run every tile, and return the canvases that are kept in memory."""
        with self._threads() as (reading, writing):
            for own in self._panels():
                running = self._begin(own)
                for part, panel in enumerate(running):
                    read = functools.partial(self._read, part, own[part], itertools.product(*panel))
                    self._flow(part, functools.partial(reading.submit, read), writing, advance)
        return [
            jnp.asarray(self.kept[i]) if i in self.kept else None for i in range(len(self.canvases))
        ]

    def _begin(self, own: list[Panel]) -> list[Panel]:
        """Widen a panel by the tiles that reach into its blocks, and announce the result."""
        claims = [w.claim(own[0] if len(own) == 1 else None) for w in self.writers.values()]
        stops = [
            max([tiles.stop, *(claim[a] for claim in claims if claim)])
            for a, tiles in enumerate(own[0])
        ]
        running = [
            [range(tiles.start, stop) for tiles, stop in zip(own[0], stops, strict=True)],
            *own[1:],
        ]
        ends: list[Reader | Writer] = [*self.readers, *self.writers.values()]
        for end in ends:
            end.blocks.expect(running)
        return running

    def _flow(
        self, part: int, read: Callable[[], Future], writing: ThreadPoolExecutor, advance: Any
    ) -> None:
        reads = collections.deque(read() for _ in range(_STEPS_IN_FLIGHT))
        writes: collections.deque[Future] = collections.deque()
        while tiles := reads.popleft().result():
            reads.append(read())
            writes.append(
                writing.submit(self._write, part, tiles, self._compute(part, tiles), advance)
            )
            while writes and (writes[0].done() or len(writes) > _STEPS_IN_FLIGHT):
                writes.popleft().result()
        for future in (*reads, *writes):
            future.result()
