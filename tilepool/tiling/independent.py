"""The single pass in which each tile is its own image."""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.execute.job import Buffer, Executor, Halo, Job, Read, Result, StagePlan, Starts
from tilepool.geometry.link import Interval
from tilepool.geometry.shapes import Shape, resized
from tilepool.loop.frames import Span, look_up
from tilepool.loop.passes import Canvas, Part, Pass, Role, Write
from tilepool.tiling.borders import PaddedReads
from tilepool.tiling.keys import draws_alike_under_vmap
from tilepool.tiling.limits import Limits
from tilepool.tiling.steps import StepBudget
from tilepool.tiling.subnet import Subnet, Trace


class Run(NamedTuple):
    """Tiles of one length along a grid axis."""

    rows: range
    length: int


class Block(NamedTuple):
    """Tiles of one shape: a run along each grid axis."""

    rows: tuple[range, ...]
    lengths: tuple[int, ...]


class Edges(NamedTuple):
    """What lies beyond the image. Along the `wrapped` grid axes, that is the image again."""

    pad_mode: str = "constant"
    wrapped: Container[int] = ()

    def repeats(self, starts: Starts) -> list[int]:
        """Along each grid axis, how many of the first tiles come again at its end."""
        return [sum(s < 0 for s in row) * (a in self.wrapped) for a, row in enumerate(starts)]


def runs(count: int, length: int, last_length: int) -> list[Run]:
    """`count` tiles, of which the last may be shorter."""
    if last_length == length:
        return [Run(range(count), length)]
    both = Run(range(count - 1), length), Run(range(count - 1, count), last_length)
    return [run for run in both if run.rows and run.length > 0]


def blocks(runs_per_axis: Sequence[Sequence[Run]]) -> Iterator[Block]:
    for chosen in itertools.product(*runs_per_axis):
        yield Block(tuple(run.rows for run in chosen), tuple(run.length for run in chosen))


def outputs_line_up(
    full: Trace, short: Trace, out_dims: Sequence[Sequence[int]], shortened: Sequence[int]
) -> bool:
    """Whether two tiles' outputs differ only along the grid axes on which one is `shortened`."""

    def outline(trace: Trace) -> list[tuple[object, Shape]]:
        return [
            (leaf.dtype, resized(leaf.shape, [dims[a] for a in shortened], [0] * len(shortened)))
            for leaf, dims in zip(trace.types, out_dims, strict=False)
        ]

    return full.tree == short.tree and outline(full) == outline(short)


def independent_tiles(
    subnet: Subnet,
    lengths: Sequence[int],
    starts: Starts,
    writes: Sequence[Write],
    rows: Sequence[range] | None = None,
    full: Trace | None = None,
    edges: Edges = Edges(),
) -> Part:
    """The tiles in some `rows` of the grid, each its own image. Aux results are stacked.

    Where these tiles are shorter than the `full` ones, zeros fill their aux up to its shape.
    """
    trace, grid = subnet.trace(lengths, per_tile=True), tuple(map(len, starts))
    rows, full = rows or [range(count) for count in grid], full or trace
    aux_places = range(len(writes), len(trace.types))
    own_starts = [row[own.start : own.stop] for row, own in zip(starts, rows, strict=True)]
    modes = ["wrap" if a in edges.wrapped else edges.pad_mode for a in range(len(grid))]
    reads = PaddedReads(subnet.reads(lengths, own_starts), subnet.types, modes)
    repeats = edges.repeats(starts)
    originals = {
        a: np.searchsorted(row[repeats[a] :], np.mod(row, subnet.lengths[a]))
        for a, row in enumerate(starts)
        if a in edges.wrapped
    }
    distinct = tuple(np.subtract(grid, repeats).tolist())

    def stackable(place: int, aux: Array, number: Array, is_repeat: Array) -> Array:
        shape = full.types[place].shape
        if aux.shape != shape:
            aux = jnp.pad(aux, [(0, n - own) for n, own in zip(shape, aux.shape, strict=True)])
        if place in full.common_updates:
            aux = jnp.where(number == 0, aux, jnp.zeros_like(aux))
        if originals:
            aux = jnp.where(is_repeat, jnp.zeros_like(aux), aux)
        return jnp.expand_dims(aux, range(len(grid)))

    def on_tile(index: Array, *windows: Array) -> list[Array]:
        cell = [i + own.start for i, own in zip(index, rows, strict=True)]
        is_repeat = (jnp.stack(cell) < np.array(repeats, np.int32)).any()
        # A tile that comes twice has one number and one origin, and so one result.
        cell = [look_up(originals[a], i) if a in originals else i for a, i in enumerate(cell)]
        number = jnp.ravel_multi_index(cell, distinct, mode="clip").astype(jnp.int32)
        origin = jnp.zeros(len(grid), jnp.int32)
        if subnet.options.pass_origin:  # Only then must positions fit in int32.
            origin = jnp.stack(
                [look_up(row[n:], i) for row, n, i in zip(starts, repeats, cell, strict=True)]
            )
        results = trace(number, origin, *reads.tiles(index, windows))
        return results[: len(writes)] + [
            stackable(p, results[p], number, is_repeat) for p in aux_places
        ]

    own_cell = Write(
        tuple(Span(a, 1, tuple(max(0, i - repeats[a]) for i in own)) for a, own in enumerate(rows))
    )
    first_cell = Write(tuple(Span(a, 1, (0,) * len(own)) for a, own in enumerate(rows)))
    return Part(
        grid=tuple(map(len, rows)),
        corner=tuple(own.start for own in rows),
        reads=reads.frames,
        writes=[
            *writes,
            *(first_cell if p in full.common_updates else own_cell for p in aux_places),
        ],
        fn=on_tile,
        assembly=reads.copies,
        pixels={
            a: Interval(np.array(row), np.add(row, length))
            for a, (row, length) in enumerate(zip(own_starts, lengths, strict=True))
        },
        batchable=draws_alike_under_vmap(trace.jaxpr.jaxpr),
    )


def single_pass(
    subnet: Subnet,
    limits: Limits,
    trace: Trace,
    parts: Sequence[Part],
    shapes: Sequence[Shape],
    out_dims: Sequence[tuple[int, ...]],
    tile_shape: Sequence[int],
    starts: Starts,
    *,
    sums_for: Callable[[Canvas], Canvas] = lambda output: output,
    halo: Halo | None = None,
    cropped: Container[int] = (),
    edges: Edges = Edges(),
) -> Job:
    """The job of running `parts` once, for outputs of `shapes` and any aux.

    Args:
        sums_for: The canvas that tiles add into, if that is not the output itself.
        cropped: The grid axes along which tiles end at the image's edge.
    """
    grid = tuple(map(len, starts))
    outputs = [
        Canvas(shape, trace.types[i].dtype, Role.OUTPUT, i) for i, shape in enumerate(shapes)
    ]
    aux, distinct = [], np.subtract(grid, edges.repeats(starts)).tolist()
    for place, leaf in enumerate(trace.types[len(shapes) :], len(shapes)):
        cells = (1,) * len(grid) if place in trace.common_updates else distinct
        aux.append(Canvas((*cells, *leaf.shape), leaf.dtype, Role.STATISTIC))
    canvases = [*map(sums_for, outputs), *aux]
    budget = StepBudget(trace, parts, canvases, limits)
    one = Pass(parts, canvases, budget.step_sizes())

    def run(executor: Executor, images: Sequence[Buffer]) -> list[Buffer]:
        reads = [Read(x, t.shape) for x, t in zip(images, subnet.types, strict=True)]
        # Tiles that are padded from afar read several windows of each image.
        return budget.guarded(executor.run(one, reads * (len(parts[0].reads) // len(reads))))

    def stages() -> list[StagePlan]:
        pixels = math.prod(
            sum(min(k, n - start) for start in row) if a in cropped else k * len(row)
            for a, (row, k, n) in enumerate(zip(starts, tile_shape, subnet.lengths, strict=True))
        )
        work, sides = pixels / math.prod(subnet.lengths), halo or ((0, 0),) * len(grid)
        return [StagePlan(tuple(tile_shape), grid, starts, sides, work, budget.memory())]

    dims = [*out_dims, *[(None,) * len(grid)] * len(aux)]
    results = [
        Result(jax.ShapeDtypeStruct(canvas.shape, canvas.dtype), own, canvas.role is Role.OUTPUT)
        for canvas, own in zip(outputs + aux, dims, strict=True)
    ]
    return Job(subnet.axes, subnet.lengths, trace.tree, results, stages, run)
