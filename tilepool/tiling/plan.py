"""What a tiling will cost and give, known before any of it runs."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tilepool.execute.job import Halo, Job, StagePlan, Starts
from tilepool.execute.streaming.finish import finished_outputs
from tilepool.execute.streaming.pipeline import Crew
from tilepool.geometry.arguments import Ints
from tilepool.geometry.sizes import Bytes, spell_bytes
from tilepool.stores.adapters import adapted
from tilepool.stores.source import Source, is_outside_memory
from tilepool.tiling.abstract import abstractly, as_shapes
from tilepool.tiling.drawing import draw
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.limits import Streaming
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Options
from tilepool.tiling.tiler import Tiler

_MOST_STAGES_LISTED = 12


@dataclasses.dataclass(frozen=True, repr=False)
class TilePlan:
    """The tiles laid over an image. It prints as a summary, and draws itself in a notebook.

    `tile_shape`, `grid_shape`, `starts` and `halo` are those of the last stage to read the image.

    Attributes:
        output_shape: The result's shape, or a pytree of shapes.
        output_dtype: The result's dtype, or a pytree of dtypes.
        axes: The tiled axes.
        image_shape: Their lengths.
        stages: Each with its tiles, its share of the work and what it stores.
    """

    output_shape: Any
    output_dtype: Any
    axes: tuple[int, ...]
    image_shape: tuple[int, ...]
    stages: tuple[StagePlan, ...]

    @property
    def memory(self) -> int:
        """The bytes of working memory that it is estimated to need at most, on each device."""
        return max(stage.memory for stage in self.stages)

    @property
    def overhead(self) -> float:
        """The arithmetic that one forward pass does, over the untiled network's."""
        return sum(stage.work for stage in self.stages)

    @property
    def passes(self) -> int:
        """How many times the image is read."""
        return sum(stage.reads_image for stage in self.stages)

    @property
    def _over_the_image(self) -> StagePlan:
        return max(reversed(self.stages), key=lambda stage: stage.reads_image)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """What a tile reads, which may be less than was asked for."""
        return self._over_the_image.tile_shape

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        return self._over_the_image.grid_shape

    @property
    def starts(self) -> Starts:
        """Where those tiles start, along each axis."""
        return self._over_the_image.starts

    @property
    def halo(self) -> Halo:
        """`(low, high)` per axis under `Exact`, and zeros otherwise."""
        return self._over_the_image.halo

    def _headline(self) -> list[str]:
        count, passes = len(self.stages), f"{self.passes} pass{'es' * (self.passes != 1)}"
        what = _tiles(self.stages[0]) if count == 1 else f"{count} stages"
        halo = f"halo {self.halo}, " * (count == 1)
        return [
            f"TilePlan: {what} over {_by(self.image_shape)}",
            f"  {halo}{passes}, overhead {self.overhead:.2f}, memory {spell_bytes(self.memory)}",
            f"  output {self.output_shape}, {jax.tree.map(str, self.output_dtype)}",
        ]

    def __repr__(self) -> str:
        lines = [_line(number, stage) for number, stage in enumerate(self.stages, 1)]
        if len(lines) > _MOST_STAGES_LISTED:
            lines[_MOST_STAGES_LISTED // 2 : -_MOST_STAGES_LISTED // 2] = ["  ..."]
        return "\n".join(self._headline() + lines * (len(lines) > 1))

    def _repr_svg_(self) -> str:
        return draw(self.image_shape, self._over_the_image, self.stages, self._headline())


def _by(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _tiles(stage: StagePlan) -> str:
    return f"{_by(stage.grid_shape)} tiles of {_by(stage.tile_shape)}"


def _line(number: int, stage: StagePlan) -> str:
    tiles = (
        f"{_tiles(stage)}, halo {max(map(max, stage.halo))}"
        if math.prod(stage.grid_shape) > 1
        else "whole"
    )
    stores = f", stores {spell_bytes(stage.bytes_stored)}" * bool(stage.stores)
    return f"  {number}: {tiles}, work {stage.work:.2f}{stores}"


def _as_sliced(leaf: Any) -> Any:
    """A store with the dtype of its slices, which differs from its own if it rescales them."""
    return Source("x", leaf) if is_outside_memory(leaf) else adapted("x", leaf)


def plan_tiles(
    fn: Callable[..., Any],
    x: Any,
    tile_shape: Ints | None = None,
    stitch: Stitch = Exact(),
    *,
    memory: Bytes | None = None,
    gradient: bool = False,
    finish: Any = None,
    axes: Ints | None = None,
    out_axes: Any = None,
    tiles_per_step: int | None = None,
    has_aux: bool = False,
    pass_origin: bool = False,
    mesh_axis: str | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> TilePlan:
    """Plan what `tile_subnet` or `stream` would do, with the same options. Nothing is computed.

    Args:
        fn: The network.
        x: Anything with a shape and a dtype, such as a `jax.ShapeDtypeStruct` or a Zarr array,
            or a pytree of them. A store gets the plan of a stream, unless it is for a gradient.
        gradient: Whether to show the plan that `jax.grad` and other derivatives get.
        finish: As for `stream`. The plan then describes the finished output.
        args: Further arguments of `fn`, in which arrays may be `jax.ShapeDtypeStruct` too.
        kwargs: Keyword arguments of `fn`, likewise.

    Examples:
        >>> slide = jax.ShapeDtypeStruct((100_000, 100_000, 3), jnp.float32)
        >>> tp.plan_tiles(lambda x: tp.avg_pool(x, (5, 5), 2, "SAME"), slide, (1024, 1024))
        TilePlan: 99 x 99 tiles of 1016 x 1016 over 100000 x 100000
          halo ((1, 2), (1, 2)), 1 pass, overhead 1.01, memory 59.7MiB
          output (50000, 50000, 3), float32
    """
    options = Options(tile_shape, axes, out_axes, has_aux, pass_origin, mesh_axis)
    tiler = Tiler(fn, stitch, options, memory, tiles_per_step).checked()
    x = jax.tree.map(_as_sliced, x)
    from_stores = any(isinstance(leaf, Source) for leaf in jax.tree.leaves(x))
    is_stream = from_stores and not gradient and mesh_axis is None
    streaming = Streaming.by(Crew.here()) if is_stream else None

    def lay(
        x: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Job, Sequence[StagePlan]]:
        subnet = tiler.subnet(x, args, kwargs)
        limits = tiler.limits(
            subnet, gradient=bool(gradient), from_stores=from_stores, streaming=streaming
        )
        job = stitch.lay(subnet, limits)
        return job, job.stages()

    job, stages = abstractly(lay, as_shapes(x), args, kwargs or {})
    tree, outputs = finished_outputs(finish, job, has_aux)
    # Of the axes that it chose from, it shows those that it cuts.
    everything = range(len(job.axes))
    cut = [a for a in everything if any(stage.grid_shape[a] > 1 for stage in stages)]
    shown = cut if cut and tile_shape is None and axes is None else everything
    return TilePlan(
        output_shape=tree.unflatten(output.shape for output in outputs),
        output_dtype=tree.unflatten(output.dtype for output in outputs),
        axes=tuple(job.axes[a] for a in shown),
        image_shape=tuple(job.image_shape[a] for a in shown),
        stages=tuple(stage.along(shown) for stage in stages),
    )
