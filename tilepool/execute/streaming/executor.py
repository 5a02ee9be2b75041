"""Runs the passes of a survey from stores into stores, from wherever its journal left off."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from tilepool.execute.job import Buffer, Read
from tilepool.execute.streaming.blocks import Place
from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.ends import Finisher, Reader, Writer
from tilepool.execute.streaming.journal import Journal, Progress
from tilepool.execute.streaming.pipeline import Crew, Pipeline, Skip
from tilepool.execute.streaming.schedule import Schedule
from tilepool.execute.streaming.scratch import Scratch, StoredValue
from tilepool.execute.streaming.steps import Steps
from tilepool.execute.streaming.survey import Stored, Survey, Surveyed
from tilepool.execute.streaming.team import Team
from tilepool.geometry.shapes import Shape
from tilepool.loop.passes import Pass
from tilepool.stores.casts import from_bytes
from tilepool.stores.regions import everything
from tilepool.stores.reshaped import Readable, reshaped
from tilepool.stores.source import Source


@dataclasses.dataclass
class BetweenStores:
    """A `Destination` stands for an output that has been written.

    Attributes:
        scratch: None if the stored values stay in memory.
        advance: Is told of the tiles that are done.
    """

    survey: Survey
    schedules: Sequence[Schedule]
    outs: Sequence[Destination]
    skip: Skip | None
    crew: Crew
    team: Team
    journal: Journal
    scratch: Scratch | None
    advance: Callable[[int], object]

    def __post_init__(self) -> None:
        self._number = 0  # Of the next pass.
        self._values: dict[Stored, StoredValue] = {}

    def run(self, one: Pass, reads: Sequence[Read]) -> list[Buffer]:
        surveyed = self.survey.passes[self._number]
        results: dict[int, Buffer] = {
            i: self.outs[one.canvases[i].number] for i in surveyed.outputs
        }
        for i, stored in surveyed.stored.items():
            value = StoredValue(f"{self._number}-{i}", stored.blocks, stored.dtype, self.scratch)
            results[i] = self._values[stored] = value
        if self._number < self.journal.found.passes:
            sums = self._recalled_sums(surveyed)
            self.advance(self.schedules[self._number].count(surveyed.runs))
        else:
            sums = self._run_tiles(one, reads, surveyed)
            self._record_the_end(sums)
        results |= {i: self.team.summed(total) for i, total in sums.items()}
        self.team.wait()
        self._free_what_is_spent()
        self._number += 1
        return [results[i] for i in range(len(one.canvases))]

    def _run_tiles(
        self, one: Pass, reads: Sequence[Read], surveyed: Surveyed
    ) -> dict[int, np.ndarray]:
        schedule, found = self.schedules[self._number], self.journal.found
        sums = {i: np.zeros(t.shape, t.dtype) for i, t in surveyed.sums.items()}
        done = found.tile if found.passes == self._number else ()
        for total, saved in zip(sums.values(), found.sums if done else (), strict=False):
            total[...] = from_bytes(saved, total.shape, total.dtype)
        self.advance(schedule.count(surveyed.runs, done) if done else 0)

        def report(tile: tuple[int, ...], count: int) -> None:
            self.journal.save_if_rested(Progress(self._number, tile, sums=list(sums.values())))
            self.advance(count)

        stores = [reshaped(_readable(buffer), shape) for buffer, shape in reads]
        readers = list(map(Reader, stores, schedule.inputs, schedule.cached))
        types = [jax.ShapeDtypeStruct(store.shape, store.dtype) for store in stores]
        steps = Steps(one, types, surveyed.has_gaps, self.crew.on_cpu)
        writers, need_all = self._writers(surveyed, schedule), self.survey.sums_need_all
        pipeline = Pipeline(surveyed, steps, readers, writers, sums, self.skip, need_all)
        pipeline.run(schedule.panels, self.crew, done, report)
        return sums

    def _writers(self, surveyed: Surveyed, schedule: Schedule) -> dict[int, Writer]:
        writers = {}
        for i, blocks in schedule.outputs.items():
            canvas = surveyed.one.canvases[i]
            writers[i] = Writer(blocks, Finisher(self.outs[canvas.number], canvas, blocks))
        for i, stored in surveyed.stored.items():
            writers[i] = Writer(stored.blocks, functools.partial(_store, self._values[stored]))
        return writers

    def _sums_file(self, canvas: int) -> str:
        return f"sums/{self._number}-{canvas}-{self.team.number}"

    def _record_the_end(self, sums: dict[int, np.ndarray]) -> None:
        """The journal stays small: it holds only the sums of the pass that is running."""
        if self.journal.path and self.scratch:
            for i, total in sums.items():
                self.scratch.write(self._sums_file(i), total)
            self.journal.save(Progress(self._number + 1))

    def _recalled_sums(self, surveyed: Surveyed) -> dict[int, np.ndarray]:
        assert self.scratch is not None
        return {
            i: np.array(self.scratch.read(self._sums_file(i), t.shape, t.dtype))
            for i, t in surveyed.sums.items()
        }

    def _free_what_is_spent(self) -> None:
        for stored in [stored for stored in self._values if stored.last_pass <= self._number]:
            # What runs whole is not in the journal, so a resumed stream does it again.
            if not (stored.is_read_whole and self.journal.path):
                self._values.pop(stored).free()

    def whole(self, buffer: Buffer, shape: Shape) -> Array:
        if isinstance(buffer, Source | StoredValue):
            buffer = buffer.read(everything(buffer.shape))
        return jax.device_put(buffer.reshape(shape))

    def output(self, buffer: Buffer, shape: Shape) -> Buffer:
        return buffer if isinstance(buffer, Destination) else self.whole(buffer, shape)


def _readable(buffer: Buffer) -> Readable:
    is_store = isinstance(buffer, Source | StoredValue)
    return buffer if is_store else Source("A stored value", np.asarray(buffer))


def _store(value: StoredValue, block: Place, sums: Sequence[np.ndarray]) -> None:
    if sums:
        value.write(block, *sums)
