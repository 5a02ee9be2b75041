"""What a stitch makes of a network: passes over the image, and what they give."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from tilepool.geometry.shapes import Shape
from tilepool.loop.passes import Pass
from tilepool.xla.internals import ShapedArray

type Starts = tuple[tuple[int, ...], ...]  # Per grid axis, in input pixels.
type Halo = tuple[tuple[int, int], ...]
# An array, or whatever an executor keeps in its place: padded shards, or a store.
type Buffer = Any


class Read(NamedTuple):
    """An input of a pass, and the shape that its frames refer to."""

    buffer: Buffer
    shape: Shape


class Executor(Protocol):
    def run(self, one: Pass, reads: Sequence[Read]) -> list[Buffer]:
        """The pass's canvases, and then the inputs that it hands on."""

    def whole(self, buffer: Buffer, shape: Shape) -> Array:
        """An array for operations that are not tiled."""

    def output(self, buffer: Buffer, shape: Shape) -> Buffer:
        """What the user gets."""


@dataclasses.dataclass(frozen=True)
class StagePlan:
    """One pass of tiles. Lengths are in pixels of the image, with an entry for each tiled axis.

    Attributes:
        tile_shape: What a tile reads, halo included.
        grid_shape: The number of tiles. A stage with a single one runs whole.
        starts: Where they start.
        halo: `(low, high)`, how far they reach under `Exact`, counted from the stage's own inputs.
        work: The stage's arithmetic over the untiled network's. The shares add up to the overhead.
        memory: Its working memory in bytes, with all that is stored while it runs.
        reads_image: Whether it reads `x`, and not only what earlier stages stored.
        stores: The values that it leaves for later stages.
    """

    tile_shape: tuple[int, ...]
    grid_shape: tuple[int, ...]
    starts: Starts = dataclasses.field(repr=False)
    halo: Halo
    work: float
    memory: int
    reads_image: bool = True
    stores: tuple[jax.ShapeDtypeStruct, ...] = ()

    @property
    def bytes_stored(self) -> int:
        return sum(value.size * value.dtype.itemsize for value in self.stores)

    def along(self, axes: Sequence[int]) -> "StagePlan":
        """The same, with entries for some of the tiled axes only."""
        names = ("tile_shape", "grid_shape", "starts", "halo")
        entries: dict[str, Any] = {
            name: tuple(getattr(self, name)[a] for a in axes) for name in names
        }
        return dataclasses.replace(self, **entries)


class Result(NamedTuple):
    """A leaf of what the tiled function returns."""

    type: ShapedArray | jax.ShapeDtypeStruct
    dims: tuple[int | None, ...]  # Where it has each grid axis, if it is cut along that.
    spatial: bool  # Whether it has a tiled axis at all.


@dataclasses.dataclass(frozen=True)
class Job:
    axes: tuple[int, ...]
    image_shape: tuple[int, ...]
    tree: PyTreeDef
    results: Sequence[Result]
    stages: Callable[[], Sequence[StagePlan]]  # Only plans need them.
    run: Callable[[Executor, Sequence[Buffer]], list[Buffer]]
