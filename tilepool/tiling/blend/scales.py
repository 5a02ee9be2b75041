"""How many input pixels one output pixel spans, found by tracing a second size."""

import math
from collections.abc import Sequence
from fractions import Fraction

from tilepool.tiling.independent import outputs_line_up
from tilepool.tiling.subnet import Subnet, Trace
from tilepool.xla.internals import ShapedArray

# Every likely stride divides this, so growing a tile by it grows each output by a whole number.
_MULTIPLE_OF_STRIDES = 2**10 * 3**2 * 5 * 7


def attempt(subnet: Subnet, lengths: Sequence[int]) -> Trace | None:
    """A trace at a size that the user did not ask for, or None if `fn` does not take it."""
    try:
        return subnet.trace(lengths, per_tile=True)
    except Exception:
        return None


def _measured_steps(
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


def _stated_step(name: str, axis: int, k: int, length: int, scale: float | None) -> Fraction:
    if scale is None and length != k:
        raise ValueError(
            f"fn takes one size only, and {name} has length {length} where the tile has {k} along "
            f"axis {axis}. It may scale or shrink.\nSay which with Blend(scale={length / k:g}) or "
            "Blend(scale=1). If it is one value per tile, return it as aux with has_aux=True."
        )
    return 1 / Fraction(scale or 1).limit_denominator(4096)


def _fits_into(leaf: ShapedArray, room: ShapedArray) -> bool:
    if (leaf.dtype, leaf.ndim) != (room.dtype, room.ndim):
        return False
    return all(own == n or own < n for own, n in zip(leaf.shape, room.shape, strict=True))


class Scaling:
    """How the outputs of `fn` follow the size of its tile."""

    def __init__(self, subnet: Subnet, scales: Sequence[float | None]) -> None:
        self._subnet = subnet
        sizes, trace = subnet.tile_shape, subnet.trace(subnet.tile_shape, per_tile=True)
        self.out_dims = subnet.out_dims(trace)
        measured = _measured_steps(subnet, sizes, self.out_dims)
        self._fixed = {a for row in measured for a, step in enumerate(row) if step is None}
        # Per output and grid axis, input pixels per output pixel.
        self.steps: list[list[Fraction]] = []
        for name, row, tile in zip(trace.names, measured, self.output_lengths(trace), strict=True):
            axes = zip(row, subnet.axes, sizes, tile, scales, strict=True)
            self.steps.append([step or _stated_step(name, a, k, n, s) for step, a, k, n, s in axes])
        # Multiples of these fall between the pixels of every input and every output.
        self.aligns = [
            math.lcm(subnet.granularity(a), *(row[a].numerator for row in self.steps))
            for a in range(len(sizes))
        ]

    def output_lengths(self, trace: Trace) -> list[tuple[int, ...]]:
        """Per output and grid axis."""
        pairs = zip(trace.types, self.out_dims, strict=False)
        return [tuple(leaf.shape[dim] for dim in dims) for leaf, dims in pairs]

    def takes(self, sizes: Sequence[int], beside: Sequence[int] | None = None) -> bool:
        """Whether `fn` works on a tile of `sizes`, and on one `beside` longer tiles if given."""
        usual = beside or self._subnet.tile_shape
        changed = [a for a, k in enumerate(usual) if k != sizes[a]]
        if not changed:
            return True
        if min(sizes) < 1 or self._fixed.intersection(changed):
            return False
        full, own = self._subnet.trace(usual, per_tile=True), attempt(self._subnet, sizes)
        if own is None or not outputs_line_up(full, own, self.out_dims, changed):
            return False
        if beside and not all(map(_fits_into, own.types, full.types)):
            return False
        return all(map(all, self.output_lengths(own)))
