"""The loop that a sweep compiles to: cut stacks of tiles, run a body, add the results in."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.link import ceil_div
from tilepool.loop import frames
from tilepool.loop.frames import Frame
from tilepool.xla.convolutions import with_channels_last
from tilepool.xla.fusion import in_a_branch, zeros_after
from tilepool.xla.internals import ClosedJaxpr, ShapedArray, jaxpr_as_fun, zeros_like_aval
from tilepool.xla.layouts import row_major


@dataclasses.dataclass(frozen=True)
class Route:
    """A grid of tiles of one shape, and where they lie in each operand and each canvas.

    On a mesh, a device runs some of its rows, which are at most `most_rows`. If it is `budgeted`,
    `vmap` must not widen its steps, and adds to the `batch_axes` at the end of its grid.
    """

    grid: tuple[int, ...]
    step: int
    reads: tuple[Frame, ...]
    writes: tuple[Frame, ...]
    most_rows: int | None = None
    budgeted: bool = False
    batch_axes: int = 0

    @property
    def image_grid(self) -> tuple[int, ...]:
        return self.grid[: len(self.grid) - self.batch_axes]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.grid[len(self.image_grid) :]

    @property
    def turns_per_example(self) -> int:
        """Unless XLA knows their number, a host waits for its accelerator at every turn."""
        rows = self.grid[0] if self.most_rows is None else self.most_rows
        return ceil_div(rows * math.prod(self.image_grid[1:]), self.step)


class Wiring(NamedTuple):
    """The operand that each piece is cut from, and the canvas that each result is added into."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


class Arguments(NamedTuple):
    """Those of a sweep, or their tangents or batch axes."""

    rows: Any
    seeds: dict[int, Any]
    operands: Sequence[Any]

    @classmethod
    def of(cls, flat: Sequence[Any], seeded: Sequence[int]) -> "Arguments":
        return cls(flat[0], dict(zip(seeded, flat[1:], strict=False)), flat[1 + len(seeded) :])


def cut_all(operands: Sequence[Array], route: Route, indices: Array) -> list[Array]:
    return [frames.cut(x, frame, indices) for x, frame in zip(operands, route.reads, strict=True)]


def _loop(
    given: Arguments,
    bodies: Sequence[ClosedJaxpr],
    routes: Sequence[Route],
    types: Sequence[ShapedArray],
    wiring: Wiring,
    on_cpu: bool,
) -> list[Array]:
    writes = list(zip(wiring.targets, routes[0].writes, strict=True))
    dtypes = [
        _wide_enough(aval.dtype, routes[0].grid, [frame for j, frame in writes if j == i])
        for i, aval in enumerate(types)
    ]

    def laid_out(stacks: Sequence[Array], places: Sequence[Frame]) -> list[Array]:
        pairs = zip(stacks, places, strict=True)
        return [x if on_cpu or frames.is_shared(frame) else row_major(x) for x, frame in pairs]

    def turn(
        body: ClosedJaxpr, route: Route, first: Array, end: Array, i: Array, canvases: list[Array]
    ) -> list[Array]:
        indices, count = _tiles_of_turn(route, first, end, i)
        stacks = cut_all([given.operands[source] for source in wiring.sources], route, indices)
        pieces = jaxpr_as_fun(body)(indices, count, *laid_out(stacks, route.reads))
        pieces, canvases = laid_out(pieces, route.writes), list(canvases)
        for j, piece, frame in zip(wiring.targets, pieces, route.writes, strict=True):
            piece = piece.astype(dtypes[j])
            if route.most_rows is not None:  # This device may have run out of tiles.
                piece = jnp.where(count > 0, piece, jnp.zeros((), piece.dtype))
            canvases[j] = frames.add(canvases[j], piece, frame, route.grid, indices, count, on_cpu)
        return canvases

    starts = (
        given.seeds[i] if i in given.seeds else zeros_like_aval(t) for i, t in enumerate(types)
    )
    canvases = [start.astype(dtype) for start, dtype in zip(starts, dtypes, strict=True)]
    for body, route, own_rows in zip(bodies, routes, given.rows, strict=True):
        first, end = own_rows * math.prod(route.image_grid[1:])
        advance = functools.partial(turn, body, route, first, end)
        turns = route.turns_per_example * math.prod(route.batch_shape)
        canvases = lax.fori_loop(np.int32(0), np.int32(turns), advance, canvases)
    return [canvas.astype(aval.dtype) for canvas, aval in zip(canvases, types, strict=True)]


def _tiles_of_turn(route: Route, first: Array, end: Array, i: Array) -> tuple[Array, Array]:
    """Their grid positions and how many are real, where each example runs from `first` to `end`."""
    example, i = jnp.divmod(i, route.turns_per_example) if route.batch_axes else (0, i)
    first += i * route.step
    numbers = (first + jnp.arange(route.step, dtype=np.int32)).clip(max=end - 1).clip(0)
    if route.batch_axes:
        numbers = numbers * math.prod(route.batch_shape) + example
    return _grid_positions(numbers, route.grid), (end - first).clip(0, route.step)


def _grid_positions(numbers: Array, grid: Sequence[int]) -> Array:
    """One kernel, where `jnp.unravel_index` is several."""
    strides = np.array([[math.prod(grid[a + 1 :]) for a in range(len(grid))]], np.int32)
    return lax.rem(lax.div(numbers[:, None], strides), np.array([grid], np.int32))


def _wide_enough(dtype: np.dtype, grid: Sequence[int], writes: Sequence[Frame]) -> np.dtype:
    """In 16 bits, a sum stalls after a few hundred terms, as a weight's gradient would."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    piles_up = any(
        n > 1 and not span for frame in writes for n, span in zip(grid, frame, strict=True)
    )
    return np.dtype(np.float32) if is_narrow and piles_up else dtype


def on_cpu(given: Arguments, bodies: Sequence[ClosedJaxpr], **params: Any) -> list[Array]:
    bodies = with_channels_last(bodies)

    def loop(given: Arguments) -> list[Array]:
        return _loop(given, bodies=bodies, on_cpu=True, **params)

    # Outside a branch, XLA would clear the canvases of all passes before it starts the first.
    # But a branch copies what it adds to, and seeds already hold the loop back.
    return loop(given) if given.seeds else in_a_branch(loop, given)


def on_accelerator(given: Arguments, types: Sequence[ShapedArray], **params: Any) -> list[Array]:
    zeros, given = zeros_after(types, given)
    seeded = given._replace(seeds=dict(enumerate(zeros)) | given.seeds)
    return _loop(seeded, types=types, on_cpu=False, **params)
