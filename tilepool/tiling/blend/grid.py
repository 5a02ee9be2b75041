"""Where Blend's tiles lie, and how long they are.

Tiles start on the grid of every output. The last along an axis ends at the image's edge, so it may
be shorter: 13 pixels under a stride of 4 take a tile of 8 from 0, one from 4, and one of 5 from 8.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape, resized
from tilepool.tiling.blend.scales import Scaling, congruent
from tilepool.tiling.independent import Run, blocks, runs
from tilepool.tiling.subnet import Subnet


class Grid:
    def __init__(
        self, subnet: Subnet, scaling: Scaling, overlaps: Sequence[float], wrapped: Sequence[int]
    ) -> None:
        self._subnet, self._scaling, self.wrapped = subnet, scaling, wrapped
        # Of a full tile. If `fn` takes no shorter one, the last hangs over the edge.
        self.sizes = self._rounded_sizes()
        self.trace = subnet.trace(self.sizes, per_tile=True)
        self.starts = tuple(self._starts(a, overlap) for a, overlap in enumerate(overlaps))
        self.runs = self._runs()

    @property
    def cropped(self) -> tuple[int, ...]:
        """The grid axes along which the last tile is shorter."""
        return tuple(a for a, own in enumerate(self.runs) if own[-1].length < self.sizes[a])

    def _rounded_sizes(self) -> tuple[int, ...]:
        """Whole output pixels, so that no tile ends on a part of one inside the image."""
        sizes = self._subnet.tile_shape
        for a, (n, align) in enumerate(
            zip(self._subnet.lengths, self._scaling.aligns, strict=True)
        ):
            rounded = resized(sizes, [a], [sizes[a] // align * align])
            if (n > sizes[a] or a in self.wrapped) and self._scaling.takes(rounded):
                sizes = rounded
        return sizes

    def _starts(self, a: int, overlap: float) -> tuple[int, ...]:
        subnet, scaling = self._subnet, self._scaling
        axis, n, k, align = subnet.axes[a], subnet.lengths[a], self.sizes[a], scaling.aligns[a]
        outputs = zip(scaling.output_lengths(self.trace), scaling.steps, strict=True)
        extent = min([k, *(int(lengths[a] * steps[a]) for lengths, steps in outputs)])
        if isinstance(overlap, int) and overlap >= extent + subnet.tile_shape[a] - k:
            raise ValueError(
                f"overlap={overlap} leaves no step between tiles along axis {axis}, whose outputs "
                f"span {extent} pixels.\nUse an overlap below {extent}, or a larger tile_shape."
            )
        if n <= k and a not in self.wrapped:
            return (-((k - n) // 2 // align * align),)
        if extent < align:
            raise ValueError(
                f"Tiles along axis {axis} must start {align} apart, but their outputs span only "
                f"{extent} pixels.\nUse a tile_shape of at least {k + align} there."
            )
        stride = extent - overlap if isinstance(overlap, int) else int(extent * (1 - overlap))
        stride, last = max(align, stride // align * align), ceil_div(n - k, align) * align
        if a in self.wrapped:
            return self._starts_around(a, extent, stride)
        return (*range(0, last, stride), last)

    def _starts_around(self, a: int, extent: int, stride: int) -> tuple[int, ...]:
        """A tile that crosses the edge comes again, a whole turn earlier, to write its far part."""
        axis, n, k = self._subnet.axes[a], self._subnet.lengths[a], self.sizes[a]
        if n % (align := self._scaling.aligns[a]):
            raise ValueError(
                f"Axis {axis} wraps around after {n} pixels, which is no whole number of output "
                f"pixels.\nResize it to a multiple of {align}."
            )
        if extent < k:
            raise ValueError(
                f"Axis {axis} wraps around, but fn trims a tile of {k} pixels to {extent} there.\n"
                "Pad the tile inside fn, so that the output covers all of it."
            )
        turns = range(-ceil_div(k, n) * n, n, n)
        return tuple(s for turn in turns for s in range(turn, turn + n, stride) if s > -k)

    def _congruent_length(self, a: int) -> int:
        """The longest tile that can start on the outputs' grid and end at the image's edge."""
        return congruent(self.sizes[a], self._subnet.lengths[a], self._scaling.aligns[a])

    def _runs(self) -> list[list[Run]]:
        chosen = [runs(len(row), k, k) for row, k in zip(self.starts, self.sizes, strict=True)]
        for a, (row, k) in enumerate(zip(self.starts, self.sizes, strict=True)):
            last_length = self._congruent_length(a)
            # An image that is shorter still is padded to a full tile.
            if 0 < last_length <= min(self._subnet.lengths[a], k - 1) and a not in self.wrapped:
                trial = [*chosen[:a], runs(len(row), k, last_length), *chosen[a + 1 :]]
                if all(self._scaling.takes(b.lengths, beside=self.sizes) for b in blocks(trial)):
                    chosen = trial
        return chosen

    def output_shapes(self) -> list[Shape]:
        """For the whole image: what `fn` would give untiled, as far as it can be known."""
        scaling, shapes = self._scaling, []
        samples = list(map(self._sample, range(len(self.sizes))))
        for i, (name, dims) in enumerate(zip(self.trace.names, scaling.out_dims, strict=True)):
            axes = zip(samples, self._subnet.lengths, scaling.steps[i], strict=True)
            lengths = [s.outputs[i] + math.ceil((n - s.length) / step) for s, n, step in axes]
            if min(lengths) < 1:
                raise ValueError(
                    f"The image's lengths {self._subnet.lengths} are less than fn trims from its "
                    f"input, so {name} is empty.\nPad the image."
                )
            shapes.append(resized(self.trace.types[i].shape, dims, lengths))
        return shapes

    def _sample(self, a: int) -> "_Sample":
        """A length that ends as the image does, which shows how `fn` treats a remainder."""
        scaling, shorter = self._scaling, self._congruent_length(a)
        lengths = (shorter, shorter + scaling.aligns[a])
        candidates = (resized(self.sizes, [a], [length]) for length in lengths)
        sizes = next(filter(scaling.takes, candidates), self.sizes)
        outputs = scaling.output_lengths(self._subnet.trace(sizes, per_tile=True))
        return _Sample(sizes[a], [own[a] for own in outputs])


class _Sample(NamedTuple):
    """A length along one grid axis, and the length that each output then has."""

    length: int
    outputs: list[int]
