"""Which inputs each output of an operation reads, along one axis."""

import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np


def ceil_div(numerator: Any, denominator: Any) -> Any:
    return -(-numerator // denominator)


class Interval(NamedTuple):
    """The positions from `first` up to `stop`. As arrays, they are many intervals at once."""

    first: np.ndarray
    stop: np.ndarray


@dataclasses.dataclass(frozen=True)
class Link:
    """Output j reads the inputs from (j*down + low) // up to (j*down + high) // up.

    Positions outside the input stand for padding of any kind. The operation must work at any
    length: `down` inputs less at either end give `up` outputs less there. Convolutions and
    pooling have this form.
    """

    down: int = 1
    up: int = 1
    low: int = 0
    high: int = 0

    @classmethod
    def window(cls, extent: int, stride: int, start: int, spacing: int = 1) -> "Link":
        """Windows over an input whose elements were first spread `spacing` apart."""
        return cls(stride, spacing, start + spacing - 1, start + extent - 1)

    @classmethod
    def blocks(cls, output: int, input: int) -> "Link":
        """Two ways to cut one line into cells, of widths `output` and `input`."""
        return cls(output, input, 0, output - 1)

    @property
    def ratio(self) -> Fraction:
        """Inputs per output."""
        return Fraction(int(self.down), int(self.up))  # It cannot hash NumPy's integers.

    def reads(self, outputs: Interval) -> Interval:
        first = (outputs.first * self.down + self.low) // self.up
        return Interval(first, ((outputs.stop - 1) * self.down + self.high) // self.up + 1)


@dataclasses.dataclass(frozen=True)
class Shift:
    """Output j is input `offset + j * stride`, if there is one. A flip has stride -1."""

    offset: int
    stride: int = 1

    @property
    def ratio(self) -> Fraction:
        return Fraction(abs(int(self.stride)))

    def reads(self, outputs: Interval) -> Interval:
        ends = [self.offset + j * self.stride for j in (outputs.first, outputs.stop - 1)]
        first, last = ends if self.stride > 0 else ends[::-1]
        return Interval(first, last + 1)


class Table:
    """Output j reads the inputs from `first[j]` to `last[j]`, which mostly rise or mostly fall."""

    def __init__(self, first: np.ndarray, last: np.ndarray, ratio: Fraction) -> None:
        self.ratio, self._falls = ratio, bool(first[-1] < first[0])
        rising = slice(None, None, -1 if self._falls else 1)
        # Where they go against the trend, the outputs around are taken to read as much.
        self._first = np.minimum.accumulate(first[rising][::-1].astype(np.int64))[::-1]
        self._stop = np.maximum.accumulate(last[rising].astype(np.int64)) + 1

    @property
    def width(self) -> float:
        """How many inputs an output is taken to read, on average."""
        return float((self._stop - self._first).mean())

    def reads(self, outputs: Interval) -> Interval:
        count = len(self._first)
        first, stop = (count - outputs.stop, count - outputs.first) if self._falls else outputs
        # Beyond its ends, the table goes on at its ratio.
        before, after = np.maximum(-first, 0), np.maximum(stop - count, 0)
        before, after = (
            ceil_div(n * self.ratio.numerator, self.ratio.denominator) for n in (before, after)
        )
        return Interval(
            self._first.take(first, mode="clip") - before,
            self._stop.take(stop - 1, mode="clip") + after,
        )

    def inverse(self, length: int) -> "Table":
        """For each of `length` inputs, the outputs that read it."""
        positions, top = np.arange(length), len(self._first) - 1
        first = np.searchsorted(self._stop, positions, "right").clip(0, top)
        last = np.maximum(np.searchsorted(self._first, positions, "right") - 1, first)
        first, last = (top - last, top - first) if self._falls else (first, last)
        return Table(first, last, 1 / self.ratio)


type Reach = Link | Shift | Table
