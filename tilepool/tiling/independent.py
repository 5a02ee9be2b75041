"""The single pass in which each tile is its own image."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from tilepool.execute.job import Job, Starts
from tilepool.loop.frames import Frame, Span, look_up
from tilepool.loop.passes import Canvas, Part, Pass, Write
from tilepool.tiling.subnet import Subnet, Trace


def independent_tiles(
    subnet: Subnet,
    lengths: Sequence[int],
    starts: Starts,
    writes: Sequence[Write],
    block: Sequence[range] | None = None,
) -> Part:
    """The tiles of a `block` of the grid, each its own image. Aux results are stacked."""
    trace, grid = subnet.trace(lengths, per_tile=True), tuple(map(len, starts))
    block = block or [range(count) for count in grid]

    def on_tile(index: Array, *tiles: Array) -> list[Array]:
        place = [i + rows.start for i, rows in zip(index, block, strict=True)]
        number = jnp.ravel_multi_index(place, grid, mode="clip").astype(jnp.int32)
        origin = jnp.zeros(len(grid), jnp.int32)
        if subnet.options.pass_origin:  # Only then must positions fit in int32.
            origin = jnp.stack([look_up(*pair) for pair in zip(starts, place, strict=True)])
        results = trace(number, origin, *tiles)
        stacked = [jnp.expand_dims(aux, range(len(grid))) for aux in results[len(writes) :]]
        return results[: len(writes)] + stacked

    cell: Frame = tuple(Span(a, 1, tuple(rows)) for a, rows in enumerate(block))
    own_starts = [row[rows.start : rows.stop] for row, rows in zip(starts, block, strict=True)]
    all_writes = [*writes, *[Write(cell)] * (len(trace.types) - len(writes))]
    return Part(tuple(map(len, block)), subnet.reads(lengths, own_starts), all_writes, on_tile)


def single_pass(
    trace: Trace,
    parts: Sequence[Part],
    shapes: Sequence[tuple[Any, ...]],
    out_dims: Sequence[tuple[int | None, ...]],
    tile_shape: Sequence[int],
    starts: Starts,
    **fields: Any,
) -> Job:
    """The job of running `parts` once, for outputs of `shapes` and any aux."""
    grid, aux = tuple(map(len, starts)), trace.types[len(shapes) :]
    canvases = [Canvas(shape, t.dtype, True) for shape, t in zip(shapes, trace.types, strict=False)]
    canvases += [Canvas((*grid, *t.shape), t.dtype, False) for t in aux]
    return Job(
        tile_shape=tuple(tile_shape),
        grids=[starts],
        tree=trace.tree,
        results=canvases,
        out_dims=[*out_dims, *[(None,) * len(grid)] * len(aux)],
        run=lambda execute: execute(Pass(parts, canvases)),
        **{"halo": lambda: [(0, 0)] * len(grid), **fields},
    )
