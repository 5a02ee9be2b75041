"""The weighted mean of overlapping tiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tilepool.execute.job import Job
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.shapes import Shape
from tilepool.loop.frames import Span
from tilepool.loop.passes import Part
from tilepool.tiling.blend import integers
from tilepool.tiling.blend.grid import Grid
from tilepool.tiling.blend.scales import Scaling
from tilepool.tiling.blend.weights import PROFILES, Shares, first_gap
from tilepool.tiling.borders import PAD_MODES
from tilepool.tiling.independent import Block, Edges, blocks, independent_tiles, single_pass
from tilepool.tiling.limits import Limits
from tilepool.tiling.subnet import Subnet


@dataclasses.dataclass(frozen=True, eq=False)
class Blend:
    """Treat each tile as its own image, and average the outputs where tiles overlap.

    Weights sum to one everywhere, the border included. An axis shorter than the tile is padded
    on both sides and cropped back. Tiles start on whole output pixels, so the last one
    along an axis may be shorter; a network that takes one size only gets it padded.

    Args:
        overlap: A fraction of the tile below 1, or whole pixels; also one per axis. For a network
            that shrinks its input, it is the overlap of the outputs.
        window: `"gaussian"`, `"constant"`, `"linear"`, `"hann"`, or an array of weights with the
            shape of the tile or of its output.
        scale: Output pixels per input pixel, also per axis. It is needed only for a network that
            takes one size and returns another.
        pad_mode: What a tile holds beyond the image's edge, as in `jnp.pad`: `"constant"` for
            zeros, `"edge"`, `"linear_ramp"`, `"reflect"`, `"symmetric"` or `"wrap"`.
        wrap: Tiled axes whose ends meet, as a panorama's do. Tiles run on across that edge, so it
            leaves no seam.

    Examples:
        >>> centred = tp.tile_subnet(lambda t: t - t.mean(), (2,), tp.Blend(0.5, "constant"))
        >>> centred(jnp.array([0.0, 2.0, 10.0])).tolist()
        [-1.0, -1.5, 4.0]
    """

    overlap: float | Sequence[float] = 0.25
    window: Any = "gaussian"
    scale: float | Sequence[float] | None = None
    pad_mode: str = "constant"
    wrap: Ints = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "overlap", arguments.numbers("overlap", self.overlap))
        if any(v < 0 or (v >= 1 and not isinstance(v, int)) for v in _entries(self.overlap)):
            raise ValueError(
                f"overlap={self.overlap} is out of range.\n"
                "Use a fraction from 0 to below 1, or whole pixels as an int."
            )
        if self.scale is not None:
            object.__setattr__(self, "scale", arguments.positive_numbers("scale", self.scale))
        object.__setattr__(self, "window", _checked_window(self.window))
        object.__setattr__(self, "pad_mode", arguments.choice("pad_mode", self.pad_mode, PAD_MODES))
        object.__setattr__(self, "wrap", _entries(arguments.integers("wrap", self.wrap, None)))

    def _key(self) -> tuple[object, ...]:
        window = self.window
        return (
            self.overlap,
            self.scale,
            self.pad_mode,
            self.wrap,
            window if isinstance(window, str) else (window.shape, window.tobytes()),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blend) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def lay(self, subnet: Subnet, limits: Limits) -> Job:
        overlaps = arguments.per_axis("overlap", self.overlap, len(subnet.axes))
        subnet.require_whole_pixels("tile_shape", subnet.tile_shape)
        scaling = Scaling(subnet, arguments.per_axis("scale", self.scale, len(subnet.axes)))
        grid = Grid(subnet, scaling, overlaps, self._wrapped(subnet))
        shapes, tiles = grid.output_shapes(), scaling.output_lengths(grid.trace)
        self._require_a_fitting_window(subnet, scaling, tiles)
        shares = []
        for i, (shape, dims) in enumerate(zip(shapes, scaling.out_dims, strict=True)):
            axes = zip(dims, tiles[i], scaling.steps[i], grid.starts, strict=True)
            frame = tuple(
                Span(dim, size, tuple(int(start / step) for start in row))
                for dim, size, step, row in axes
            )
            self._require_cover(subnet, frame, shape)
            shares.append(Shares(self.window, frame, grid.trace.types[i].dtype))
        return single_pass(
            subnet,
            limits,
            grid.trace,
            [self._weighted_tiles(subnet, grid, block, shares) for block in blocks(grid.runs)],
            shapes,
            scaling.out_dims,
            [runs[0].length for runs in grid.runs],
            grid.starts,
            sums_for=integers.canvas_of_sums,
            cropped=grid.cropped,
            edges=Edges(self.pad_mode, grid.wrapped),
        )

    def _wrapped(self, subnet: Subnet) -> list[int]:
        """Grid axes."""
        shape = max((leaf.shape for leaf in subnet.types), key=len)
        axes = arguments.checked_axes("wrap", self.wrap, shape) if self.wrap else ()
        if not set(axes) <= set(subnet.axes):
            raise ValueError(
                f"wrap={self.wrap} names an axis that is not tiled.\n"
                f"Choose among the tiled axes of the image, which are {subnet.axes}."
            )
        return [subnet.axes.index(axis) for axis in axes]

    def _weighted_tiles(
        self, subnet: Subnet, grid: Grid, block: Block, shares: Sequence[Shares]
    ) -> Part:
        """The tiles of a block, each adding its share of every output."""
        types = subnet.trace(block.lengths, per_tile=True).types
        writes = [own.write(block.rows, y.shape) for own, y in zip(shares, types, strict=False)]
        edges = Edges(self.pad_mode, grid.wrapped)
        part = independent_tiles(
            subnet, block.lengths, grid.starts, writes, block.rows, grid.trace, edges
        )
        return integers.with_whole_weights(part, [leaf.dtype for leaf in types])

    def _require_a_fitting_window(
        self, subnet: Subnet, scaling: Scaling, tiles: Sequence[Shape]
    ) -> None:
        unrounded = scaling.output_lengths(subnet.trace(subnet.tile_shape, per_tile=True))
        fitting = (subnet.tile_shape, *unrounded, *tiles)
        if not isinstance(self.window, str) and self.window.shape not in fitting:
            raise ValueError(
                f"window has shape {self.window.shape}, but tiles have {subnet.tile_shape} along "
                f"axes {subnet.axes}.\nGive one weight for each position of the tile or its output."
            )

    def _require_cover(self, subnet: Subnet, frame: Sequence[Span], shape: Shape) -> None:
        if isinstance(self.window, str):
            return
        gap = first_gap(self.window, frame, shape)
        if gap is not None:
            raise ValueError(
                f"window leaves positions along axis {subnet.axes[gap]} with no weight.\n"
                "Make every weight positive: only one tile covers the image's border."
            )


def _entries(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _checked_window(window: Any) -> str | np.ndarray:
    if isinstance(window, jax.core.Tracer):
        raise TypeError("window is traced, but it must be checked in advance. Build it with NumPy.")
    if isinstance(window, str) or not np.ndim(window):
        return arguments.choice("window", window, tuple(PROFILES))
    weights = np.array(window, np.float64)
    if bad := np.argwhere(~(np.isfinite(weights) & (weights >= 0))).tolist():
        raise ValueError(
            f"window holds {weights[tuple(bad[0])]} at {tuple(bad[0])}.\n"
            "Weights must be finite and not negative."
        )
    return weights
