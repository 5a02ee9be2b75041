"""Which inputs each output reads along one axis, whatever the axis's length."""

import dataclasses
from typing import Any


def ceil_div(numerator: Any, denominator: Any) -> Any:
    return -(-numerator // denominator)


@dataclasses.dataclass(frozen=True)
class Link:
    """Output j reads the inputs from (j*down + low) // up to (j*down + high) // up.

    Positions outside the input stand for padding of any kind. Slices, convolutions, pooling,
    repetition and resizing all have this form.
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

    def first(self, j: Any) -> Any:
        return (j * self.down + self.low) // self.up

    def last(self, j: Any) -> Any:
        return (j * self.down + self.high) // self.up

    def within(self, start: int, stop: int) -> tuple[int, int]:
        """The range of the outputs that read nothing outside `range(start, stop)`."""
        return (
            ceil_div(start * self.up - self.low, self.down),
            ceil_div(stop * self.up - self.high, self.down),
        )

    def transposed(self) -> "Link":
        """For each input, the outputs that read it."""
        return Link(self.up, self.down, self.down - 1 - self.high, self.up - 1 - self.low)
