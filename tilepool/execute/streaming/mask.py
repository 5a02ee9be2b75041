"""Which parts of an image a stream is asked for."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from tilepool.geometry.link import Interval, ceil_div
from tilepool.geometry.shapes import Shape
from tilepool.stores.regions import everything
from tilepool.stores.source import Source

_CELLS_FOR_PLANNING = 2**16


def any_within(flags: np.ndarray, axis: int, intervals: Interval) -> np.ndarray:
    """Along `axis`, whether any flag is set in each of the intervals."""
    rows = np.moveaxis(flags, axis, 0)
    ends = zip(intervals.first.tolist(), intervals.stop.tolist(), strict=True)
    return np.stack([rows[first:stop].any(0) for first, stop in ends], axis)


def axes_under(mask: Shape, image: Shape) -> tuple[int, ...]:
    """The axes of an image that a mask is most like a smaller copy of."""

    def mismatch(axes: Sequence[int]) -> tuple[float, int]:
        scales = np.log([image[axis] / n for axis, n in zip(axes, mask, strict=True)])
        is_finer = scales.min() < 0
        return is_finer + round(np.ptp(scales), 1), -math.prod(image[axis] for axis in axes)

    return min(itertools.combinations(range(len(image)), len(mask)), key=mismatch)


def opened_mask(mask: object) -> Source:
    source = Source(
        "mask", np.asarray(mask) if isinstance(mask, list | tuple | bool | Array) else mask
    )
    if source.dtype.kind not in "biu":
        raise TypeError(
            f"mask must be boolean, but it is {source.dtype}.\n"
            "Compare it with a threshold, as in mask=thumbnail < 0.8."
        )
    if not source.shape or 0 in source.shape:
        raise ValueError(f"mask has shape {source.shape}.\nGive it a length for each tiled axis.")
    return source


class Mask:
    """Cells that stretch over the tiled axes of an image, which have `lengths`."""

    def __init__(self, cells: Source, lengths: Shape) -> None:
        if len(cells.shape) != len(lengths):
            raise ValueError(
                f"mask has shape {cells.shape}, but the tiled axes have lengths {lengths}.\n"
                "Give it one axis for each of them, at any resolution, and none for channels."
            )
        self._cells, self._lengths = cells, lengths

    def keeps(self, pixels: Mapping[int, Interval]) -> np.ndarray:
        """For tiles over those pixels of some tiled axes, whether any cell under each is set."""
        whole = (Interval(np.array([0]), np.array([n])) for n in self._lengths)
        first, *others = [self._under(a, pixels.get(a, own)) for a, own in enumerate(whole)]
        rest, rows = everything(self._cells.shape[1:]), []
        for start, stop in zip(first.first.tolist(), first.stop.tolist(), strict=True):
            row = np.asarray(self._cells.read((slice(start, max(start, stop)), *rest)).any(0))
            for axis, cells in enumerate(others):
                row = any_within(row, axis, cells)
            rows.append(row)
        return np.stack(rows).squeeze(
            tuple(a for a in range(len(self._lengths)) if a not in pixels)
        )

    def _under(self, a: int, pixels: Interval) -> Interval:
        count, length = self._cells.shape[a], self._lengths[a]
        first, stop = pixels.first * count // length, ceil_div(pixels.stop * count, length)
        # A pyramid's level shrinks by a whole factor, and drops or pads what is left over.
        factor = max(1, round(length / count))
        if abs(length / factor - count) < 1:
            first = np.minimum(first, pixels.first // factor)
            stop = np.maximum(stop, ceil_div(pixels.stop, factor))
        return Interval(first.clip(0, count - 1), stop.clip(0, count))

    @functools.cached_property
    def _coarse(self) -> np.ndarray:
        most = round(_CELLS_FOR_PLANNING ** (1 / len(self._lengths)))
        edges = (np.linspace(0, n, min(n, most) + 1, dtype=np.int64) for n in self._lengths)
        return self.keeps({a: Interval(own[:-1], own[1:]) for a, own in enumerate(edges)})

    def waste(self, counts: dict[int, int]) -> float:
        """The area of the tiles that run over that of the mask, with `counts` along some axes."""
        kept = self._coarse
        for a, cells in enumerate(kept.shape):
            count = min(counts.get(a, 1), cells)
            kept = np.logical_or.reduceat(kept, np.arange(count) * cells // count, a)
        return max(1.0, float(kept.mean() / self._coarse.mean())) if kept.any() else 1.0
