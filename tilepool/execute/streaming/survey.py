"""Goes through a job without computing, to learn all its passes before the first one starts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.execute.job import Buffer, Job, Read
from tilepool.execute.streaming.blocks import AxisBlocks, Blocks, Row, grid_of, rows_of
from tilepool.execute.streaming.mask import Mask, any_within
from tilepool.execute.streaming.steps import Steps
from tilepool.geometry.link import Interval
from tilepool.geometry.shapes import Shape
from tilepool.loop.passes import Pass, Role
from tilepool.stores.source import Source
from tilepool.xla.internals import ClosedJaxpr


@dataclasses.dataclass(eq=False)
class Stored:
    """A value that a pass leaves for later ones.

    Attributes:
        needed: For each tile of that pass, whether a later one reads what it gives.
        last_pass: The number of the last pass before or in which it is read.
    """

    blocks: Blocks
    dtype: np.dtype
    needed: np.ndarray
    last_pass: int
    is_read_whole: bool = False

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.blocks.shape) * self.dtype.itemsize * self.needed.mean())


class Input(NamedTuple):
    buffer: Source | Stored | None  # None for an array that is in memory.
    shape: Shape
    rows: list[Row]


@dataclasses.dataclass(eq=False)
class Surveyed:
    """A pass. Its canvases are listed by their numbers, under their roles.

    Attributes:
        element_bytes: Of each output's sums, with their share of the weights, if there are gaps.
        has_gaps: Whether tiles may be left out of the outputs.
        kept: For each tile, whether the mask lets it into the outputs.
        runs: Whether it is needed for anything at all.
    """

    inputs: list[Input]
    outputs: dict[int, list[Row]]
    stored: dict[int, Stored]
    sums: dict[int, jax.ShapeDtypeStruct]
    one: Pass
    element_bytes: dict[int, float]
    has_gaps: bool
    kept: np.ndarray
    runs: np.ndarray


class Survey:
    """Unless `sums_need_all`, as statistics do, a tile that is left out adds nothing to them.

    Attributes:
        trace: All that the passes compute, with the weights as its constants.
    """

    def __init__(
        self,
        job: Job,
        sources: Sequence[Source],
        mask: Mask | None,
        skips: bool,
        sums_need_all: bool,
        on_cpu: bool,
    ) -> None:
        self.passes: list[Surveyed] = []
        self._on_cpu = on_cpu
        self._mask, self._skips, self.sums_need_all = mask, skips, sums_need_all

        def arrays() -> list[Array]:
            return [y for y in job.run(self, sources) if isinstance(y, Array)]

        self.trace: ClosedJaxpr = jax.make_jaxpr(arrays)()
        for surveyed in reversed(self.passes):
            self._settle_what_runs(surveyed)

    def run(self, one: Pass, reads: Sequence[Read]) -> list[Buffer]:
        grid, kept = grid_of(one.parts), self._kept(one)
        has_gaps = self._skips or not kept.all()
        types = [jax.ShapeDtypeStruct(read.shape, read.buffer.dtype) for read in reads]
        steps = Steps(one, types, has_gaps, self._on_cpu)
        pieces = steps.results_for_zeros()
        dtypes, weights = [piece.dtype for piece in pieces], iter(pieces[len(one.canvases) :])
        inputs = [
            Input(self._note(buffer), shape, steps.read_rows(i))
            for i, (buffer, shape) in enumerate(reads)
        ]
        surveyed = Surveyed(inputs, {}, {}, {}, one, {}, has_gaps, kept, np.zeros(grid, bool))
        results: list[Buffer] = []
        for i, canvas in enumerate(one.canvases):
            frames = [route.writes[i] for route in steps.routes]
            rows = rows_of(canvas.shape, one.parts, frames, one.parts[0].writes[i].owned)
            if canvas.role is Role.OUTPUT:
                surveyed.outputs[i] = rows
                beside = next(weights).nbytes if has_gaps else 0
                surveyed.element_bytes[i] = (pieces[i].nbytes + beside) / max(1, pieces[i].size)
                results.append(None)
            elif canvas.role is Role.SCRATCH:
                blocks, needed = Blocks(canvas.shape, rows), np.zeros(grid, bool)
                surveyed.stored[i] = Stored(blocks, dtypes[i], needed, len(self.passes))
                results.append(surveyed.stored[i])
            else:
                surveyed.sums[i] = jax.ShapeDtypeStruct(canvas.shape, dtypes[i])
                results.append(jnp.zeros(canvas.shape, dtypes[i]))
        self.passes.append(surveyed)
        return results

    def whole(self, buffer: Buffer, shape: Shape) -> Array:
        if isinstance(self._note(buffer), Stored):
            buffer.needed[...], buffer.is_read_whole = True, True
        is_array = not isinstance(buffer, Source | Stored)
        return buffer.reshape(shape) if is_array else jnp.zeros(shape, buffer.dtype)

    def output(self, buffer: Buffer, shape: Shape) -> Buffer:
        return None if buffer is None else self.whole(buffer, shape)

    def _note(self, buffer: Buffer) -> Source | Stored | None:
        if isinstance(buffer, Stored):
            buffer.last_pass = len(self.passes)
        return buffer if isinstance(buffer, Source | Stored) else None

    def _kept(self, one: Pass) -> np.ndarray:
        kept = np.ones(grid_of(one.parts), bool)
        if self._mask and any(canvas.role is Role.OUTPUT for canvas in one.canvases):
            for part in one.parts:
                kept[part.box] = self._mask.keeps(part.pixels)
        return kept

    def _settle_what_runs(self, surveyed: Surveyed) -> None:
        """Later passes have been settled, so it is known what they read of this one's values."""
        runs = surveyed.runs
        runs |= surveyed.kept if surveyed.outputs else False
        runs |= bool(surveyed.sums) and self.sums_need_all
        for stored in surveyed.stored.values():
            runs |= stored.needed
        for buffer, shape, rows in surveyed.inputs:
            if isinstance(buffer, Stored):
                is_alike = shape == buffer.blocks.shape
                buffer.needed |= _makers(runs, rows, buffer.blocks) if is_alike else runs.any()

    def most_stored(self, keeping_whole_reads: bool) -> int:
        """The bytes in scratch at the fullest moment."""
        changes = np.zeros(len(self.passes) + 2, np.int64)
        for number, surveyed in enumerate(self.passes):
            for stored in surveyed.stored.values():
                is_kept = keeping_whole_reads and stored.is_read_whole
                changes[number] += stored.nbytes
                changes[-1 if is_kept else stored.last_pass + 1] -= stored.nbytes
        return int(changes.cumsum().max())


def _makers(runs: np.ndarray, rows: Sequence[Row], blocks: Blocks) -> np.ndarray:
    """Which tiles made the blocks that are read along `rows` by the tiles that run."""
    for a, (row, made) in enumerate(zip(rows, blocks.axes, strict=True)):
        if row.dim is None or row.dim != made.row.dim:
            runs = np.asarray(runs.any(a, keepdims=True))
            continue
        readers = AxisBlocks(row, made.edges)
        read = any_within(runs, a, Interval(readers.first_tile, readers.last_tile + 1))
        ends = np.array([(under.start, under.stop) for under in made.under]).T
        runs = any_within(read, a, Interval(*ends))
    return runs
