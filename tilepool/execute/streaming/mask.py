"""Which parts of an image a stream is asked for."""

import functools
import math
from collections.abc import Mapping

import numpy as np
from jax import Array

from tilepool.geometry.link import Interval, ceil_div
from tilepool.geometry.shapes import Shape
from tilepool.stores.regions import everything
from tilepool.stores.source import Source

_CELLS_FOR_PLANNING = 2**16
_CELLS_READ_AT_ONCE = 2**20
_ALIKE = 0.2  # How far the logarithms of a mask's scales may differ.
_MOST_COLOURS = 4
_LEAST_AREA = 0.01  # Below this, the time goes to the tiles that are left out.


def any_within(flags: np.ndarray, axis: int, intervals: Interval) -> np.ndarray:
    """Along `axis`, whether any flag is set in each of the intervals."""
    rows = np.moveaxis(flags, axis, 0)
    ends = zip(intervals.first.tolist(), intervals.stop.tolist(), strict=True)
    return np.stack([rows[first:stop].any(0) for first, stop in ends], axis)


def axes_under(mask: Shape, image: Shape) -> tuple[int, ...]:
    """The neighbouring axes of an image that a mask is a smaller copy of, or else its long ones."""
    lengths, rank = np.maximum(image, 1), len(mask)
    runs = [range(first, first + rank) for first in range(len(image) - rank + 1)]
    alike = [axes for axes in runs if np.ptp(np.log(lengths[axes] / mask)) <= _ALIKE]
    for choices in filter(None, (alike, runs)):
        longest = max(choices, key=lambda axes: math.prod(lengths[axes].tolist()))
        rivals = [lengths[a] for axes in choices for a in axes if a not in longest]
        if max(rivals, default=0) <= max(_MOST_COLOURS, lengths[longest].min() / 8):
            return tuple(longest)
    raise ValueError(
        f"It is unclear which axes of an image of shape {image} a mask of shape {mask} lies over."
        f"\nName them, as in axes={tuple(runs[0])}."
    )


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
        rows = []
        for start, stop in zip(first.first.tolist(), first.stop.tolist(), strict=True):
            row = self._any_in_rows(range(start, stop))
            for axis, cells in enumerate(others):
                row = any_within(row, axis, cells)
            rows.append(row)
        return np.stack(rows).squeeze(
            tuple(a for a in range(len(self._lengths)) if a not in pixels)
        )

    def _any_in_rows(self, rows: range) -> np.ndarray:
        found = np.zeros(self._cells.shape[1:], bool)
        height = max(1, _CELLS_READ_AT_ONCE // found.size)
        for top in rows[::height]:
            band = slice(top, min(top + height, rows.stop))
            found |= self._cells.read((band, *everything(found.shape))).any(0)
        return found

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
        return max(1.0, float(kept.mean() / max(self._coarse.mean(), _LEAST_AREA)))
