"""Tiling that gives the untiled result."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from tilepool.execute.job import Execute, Job
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints, Pairs
from tilepool.geometry.shapes import resized
from tilepool.locality.refusal import NotLocalError
from tilepool.locality.tracks import Track
from tilepool.loop.passes import Canvas, Part, Write
from tilepool.tiling.blend.scales import attempt, congruent
from tilepool.tiling.exact.exact_passes import ExactPasses
from tilepool.tiling.exact.ownership import Row, lay_row, owned_write, smallest_tile, tile_length
from tilepool.tiling.independent import independent_tiles, single_pass
from tilepool.tiling.reading import Reading
from tilepool.tiling.subnet import Subnet


@dataclasses.dataclass(frozen=True)
class Exact:
    """Give the same values and gradients as the untiled network, borders included.

    The halo and the alignment are read from the network. Reductions over the whole image, as in
    GroupNorm, take extra passes. What cannot be shown to be exact raises `NotLocalError`.

    Args:
        halo: How far the network reaches, in input pixels: an int, or per axis an int or
            `(low, high)`. Whatever valid convolutions trim away is part of it.
        align: The least common multiple of the network's cumulative strides, also per axis.
            With both given, they are trusted and the network is not read.

    Examples:
        >>> smooth = lambda x: tp.sum_pool(x, (5,), 1, "SAME")
        >>> tp.tile_subnet(smooth, (6,))(jnp.ones(12, int)).tolist()
        [3, 4, 5, 5, 5, 5, 5, 5, 5, 5, 4, 3]
    """

    halo: Pairs | None = None
    align: Ints | None = None

    def __post_init__(self) -> None:
        if self.halo is not None:
            object.__setattr__(self, "halo", arguments.integers_or_pairs("halo", self.halo, 0))
        if self.align is not None:
            object.__setattr__(self, "align", arguments.integers("align", self.align))

    @property
    def trusted(self) -> bool:
        return self.halo is not None and self.align is not None

    def lay(self, subnet: Subnet, shards: int) -> Job:
        count = len(subnet.axes)
        halos = None if self.halo is None else arguments.pairs_per_axis("halo", self.halo, count)
        given = arguments.per_axis("align", self.align or 1, count)
        aligns = [math.lcm(align, subnet.granularity(a)) for a, align in enumerate(given)]
        pairs = enumerate(zip(subnet.lengths, subnet.tile_shape, strict=True))
        cuts = {
            a: shards if a == 0 else 1 for a, (n, k) in pairs if n > k or (a == 0 and shards > 1)
        }
        if halos and self.trusted:
            return _trusted(subnet, cuts, halos, aligns)
        return _analysed(subnet, cuts, halos, aligns) if cuts else _untiled(subnet)


class _Grid:
    """Tiles of one shape that suit all `targets`. `cuts` has the shards of each axis to be cut."""

    def __init__(
        self,
        subnet: Subnet,
        cuts: Mapping[int, int],
        aligns: Sequence[int],
        targets: Sequence[Mapping[int, Track]],
        least: Mapping[int, int],
    ) -> None:
        self.subnet, self.cuts, self.aligns = subnet, cuts, aligns
        self.sizes, self.smallest = list(subnet.lengths), list(subnet.lengths)
        for a, shards in cuts.items():
            n, k, tracks = subnet.lengths[a], subnet.tile_shape[a], _along(a, targets)
            self.smallest[a] = smallest_tile(n, aligns[a], tracks, least.get(a, 1))
            self.sizes[a] = tile_length(n, k, aligns[a], tracks, self.smallest[a], shards)

    @property
    def too_small(self) -> bool:
        return any(k < least for k, least in zip(self.sizes, self.smallest, strict=True))

    def require_room(self, halos: Sequence[tuple[int, int]]) -> None:
        subnet = self.subnet
        for a in self.cuts:
            if self.sizes[a] < self.smallest[a]:
                works = [
                    max(k, self.smallest[b]) if b in self.cuts else k
                    for b, k in enumerate(subnet.tile_shape)
                ]
                raise ValueError(
                    f"tile_shape={subnet.tile_shape} is too small along axis {subnet.axes[a]} for "
                    f"a halo of {halos[a]} and an alignment of {self.aligns[a]}.\nThe smallest "
                    f"that works is tile_shape={tuple(works)}; larger tiles waste less."
                )

    def rows(self, targets: Sequence[Mapping[int, Track]]) -> list[Row]:
        return [
            lay_row(n, self.sizes[a], self.aligns[a], _along(a, targets), self.cuts.get(a, 1))
            for a, n in enumerate(self.subnet.lengths)
        ]


def _along(a: int, targets: Sequence[Mapping[int, Track]]) -> list[Track]:
    return [tracks[a] for tracks in targets if a in tracks]


def _with_halo(track: Track, n: int, halo: tuple[int, int]) -> Track:
    """The margins that a halo implies. Pixels that the network trims away need none."""
    shrinkage = n - track.length * track.step
    whole = int(shrinkage / track.step) * track.step
    trimmed, grown = (whole, Fraction()) if whole > 0 else (Fraction(), -whole)
    padded = max(Fraction(), sum(halo) - trimmed)
    before, after = (min(Fraction(side), padded) + grown for side in halo)
    low, high = (
        max(0, math.ceil(side / track.step)) for side in (before, after + whole - shrinkage)
    )
    return dataclasses.replace(track, low=low, high=high)


def _untiled(subnet: Subnet) -> Job:
    trace, starts = subnet.trace(subnet.lengths, per_tile=False), ((0,),) * len(subnet.axes)
    nowhere = (None,) * len(starts)
    writes = [Write(nowhere)] * len(trace.types)
    reads = subnet.reads(subnet.lengths, starts)
    part = Part((1,) * len(starts), reads, writes, lambda _, *tiles: trace(*tiles))
    shapes = [leaf.shape for leaf in trace.types]
    return single_pass(trace, [part], shapes, [nowhere] * len(shapes), subnet.lengths, starts)


def _trusted(
    subnet: Subnet, cuts: Mapping[int, int], halos: Sequence[tuple[int, int]], aligns: Sequence[int]
) -> Job:
    lengths = subnet.lengths
    # A second size tells scaling from shrinking: the tile's, unless it may be too small to trace.
    other = list(lengths)
    for a in cuts:
        k = congruent(subnet.tile_shape[a], lengths[a], aligns[a])
        other[a] = k if sum(halos[a]) + aligns[a] <= k < lengths[a] else lengths[a] + aligns[a]
    second, image = subnet.trace(other, per_tile=True), attempt(subnet, lengths)
    out_dims, targets = subnet.out_dims(second), []
    for i, (name, leaf, dims) in enumerate(zip(second.names, second.types, out_dims, strict=False)):
        # A network of one fixed size can only be taken to keep that size.
        shape = image.types[i].shape if image else resized(leaf.shape, dims, lengths)
        tracks = {a: Track(dim, shape[dim], Fraction(1)) for a, dim in enumerate(dims)}
        for a in cuts:
            growth = Fraction(leaf.shape[dims[a]] - shape[dims[a]], other[a] - lengths[a])
            if growth <= 0 or (growth * aligns[a]).denominator > 1 or not (image or growth == 1):
                raise _unassembled(subnet, name, a, aligns[a], leaf.shape, other)
            tracks[a] = _with_halo(Track(dims[a], shape[dims[a]], 1 / growth), lengths[a], halos[a])
        if resized(leaf.shape, dims, [shape[dim] for dim in dims]) != shape:
            raise _unassembled(subnet, name, min(cuts), aligns[min(cuts)], leaf.shape, other)
        targets.append(tracks)
    grid = _Grid(subnet, cuts, aligns, targets, {})
    grid.require_room(halos)
    rows, trace = grid.rows(targets), subnet.trace(grid.sizes, per_tile=True)
    writes, shapes = [], []
    for name, leaf, tracks, dims in zip(trace.names, trace.types, targets, out_dims, strict=False):
        for a in cuts:
            if rows[a].span(tracks[a]).size != leaf.shape[dims[a]]:
                raise _unassembled(subnet, name, a, aligns[a], leaf.shape, grid.sizes)
        writes.append(owned_write(rows, tracks, leaf.ndim))
        shapes.append(resized(leaf.shape, dims, [track.length for track in tracks.values()]))
    starts = tuple(row.starts for row in rows)
    part = independent_tiles(subnet, grid.sizes, starts, writes)
    return single_pass(trace, [part], shapes, out_dims, grid.sizes, starts, halo=lambda: halos)


def _unassembled(
    subnet: Subnet, name: str, a: int, align: int, shape: Any, tile: Any
) -> ValueError:
    return ValueError(
        f"{name} has shape {shape} for a tile of {tuple(tile)}, and cannot be reassembled: along "
        f"axis {subnet.axes[a]} it does not grow by whole pixels when the input grows by "
        f"align={align}.\nCheck align and out_axes, or use Exact() to have them read from fn."
    )


def _analysed(
    subnet: Subnet,
    cuts: Mapping[int, int],
    given: Sequence[tuple[int, int]] | None,
    aligns: Sequence[int],
) -> Job:
    reading = Reading(subnet, list(cuts))
    analysis = reading.analysis
    if given:
        analysis.replace_tracks(lambda a, track: _with_halo(track, subnet.lengths[a], given[a]))
    targets = [analysis.placed[value] for value in analysis.graph.outputs]
    targets += [analysis.tracks(node.inputs[0]) for node in analysis.statistics]
    trackers = analysis.trackers

    def halos() -> Sequence[tuple[int, int]]:
        sides = [
            [(0, 0), *(analysis.halo(a, t) for t in _along(a, targets))] for a in range(len(aligns))
        ]
        return given or [(max(low for low, _ in s), max(high for _, high in s)) for s in sides]

    aligns = [
        math.lcm(align, trackers[a].align) if a in cuts else align for a, align in enumerate(aligns)
    ]
    grid = _Grid(subnet, cuts, aligns, targets, {a: trackers[a].least_tile for a in cuts})
    if grid.too_small:
        reading.confirm()
        grid.require_room(halos())
    trace, twin = reading.twin({a: grid.sizes[a] for a in cuts})
    passes = ExactPasses(subnet, twin, grid.rows)
    outputs = twin.analysis.graph.outputs
    placed = [twin.analysis.placed[value] if value in passes.images else {} for value in outputs]

    def run(execute: Execute) -> list[Any]:
        results, refusal = passes.run(execute), reading.gradient_refusal
        return [_without_gradient(result, refusal) for result in results] if refusal else results

    return Job(
        tile_shape=tuple(grid.sizes),
        halo=halos,
        grids=[tuple(row.starts for row in rows) for _, rows, _, _ in passes.passes],
        tree=trace.tree,
        results=[
            Canvas(t.shape, t.dtype, bool(p))
            for t, p in zip(reading.image.types, placed, strict=True)
        ],
        out_dims=[tuple(p[a].dim if a in p else None for a in range(len(aligns))) for p in placed],
        run=run,
    )


def _without_gradient(result: Any, refusal: NotLocalError) -> Any:
    if not isinstance(result, jax.Array) or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result

    def refuse(*_: Any) -> Any:
        raise NotLocalError(f"The values are exact, but the gradient would not be: {refusal}")

    guarded = jax.custom_jvp(lambda x: x)
    guarded.defjvp(refuse)
    return guarded(result)
