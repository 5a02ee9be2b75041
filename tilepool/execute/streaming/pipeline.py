"""One pass of a stream. Reading, computing and writing overlap, in threads."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tilepool.execute.streaming.blocks import Panel, Placed
from tilepool.execute.streaming.ends import Reader, Writer
from tilepool.execute.streaming.panels import stretches
from tilepool.execute.streaming.source import Source
from tilepool.loop.frames import is_shared, region
from tilepool.loop.passes import Canvas, Part, Pass, Role
from tilepool.xla.internals import ShapedArray, eval_jaxpr

# Two steps run at once, because one seldom keeps every core of a CPU busy.
_THREADS = {"read": 1, "compute": 2, "write": 1}
_STEPS_IN_FLIGHT = 4


class Tile(NamedTuple):
    place: tuple[int, ...]
    counted: bool  # Whether it adds to statistics and aux, which it must do in one panel only.
    skipped: bool
    arrays: list[np.ndarray] | None  # None if there is no need to compute it.


def with_weights(one: Pass) -> Pass:
    """The pass, with a further canvas per image for the weights of the tiles that did run."""
    images = [i for i, canvas in enumerate(one.canvases) if canvas.role is Role.OUTPUT]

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
    return one._replace(parts=[extended(part) for part in one.parts], canvases=canvases)


def _compiled(body: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`body` compiled, with the weights that it closes over as arguments, not as constants."""
    closed = jax.make_jaxpr(body)(*example)
    weights = jax.device_put(closed.consts)
    step = jax.jit(functools.partial(eval_jaxpr, closed.jaxpr))
    executable = step.lower(weights, *example).compile()
    return lambda *arguments: jax.device_get(executable(weights, *arguments))


def _pool(name: str, threads: int) -> ThreadPoolExecutor:
    """Threads with the caller's x64 setting, or JAX in `finish` would drop to 32 bits."""
    x64 = jax.enable_x64.value
    return ThreadPoolExecutor(threads, f"tilepool-{name}", lambda: jax.enable_x64(x64).__enter__())


class Pipeline:
    """`destinations[i](frames)` makes the writer of canvas i. The others are summed in memory."""

    def __init__(
        self,
        one: Pass,
        sources: Sequence[Source],
        destinations: Mapping[int, Callable[..., Writer]],
        skip: Callable[[list[np.ndarray]], Any] | None,
        needs_every_tile: bool,
    ) -> None:
        self.skip, self.needs_every_tile = skip if destinations else None, needs_every_tile
        self.canvases: Sequence[Canvas] = one.canvases
        running = with_weights(one) if self.skip else one
        self.routes, self.bodies = running.steps([ShapedArray(s.shape, s.dtype) for s in sources])
        self.parts = one.parts
        routes = [(route, part.corner) for route, part in zip(self.routes, one.parts, strict=True)]
        self.readers = [
            Reader(source, [Placed(route.reads[i], corner) for route, corner in routes])
            for i, source in enumerate(sources)
        ]
        self.writers = {
            i: make(one.canvases[i], [Placed(route.writes[i], corner) for route, corner in routes])
            for i, make in destinations.items()
        }
        self._to_keep = [i for i in range(len(one.canvases)) if i not in destinations]
        self.kept = {
            i: np.zeros(c.shape, c.dtype) for i in self._to_keep if (c := one.canvases[i]).dtype
        }
        self._steps: dict[int, Callable[..., Any]] = {}
        self._stopped = threading.Event()

    def _read(self, part: int, own: Panel, indices: Iterator[tuple[int, ...]]) -> list[Tile]:
        """The next tiles, until a step is full. Skipped ones take no room in it."""
        tiles: list[Tile] = []
        room = self.routes[part].step
        for index in indices:
            arrays = [reader.tile(part, index) for reader in self.readers]
            counted = all(i in tiles_along for i, tiles_along in zip(index, own, strict=True))
            skipped = bool(self.skip and self.skip(arrays))
            needed = not skipped or (self.needs_every_tile and bool(self._to_keep))
            tiles.append(Tile(index, counted, skipped, arrays if needed else None))
            room -= needed
            if not room or self._stopped.is_set() or len(tiles) == 64 * self.routes[part].step:
                break
        return tiles

    def _step(self, part: int, tiles: Sequence[Tile]) -> Callable[[], Sequence[np.ndarray]]:
        """The computation of these tiles, prepared here because JAX's settings are per thread."""
        real = [(np.array(t.place, np.int32), *t.arrays) for t in tiles if t.arrays is not None]
        if not real:
            return list
        filled = real + real[-1:] * (self.routes[part].step - len(real))
        indices, *stacks = map(np.stack, zip(*filled, strict=True))
        arguments = jax.device_put([indices, np.int32(len(real)), *stacks])
        if part not in self._steps:
            self._steps[part] = _compiled(self.bodies[part], *arguments)
        return functools.partial(self._steps[part], *arguments)

    def _write(self, part: int, tiles: Sequence[Tile], results: Future, advance: Any) -> None:
        frames = self.routes[part].writes
        pairs = zip(results.result(), frames, strict=False)
        stacks = [result[None] if is_shared(frame) else result for result, frame in pairs]
        computed = zip(*stacks, strict=True)
        for tile in tiles:
            if self._stopped.is_set():
                return
            pieces = () if tile.arrays is None else next(computed)
            for i in self._to_keep if pieces and tile.counted else ():
                if i not in self.kept:
                    self.kept[i] = np.zeros(self.canvases[i].shape, pieces[i].dtype)
                self.kept[i][region(frames[i], tile.place, pieces[i].ndim)] += pieces[i]
            weights = pieces[len(self.canvases) :]
            for n, (i, writer) in enumerate(self.writers.items()):
                writer.add(
                    part, tile.place, () if tile.skipped else (pieces[i], *weights[n : n + 1])
                )
            advance(int(tile.counted))

    def run(self, advance: Callable[[int], Any]) -> dict[int, np.ndarray]:
        """Run every tile, and return the canvases that are kept in memory."""
        pools = {name: _pool(name, threads) for name, threads in _THREADS.items()}
        writers = list(self.writers.values())
        try:
            for part, own, running in stretches(self.parts, self.readers, writers):
                self._flow(part, own, itertools.product(*running), pools, advance)
        finally:
            self._stopped.set()
            for pool in pools.values():
                pool.shutdown(cancel_futures=True)
        return self.kept

    def _flow(self, part: int, own: Panel, indices: Any, pools: Any, advance: Any) -> None:
        read = functools.partial(pools["read"].submit, self._read, part, own, indices)
        reads = collections.deque(read() for _ in range(_STEPS_IN_FLIGHT))
        writes: collections.deque[Future] = collections.deque()
        while tiles := reads.popleft().result():
            reads.append(read())
            results = pools["compute"].submit(self._step(part, tiles))
            writes.append(pools["write"].submit(self._write, part, tiles, results, advance))
            while writes and (writes[0].done() or len(writes) > _STEPS_IN_FLIGHT):
                writes.popleft().result()
        for future in (*reads, *writes):
            future.result()
