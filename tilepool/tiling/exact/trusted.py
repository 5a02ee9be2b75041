"""Exact tiling on the user's word: the whole network runs on each tile, and is not read.

Tiles start on multiples of the alignment and lie flush with the border, where the network's own
padding then acts as it does untiled.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.execute.job import Halo, Job
from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape, resized
from tilepool.loop.frames import Span, look_up
from tilepool.loop.passes import Write
from tilepool.tiling.blend.scales import attempt, congruent
from tilepool.tiling.independent import independent_tiles, single_pass
from tilepool.tiling.limits import Limits
from tilepool.tiling.subnet import Subnet


class _OutputAxis(NamedTuple):
    """A tiled axis of an output. A tile's first `low` and last `high` positions are not exact."""

    dim: int
    length: int
    step: Fraction = Fraction(1)  # Input pixels per position.
    low: int = 0
    high: int = 0

    def overlap(self, image: int) -> int:
        """How many input pixels of any tile give no exact position."""
        return math.ceil(image - (self.length - self.low - self.high) * self.step)

    def with_halo(self, image: int, halo: tuple[int, int]) -> "_OutputAxis":
        """The margins that a halo implies. Pixels that the network trims away need none."""
        shrinkage = image - self.length * self.step
        whole = int(shrinkage / self.step) * self.step
        trimmed, grown = (whole, Fraction()) if whole > 0 else (Fraction(), -whole)
        padded = max(Fraction(), sum(halo) - trimmed)
        before, after = (min(Fraction(side), padded) + grown for side in halo)
        sides = before, after + whole - shrinkage
        low, high = (max(0, math.ceil(side / self.step)) for side in sides)
        return self._replace(low=low, high=high)


class _Row(NamedTuple):
    """Tiles of length `size` along an axis of `length`, flush with both of its ends."""

    length: int
    size: int
    starts: tuple[int, ...]

    def span(self, output: _OutputAxis) -> Span:
        size = int(output.length - (self.length - self.size) / output.step)
        return Span(output.dim, size, tuple(start // output.step for start in self.starts))

    def owned(self, output: _OutputAxis, i: Array, positions: Array) -> Array:
        """Which `positions` of tile `i` are its own. Each position of the image has one owner."""
        starts = np.array(self.span(output).starts)
        bounds = np.array([0, *(starts[1:] + output.low), output.length])
        first, stop = look_up(bounds[:-1] - starts, i), look_up(bounds[1:] - starts, i)
        return (positions >= first) & (positions < stop)


class _Axis(NamedTuple):
    """A tiled axis of the image, split over `shards` devices."""

    length: int
    align: int
    shards: int
    outputs: Sequence[_OutputAxis]

    @property
    def overlap(self) -> int:
        return max((output.overlap(self.length) for output in self.outputs), default=0)

    def tile_of(self, pixels: int) -> int:
        """The shortest tile that gives so many exact pixels, and can end at the image's edge."""
        length = congruent(pixels + self.overlap + self.align - 1, self.length, self.align)
        return min(self.length, length)

    def row(self, most: int, resizable: bool) -> _Row:
        """The fewest tiles of at most that length, as short as they can be if `resizable`."""
        shard = ceil_div(ceil_div(self.length, self.shards), self.align) * self.align
        row = self._row_of(min(congruent(most, self.length, self.align), self.tile_of(shard)))
        if not resizable or self.shards > 1:
            return row
        share = ceil_div(self.length - self.overlap, len(row.starts) * self.align) * self.align
        shorter = self._row_of(min(row.size, self.tile_of(share)))
        return shorter if len(shorter.starts) == len(row.starts) else row

    def _row_of(self, size: int) -> _Row:
        """They start afresh at each shard."""
        n, align = self.length, self.align
        stride = max(align, (size - self.overlap) // align * align)
        before = max((output.low * output.step for output in self.outputs), default=0)
        firsts = [
            (shard * n // self.shards - before) // align * align for shard in range(self.shards)
        ]
        firsts = [min(max(0, int(first)), n - size) for first in firsts]
        lasts = [*(first - stride for first in firsts[1:]), n - size]
        runs = (
            (*range(first, last, stride), max(first, last))
            for first, last in zip(firsts, lasts, strict=True)
        )
        return _Row(n, size, tuple(sorted({start for run in runs for start in run})))


def lay_trusted(subnet: Subnet, limits: Limits, halos: Halo, aligns: Sequence[int]) -> Job:
    aligns = [math.lcm(align, subnet.granularity(a)) for a, align in enumerate(aligns)]
    shards = [limits.devices] + [1] * (len(aligns) - 1)
    cut = [
        a
        for a, (n, k) in enumerate(zip(subnet.lengths, subnet.tile_shape, strict=True))
        if n > k or shards[a] > 1
    ]
    outputs, resizable = _measured(subnet, cut, halos, aligns)
    axes = [
        _Axis(n, aligns[a], shards[a], [own[a] for own in outputs])
        for a, n in enumerate(subnet.lengths)
    ]
    _require_room(subnet, {a: axes[a] for a in cut}, halos)
    rows = [
        axis.row(subnet.tile_shape[a], resizable)
        if a in cut
        else _Row(axis.length, axis.length, (0,))
        for a, axis in enumerate(axes)
    ]
    sizes, starts = [row.size for row in rows], tuple(row.starts for row in rows)
    trace = subnet.trace(sizes, per_tile=True)
    writes, shapes = [], []
    for name, leaf, own in zip(trace.names, trace.types, outputs, strict=False):
        for a in cut:
            if rows[a].span(own[a]).size != leaf.shape[own[a].dim]:
                raise _unassembled(subnet, name, a, aligns[a], leaf.shape, sizes)
        writes.append(_owned_write(rows, own, leaf.ndim))
        shapes.append(resized(leaf.shape, (o.dim for o in own), (o.length for o in own)))
    part = independent_tiles(subnet, sizes, starts, writes)
    out_dims = [tuple(o.dim for o in own) for own in outputs]
    return single_pass(subnet, limits, trace, [part], shapes, out_dims, sizes, starts, halo=halos)


def _measured(
    subnet: Subnet, cut: Iterable[int], halos: Halo, aligns: Sequence[int]
) -> tuple[list[list[_OutputAxis]], bool]:
    """The tiled axes of each output, and whether the network takes more than one size."""
    lengths = subnet.lengths
    # A second size tells scaling from shrinking: the tile's, unless it may be too small to trace.
    other = list(lengths)
    for a in cut:
        k = congruent(subnet.tile_shape[a], lengths[a], aligns[a])
        other[a] = k if sum(halos[a]) + aligns[a] <= k < lengths[a] else lengths[a] + aligns[a]
    second, image = subnet.trace(other, per_tile=True), attempt(subnet, lengths)
    outputs = []
    for i, (name, leaf, dims) in enumerate(
        zip(second.names, second.types, subnet.out_dims(second), strict=False)
    ):
        # A network of one fixed size can only be taken to keep its resolution.
        trimmed = (leaf.shape[dim] + n - k for dim, n, k in zip(dims, lengths, other, strict=True))
        shape = image.types[i].shape if image else resized(leaf.shape, dims, trimmed)
        own = [_OutputAxis(dim, shape[dim]) for dim in dims]
        for a in cut:
            growth = Fraction(leaf.shape[dims[a]] - shape[dims[a]], other[a] - lengths[a])
            explained = image or 0 <= other[a] - leaf.shape[dims[a]] <= sum(halos[a])
            if growth <= 0 or (growth * aligns[a]).denominator > 1 or not explained:
                raise _unassembled(subnet, name, a, aligns[a], leaf.shape, other)
            own[a] = own[a]._replace(step=1 / growth).with_halo(lengths[a], halos[a])
        if resized(leaf.shape, dims, [shape[dim] for dim in dims]) != shape:
            raise _unassembled(subnet, name, min(cut), aligns[min(cut)], leaf.shape, other)
        outputs.append(own)
    return outputs, image is not None


def _require_room(subnet: Subnet, cut: dict[int, _Axis], halos: Halo) -> None:
    given = subnet.tile_shape
    works = tuple(
        max(k, cut[a].tile_of(cut[a].align)) if a in cut else k for a, k in enumerate(given)
    )
    for a, axis in cut.items():
        if works[a] > given[a]:
            raise ValueError(
                f"tile_shape={given} is too small along axis {subnet.axes[a]} for a halo of "
                f"{halos[a]} and an alignment of {axis.align}.\nThe smallest that works is "
                f"tile_shape={works}; larger tiles waste less."
            )


def _unassembled(
    subnet: Subnet, name: str, a: int, align: int, shape: Shape, tile: Sequence[int]
) -> ValueError:
    return ValueError(
        f"{name} has shape {shape} for a tile of {tuple(tile)}, and cannot be reassembled: along "
        f"axis {subnet.axes[a]} it does not grow by whole pixels when the input grows by "
        f"align={align}.\nCheck align and out_axes, or use Exact() to have them read from fn."
    )


def _owned_write(rows: Sequence[_Row], output: Sequence[_OutputAxis], rank: int) -> Write:
    def mask(index: Array) -> Array:
        owned = jnp.ones((1,) * rank, bool)
        for row, own, i in zip(rows, output, index, strict=True):
            shape = resized((1,) * rank, [own.dim], [row.span(own).size])
            owned &= row.owned(own, i, lax.broadcasted_iota(np.int32, shape, own.dim))
        return owned

    return Write(tuple(map(_Row.span, rows, output)), mask)
