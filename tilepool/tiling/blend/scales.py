"""How many input pixels one output pixel spans, found by tracing a second size."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from tilepool.geometry.shapes import resized
from tilepool.tiling.subnet import Subnet, Trace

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


class ScaledOutput(NamedTuple):
    shape: tuple[Any, ...]  # For the whole image.
    dims: tuple[int, ...]
    tile: tuple[int, ...]  # Its lengths for one tile.
    steps: list[Fraction]  # Input pixels per output pixel.


class ScaledTile(NamedTuple):
    sizes: tuple[int, ...]
    aligns: list[int]
    outputs: list[ScaledOutput]


def _lengths(trace: Trace, out_dims: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    pairs = zip(trace.types, out_dims, strict=False)
    return [tuple(leaf.shape[dim] for dim in dims) for leaf, dims in pairs]


def _stated_step(name: str, axis: int, k: int, length: int, scale: float | None) -> Fraction:
    if scale is None and length != k:
        raise ValueError(
            f"fn takes one size only, and {name} has length {length} where the tile has {k} along "
            f"axis {axis}. It may scale or shrink.\nSay which with Blend(scale={length / k:g}) or "
            "Blend(scale=1). If it is one value per tile, return it as aux with has_aux=True."
        )
    return 1 / Fraction(scale or 1).limit_denominator(4096)


def scaled_tile(subnet: Subnet, scales: Sequence[float | None]) -> ScaledTile:
    """A tile that ends on the grid of every output, and how each output scales."""
    sizes, trace = subnet.tile_shape, subnet.trace(subnet.tile_shape, per_tile=True)
    out_dims = subnet.out_dims(trace)
    measured, steps = _measured_steps(subnet, sizes, out_dims), []
    for name, row, tile in zip(trace.names, measured, _lengths(trace, out_dims), strict=True):
        axes = zip(row, subnet.axes, sizes, tile, scales, strict=True)
        steps.append([step or _stated_step(name, a, k, n, s) for step, a, k, n, s in axes])
    aligns = [
        math.lcm(subnet.granularity(a), *(row[a].numerator for row in steps))
        for a in range(len(sizes))
    ]
    # A tile that cannot be shortened to suit the image hangs over its end instead.
    shorter, whole = tuple(map(congruent, sizes, subnet.lengths, aligns)), None
    if shorter != sizes and all(map(all, measured)):
        other = attempt(subnet, shorter) if min(shorter) > 0 else None
        if other and all(map(all, _lengths(other, out_dims))):
            sizes, trace = shorter, other
        else:
            whole = attempt(subnet, subnet.lengths)
    outputs = []
    for i, (dims, tile) in enumerate(zip(out_dims, _lengths(trace, out_dims), strict=True)):
        columns = zip(tile, subnet.lengths, sizes, steps[i], strict=True)
        lengths = [size + math.ceil((n - k) / step) for size, n, k, step in columns]
        if min(lengths) < 1:
            raise ValueError(
                f"The image's lengths {subnet.lengths} are less than fn trims from its input, so "
                f"{trace.names[i]} is empty.\nPad the image."
            )
        shape = whole.types[i].shape if whole else resized(trace.types[i].shape, dims, lengths)
        outputs.append(ScaledOutput(shape, dims, tile, steps[i]))
    return ScaledTile(sizes, aligns, outputs)
