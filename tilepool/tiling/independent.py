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


class _Identity(NamedTuple):
    """Who a tile is. One that comes twice has one number and one origin, and so one result."""

    number: Array
    origin: Array
    is_repeat: Array


def _identity(subnet: Subnet, starts: Starts, edges: Edges, cell: Sequence[Array]) -> _Identity:
    repeats = edges.repeats(starts)
    distinct = [row[count:] for row, count in zip(starts, repeats, strict=True)]
    original = [
        look_up(np.searchsorted(distinct[a], np.mod(starts[a], subnet.lengths[a])), i)
        if repeats[a]
        else i
        for a, i in enumerate(cell)
    ]
    number = jnp.ravel_multi_index(original, list(map(len, distinct)), mode="clip")
    origin = jnp.zeros(len(cell), jnp.int32)
    if subnet.options.pass_origin:  # Only then must positions fit in int32.
        origin = jnp.stack(list(map(look_up, distinct, original)))
    is_repeat = (jnp.stack(cell) < np.array(repeats, np.int32)).any()
    return _Identity(number.astype(jnp.int32), origin, is_repeat)


def _stackable(aux: Array, full: Trace, place: int, identity: _Identity) -> Array:
    """A tile's share of the stack of one aux result, which it may have to leave to another."""
    shape = full.types[place].shape
    if aux.shape != shape:
        aux = jnp.pad(aux, [(0, n - own) for n, own in zip(shape, aux.shape, strict=True)])
    is_idle = identity.is_repeat | ((identity.number > 0) & (place in full.common_updates))
    return jnp.expand_dims(
        jnp.where(is_idle, jnp.zeros_like(aux), aux), range(len(identity.origin))
    )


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
    trace, repeats = subnet.trace(lengths, per_tile=True), edges.repeats(starts)
    rows, full = rows or [range(len(row)) for row in starts], full or trace
    aux_places = range(len(writes), len(trace.types))
    own_starts = [row[own.start : own.stop] for row, own in zip(starts, rows, strict=True)]
    modes = ["wrap" if a in edges.wrapped else edges.pad_mode for a in range(len(starts))]
    reads = PaddedReads(subnet.reads(lengths, own_starts), subnet.types, modes)

    def on_tile(index: Array, *windows: Array) -> list[Array]:
        cell = [i + own.start for i, own in zip(index, rows, strict=True)]
        identity = _identity(subnet, starts, edges, cell)
        results = trace(identity.number, identity.origin, *reads.tiles(index, windows))
        aux = [_stackable(results[place], full, place, identity) for place in aux_places]
        return results[: len(writes)] + aux

    cells = (tuple(max(0, i - n) for i in own) for own, n in zip(rows, repeats, strict=True))
    own_cell = Write(tuple(Span(a, 1, own) for a, own in enumerate(cells)))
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
    one = Pass(parts, canvases, budget.step_sizes, budgeted=limits.memory is not None)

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
