"""Where pooling windows lie. Every edge rule is a different list of starts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints, Pairs
from tilepool.geometry.link import Link, ceil_div

type Padding = str | Pairs
PADDINGS = ("VALID", "SAME", "SAME_LOWER")
REMAINDERS = ("drop", "partial", "shift", "center")


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows along one axis. Window i starts at `start + i * stride`."""

    axis: int
    length: int  # Positions outside range(length) are padding.
    size: int
    stride: int
    dilation: int
    start: int
    count: int
    shift: int = 0  # How far the last window slides back.
    overhang: int = 0  # How far the last window reaches past the padding.

    @property
    def extent(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def stop(self) -> int:
        """One past the last position that any window reads."""
        return self.start + (self.count - 1) * self.stride - self.shift + self.extent

    @property
    def complete(self) -> bool:
        return self.start >= 0 and self.stop <= self.length

    @property
    def link(self) -> Link:
        start = self.start - self.shift
        return Link.window(self.extent + self.shift, self.stride, start)

    def over(self, axis: int, length: int) -> "Windows":
        """The same windows, on an input that is shorter by whole strides."""
        count = self.count - (self.length - length) // self.stride
        return dataclasses.replace(self, axis=axis, length=length, count=count)

    def numbers(self, count: int) -> np.ndarray:
        """`arange(count)`, in a dtype that holds every position of these windows."""
        reach = abs(self.start) + self.count * self.stride + self.size * self.dilation
        return np.arange(count, dtype=np.int64 if reach < 2**62 else object)

    def starts(self, index: Any) -> Any:
        """Where the windows at `index`, an int or any array of them, start."""
        starts = self.start + index * self.stride
        return starts - self.shift * ((index + 1) // self.count) if self.shift else starts

    def taps_within(self, index: Any, start: int, stop: int) -> Any:
        """How many taps of the windows at `index` lie in `range(start, stop)`."""
        starts = self.starts(index)
        before, through = (ceil_div(end - starts, self.dilation) for end in (start, stop))
        return through.clip(0, self.size) - before.clip(0, self.size)

    def nested(self, size: int, taps: int, spacing: int) -> tuple["Windows", "Windows"]:
        """Windows of `size`, and windows over their results that join `taps` of them.

        The joined windows start `spacing` taps apart, which is a multiple of the stride.
        """
        dilation = spacing * self.dilation // self.stride
        inner = Windows(self.axis, self.length, size, self.stride, self.dilation, self.start, 0)
        # Inner windows that hold only padding become padding of the outer ones.
        lead = max(0, ceil_div(1 - inner.extent - self.start, self.stride))
        needed = self.count + (taps - 1) * dilation
        count = max(1, min(needed, ceil_div(self.length - self.start, self.stride)) - lead)
        inner = dataclasses.replace(inner, start=self.starts(lead), count=count)
        return inner, Windows(self.axis, count, taps, 1, dilation, -lead, self.count)


def lay_windows(
    shape: Sequence[Any],
    window_shape: Ints,
    strides: Ints | None,
    padding: Padding,
    dilation: Ints,
    remainder: str,
    axes: Ints | None,
) -> tuple[Windows, ...]:
    """Check the arguments of a pooling call, and lay its windows in the order of the axes."""
    sizes, axes = arguments.lengths_and_axes("window_shape", window_shape, axes, shape, "pool")
    count = len(axes)
    paddings: Sequence[str | tuple[int, int]]
    if isinstance(padding, str):
        paddings = (arguments.choice("padding", padding, PADDINGS),) * count
        if strides is None and paddings[0] != "VALID":
            raise ValueError(
                f"padding={padding!r} needs strides, because libraries disagree on the default.\n"
                f"Use strides=1 to keep the size, or strides={sizes} for windows side by side."
            )
    else:
        padding = arguments.integers_or_pairs("padding", padding, None)
        paddings = arguments.pairs_per_axis("padding", padding, count)
    steps = sizes if strides is None else arguments.integers("strides", strides)
    columns = zip(
        axes,
        sizes,
        arguments.per_axis("strides", steps, count),
        arguments.per_axis("dilation", arguments.integers("dilation", dilation), count),
        paddings,
        strict=True,
    )
    remainder = arguments.choice("remainder", remainder, REMAINDERS)
    return tuple(_lay(shape[column[0]], *column, remainder) for column in sorted(columns))


def _pad_amounts(padding: str | tuple[int, int], n: int, extent: int, stride: int) -> Sequence[int]:
    if not isinstance(padding, str):
        return padding
    total = 0 if padding == "VALID" else max(0, (ceil_div(n, stride) - 1) * stride + extent - n)
    halves = (total // 2, total - total // 2)
    return halves[::-1] if padding == "SAME_LOWER" else halves


@functools.lru_cache(maxsize=1024)
def _lay(
    n: int,
    axis: int,
    size: int,
    stride: int,
    dilation: int,
    padding: str | tuple[int, int],
    remainder: str,
) -> Windows:
    extent = dilation * (size - 1) + 1
    low, high = _pad_amounts(padding, n, extent, stride)
    length = n + min(high, 0)
    room = n + low + high - extent
    count = room // stride + 1
    if remainder == "partial" or (remainder == "shift" and room >= 0):
        count = ceil_div(room, stride) + 1
        count -= count > 1 and (count - 1) * stride - low >= length
    if count < 1:
        raise ValueError(
            f"window_shape gives axis {axis} a window that spans {extent} elements, but the axis "
            f"has {n}, with padding {(low, high)}.\nUse a smaller window or more padding."
        )
    excess = max(0, (count - 1) * stride - room)
    start = (room % stride // 2 if remainder == "center" else 0) - low
    shift, overhang = (excess, 0) if remainder == "shift" else (0, excess)
    windows = Windows(axis, length, size, stride, dilation, start, count, shift, overhang)
    # A window between two others can be empty only if its taps step over the whole input. The
    # places where they land then repeat, after at most one window for each.
    leading = min(count, max(length, 0) + 1) if length < dilation else 1
    suspects = np.append(windows.numbers(leading), windows.numbers(1) + (count - 1))
    empty = suspects[windows.taps_within(suspects, 0, length) <= 0]
    if empty.size:
        raise ValueError(
            f"Window {empty[0]} along axis {axis} holds no element of the input (length {n}, "
            f"window {size}, stride {stride}, dilation {dilation}, padding {(low, high)}).\n"
            "Use less padding or less dilation."
        )
    return windows
