"""Independent tiles, laid side by side."""

import dataclasses
from collections.abc import Sequence

from tilepool.execute.job import Job
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape, resized
from tilepool.loop.frames import Span
from tilepool.loop.passes import Write
from tilepool.tiling.borders import PAD_MODES
from tilepool.tiling.independent import (
    Edges,
    Run,
    blocks,
    independent_tiles,
    outputs_line_up,
    runs,
    single_pass,
)
from tilepool.tiling.limits import Limits
from tilepool.tiling.subnet import Subnet, Trace


@dataclasses.dataclass(frozen=True)
class Concat:
    """Treat each tile as its own image, and join the outputs in grid order, whatever their size.

    There are `ceil((n - k) / s) + 1` tiles along an axis. An image that fits one tile goes to the
    network as it is.

    Args:
        strides: Steps between tiles; by default, their lengths.
        edge: `"pad"` fills up the last tile, and `"crop"` runs it at its smaller size.
        pad_mode: What fills it up, as in `Blend`. By default, zeros.

    Examples:
        >>> tp.tile_subnet(lambda t: t, (3,), tp.Concat(strides=2))(jnp.arange(5)).tolist()
        [0, 1, 2, 2, 3, 4]
    """

    strides: Ints | None = None
    edge: str = "pad"
    pad_mode: str = "constant"

    def __post_init__(self) -> None:
        if self.strides is not None:
            object.__setattr__(self, "strides", arguments.integers("strides", self.strides))
        object.__setattr__(self, "edge", arguments.choice("edge", self.edge, ("pad", "crop")))
        object.__setattr__(self, "pad_mode", arguments.choice("pad_mode", self.pad_mode, PAD_MODES))
        if self.edge == "crop" and self.pad_mode != "constant":
            raise ValueError(
                f'pad_mode="{self.pad_mode}" does nothing with edge="crop", which pads no tile.\n'
                "Leave one of them out."
            )

    def lay(self, subnet: Subnet, limits: Limits) -> Job:
        lengths, sizes = subnet.lengths, subnet.tile_shape
        strides = arguments.per_axis("strides", self.strides or sizes, len(sizes))
        subnet.require_whole_pixels("tile_shape", sizes)
        subnet.require_whole_pixels("strides", strides)
        crop = self.edge == "crop" or all(n <= k for n, k in zip(lengths, sizes, strict=True))
        axes = [_runs(*column, crop) for column in zip(lengths, sizes, strides, strict=True)]
        starts = tuple(
            tuple(range(0, own[-1].rows.stop * stride, stride))
            for own, stride in zip(axes, strides, strict=True)
        )
        tile_shape = tuple(own[0].length for own in axes)
        trace = subnet.trace(tile_shape, per_tile=True)
        out_dims = subnet.out_dims(trace)
        parts, edges = [], Edges(self.pad_mode)
        shapes: list[Shape] = []
        for block in blocks(axes):
            own = subnet.trace(block.lengths, per_tile=True)
            _require_a_fit(trace, own, out_dims, tile_shape, block.lengths)
            writes, shapes = [], []
            for full, leaf, dims in zip(trace.types, own.types, out_dims, strict=False):
                frame = tuple(
                    Span(dim, leaf.shape[dim], tuple(i * full.shape[dim] for i in rows))
                    for dim, rows in zip(dims, block.rows, strict=True)
                )
                writes.append(Write(frame))
                # The last block ends where the output does.
                shapes.append(resized(leaf.shape, dims, [s.starts[-1] + s.size for s in frame]))
            parts.append(
                independent_tiles(subnet, block.lengths, starts, writes, block.rows, trace, edges)
            )
        cropped = tuple(range(len(axes))) if crop else ()
        return single_pass(
            subnet, limits, trace, parts, shapes, out_dims, tile_shape, starts, cropped=cropped
        )


def _runs(n: int, k: int, stride: int, crop: bool) -> list[Run]:
    count = max(1, ceil_div(n - k, stride) + 1)
    return runs(count, k, min(k, n - (count - 1) * stride) if crop else k)


def _require_a_fit(
    full: Trace,
    edge: Trace,
    out_dims: Sequence[Sequence[int]],
    full_shape: Shape,
    edge_shape: Shape,
) -> None:
    """An edge tile's results may differ from the others' only along the axes that are cropped."""
    cropped = [a for a, k in enumerate(full_shape) if k != edge_shape[a]]
    full_aux, edge_aux = (
        [(leaf.shape, leaf.dtype) for leaf in trace.types[len(out_dims) :]]
        for trace in (full, edge)
    )
    if full_aux != edge_aux or not outputs_line_up(full, edge, out_dims, cropped):
        raise ValueError(
            f"fn gives {[t.str_short() for t in full.types]} for a tile of {full_shape} "
            f"and {[t.str_short() for t in edge.types]} for one of {edge_shape}, which "
            'cannot be joined.\nUse Concat(edge="pad"), or name the tiled axes with out_axes.'
        )
