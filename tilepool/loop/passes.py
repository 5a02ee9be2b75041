"""A pass over an image, written one tile at a time, and its translation into steps of a sweep."""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from tilepool.arrays import lacks_zero
from tilepool.geometry.link import Interval, ceil_div
from tilepool.geometry.shapes import Shape
from tilepool.loop import frames
from tilepool.loop.frames import Frame
from tilepool.loop.primitive import Body, Route, sweep
from tilepool.xla.fusion import after, may_be_sharded, on_each_backend
from tilepool.xla.internals import ShapedArray

# Positions per step: what stays in a CPU's cache, and what keeps an accelerator busy.
_STEP_POSITIONS_ON_CPU = 64 * 64
_STEP_POSITIONS = 512 * 512


class Write(NamedTuple):
    """Where a result goes, and `weights(index)` for it: a mask, or floats that sum to one.

    Along each grid axis, `owned` may say where the weights of each tile are not zero.
    """

    frame: Frame
    weights: Callable[[Array], Array] | None = None
    owned: Sequence[Interval] = ()


class Role(enum.Enum):
    """What a canvas is for. An executor decides from this where it lives."""

    OUTPUT = enum.auto()  # An image that the user gets.
    SCRATCH = enum.auto()  # An image that later passes read.
    STATISTIC = enum.auto()  # Something small from each tile.


class Canvas(NamedTuple):
    """An array that tiles add into."""

    shape: Shape
    dtype: DTypeLike | None = None  # None for whatever the tiles give.
    role: Role = Role.OUTPUT
    number: int = 0  # Among the outputs.
    # For sums that are not the result itself. It must treat each position alone.
    decode: Callable[[Any], Any] | None = None

    def settled(self, total: Any) -> Any:
        """The result that the canvas's sums, a JAX or a NumPy array, stand for."""
        if self.decode:
            return self.decode(total)
        return (
            total if self.dtype is None or total.dtype == self.dtype else total.astype(self.dtype)
        )


@dataclasses.dataclass(frozen=True)
class Part:
    """Tiles of one shape. `fn(index, *tiles)` gives one result per canvas.

    Frames may hang over the ends of their arrays: zeros are read there, and nothing is written.
    """

    grid: tuple[int, ...]
    corner: tuple[int, ...]  # Where it begins, in the grid that all parts of its pass make up.
    reads: Sequence[Frame]
    writes: Sequence[Write]
    fn: Callable[..., Sequence[Array]]
    batchable: bool = True  # Whether `vmap` leaves each tile's results as they are.
    evenly_spread: bool = False  # Whether its rows of tiles divide the image evenly.
    assembly: float = 0  # Copies of its inputs that putting a tile together takes.
    # Those of the image that lie under each tile, by the number of a tiled axis.
    pixels: Mapping[int, Interval] = dataclasses.field(default_factory=dict)

    @property
    def box(self) -> tuple[slice, ...]:
        """Its tiles, in the grid of its pass."""
        return tuple(slice(i, i + n) for i, n in zip(self.corner, self.grid, strict=True))


class StepSizes(NamedTuple):
    """How many tiles run at once."""

    on_cpu: int
    elsewhere: int

    @classmethod
    def always(cls, tiles: int) -> "StepSizes":
        return cls(tiles, tiles)

    @classmethod
    def to_keep_busy(cls, count: int, positions: int) -> "StepSizes":
        """For `count` tiles of so many positions, with as few fillers as can be at the end."""
        most = (max(1, n // positions) for n in (_STEP_POSITIONS_ON_CPU, _STEP_POSITIONS))
        return cls(*(ceil_div(count, ceil_div(count, tiles)) for tiles in most))

    def at_most(self, tiles: int) -> "StepSizes":
        return StepSizes(min(self.on_cpu, tiles), min(self.elsewhere, tiles))

    def on(self, cpu: bool) -> int:
        return self.on_cpu if cpu else self.elsewhere


class Pass(NamedTuple):
    parts: Sequence[Part]
    canvases: Sequence[Canvas]
    step_sizes: StepSizes
    # Inputs that later passes read too. They follow the results, so that gradients add up in place.
    handed_on: tuple[int, ...] = ()
    waits_for: Array | None = None  # Or it might start while an earlier pass's values are alive.
    budgeted: bool = False  # Whether its steps were sized for a memory budget.

    def with_step[T](self, types: Sequence[ShapedArray], run: Callable[[int], T]) -> T:
        """`run(tiles_per_step)`. Where backends differ in that, one is chosen when lowering."""
        most = max(math.prod(part.grid) if part.batchable else 1 for part in self.parts)
        # vmap folds tiles into a convolution's batch, which would shuffle it between devices.
        sizes = self.step_sizes.at_most(1 if any(map(may_be_sharded, types)) else most)
        if sizes.on_cpu == sizes.elsewhere:
            return run(sizes.on_cpu)
        return on_each_backend(lambda on_cpu: run(sizes.on(on_cpu)))

    def steps(self, types: Sequence[ShapedArray], step: int) -> tuple[list[Route], list[Body]]:
        """The routes and bodies of a sweep over inputs of `types`."""
        shapes = [leaf.shape for leaf in types]
        routes = [self._route(part, shapes, step) for part in self.parts]
        return routes, [_body(*pair) for pair in zip(self.parts, routes, strict=True)]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        types, shapes = list(map(jax.typeof, inputs)), [canvas.shape for canvas in self.canvases]

        def swept(step: int) -> list[Array]:
            routes, bodies = self.steps(types, step)
            rows = np.array([(0, route.grid[0]) for route in routes], np.int32)
            held = rows if self.waits_for is None else after(self.waits_for, rows)
            return sweep(routes, bodies, inputs, shapes, rows=held, handed_on=self.handed_on)

        totals = self.with_step(types, swept)
        return [*map(Canvas.settled, self.canvases, totals), *totals[len(shapes) :]]

    def _route(self, part: Part, shapes: Sequence[Any], step: int) -> Route:
        writes = zip(part.writes, self.canvases, strict=True)
        return Route(
            part.grid,
            min(step, math.prod(part.grid)) if part.batchable else 1,
            tuple(frames.inside(*pair) for pair in zip(part.reads, shapes, strict=True)),
            tuple(frames.inside(write.frame, canvas.shape) for write, canvas in writes),
            budgeted=self.budgeted,
        )


def default_steps(parts: Sequence[Part]) -> StepSizes:
    """Those for the part with the most tiles."""
    part = max(parts, key=lambda part: math.prod(part.grid))
    everything = [*part.reads, *(write.frame for write in part.writes)]
    positions = max(math.prod(span.size for span in frame if span) for frame in everything)
    return StepSizes.to_keep_busy(math.prod(part.grid), positions)


def _weighted(result: Array, weights: Array) -> Array:
    # A product would let a NaN through where the weight is zero.
    result = jnp.where(weights.astype(bool), result, jnp.zeros((), result.dtype))
    if weights.dtype == bool:
        return result
    dtype = result.dtype if result.dtype.kind == "c" else weights.dtype
    return result.astype(dtype) * weights.astype(dtype)


def _body(part: Part, route: Route) -> Body:
    def one_tile(index: Array, real: Any, *tiles: Array) -> list[Array]:
        columns = zip(tiles, route.reads, part.reads, strict=True)
        results = part.fn(index, *(frames.reframed(*column, index) for column in columns))
        pieces = []
        for result, write, frame in zip(results, part.writes, route.writes, strict=True):
            result = jnp.asarray(result)
            if lacks_zero(result.dtype):  # Tiles are added into zeros.
                result = result.astype(np.float32)
            if write.weights:
                result = _weighted(result, write.weights(index))
            if real is not None:
                result = _weighted(result, real)
            pieces.append(frames.reframed(result, write.frame, frame, index))
        return pieces

    def body(indices: Array, count: Array, *stacks: Array) -> list[Array]:
        if route.step > 1:
            return jax.vmap(one_tile)(
                indices, jnp.arange(route.step, dtype=np.int32) < count, *stacks
            )
        pieces = one_tile(indices[0], None, *(stack[0] for stack in stacks))
        return [
            piece if frames.is_shared(frame) else piece[None]
            for piece, frame in zip(pieces, route.writes, strict=True)
        ]

    return body
