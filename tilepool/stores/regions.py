"""Boxes in an array, as tuples of slices."""

from collections.abc import Sequence

type Region = tuple[slice, ...]


def everything(shape: Sequence[int]) -> Region:
    return (slice(None),) * len(shape)


def ranges(region: Region, shape: Sequence[int]) -> list[range]:
    return [range(n)[s] for s, n in zip(region, shape, strict=True)]


def region_shape(region: Region, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(len, ranges(region, shape)))


def within(outer: Region, other: Region) -> Region:
    """The overlap of two regions, counted from the corner of `outer`.

    Along an axis that one of them takes whole, so must the other.
    """
    return tuple(
        a
        if a.start is None
        else slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)
        for a, b in zip(outer, other, strict=True)
    )
