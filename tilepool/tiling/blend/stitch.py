"""The weighted mean of overlapping tiles."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tilepool.execute.job import Job
from tilepool.geometry import arguments
from tilepool.loop.frames import Span
from tilepool.loop.passes import Write
from tilepool.tiling.blend.scales import ScaledTile, scaled_tile
from tilepool.tiling.blend.weights import PROFILES, blend_weights, first_gap
from tilepool.tiling.independent import independent_tiles, single_pass
from tilepool.tiling.subnet import Subnet


@dataclasses.dataclass(frozen=True, eq=False)
class Blend:
    """Treat each tile as its own image, and average the outputs where tiles overlap.

    Weights sum to one everywhere, the border included. An axis shorter than the tile is padded
    with zeros on both sides and cropped back.

    Args:
        overlap: A fraction of the tile below 1, or whole pixels; also one per axis. For a network
            that shrinks its input, it is the overlap of the outputs.
        window: `"gaussian"`, `"constant"`, `"linear"`, `"hann"`, or an array of weights with the
            shape of the tile or of its output.
        scale: Output pixels per input pixel, also per axis. It is needed only for a network that
            takes one size and returns another.

    Examples:
        >>> centred = tp.tile_subnet(lambda t: t - t.mean(), (2,), tp.Blend(0.5, "constant"))
        >>> centred(jnp.array([0.0, 2.0, 10.0])).tolist()
        [-1.0, -1.5, 4.0]
    """

    overlap: float | Sequence[float] = 0.25
    window: Any = "gaussian"
    scale: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "overlap", _numbers("overlap", self.overlap))
        if any(v < 0 or (v >= 1 and not isinstance(v, int)) for v in _entries(self.overlap)):
            raise ValueError(
                f"overlap={self.overlap} is out of range.\n"
                "Use a fraction from 0 to below 1, or whole pixels as an int."
            )
        if self.scale is not None:
            object.__setattr__(self, "scale", _numbers("scale", self.scale))
            if min(_entries(self.scale)) <= 0:
                raise ValueError(
                    f"scale={self.scale} must be positive, as in scale=0.5 or scale=2."
                )
        object.__setattr__(self, "window", _checked_window(self.window))

    def _key(self) -> Any:
        window = self.window
        return (
            self.overlap,
            self.scale,
            window if isinstance(window, str) else (window.shape, window.tobytes()),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blend) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def lay(self, subnet: Subnet, shards: int) -> Job:
        overlaps = arguments.per_axis("overlap", self.overlap, len(subnet.axes))
        subnet.require_whole_pixels("tile_shape", subnet.tile_shape)
        scaled = scaled_tile(subnet, arguments.per_axis("scale", self.scale, len(subnet.axes)))
        trace = subnet.trace(scaled.sizes, per_tile=True)
        starts = tuple(_starts(subnet, scaled, a, overlap) for a, overlap in enumerate(overlaps))
        writes = []
        for output, leaf in zip(scaled.outputs, trace.types, strict=False):
            axes = zip(output.dims, output.tile, output.steps, starts, strict=True)
            frame = tuple(
                Span(dim, size, tuple(int(start / step) for start in row))
                for dim, size, step, row in axes
            )
            self._require_cover(subnet, frame, output.shape, [o.tile for o in scaled.outputs])
            writes.append(
                Write(frame, blend_weights(self.window, frame, leaf.ndim, _wide(leaf.dtype)))
            )
        part = independent_tiles(subnet, scaled.sizes, starts, writes)
        shapes, dims = [o.shape for o in scaled.outputs], [o.dims for o in scaled.outputs]
        return single_pass(trace, [part], shapes, dims, scaled.sizes, starts)

    def _require_cover(
        self, subnet: Subnet, frame: Sequence[Span], shape: Sequence[int], tiles: Sequence[Any]
    ) -> None:
        if isinstance(self.window, str):
            return
        if self.window.shape not in (subnet.tile_shape, *tiles):
            raise ValueError(
                f"window has shape {self.window.shape}, but tiles have {subnet.tile_shape} along "
                f"axes {subnet.axes}.\nGive one weight for each position of the tile or its output."
            )
        gap = first_gap(self.window, frame, shape)
        if gap is not None:
            raise ValueError(
                f"window leaves positions along axis {subnet.axes[gap]} with no weight.\n"
                "Make every weight positive: only one tile covers the image's border."
            )


def _starts(subnet: Subnet, scaled: ScaledTile, a: int, overlap: float) -> tuple[int, ...]:
    """Where tiles start along a grid axis."""
    axis, n, k, align = subnet.axes[a], subnet.lengths[a], scaled.sizes[a], scaled.aligns[a]
    covered = min((int(o.tile[a] * o.steps[a]) for o in scaled.outputs), default=k)
    extent, shortened_by = min(k, covered), subnet.tile_shape[a] - k
    if isinstance(overlap, int) and overlap >= extent + shortened_by:
        raise ValueError(
            f"overlap={overlap} leaves no step between tiles along axis {axis}, whose outputs "
            f"span {extent} pixels.\nUse an overlap below {extent}, or a larger tile_shape."
        )
    if n <= k:
        return (-((k - n) // 2 // align * align),)
    if covered < align:
        raise ValueError(
            f"Tiles along axis {axis} must start {align} apart, but their outputs span only "
            f"{covered} pixels.\nUse a tile_shape of at least {k + align} there."
        )
    stride = extent - overlap if isinstance(overlap, int) else int(extent * (1 - overlap))
    last = n - k + (k - n) % align
    return (*range(0, last, max(align, stride // align * align)), last)


def _wide(dtype: Any) -> Any:
    return np.float64 if dtype.itemsize >= (16 if dtype.kind == "c" else 8) else np.float32


def _entries(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _numbers(name: str, value: Any) -> Any:
    """An int or a float, or a tuple of them."""
    if arguments.is_sequence(value) and len(value):
        return tuple(_numbers(name, entry) for entry in value)
    number = value.item() if isinstance(value, np.ndarray | np.generic) else value
    if (
        isinstance(number, bool)
        or not isinstance(number, numbers.Real)
        or not math.isfinite(number)
    ):
        raise TypeError(f"{name}={value!r} must be a plain finite number, or one for each axis.")
    return number if isinstance(number, int) else float(number)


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
