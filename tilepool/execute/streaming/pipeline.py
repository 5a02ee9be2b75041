"""One pass of a stream. The caller's thread reads, while others compute and write."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from tilepool.execute.streaming.blocks import Place
from tilepool.execute.streaming.ends import Reader, Writer
from tilepool.execute.streaming.panels import Panel
from tilepool.execute.streaming.steps import Steps
from tilepool.execute.streaming.survey import Surveyed
from tilepool.loop.frames import region

type Skip = Callable[[list[np.ndarray]], object]
_MOST_IDLE_TILES_AT_ONCE = 64


class Crew(NamedTuple):
    """The local devices, and how many steps they compute at once."""

    devices: Sequence[jax.Device]

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def lanes(self) -> int:
        """One step seldom keeps every core of a CPU busy, and an accelerator waits for data."""
        return max(2, len(self.devices)) if self.on_cpu else 2 * len(self.devices)

    @classmethod
    def here(cls) -> "Crew":
        chosen = jax.default_device.value
        devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
        return cls(devices)


class _Tile(NamedTuple):
    place: Place
    part: int
    cell: Place  # In the grid of its part.
    blocks: Mapping[int, Sequence[Place]]  # Those that wait for it, in each written canvas.
    counted: bool  # Whether it adds to the sums, which it does once.
    shown: bool  # Whether it adds to the outputs.
    slot: int | None  # Its place in the step's stacks, if it is computed.


class Pipeline:
    """Runs `steps` from `readers` into `writers` and `sums`, which go by canvas number.

    Args:
        skip: Is shown the tiles that the pass reads.
        sums_need_all: Whether tiles that are left out of the outputs still add to the sums.
    """

    def __init__(
        self,
        surveyed: Surveyed,
        steps: Steps,
        readers: Sequence[Reader],
        writers: Mapping[int, Writer],
        sums: Mapping[int, np.ndarray],
        skip: Skip | None,
        sums_need_all: bool,
    ) -> None:
        self._pass, self._steps, self._readers, self._writers = surveyed, steps, readers, writers
        self._sums, self._skip, self._sums_need_all = sums, skip, sums_need_all
        self._part_at = np.zeros(surveyed.runs.shape, np.int16)
        for number, part in enumerate(surveyed.one.parts):
            self._part_at[part.box] = number
        self._stopped = threading.Event()

    def run(
        self,
        panels: Sequence[Panel],
        crew: Crew,
        done: tuple[int, ...],
        report: Callable[[tuple[int, ...], int], None],
    ) -> None:
        """Run all after `done`, which is the number of a panel and the place of a tile in it.

        After each step, `report` gets the same for its last tile, and how many new tiles ran.
        """
        computing, writing = _pool("compute", crew.lanes), _pool("write", 1)
        devices, writes = itertools.cycle(crew.devices), collections.deque[Future[None]]()

        def write(number: int, tiles: Sequence[_Tile], results: Future[list[np.ndarray]]) -> None:
            if self._write(tiles, results):
                new = sum(tile.counted and self._pass.runs[tile.place] for tile in tiles)
                report(max(done, (number, *tiles[-1].place)), int(new))

        try:
            for number, panel in itertools.islice(enumerate(panels), done[0] if done else 0, None):
                done_here = done[1:] if done[:1] == (number,) else ()
                for tiles, compute in self._batches(panel, done_here, devices):
                    writes.append(writing.submit(write, number, tiles, computing.submit(compute)))
                    while writes and (writes[0].done() or len(writes) > crew.lanes):
                        writes.popleft().result()
            for future in writes:
                future.result()
        finally:
            self._stopped.set()
            for pool in (computing, writing):
                pool.shutdown(cancel_futures=True)

    def _batches(
        self, panel: Panel, done: Place, devices: Iterator[jax.Device]
    ) -> Iterator[tuple[list[_Tile], Callable[[], list[np.ndarray]]]]:
        """Each step, with the idle tiles before it.

        A tile's slot follows from the grid alone, so that a resumed stream rounds as it did.
        """
        waiting: list[_Tile] = []
        for reader in self._readers:
            reader.forget()
        for part, run in itertools.groupby(itertools.product(*panel.running), self._part_at.item):
            step = self._steps.routes[part].step
            while places := list(itertools.islice(run, step)):
                read = [self._read(part, i, place, panel, done) for i, place in enumerate(places)]
                waiting += [tile for tile, _ in read]
                if computed := {
                    t.slot: [np.array(t.cell, np.int32), *own]
                    for t, own in read
                    if t.slot is not None
                }:
                    yield waiting, self._prepared(part, next(devices), computed)
                    waiting = []
                elif len(waiting) >= _MOST_IDLE_TILES_AT_ONCE:
                    yield waiting, list
                    waiting = []
                del read, computed
        if waiting:
            yield waiting, list

    def _read(
        self, part: int, slot: int, place: Place, panel: Panel, done: Place
    ) -> tuple[_Tile, list[np.ndarray]]:
        surveyed, corner = self._pass, self._pass.one.parts[part].corner
        blocks = {i: writer.open_blocks(place, panel, done) for i, writer in self._writers.items()}
        counted = place > done and all(i in own for i, own in zip(place, panel.own, strict=True))
        is_summed = counted and bool(self._sums)
        is_needed = (is_summed and self._sums_need_all) or any(
            blocks[i] and stored.needed[place] for i, stored in surveyed.stored.items()
        )
        is_awaited = is_summed or any(blocks[i] for i in surveyed.outputs)
        shown = bool(surveyed.outputs and surveyed.kept[place] and is_awaited)
        arrays = [reader.tile(place, panel) for reader in self._readers if shown or is_needed]
        shown = shown and not (self._skip and self._skip(arrays))
        cell = tuple(i - first for i, first in zip(place, corner, strict=True))
        tile = _Tile(
            place, part, cell, blocks, counted, shown, slot if shown or is_needed else None
        )
        return tile, arrays

    def _prepared(
        self, part: int, device: jax.Device, computed: Mapping[int, Sequence[np.ndarray]]
    ) -> Callable[[], list[np.ndarray]]:
        filler = next(iter(computed.values()))
        slots = [computed.get(slot, filler) for slot in range(self._steps.routes[part].step)]
        indices, *stacks = (
            np.stack(column) if len(slots) > 1 else column[0][None]
            for column in zip(*slots, strict=True)
        )
        return self._steps.prepared(part, device, indices, stacks)

    def _write(self, tiles: Sequence[_Tile], results: Future[list[np.ndarray]]) -> bool:
        """Whether all were written. After a failure nothing is, or it would be taken for done."""
        try:
            stacks = results.result()
            for tile in tiles:
                if self._stopped.is_set():
                    return False
                self._add(tile, [] if tile.slot is None else [s[tile.slot, ...] for s in stacks])
            stacks.clear()
        except BaseException:
            self._stopped.set()
            raise
        return True

    def _add(self, tile: _Tile, pieces: Sequence[np.ndarray]) -> None:
        surveyed, frames = self._pass, self._steps.routes[tile.part].writes
        for i, total in self._sums.items() if pieces and tile.counted else ():
            total[region(frames[i], tile.cell, total.ndim)] += pieces[i]
        for i, stored in surveyed.stored.items():
            is_needed = stored.needed[tile.place]
            self._writers[i].add(tile.place, tile.blocks[i], pieces[i : i + 1] if is_needed else ())
        weights = pieces[len(surveyed.one.canvases) :]
        for n, i in enumerate(surveyed.outputs):
            own = [pieces[i], *weights[n : n + 1]] if tile.shown else ()
            self._writers[i].add(tile.place, tile.blocks[i], own)


def _pool(name: str, threads: int) -> ThreadPoolExecutor:
    """Threads with the caller's x64 setting, or JAX in `finish` would drop to 32 bits."""
    x64 = jax.enable_x64.value
    return ThreadPoolExecutor(threads, f"tilepool-{name}", lambda: jax.enable_x64(x64).__enter__())
