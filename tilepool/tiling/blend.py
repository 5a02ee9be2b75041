"""The weighted mean of overlapping tiles."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from tilepool.geometry import arguments
from tilepool.loop.frames import Span
from tilepool.loop.passes import Write
from tilepool.tiling.job import Job, independent_tiles, resized, single_pass
from tilepool.tiling.scales import attempt, congruent, measured_steps
from tilepool.tiling.subnet import Subnet, Trace
from tilepool.tiling.weights import PROFILES, blend_weights, first_gap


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
        sizes = subnet.tile_shape
        overlaps = arguments.per_axis("overlap", self.overlap, len(sizes))
        subnet.require_whole_pixels("tile_shape", sizes)
        trace = subnet.trace(sizes, per_tile=True)
        out_dims = subnet.out_dims(trace)
        steps, resizable = self._steps(subnet, trace, out_dims)
        aligns = [
            math.lcm(subnet.granularity(a), *(row[a].numerator for row in steps))
            for a in range(len(sizes))
        ]
        # Only a tile that is congruent to the image ends on the output's grid.
        shorter = tuple(map(congruent, sizes, subnet.lengths, aligns))
        whole = None
        if resizable and shorter != sizes:
            other = attempt(subnet, shorter) if min(shorter) > 0 else None
            if other and all(
                min(_lengths(*pair)) > 0 for pair in zip(other.types, out_dims, strict=False)
            ):
                sizes, trace = shorter, other
            else:
                whole = attempt(subnet, subnet.lengths)
        tiles = [_lengths(*pair) for pair in zip(trace.types, out_dims, strict=False)]
        rows = []
        for a, (n, k) in enumerate(zip(subnet.lengths, sizes, strict=True)):
            extent = min(
                k, *(int(tile[a] * row[a]) for tile, row in zip(tiles, steps, strict=True))
            )
            rows.append(_starts(subnet.axes[a], n, k, extent, overlaps[a], aligns[a]))
        starts, writes, shapes = tuple(rows), [], []
        for i, (leaf, dims) in enumerate(zip(trace.types, out_dims, strict=False)):
            frame, lengths = [], []
            for a, (dim, size, step) in enumerate(zip(dims, tiles[i], steps[i], strict=True)):
                frame.append(Span(dim, size, tuple(int(start / step) for start in starts[a])))
                lengths.append(size + math.ceil((subnet.lengths[a] - sizes[a]) / step))
            shapes.append(whole.types[i].shape if whole else resized(leaf.shape, dims, lengths))
            if min(lengths) < 1:
                raise ValueError(
                    f"The image's lengths {subnet.lengths} are less than fn trims from its input, "
                    f"so {trace.names[i]} is empty.\nPad the image."
                )
            self._require_cover(subnet, frame, shapes[-1], tiles)
            weights = blend_weights(self.window, frame, leaf.ndim, _wide(leaf.dtype))
            writes.append(Write(tuple(frame), weights))
        part = independent_tiles(subnet, sizes, starts, writes)
        return single_pass(trace, [part], shapes, out_dims, sizes, starts)

    def _steps(
        self, subnet: Subnet, trace: Trace, out_dims: Sequence[Sequence[int]]
    ) -> tuple[list[list[Fraction]], bool]:
        """Input pixels per output pixel, and whether `fn` takes other sizes."""
        sizes = subnet.tile_shape
        scales = arguments.per_axis("scale", self.scale, len(sizes))
        measured = measured_steps(subnet, sizes, out_dims)
        steps = []
        for name, leaf, dims, row in zip(
            trace.names, trace.types, out_dims, measured, strict=False
        ):
            own = []
            for axis, k, length, step, scale in zip(
                subnet.axes, sizes, _lengths(leaf, dims), row, scales, strict=True
            ):
                if step is None and scale is None and length != k:
                    raise ValueError(
                        f"fn takes one size only, and {name} has length {length} where the tile "
                        f"has {k} along axis {axis}. It may scale or shrink.\nSay which with "
                        f"Blend(scale={length / k:g}) or Blend(scale=1). If it is one value per "
                        "tile, return it as aux with has_aux=True."
                    )
                own.append(step or 1 / Fraction(scale or 1).limit_denominator(4096))
            steps.append(own)
        return steps, all(all(row) for row in measured)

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


def _starts(axis: int, n: int, k: int, extent: int, overlap: float, align: int) -> tuple[int, ...]:
    """Where tiles start, if their outputs span `extent` input pixels."""
    if isinstance(overlap, int) and overlap >= extent:
        raise ValueError(
            f"overlap={overlap} leaves no step between tiles along axis {axis}, whose outputs "
            f"span {extent} pixels.\nUse an overlap below {extent}, or a larger tile_shape."
        )
    if n <= k:
        return (-((k - n) // 2 // align * align),)
    if extent < align - 1 and extent < k:
        raise ValueError(
            f"Tiles along axis {axis} must start {align} apart, but their outputs span only "
            f"{extent} pixels.\nUse a tile_shape of at least {k + align - extent} there."
        )
    stride = extent - overlap if isinstance(overlap, int) else int(extent * (1 - overlap))
    last = n - k + (k - n) % align
    return (*range(0, last, max(align, stride // align * align)), last)


def _lengths(leaf: Any, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(leaf.shape[dim] for dim in dims)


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
