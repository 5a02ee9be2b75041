"""Exact tiling along one axis: how long tiles are, where they start, and what each one owns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.link import ceil_div
from tilepool.locality.tracks import Track
from tilepool.loop.frames import Span, look_up
from tilepool.loop.passes import Write
from tilepool.tiling.blend.scales import congruent


class Row(NamedTuple):
    """Tiles of length `size` along an axis of `length`, flush with both of its ends."""

    length: int
    size: int
    starts: tuple[int, ...]

    def span(self, track: Track) -> Span:
        starts = tuple(
            start * track.step.denominator // track.step.numerator for start in self.starts
        )
        return Span(track.dim, track.length_in(self.size, self.length), starts)

    def owned(self, track: Track, i: Array, positions: Array) -> Array:
        """Which `positions` of tile `i` are its own. Each position of the image has one owner."""
        starts = np.array(self.span(track).starts)
        bounds = np.array([0, *(starts[1:] + track.low), track.length])
        first, stop = look_up(bounds[:-1] - starts, i), look_up(bounds[1:] - starts, i)
        return (positions >= first) & (positions < stop)

    def trusted(self, track: Track, i: Array, positions: Array) -> Array:
        """Which `positions` of tile `i` hold the same values as in the untiled network."""
        low, high = track.low * (i > 0), track.high * (i < len(self.starts) - 1)
        return (positions >= low) & (positions < track.length_in(self.size, self.length) - high)


def _overlap(tracks: Iterable[Track], n: int) -> int:
    return max((math.ceil(track.overlap(n)) for track in tracks), default=0)


def smallest_tile(n: int, align: int, tracks: Iterable[Track], least: int = 1) -> int:
    return min(n, congruent(max(_overlap(tracks, n) + align, least) + align - 1, n, align))


def tile_length(
    n: int, k: int, align: int, tracks: Iterable[Track], least: int, shards: int
) -> int:
    """The longest usable tile up to `k`. It need not be longer than a shard and its halo."""
    shard = ceil_div(ceil_div(n, shards), align) * align
    enough = smallest_tile(n, align, (), max(least, shard + _overlap(tracks, n)))
    return min(congruent(k, n, align), enough if shards > 1 else n)


def lay_row(n: int, size: int, align: int, tracks: Sequence[Track], shards: int) -> Row:
    """The fewest tiles that give every position of `tracks`, starting afresh at each shard."""
    stride = max(align, (size - _overlap(tracks, n)) // align * align)
    before = max((track.low * track.step for track in tracks), default=0)
    firsts = [(shard * n // shards - before) // align * align for shard in range(shards)]
    firsts = [min(max(0, int(first)), n - size) for first in firsts]
    lasts = [*(first - stride for first in firsts[1:]), n - size]
    starts = {
        s for a, b in zip(firsts, lasts, strict=True) for s in (*range(a, b, stride), max(a, b))
    }
    return Row(n, size, tuple(sorted(starts)))


def owned_write(rows: Sequence[Row], tracks: Mapping[int, Track], rank: int) -> Write:
    """Each tile writes what it owns. Along an axis that the value lacks, the first owns all."""

    def mask(index: Array) -> Array:
        owned = jnp.ones((1,) * rank, bool)
        for a, (row, i) in enumerate(zip(rows, index, strict=True)):
            if track := tracks.get(a):
                shape = [row.span(track).size if dim == track.dim else 1 for dim in range(rank)]
                owned &= row.owned(track, i, lax.broadcasted_iota(np.int32, shape, track.dim))
            else:
                owned &= i == 0
        return owned

    return Write(
        tuple(row.span(tracks[a]) if a in tracks else None for a, row in enumerate(rows)), mask
    )
