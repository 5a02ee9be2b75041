"""What `vmap` makes of a route and its body. Each batched array has its batch in front."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tilepool.loop import frames
from tilepool.loop.frames import Frame, Span
from tilepool.loop.turns import Route
from tilepool.xla.internals import ClosedJaxpr, jaxpr_as_fun


class Batch(NamedTuple):
    size: int
    name: Hashable
    has_it: Sequence[bool]  # For each read. All results have it.


class Batched(NamedTuple):
    route: Route
    body: Callable[..., Sequence[Array]]


def side_by_side(batch: Batch, route: Route, body: ClosedJaxpr) -> Batched:
    """Each step takes its tiles from all examples, and so takes more memory."""

    def batch_axis(frame: Frame) -> int:
        return 0 if frames.is_shared(frame) else 1

    columns = list(zip(route.reads, batch.has_it, strict=True))
    reads = tuple(_behind_a_batch(frame) if has_it else frame for frame, has_it in columns)
    in_axes = (None, None, *(batch_axis(frame) if has_it else None for frame, has_it in columns))
    out_axes = list(map(batch_axis, route.writes))
    return Batched(
        dataclasses.replace(route, reads=reads, writes=tuple(map(_behind_a_batch, route.writes))),
        jax.vmap(jaxpr_as_fun(body), in_axes, out_axes, batch.name, batch.size),
    )


def in_turn(batch: Batch, route: Route, body: ClosedJaxpr) -> Batched:
    """The batch becomes the grid's last axis, and each step takes its tiles from one example."""
    examples = Span(0, 1, tuple(range(batch.size)))

    def framed(frame: Frame, has_it: bool = True) -> Frame:
        return (*_behind_a_batch(frame), examples) if has_it else (*frame, None)

    # What the tiles of an example share is now cut and added for each, so the first stands for all.
    def unstacked(stack: Array, frame: Frame, has_it: bool) -> Array:
        return stack[0 if frames.is_shared(frame) else slice(None), 0] if has_it else stack

    def stacked(piece: Array, frame: Frame) -> Array:
        if frames.is_shared(frame):
            piece = jnp.pad(piece[None], [(0, route.step - 1), *[(0, 0)] * piece.ndim])
        return piece[:, None]

    def on_one_example(indices: Array, count: Array, *stacks: Array) -> list[Array]:
        pieces = map(unstacked, stacks, route.reads, batch.has_it)
        return list(map(stacked, jaxpr_as_fun(body)(indices[:, :-1], count, *pieces), route.writes))

    longer = dataclasses.replace(
        route,
        grid=(*route.grid, batch.size),
        batch_axes=route.batch_axes + 1,
        reads=tuple(map(framed, route.reads, batch.has_it)),
        writes=tuple(map(framed, route.writes)),
    )
    return Batched(longer, on_one_example)


def _behind_a_batch(frame: Frame) -> Frame:
    return tuple(span and dataclasses.replace(span, axis=span.axis + 1) for span in frame)
