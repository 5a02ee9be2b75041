"""What a tiling will cost and give, known before any of it runs."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tilepool.execute.job import Job, Starts
from tilepool.execute.streaming.finish import finished_outputs
from tilepool.execute.streaming.source import Source
from tilepool.geometry.arguments import Ints
from tilepool.tiling import mesh
from tilepool.tiling.drawing import draw
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.reading import abstractly, as_shapes
from tilepool.tiling.spatial import spatial_results
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Options
from tilepool.tiling.tiler import Tiler


@dataclasses.dataclass(frozen=True, repr=False)
class TilePlan:
    """The tiles laid over an image. It prints as a summary, and draws its grid in a notebook.

    Attributes:
        output_shape: The result's shape, or a pytree of shapes.
        output_dtype: The result's dtype, or a pytree of dtypes.
        image_shape: The lengths of the tiled axes.
        tile_shape: What the network sees, which may be a little less than was asked for.
        grid_shape: The number of tiles along each axis, in the last pass.
        starts: Where those tiles start, along each axis.
        halo: `(low, high)` per axis under `Exact`, and zeros otherwise.
        passes: How many times the image is read. Whole-image statistics add passes.
        overhead: Pixels computed, over all passes, per pixel of the image.
    """

    output_shape: Any
    output_dtype: Any
    image_shape: tuple[int, ...]
    tile_shape: tuple[int, ...]
    grid_shape: tuple[int, ...]
    starts: Starts
    halo: tuple[tuple[int, int], ...]
    passes: int
    overhead: float

    def __repr__(self) -> str:
        grid, tile, image = (
            " x ".join(map(str, shape))
            for shape in (self.grid_shape, self.tile_shape, self.image_shape)
        )
        return (
            f"TilePlan: {grid} tiles of {tile} over {image}\n"
            f"  halo {self.halo}, {self.passes} pass{'es' * (self.passes != 1)}, "
            f"overhead {self.overhead:.2f}\n"
            f"  output {self.output_shape}, {jax.tree.map(str, self.output_dtype)}"
        )

    def _repr_svg_(self) -> str:
        return draw(self.image_shape, self.tile_shape, self.starts, self.halo, repr(self))


def _computed(job: Job, starts: Starts, lengths: Sequence[int]) -> int:
    return math.prod(
        sum(min(k, n - start) for start in row) if a in job.cropped else k * len(row)
        for a, (row, k, n) in enumerate(zip(starts, job.tile_shape, lengths, strict=True))
    )


def _as_sliced(leaf: Any) -> Any:
    """A store with the dtype of its slices, which differs from its own if it rescales them."""
    is_store = hasattr(leaf, "shape") and hasattr(leaf, "__getitem__")
    in_memory = isinstance(leaf, np.ndarray | np.generic | jax.Array)
    return Source("x", leaf) if is_store and not in_memory else leaf


def plan_tiles(
    fn: Callable[..., Any],
    x: Any,
    tile_shape: Ints,
    stitch: Stitch = Exact(),
    *,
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
            or a pytree of them.
        finish: As for `stream`. The plan then describes the finished output.
        args: Further arguments of `fn`, in which arrays may be `jax.ShapeDtypeStruct` too.
        kwargs: Keyword arguments of `fn`, likewise.

    Examples:
        >>> slide = jax.ShapeDtypeStruct((100_000, 100_000, 3), jnp.float32)
        >>> tp.plan_tiles(lambda x: tp.avg_pool(x, (5, 5), 2, "SAME"), slide, (1024, 1024))
        TilePlan: 99 x 99 tiles of 1024 x 1024 over 100000 x 100000
          halo ((1, 2), (1, 2)), 1 pass, overhead 1.03
          output (50000, 50000, 3), float32
    """
    options = Options(tile_shape, axes, out_axes, has_aux, pass_origin)
    tiler = Tiler(fn, stitch, options, tiles_per_step).checked()
    shards = 1 if mesh_axis is None else mesh.devices_along(mesh_axis)

    def lay(
        x: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Job, tuple[int, ...], list[bool]]:
        subnet = tiler.subnet(x, args, kwargs)
        job = stitch.lay(subnet, shards)
        return job, subnet.lengths, spatial_results(job, subnet, has_aux)

    shapes = as_shapes(jax.tree.map(_as_sliced, x))
    job, lengths, spatial = abstractly(lay, shapes, args, kwargs or {})
    tree, outputs = finished_outputs(finish, job, has_aux, spatial)
    starts = job.grids[-1] if job.grids else ((0,),) * len(lengths)
    return TilePlan(
        output_shape=tree.unflatten(output.shape for output in outputs),
        output_dtype=tree.unflatten(output.dtype for output in outputs),
        image_shape=lengths,
        tile_shape=job.tile_shape,
        grid_shape=tuple(map(len, starts)),
        starts=starts,
        halo=tuple(job.halo()),
        passes=len(job.grids),
        overhead=sum(_computed(job, grid, lengths) for grid in job.grids) / math.prod(lengths),
    )
