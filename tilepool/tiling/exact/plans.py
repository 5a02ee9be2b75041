"""From a graph and its limits to a plan: the axes to cut, the stages, and the grid of each."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilepool.graph.nodes import Graph, Value
from tilepool.locality.tracks import TiledAxis
from tilepool.tiling.exact.grids import Estimate, Grids
from tilepool.tiling.exact.outline import Outline
from tilepool.tiling.exact.planner import Budget, Planner, Step, Way
from tilepool.tiling.exact.stage import Division, Stage
from tilepool.tiling.footprint import primal_leaves, untiled_memory, work_of
from tilepool.tiling.limits import Limits

_LEAST_SHARE_OF_AN_AXIS = 0.3  # Of the work that passes along the best one.
_GOOD_ENOUGH = 1.03
_WORTH_A_DISK = 1.25  # The overhead from which a stream stores more than the size of its image.


class PlannedStage(NamedTuple):
    stage: Stage
    divisions: tuple[Division, ...]
    stored: frozenset[Value]  # After it.
    direct: bool
    work: float
    memory: float

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(division.count for division in self.divisions)


class Plan(NamedTuple):
    """With no `outline`, the network fits as it is."""

    graph: Graph
    limits: Limits  # With an entry for each axis that is cut.
    cut: tuple[int, ...]  # The numbers of those axes.
    outline: Outline | None
    stages: Sequence[PlannedStage]
    untiled_work: float
    overhead: float


class Decision(NamedTuple):
    """A planned stage, in terms that hold for any graph of the same network."""

    end: int
    stored: tuple[tuple[int, int], ...]  # The position of each node, and the number of its result.
    divisions: tuple[Division, ...]
    direct: bool
    work: float
    memory: float


class Decisions(NamedTuple):
    cut: tuple[int, ...]
    stages: tuple[Decision, ...] | None  # None if the network fits as it is.


class Problem:
    """A graph to be tiled along some of its `axes`. If `automatic`, the useful ones are picked."""

    def __init__(
        self, graph: Graph, axes: Sequence[TiledAxis], limits: Limits, automatic: bool
    ) -> None:
        self.graph, self.axes, self.limits, self.automatic = graph, axes, limits, automatic
        self._planners: dict[tuple[int, ...], Planner] = {}

    def under(self, **changed_limits: Any) -> "Problem":
        limits = dataclasses.replace(self.limits, **changed_limits)
        return Problem(self.graph, self.axes, limits, self.automatic)

    @functools.cached_property
    def untiled_memory(self) -> float:
        return untiled_memory(self.graph, self.limits.gradient)

    def planner(self, cut: tuple[int, ...]) -> Planner:
        if cut not in self._planners:
            tile_shape = self.limits.tile_shape and tuple(self.limits.tile_shape[a] for a in cut)
            limits = dataclasses.replace(self.limits, tile_shape=tile_shape)
            outline = Outline(self.graph, [self.axes[a] for a in cut])
            self._planners[cut] = Planner(outline, limits, cut)
        return self._planners[cut]

    @functools.cached_property
    def _must_cut(self) -> list[int]:
        lengths = zip(self.axes, self.limits.tile_shape or (), strict=False)
        too_long = {a for a, (axis, most) in enumerate(lengths) if axis.length > most}
        return sorted(too_long | ({0} if self.limits.devices > 1 else set()))

    def choices_of_axes(self) -> Iterator[tuple[int, ...]]:
        """More and more axes, starting with those along which the least must be stored."""
        everything = range(len(self.axes))
        if self.limits.memory is None:
            yield tuple(self._must_cut or everything)
            return
        shares = [self._work_along(axis) for axis in self.axes]
        least = _LEAST_SHARE_OF_AN_AXIS * max(shares) * self.automatic
        waits = {a: axis.waiting_bytes for a, axis in enumerate(self.axes) if shares[a] >= least}
        choices = (
            sorted({*self._must_cut, *(a for a in waits if waits[a] <= most)})
            for most in sorted(waits.values())
        )
        yield from dict.fromkeys(map(tuple, choices))

    def _work_along(self, axis: TiledAxis) -> float:
        nodes = (node for node in primal_leaves(self.graph.nodes) if node not in axis.obstacles)
        placed = (node for node in nodes if any(map(axis.placement_of, node.outputs)))
        return sum(map(work_of, placed))

    def solved(self, memory: int | None = None, quickly: bool = False) -> Decisions | None:
        """The best plan within the limits, or another `memory`. If `quickly`, any plan will do."""
        memory = memory or self.limits.memory
        must_tile = self._must_cut or self.limits.from_stores
        if not must_tile and self.untiled_memory <= (memory or math.inf):
            return Decisions((), None)
        best = self._best(memory, quickly, any_disk=False)
        is_dear = best is None or (not quickly and self.overhead(best) > _WORTH_A_DISK)
        if self.limits.streamed and memory and is_dear:
            return self._best(memory, quickly, any_disk=True) or best
        return best

    def _best(self, memory: int | None, quickly: bool, any_disk: bool) -> Decisions | None:
        best, least = None, math.inf
        for cut in self.choices_of_axes():
            planner = self.planner(cut)
            budget = planner.budget(memory)
            budget = budget._replace(stored=math.inf) if any_disk else budget
            way = planner.cheapest(budget, quickly)
            if way and way.cost < least and (stages := _settled(planner, way, budget)) is not None:
                best, least = Decisions(cut, stages), way.cost
                if quickly or self.overhead(best) <= _GOOD_ENOUGH:
                    break
        return best

    def overhead(self, decisions: Decisions) -> float:
        if decisions.stages is None:
            return 1.0
        planner = self.planner(decisions.cut)
        work = planner.shared_work + sum(stage.work for stage in decisions.stages)
        return work / planner.untiled_work if work else 1.0

    def plan(self, decisions: Decisions) -> Plan:
        if decisions.stages is None:
            return Plan(self.graph, self.limits, (), None, [], 1, 1.0)
        planner, stages = self.planner(decisions.cut), []
        start, before = 0, frozenset[Value]()
        for end, numbers, divisions, direct, work, memory in decisions.stages:
            stored = frozenset(planner.outline.order[node].outputs[i] for node, i in numbers)
            stage = planner.stage(start, end, before, stored)
            assert stage is not None
            if stage.nodes:
                stages.append(PlannedStage(stage, divisions, stored, direct, work, memory))
            start, before = end, stored
        overhead = self.overhead(decisions)
        limits, outline, work = planner.limits, planner.outline, planner.untiled_work
        return Plan(self.graph, limits, decisions.cut, outline, stages, work, overhead)


def _settled(planner: Planner, way: Way, budget: Budget) -> tuple[Decision, ...] | None:
    """The stages with grids that fit when every tile is looked at."""
    decisions = []
    for step in way.steps:
        for estimate in _from_the_chosen_grid(step):
            divisions = _divisions(step, estimate)
            exact = divisions and step.grids.exactly(divisions)
            if divisions and exact and planner.fits(step.grids, exact, step.held, budget):
                break
        else:
            return None
        places = (
            (planner.outline.position[v.producer], v.producer.outputs.index(v))
            for v in step.stored
            if v.producer
        )
        direct = step.direct and math.prod(exact.counts) == 1
        memory = planner.memory(exact, step.held)
        decisions.append(Decision(step.end, tuple(places), divisions, direct, exact.work, memory))
    return tuple(decisions)


def _from_the_chosen_grid(step: Step) -> Iterator[Estimate]:
    return itertools.dropwhile(lambda estimate: estimate is not step.estimate, step.grids)


def _divisions(step: Step, estimate: Estimate) -> tuple[Division, ...] | None:
    """With `tile_shape`, an axis that it alone decides gets the fewest and shortest tiles."""
    divisions = []
    for a, count in enumerate(estimate.counts):
        division: Division | None = Division(count)
        if step.grids.limits.tile_shape and count > 1:
            division = _within_the_tile_shape(step.grids, a, count)
        if division is None:
            return None
        divisions.append(division)
    return tuple(divisions)


def _within_the_tile_shape(grids: Grids, a: int, count: int) -> Division | None:
    assert grids.limits.tile_shape is not None
    stage, most = grids.stage, grids.limits.tile_shape[a]
    devices = grids.limits.devices if a == 0 else 1
    margins = _margins(grids, a, count) if devices == 1 else (0, 0)

    def longest_read(division: Division) -> float:
        layout = stage.lay_all(a, division)
        assert layout is not None
        return float(np.max(grids.longest_read(a, layout.needs)))

    @functools.cache
    def best_with(count: int) -> Division | None:
        has_room = sum(margins) + count <= stage.extent(a)
        options = {Division(count), Division(count, margins if has_room else (0, 0))}
        lengths = {division: longest_read(division) for division in sorted(options)}
        shortest = min(lengths, key=lengths.__getitem__)
        return shortest if lengths[shortest] <= most else None

    if count != grids.fewest(a):
        return best_with(count)
    counts = range(max(devices, 2), count + 1, devices)
    first = bisect.bisect_left(counts, True, hi=len(counts) - 1, key=lambda n: bool(best_with(n)))
    return best_with(counts[first])


def _margins(grids: Grids, a: int, count: int) -> tuple[int, int]:
    """How much less halo the first and the last tile read than one in the middle."""
    stage = grids.stage
    layout = stage.lay(a, np.array([count]), np.array([[0, count // 2, count - 1]]))
    reads = stage.windows_read(a, layout.needs, grids.images)
    target, placement = next(iter(stage.placements[a].items()))
    owned = layout.owned[target]
    if not reads or not owned or count < 3:
        return 0, 0
    need, step = max(reads, key=lambda read: read[0].sizes[0] * read[1])
    pixels_read = (need.stop - need.first)[0] * float(step)
    pixels_owned = (owned.stop - owned.first)[0] * float(placement.step)
    halos = pixels_read - pixels_owned
    low, high = (int(np.clip(halos[1] - halos[end], 0, max(0, halos[1]))) for end in (0, 2))
    return low, high
