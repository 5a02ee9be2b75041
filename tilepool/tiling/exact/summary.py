"""A plan in the user's terms."""

import math
from collections.abc import Sequence

import jax

from tilepool.execute.job import Result, StagePlan
from tilepool.graph.nodes import Value, leaves
from tilepool.tiling.exact.plans import Plan, PlannedStage, Problem
from tilepool.tiling.exact.reach import Measure, halo
from tilepool.tiling.exact.stage import Layout


def results_of(problem: Problem, plan: Plan) -> list[Result]:
    results = []
    for value in plan.graph.outputs:
        dims: list[int | None] = [None] * len(problem.axes)
        for planned in plan.stages:
            axes = zip(plan.cut, planned.stage.placements, planned.counts, strict=True)
            for a, placements, count in axes:
                if value in placements and count > 1:
                    dims[a] = placements[value].track.dim
        is_placed = any(value in axis.placements for axis in problem.axes)
        results.append(Result(value.aval, tuple(dims), is_placed))
    return results


def stage_plans(problem: Problem, plan: Plan) -> list[StagePlan]:
    lengths = tuple(axis.length for axis in problem.axes)
    if not plan.stages:
        count = len(lengths)
        memory = math.ceil(problem.untiled_memory)
        return [StagePlan(lengths, (1,) * count, ((0,),) * count, ((0, 0),) * count, 1.0, memory)]
    # What runs outside the stages, such as a cast of the weights, counts for all of them alike.
    scale = plan.overhead / max(sum(planned.work for planned in plan.stages), 1)
    return [_stage_plan(problem, plan, planned, scale) for planned in plan.stages]


def _stage_plan(problem: Problem, plan: Plan, planned: PlannedStage, scale: float) -> StagePlan:
    stage = planned.stage
    tile_shape = [axis.length for axis in problem.axes]
    starts: list[tuple[int, ...]] = [(0,)] * len(tile_shape)
    halos = [(0, 0)] * len(tile_shape)
    for own, (a, division) in enumerate(zip(plan.cut, planned.divisions, strict=True)):
        if layout := stage.lay_all(own, division):
            tile_shape[a], starts[a] = _main_windows(planned, own, layout)
            nodes = list(leaves(stage.nodes))
            halos[a] = halo(problem.axes[a], nodes, stage.targets, Measure.POSITION)
    return StagePlan(
        tile_shape=tuple(tile_shape),
        grid_shape=tuple(map(len, starts)),
        starts=tuple(starts),
        halo=tuple(halos),
        work=planned.work * scale,
        memory=math.ceil(planned.memory),
        reads_image=any(value.from_image and not value.producer for value in stage.reads),
        stores=_types([value for value in stage.targets if value not in plan.graph.outputs]),
    )


def _main_windows(planned: PlannedStage, a: int, layout: Layout) -> tuple[int, tuple[int, ...]]:
    """The longest windows that tiles read along an axis, of the image if they read that."""
    stage = planned.stage
    images = [value for value in stage.reads if value.from_image and not value.producer]
    of_images = stage.windows_read(a, layout.needs, images)
    windows = of_images or stage.windows_read(a, layout.needs, stage.reads)
    placed = stage.placements[a].items()
    owned = [(own, placement.step) for value, placement in placed if (own := layout.owned[value])]
    need, step = max(windows or owned, key=lambda pair: pair[0].window.size * pair[1])
    length = min(math.ceil(need.window.size * step), stage.outline.axes[a].length)
    return length, tuple(int(start * step) for start in need.window.starts.tolist())


def _types(values: Sequence[Value]) -> tuple[jax.ShapeDtypeStruct, ...]:
    arrays = (value for value in values if hasattr(value.aval, "dtype"))
    return tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in arrays)
