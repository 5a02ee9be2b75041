"""Chooses the cuts, what to store at each, and the grid of each stage.

It goes from cut to cut, and keeps at each a few of the best ways to have come so far. A way that
has stored less may do better later, so cost alone does not decide.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilepool.graph.nodes import Node, Value
from tilepool.tiling.exact.grids import Estimate, Grids
from tilepool.tiling.exact.outline import Cut, Outline
from tilepool.tiling.exact.stage import Stage
from tilepool.tiling.exact.storing import Choices, Stored
from tilepool.tiling.footprint import Footprint, bytes_in_use, primal_leaves, work_of
from tilepool.tiling.limits import Limits

_WAYS_KEPT = 5
_CHOICES_AT_A_CUT = 3
_PATIENCE = 2
_TRIFLING_SHARE = 0.001
# Each stage must be compiled, and so has to save this much to be worth having.
_SHARE_PER_STAGE = 0.01
_WORK_PER_STAGE = 2e7
_WORK_PER_BYTE_STORED, _WORK_PER_BYTE_ON_DISK = 2, 10
# In untiled runs: more than tiles take to make an operand, or putting that off would look cheaper.
_MAKING_IT_WHOLE = 16
_INTEREST = 1.5
_ABOUT_AS_CHEAP = 1.02
_LEAST_ALLOWANCE = 64 * 2**20


class Step(NamedTuple):
    """A stage as it was chosen."""

    start: int
    end: int
    stored: Stored  # After it.
    grids: Grids
    estimate: Estimate
    held: float  # The bytes beside its tiles.
    direct: bool  # Whether it runs whole as it is, and so keeps its activations for a gradient.


class Way(NamedTuple):
    """Stages up to some cut."""

    steps: tuple[Step, ...] = ()
    cost: float = 0
    kept: float = 0  # Bytes that a gradient holds on to until it comes back.

    @property
    def stored(self) -> Stored:
        return self.steps[-1].stored if self.steps else frozenset()


class Budget(NamedTuple):
    total: float
    stored: float  # The part of it that may go to stored values, or a stream's room on disk.
    tile: float  # What a tile should keep to, if it can.


class Planner:
    def __init__(self, outline: Outline, limits: Limits, numbers: Sequence[int]) -> None:
        self.outline, self.limits, self._numbers = outline, limits, numbers
        self.shared_work = sum(map(work_of, outline.shared()))
        self.untiled_work = max(1.0, sum(map(work_of, outline.graph.nodes)))
        self._stage_cost = max(_WORK_PER_STAGE, _SHARE_PER_STAGE * self.untiled_work)
        self._work_per_byte = _WORK_PER_BYTE_ON_DISK if limits.streamed else _WORK_PER_BYTE_STORED
        self._trifle = _TRIFLING_SHARE * self.untiled_work
        self._work_before = np.cumsum([0, *outline.work])
        self.always_held = self._bytes_beside_the_stages() * (1 + limits.gradient)
        self._grids: dict[tuple[int, int, Stored, Stored], Grids | None] = {}
        self._mixed = {value for node in outline.order for value in outline.mixed(node)}
        self._debts: dict[tuple[int, Stored], float] = {}

    def _bytes_beside_the_stages(self) -> float:
        """What is pinned, and what is made of the weights."""
        outline, shared = self.outline, list(self.outline.shared())
        read = {value for node in outline.order for value in node.reads}
        made = [value for node in shared for value in node.outputs if value in read]
        footprint = Footprint(shared, made, gradient=False)
        everything = np.ones(len(footprint.sources))
        return footprint.peak(everything, everything) + sum(map(bytes_in_use, outline.pinned))

    def budget(self, memory: int | None) -> Budget:
        limits, graph = self.limits, self.outline.graph
        images = [*(value for value in graph.inputs if value.from_image), *graph.outputs]
        as_floats = 4 * sum(value.size for value in images) / limits.devices
        if memory is not None:
            stored = max(memory, as_floats) if limits.streamed else memory
            return Budget(memory * limits.share_for_steps, stored, math.inf)
        # An image in a store may be far larger than memory.
        stored = max(_LEAST_ALLOWANCE, 0 if limits.from_stores else as_floats)
        tile = self._one_tile_of_everything()
        return Budget(stored + tile, stored, tile)

    def _one_tile_of_everything(self) -> float:
        outline = self.outline
        footprint = Footprint(
            list(primal_leaves(outline.order)), outline.graph.outputs, self.limits.gradient
        )
        values = [
            s.outputs[0] if isinstance(s, Node) and s.outputs else s for s in footprint.sources
        ]
        shares = np.ones(len(values))
        for axis, length in zip(outline.axes, self.limits.tile_shape or (), strict=True):
            shares[[value in axis.placements for value in values]] *= min(1, length / axis.length)
        return footprint.peak(shares, shares == 1)

    def cheapest(self, budget: Budget, quickly: bool = False) -> Way | None:
        """The cheapest way through the graph within the budget, or if `quickly` the first found.

        Each search is wider than the last, whose cost lets it drop most ways early.
        """
        required = [cut for cut in self.outline.cuts if cut.required]
        floor = self._work_before[-1] + (len(required) + 1) * self._stage_cost
        searches = [(required, 1), (required, _WAYS_KEPT), (self.outline.cuts, _WAYS_KEPT)]
        best = None
        for cuts, width in searches[: 2 + (len(required) < len(self.outline.cuts))]:
            best = self._through(cuts, width, budget, best.cost if best else math.inf) or best
            if best and (quickly or best.cost <= floor):
                break
        return best

    def _through(
        self, cuts: Sequence[Cut], width: int, budget: Budget, ceiling: float
    ) -> Way | None:
        ways: dict[int, list[Way]] = {0: [Way()]}
        for cut in cuts:
            # What is still to come costs at least its own work.
            most = ceiling - (self._work_before[-1] - self._work_before[cut.position])
            best = self._best(list(self._arrivals(ways, cut, budget, most)), cut.position, width)
            ways = {**({} if cut.required else ways), cut.position: best}
        return min(ways[len(self.outline.order)], key=lambda way: way.cost, default=None)

    def _arrivals(
        self, ways: dict[int, list[Way]], cut: Cut, budget: Budget, most: float
    ) -> Iterator[Way]:
        """Those that cost less than `most`.

        Ever longer stages are tried until they stop paying, and then only those that start with
        less in store.
        """
        best, failures, lightest = math.inf, 0, math.inf
        for start in reversed(ways):
            least = self._work_before[cut.position] - self._work_before[start] + self._stage_cost
            heaviest = lightest if failures >= _PATIENCE else math.inf
            hopeful = [
                way
                for way in ways[start]
                if way.cost + least < most and self._bytes(way.stored) < heaviest
            ]
            extended = (self._extended(way, start, cut, budget, most) for way in hopeful)
            found = list(itertools.chain.from_iterable(extended))
            yield from (way for way in found if way.cost < most)
            outlook = min((self._outlook(way, cut.position) for way in found), default=math.inf)
            failures = failures + bool(ways[start]) if outlook >= best < math.inf else 0
            best = min(best, outlook)
            lightest = min([lightest, *(self._bytes(way.stored) for way in hopeful)])

    def _extended(
        self, way: Way, start: int, cut: Cut, budget: Budget, most: float
    ) -> Iterator[Way]:
        own_work = self._work_before[cut.position] - self._work_before[start]
        least = way.cost + self._stage_cost + own_work
        for stored in self._worth_trying(way, start, cut, budget):
            if least + self._debt(cut.position, stored) / _INTEREST >= most:
                continue
            grids = self._grids_of(start, cut.position, way.stored, stored)
            step = grids and self._step(way, start, cut.position, stored, grids, budget)
            if step:
                new = self._bytes(stored - way.stored)
                cost = step.estimate.cost + self._stage_cost + self._work_per_byte * new
                kept = new + step.direct * step.estimate.tile_memory if self.limits.gradient else 0
                yield Way((*way.steps, step), way.cost + cost, way.kept + kept)
                if not cut.required:
                    return

    def _worth_trying(self, way: Way, start: int, cut: Cut, budget: Budget) -> Iterable[Stored]:
        choices = Choices(self.outline, start, cut.position, way.stored)
        in_memory = math.inf if self.limits.streamed else 0.95 * (budget.total - self.always_held)
        room = min(budget.stored, in_memory)
        fitting = (stored for stored in choices if self._held(way, stored) <= room)
        count = 0 if self.limits.skips else _CHOICES_AT_A_CUT
        tried = itertools.islice(self._distinct(fitting, cut), count)
        if not cut.required:
            return (stored for stored in tried if not stored <= way.stored)
        return dict.fromkeys(s for s in [*tried, choices.nothing_new()] if s is not None)

    def _distinct(self, choices: Iterable[Stored], cut: Cut) -> Iterator[Stored]:
        """Of choices that leave about the same to be made again, only the one that stores least."""
        run: list[Stored] = []
        for stored in choices:
            if (
                run
                and self._debt(cut.position, stored)
                > self._debt(cut.position, run[0]) + self._trifle
            ):
                yield min(run, key=self._bytes)
                run = []
            run.append(stored)
        yield from [min(run, key=self._bytes)] if run else []

    def _grids_of(self, start: int, end: int, before: Stored, after: Stored) -> Grids | None:
        key = start, end, before, after
        if key not in self._grids:
            stage = self.stage(*key)
            self._grids[key] = None if stage is None else Grids(stage, self.limits, self._numbers)
        return self._grids[key]

    def stage(self, start: int, end: int, before: Stored, after: Stored) -> Stage | None:
        """The stage between two cuts, unless it needs what is no longer there."""
        outline, own = self.outline, self.outline.order[start:end]
        kept = {*after, *outline.pinned, *outline.graph.outputs}
        targets = [value for node in own for value in node.outputs if value in kept]
        effects = [node for node in own if node.effectful]
        nodes = outline.makers([*targets, *(v for n in effects for v in n.reads)], before, start)
        if nodes is None:
            return None
        nodes = sorted({*nodes, *effects}, key=outline.position.__getitem__)
        return Stage(outline, nodes, targets, self.limits.streamed)

    def _bytes(self, values: Iterable[Value]) -> float:
        sharded = self.outline.axes[0].placements
        return sum(bytes_in_use(v) / (self.limits.devices if v in sharded else 1) for v in values)

    def _held(self, way: Way, stored: Stored) -> float:
        """Forwards, what is stored before and after a stage. Backwards, their cotangents too."""
        either = self._bytes(way.stored | stored)
        return (
            either + way.kept + self._bytes(stored - way.stored) if self.limits.gradient else either
        )

    def _step(
        self, way: Way, start: int, end: int, stored: Stored, grids: Grids, budget: Budget
    ) -> Step | None:
        """The stage on its cheapest grid that fits."""
        if (in_store := self._held(way, stored)) > budget.stored:
            return None
        if self.limits.streamed:  # Only the results of what runs whole stay on the device.
            in_store = self._bytes(
                v for v in way.stored | stored if v.producer in self.outline.obstacles
            )
        held = in_store + self.always_held
        fitting: Iterator[Estimate] = (e for e in grids if self.fits(grids, e, held, budget))
        if (streaming := self.limits.streaming) and (streaming.mask or not self.limits.tile_shape):
            fitting = _from_the_cheapest(fitting)
        first = next(fitting, None)
        if first and not self._reads_only_the_image(grids):
            first = next(
                (e for e in itertools.chain([first], fitting) if e.tile_memory <= budget.tile),
                first,
            )
        return first and Step(
            start, end, stored, grids, first, held, self._is_direct(grids, first, budget)
        )

    def _reads_only_the_image(self, grids: Grids) -> bool:
        stage, images = grids.stage, self.outline.images
        is_local = not any(
            map(self.outline.mixed, stage.nodes)
        ) and self.outline.obstacles.isdisjoint(stage.nodes)
        reads = [value for value in stage.reads if value in images]
        return is_local and bool(reads) and not any(value.producer for value in reads)

    def memory(self, estimate: Estimate, held: float) -> float:
        at_once = min(self.limits.tiles_per_step or 1, math.prod(estimate.counts))
        at_once *= self.limits.steps_at_once if math.prod(estimate.counts) > 1 else 1
        return held + estimate.other_memory + at_once * estimate.tile_memory

    def fits(self, grids: Grids, estimate: Estimate, held: float, budget: Budget) -> bool:
        if budget.tile == math.inf:
            return self.memory(estimate, held) <= budget.total
        # The user has chosen the tile, and with it the memory of a stage that reads only the image.
        tile = 0 if self._reads_only_the_image(grids) else estimate.tile_memory
        return held + estimate.other_memory + tile <= budget.total

    def _is_direct(self, grids: Grids, estimate: Estimate, budget: Budget) -> bool:
        if math.prod(estimate.counts) > 1:
            return False
        # Outside a pass, XLA may make some of its buffers early, and a gradient keeps them all.
        is_small = estimate.tile_memory < budget.total / 64
        return grids.stage.runs_once or (is_small and not self.limits.streamed)

    def _best(self, ways: Sequence[Way], position: int, width: int) -> list[Way]:
        """A few of those that no other beats both in cost and in bytes."""
        front: list[Way] = []
        least = math.inf
        for way in sorted(ways, key=lambda way: self._outlook(way, position)):
            size = self._bytes(way.stored) + way.kept
            if size < least and self._outlook(way, position) < math.inf:
                front.append(way)
                least = size
        picks = np.linspace(0, len(front) - 1, min(len(front), width)).round().astype(int)
        return [front[i] for i in picks]

    def _outlook(self, way: Way, position: int) -> float:
        return way.cost + self._debt(position, way.stored)

    def _debt(self, position: int, stored: Stored) -> float:
        """What it will cost to make again what waits at a cut, perhaps more than once."""
        if (position, stored) not in self._debts:
            nodes = self.outline.makers(self.outline.waiting(position), stored, position)
            debt = math.inf if nodes is None else _INTEREST * sum(map(work_of, nodes))
            # Each tile would have to make the whole of an operand that it mixes.
            if any(value in self._mixed for node in nodes or () for value in node.outputs):
                debt += _MAKING_IT_WHOLE * self.untiled_work
            self._debts[position, stored] = debt
        return self._debts[position, stored]


def _from_the_cheapest(estimates: Iterator[Estimate]) -> Iterator[Estimate]:
    """Under a mask, or on several devices, the largest tiles that fit need not be the best."""
    seen: list[Estimate] = []
    for estimate in estimates:
        if seen and estimate.cost > 2 * min(other.cost for other in seen):
            break
        seen.append(estimate)
    # Of those that cost about the least, the smallest leaves most room for the buffers.
    least = _ABOUT_AS_CHEAP * min((estimate.cost for estimate in seen), default=0)
    return iter(sorted(seen, key=lambda e: (max(e.cost, least), e.tile_memory)))
