"""The grids that a stage could have, from the cheapest to the smallest, and what each costs."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilepool.geometry.link import ceil_div
from tilepool.graph.nodes import Node, Value
from tilepool.locality.families.reductions import REDUCERS
from tilepool.locality.needs import AxisNeeds, Source
from tilepool.tiling.exact.stage import Division, Stage
from tilepool.tiling.footprint import Footprint, primal_leaves
from tilepool.tiling.limits import Limits

_GROWTH = 1.12  # From one count of tiles to the next that is tried.
# In arithmetic operations: what a turn of the loop costs, and in positions: what a row costs.
_WORK_PER_TILE = 2e5
_WORK_PER_TILE_OF_A_STORE = 4e6
_POSITIONS_PER_ROW = 16
_ELEMENTS_OF_PARTIAL_SUMS = 2**18
_COPIES_ON_A_MESH = 4  # To piece a window together from a shard and its two margins.


class Estimate(NamedTuple):
    counts: tuple[int, ...]
    work: float
    cost: float  # The work, and what the loop adds to it.
    tile_memory: float
    other_memory: float  # For the parts of statistics, and what is exchanged, loaded or waiting.


class _AxisShares(NamedTuple):
    """For each count of tiles along an axis, a row with a tile's share of each source."""

    counts: np.ndarray
    held: np.ndarray
    computed: np.ndarray
    whole: np.ndarray  # 1 for a source that is needed whole.
    longest_read: np.ndarray  # Of the image, in its pixels.
    exchanged: np.ndarray  # Bytes that a device gets from the others.


class Grids:
    """`numbers` are those of the axes that are cut, among all that could be."""

    def __init__(self, stage: Stage, limits: Limits, numbers: Sequence[int]) -> None:
        self.stage, self.limits, self._numbers = stage, limits, numbers
        nodes = list(primal_leaves(stage.nodes))
        self._footprint = Footprint(nodes, stage.targets, limits.gradient)
        self.images = [value for value in stage.reads if value.from_image and not value.producer]
        sources = enumerate(self._footprint.sources)
        self._loaded_bytes = np.array(list(map(self._bytes_if_loaded, self._footprint.sources)))
        self._resizes = [(i, s) for i, s in sources if isinstance(s, Node) and s.name == "banded"]
        self._tried = [self._probed(a) for a in range(len(stage.placements))]
        # A copy of a tee starts from the beginning, and shares what has been worked out.
        (self._estimates,) = itertools.tee(self._smaller_and_smaller(), 1)

    def _bytes_if_loaded(self, source: Source) -> int:
        """What is in a store takes memory if it is needed whole, once for each device here."""
        limits = self.limits
        in_stores = self.stage.outline.images if limits.streamed else self.images
        if not (limits.from_stores and isinstance(source, Value) and source in in_stores):
            return 0
        return source.nbytes * (limits.streaming.copies if limits.streaming else 1)

    def __iter__(self) -> Iterator[Estimate]:
        return copy.copy(self._estimates)

    def exactly(self, divisions: Sequence[Division]) -> Estimate:
        """The estimate from every tile of a grid, where the others look at a few."""
        shares = []
        for a, division in enumerate(divisions):
            layout = self.stage.lay_all(a, division)
            tiles = np.arange(division.count)[None]
            needs = None if layout is None else layout.needs
            shares.append(self._shares(a, np.array([division.count]), tiles, needs))
        return self._estimate(shares, [0] * len(shares))

    def fewest(self, a: int) -> int:
        """The least count of tiles that is tried along an axis."""
        return int(self._tried[a].counts[0])

    def longest_read(self, a: int, needs: AxisNeeds) -> np.ndarray | int:
        reads = self.stage.windows_read(a, needs, self.images)
        return np.max([need.sizes * float(step) for need, step in reads], 0) if reads else 0

    def _probed(self, a: int) -> _AxisShares:
        """The counts that are allowed along an axis, each judged by four of its tiles."""
        most, devices = self.stage.most_tiles(a), self.limits.devices if a == 0 else 1
        ladder = _GROWTH ** np.arange(math.ceil(math.log(ceil_div(most, devices), _GROWTH)))
        counts = np.unique([*ladder.round().astype(int), ceil_div(most, devices)])
        counts = counts * devices if most > 1 else counts
        cut = np.maximum(counts, 2)  # One tile needs no layout, and would join both ends of this.
        tiles = np.stack([0 * cut, 0 * cut + 1, cut // 2, cut - 1], 1)
        needs = self.stage.lay(a, cut, tiles).needs if most > 1 else None
        shares = self._shares(a, counts, tiles, needs)
        if not self.limits.tile_shape or most == 1:
            return shares
        allowed = shares.longest_read <= self.limits.tile_shape[a]
        return _AxisShares(*(column[allowed] for column in shares))

    def _shares(
        self, a: int, counts: np.ndarray, tiles: np.ndarray, needs: AxisNeeds | None
    ) -> _AxisShares:
        sources, uncut = self._footprint.sources, counts == 1
        held, computed, whole = np.ones((3, len(sources), len(counts)))
        longest, exchanged = np.zeros((2, len(counts)))
        if needs:
            for number, source in enumerate(sources):
                held[number], computed[number], whole[number] = _share(source, needs)
            held[:, uncut] = computed[:, uncut] = whole[:, uncut] = 1
            longest += self.longest_read(a, needs)
            longest[uncut & (longest > 0)] = self.stage.outline.axes[a].length
        if a == 0 and self.limits.devices > 1:
            exchanged += self._exchanged(needs, tiles * self.limits.devices // counts[:, None])
        held, computed, whole = held.T.copy(), computed.T.copy(), whole.T.copy()
        return _AxisShares(counts, held, computed, whole, longest, exchanged)

    def _exchanged(self, needs: AxisNeeds | None, owners: np.ndarray) -> np.ndarray | float:
        """A device gets margins from its neighbours, or else the whole of a sharded value."""
        total: np.ndarray | float = 0.0
        for value in self.stage.reads:
            if value not in self.stage.outline.images:
                continue
            for need in dict.fromkeys(needs.held.get(value, {}).values()) if needs else [None]:
                share: np.ndarray | float = 1.0
                if need:
                    shard = ceil_div(need.track.length, self.limits.devices)
                    before, after = owners * shard - need.first, need.stop - (owners + 1) * shard
                    beyond = np.maximum(before, after).max(1, initial=0)
                    share = np.where(beyond > shard, 1, 4 * beyond / need.track.length)
                total += share * value.nbytes * (1 + self.limits.gradient)
        return total

    def _estimate(self, shares: Sequence[_AxisShares], rows: Sequence[int]) -> Estimate:
        chosen = [
            _AxisShares(*(column[row] for column in axis))
            for axis, row in zip(shares, rows, strict=True)
        ]
        counts = tuple(int(axis.counts) for axis in chosen)
        tiles = math.prod(counts)
        held = functools.reduce(np.multiply, [axis.held for axis in chosen])
        computed = functools.reduce(np.multiply, [axis.computed for axis in chosen])
        whole = functools.reduce(np.multiply, [axis.whole for axis in chosen])
        work = tiles * float(self._footprint.work @ computed)
        memory = self._footprint.peak(held, whole)
        memory += self._matrix_bytes([axis.held for axis in chosen])
        if self.limits.devices > 1:
            copies = _COPIES_ON_A_MESH * (1 + self.limits.gradient)
            memory += copies * self._footprint.at_the_ends(held, whole)
        other = sum(float(axis.exchanged) for axis in chosen) + self._partial_bytes(counts)
        other += float(self._loaded_bytes @ whole)
        if self.limits.steps_waiting and tiles > 1:
            at_once = self.limits.steps_waiting * (self.limits.tiles_per_step or 1)
            other += at_once * self._footprint.at_the_ends(held, whole)
        per_tile = _WORK_PER_TILE_OF_A_STORE if self.limits.from_stores else _WORK_PER_TILE
        # Short rows make kernels slow, so of two equal grids the one that cuts the front wins.
        cuts = (counts[-1] - 1) / self.stage.outline.axes[-1].length
        in_short_rows = work * (1 + _POSITIONS_PER_ROW * cuts)
        cost = (in_short_rows + tiles * per_tile) * self._waste(counts)
        return Estimate(counts, work, cost, memory, other)

    def _waste(self, counts: Sequence[int]) -> float:
        """Large tiles leave a stream's devices idle, and cover much that its mask leaves out."""
        if not (streaming := self.limits.streaming):
            return 1
        tiles = math.prod(counts)
        waste = ceil_div(tiles, streaming.workers) * streaming.workers / tiles
        if streaming.mask and not self._feeds_a_statistic:
            waste *= streaming.mask.waste(dict(zip(self._numbers, counts, strict=True)))
        return waste

    @functools.cached_property
    def _feeds_a_statistic(self) -> bool:
        outline = self.stage.outline
        last = max((outline.position[node] for node in self.stage.nodes), default=0)
        return any(map(outline.is_final, outline.order[last:]))

    def _matrix_bytes(self, held: Sequence[np.ndarray]) -> float:
        """A resize multiplies by a matrix, whose sides are both as long as a window."""
        total = 0.0
        for number, node in self._resizes:
            (x,), (y,), dim = node.inputs, node.outputs, node.params["call"].axis
            size = x.shape[dim] * y.shape[dim]
            for axis, shares in zip(self.stage.outline.axes, held, strict=True):
                if y in axis.placements and axis.placements[y].track.dim == dim + len(y.shape):
                    size *= shares[number] ** 2
            total += 4 * size
        return total

    def _partial_bytes(self, counts: Sequence[int]) -> float:
        producers = {value.producer for value in self.stage.targets if value.producer}
        total = 0
        for node in producers & self.stage.outline.statistics:
            arrays = math.prod(slots(self.stage, node, counts).values()) * REDUCERS[node.name].parts
            total += 2 * arrays * 4 * node.outputs[0].size
        return total

    def _smaller_and_smaller(self) -> Iterator[Estimate]:
        """Each grid has one more step along the axis where that saves most memory for its cost."""
        if not all(len(axis.counts) for axis in self._tried):
            return
        rows = [0] * len(self._tried)
        current = self._estimate(self._tried, rows)
        while True:
            yield current
            open_axes = [a for a, axis in enumerate(self._tried) if rows[a] + 1 < len(axis.counts)]
            steps = [[row + (a == b) for b, row in enumerate(rows)] for a in open_axes]
            if not steps:
                return
            candidates = [(self._estimate(self._tried, step), step) for step in steps]
            prices = [_price(current, estimate) for estimate, _ in candidates]
            if self.limits.from_stores:  # A long, thin tile would need a whole band of chunks.
                lengths = [
                    axis.length / n
                    for axis, n in zip(self.stage.outline.axes, current.counts, strict=True)
                ]
                prices = [
                    (useless, -lengths[a])
                    for a, (useless, _) in zip(open_axes, prices, strict=True)
                ]
            current, rows = candidates[prices.index(min(prices))]


def _price(current: Estimate, following: Estimate) -> tuple[bool, float]:
    """What a step costs for the memory that it saves. One that saves none comes last."""
    saving = math.log(current.tile_memory / following.tile_memory)
    if saving < 1e-3:
        return True, -saving
    return False, math.log(following.cost / current.cost) / saving


def _share(source: Source, needs: AxisNeeds) -> tuple[np.ndarray | float, np.ndarray | float, bool]:
    """Of a source's windows together: what is held, what is computed, and whether one is whole."""
    if isinstance(source, Value):
        windows = list(dict.fromkeys(needs.held.get(source, {}).values()))
    else:
        windows = [demand.computed for demand in needs.demands.get(source, {}).values()]
    shares = [need.shares if need else 1 for need in windows]
    computed = shares[0] if len(shares) == 1 else sum(shares)
    reduces = windows and windows[0] and windows[0].track.dim < 0
    return 1 if reduces else computed, computed, None in windows


def slots(stage: Stage, node: Node, counts: Sequence[int]) -> dict[int, int]:
    """How many parts of a statistic are kept apart, along each axis that it reduces.

    Sums lose fewer digits if they are added up in two rounds.
    """
    value = next(value for value in node.outputs if value in stage.targets)
    placed = ((a, placements.get(value)) for a, placements in enumerate(stage.placements))
    reduced = [
        a for a, placement in placed if counts[a] > 1 and placement and placement.track.dim < 0
    ]
    if not (reduced and REDUCERS[node.name].additive):
        return {a: counts[a] for a in reduced}
    most = max(1, int((_ELEMENTS_OF_PARTIAL_SUMS / max(1, value.size)) ** (1 / len(reduced))))
    return {a: min(counts[a], most) for a in reduced}
