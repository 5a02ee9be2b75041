"""Windows that hold the same elements as those that were asked for, at a cost that the data sets.

A window, stride, dilation or padding may be any size, also beyond 32 bits. Kernels therefore work
on `trimmed` windows, or on `clipped` ones where those still lie mostly in the padding.
"""

import dataclasses

import numpy as np

from tilepool.geometry.link import ceil_div
from tilepool.geometry.windows import Windows

_MOST_SPAN_PER_ELEMENT = 16
_MOST_PADDED_LENGTHS = 3


def without_idle_steps(w: Windows) -> Windows:
    """The same taps, with no stride or dilation that is never taken in full."""
    if w.size == 1:
        w = dataclasses.replace(w, dilation=1)
    if w.count == 1:
        return dataclasses.replace(w, stride=w.extent)
    if w.count == 2:
        return dataclasses.replace(w, stride=w.stride - w.shift, shift=0)
    return w


def trimmed(w: Windows) -> Windows:
    """`w` without the first and the last taps, as far as they are padding in every window.

    A SAME window of a million on 8 elements becomes one of 15.
    """
    first = max(0, ceil_div(-w.starts(w.count - 1), w.dilation))
    stop = min(w.size, ceil_div(w.length - w.start, w.dilation))
    start = w.start + first * w.dilation
    return without_idle_steps(dataclasses.replace(w, size=stop - first, start=start, overhang=0))


def is_sparse(w: Windows) -> bool:
    """Whether the windows span far more positions than their input and their result have."""
    return w.stop - w.start > _MOST_SPAN_PER_ELEMENT * (w.length + w.count)


def is_mostly_padding(w: Windows) -> bool:
    """Whether a padded copy of the input would be several times its size."""
    return w.stop - w.start > _MOST_PADDED_LENGTHS * w.length


@dataclasses.dataclass(frozen=True, eq=False)
class Clipped:
    """Windows without their padding. Window i holds `sizes[i]` elements from `firsts[i]` on."""

    axis: int
    length: int
    dilation: int
    firsts: np.ndarray
    sizes: np.ndarray

    @property
    def size(self) -> int:
        return int(self.sizes.max())

    @property
    def stops(self) -> np.ndarray:
        return self.firsts + (self.sizes - 1) * self.dilation + 1


def leading_padding(w: Windows) -> np.ndarray:
    """How many taps of each window lie before the input."""
    return w.taps_within(w.numbers(w.count), w.start, 0)


def clipped(w: Windows) -> Clipped:
    numbers = w.numbers(w.count)
    firsts = w.starts(numbers) + leading_padding(w) * w.dilation
    sizes = w.taps_within(numbers, 0, w.length)
    # A longer step leaves the input, so no window takes it.
    dilation = min(w.dilation, w.length)
    return Clipped(w.axis, w.length, dilation, firsts.astype(int), sizes.astype(int))
