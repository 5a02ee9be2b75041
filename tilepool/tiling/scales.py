"""How many input pixels one output pixel spans, found by tracing a second size."""

import math
from collections.abc import Sequence
from fractions import Fraction

from tilepool.tiling.subnet import Subnet, Trace

# Every likely stride divides this, so growing a tile by it grows each output by a whole number.
_MULTIPLE_OF_STRIDES = 2**10 * 3**2 * 5 * 7


def attempt(subnet: Subnet, lengths: Sequence[int]) -> Trace | None:
    """A trace at a size that the user did not ask for, or None if `fn` does not take it."""
    try:
        return subnet.trace(lengths, per_tile=True)
    except Exception:
        return None


def measured_steps(
    subnet: Subnet, lengths: Sequence[int], out_dims: Sequence[Sequence[int]]
) -> list[list[Fraction | None]]:
    """Per output and grid axis, input pixels per output pixel. None where the size is fixed."""
    base = subnet.trace(lengths, per_tile=True)

    def steps(other_lengths: Sequence[int], a: int) -> list[Fraction | None]:
        other = attempt(subnet, other_lengths)
        if other is None or other.tree != base.tree:
            return [None] * len(out_dims)
        leaves = zip(base.types, other.types, out_dims, strict=False)
        growth = [new.shape[dims[a]] - old.shape[dims[a]] for old, new, dims in leaves]
        return [Fraction(other_lengths[a] - lengths[a], g) if g > 0 else None for g in growth]

    columns = []
    for a, k in enumerate(lengths):
        column = steps([2 * length for length in lengths], a)
        if any(step is None or step.numerator > 1 for step in column):
            # Doubling misreads a stride that does not divide the tile.
            longer = [*lengths[:a], k + math.lcm(k, _MULTIPLE_OF_STRIDES), *lengths[a + 1 :]]
            column = [far or near for far, near in zip(steps(longer, a), column, strict=True)]
        columns.append(column)
    return [list(row) for row in zip(*columns, strict=True)]


def congruent(length: int, to: int, align: int) -> int:
    """The largest length up to `length` that leaves the same remainder as `to`."""
    return length - (length - to) % align
