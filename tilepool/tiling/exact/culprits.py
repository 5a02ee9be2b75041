"""Finds the operation that is to blame for the least memory that a network can be tiled in."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tilepool.geometry.sizes import spell_bytes
from tilepool.graph.blame import blame, is_tilepools_function
from tilepool.graph.nodes import Node, Value, leaves
from tilepool.locality.rules import RULES
from tilepool.locality.windows import Need
from tilepool.tiling.exact.plans import Decisions, Plan, Problem
from tilepool.tiling.footprint import FUSED, Footprint, primal_leaves
from tilepool.xla.equations import Kind, kind_of

_LEAST_SHARE = 1 / 16  # Of the memory, for an operation to be blamed.


class Culprit(NamedTuple):
    node: Node
    need: str  # What it needs, to follow its name in a sentence.
    nbytes: float = 0

    def __str__(self) -> str:
        return f"{blame(self.node)} {self.need}"

    @property
    def may_be_local(self) -> bool:
        """Whether it is only unknown, so that it could give the untiled result on tiles."""
        node = self.node
        keys = (v for v in node.inputs if jax.dtypes.issubdtype(v.dtype, jax.dtypes.prng_key))
        is_known = node.name in RULES or node.effectful or any(keys)
        is_known |= any(map(is_tilepools_function, node.origin.eqns))
        return not is_known and any(value.from_image for value in node.inputs)


def obstruction(node: Node, axis: int) -> Culprit:
    """A node that needs whole values along an axis, which is numbered as the user knows it."""
    if node.effectful:
        why = "has effects, so it must run once, on"
    elif node.inner is not None or kind_of(node.origin.eqns[-1]) is not Kind.PLAIN:
        why = "is not both linear and local, so it must see"
    elif node.name in RULES:
        why = "needs"
    else:
        why = "is not known to be local, so it gets"
    return Culprit(node, f"{why} all of axis {axis} at once")


def not_local(
    problem: Problem, numbers: Sequence[int], decisions: Decisions, memory: int
) -> Culprit | None:
    """What takes most of the `memory` in which `decisions` were made, unless tiles do."""
    *_, widest = problem.choices_of_axes()
    cut, stages = decisions.cut or widest, problem.plan(decisions).stages
    stored = max((_bytes(stage.stored) for stage in stages), default=memory)
    found = [*_obstructions(problem, numbers, cut, stored), *_shared(problem, cut, memory)]
    worst = max(found, key=lambda culprit: culprit.nbytes, default=None)
    if worst is None or worst.nbytes < _LEAST_SHARE * memory:
        return None
    return worst._replace(nbytes=min(worst.nbytes, memory))


def _obstructions(
    problem: Problem, numbers: Sequence[int], cut: Sequence[int], stored: float
) -> Iterator[Culprit]:
    axes = [problem.axes[a] for a in cut]
    for a, axis in zip(cut, axes, strict=True):
        # Along a short axis, such as the channels, nothing has to be stored for a node's sake.
        is_long = axis.length >= _LEAST_SHARE * max(other.length for other in axes)
        for node in (node for node in problem.graph.nodes if node in axis.mixed):
            whole = _run_whole(node) if node in axis.obstacles else _bytes(axis.mixed[node])
            free = (other for other in axes if node not in other.mixed)
            tiled = (o for o in free if any(value in o.placements for value in axis.mixed[node]))
            in_a_tile = whole / math.prod(other.length for other in tiled)
            nbytes = max(in_a_tile, min(whole, stored) * is_long)
            yield obstruction(node, numbers[a])._replace(nbytes=nbytes)


def _shared(problem: Problem, cut: tuple[int, ...], memory: int) -> Iterator[Culprit]:
    planner = problem.planner(cut)
    sizes = {node: _run_whole(node) for node in planner.outline.shared()}
    if sizes and planner.always_held >= memory / 2:
        large = [node for node, size in sizes.items() if size >= max(sizes.values()) / 4]
        node = next((node for node in large if node.name not in FUSED), large[0])
        yield Culprit(node, "cannot be made tile by tile, so it runs whole", planner.always_held)


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in set(values))


def _run_whole(node: Node) -> float:
    footprint = Footprint(list(primal_leaves([node])), node.outputs, gradient=False)
    everything = np.ones(len(footprint.sources))
    return footprint.peak(everything, 0 * everything)


def widest_read(plan: Plan) -> Culprit | None:
    """The node that has the largest operand in a tile of the largest stage."""
    nodes, demands = list(leaves(plan.graph.nodes)), []
    if largest := max(plan.stages, key=lambda planned: planned.memory, default=None):
        layouts = (largest.stage.lay_all(*pair) for pair in enumerate(largest.divisions))
        nodes, demands = largest.stage.leaves, [own.needs.demands for own in layouts if own]
    found = []
    for node in (node for node in reversed(nodes) if node.name not in FUSED):
        for i, value in enumerate(node.inputs):
            asked = (
                [d.asked[i] for d in own.get(node, {}).values() if i in d.asked] for own in demands
            )
            nbytes = value.nbytes * math.prod(max(map(_share, needs), default=0) for needs in asked)
            found.append(Culprit(node, f"reads {spell_bytes(nbytes)} at once", nbytes))
    return max(found, key=lambda culprit: culprit.nbytes, default=None)


def _share(need: Need | None) -> float:
    return float(need.shares[0]) if need else 1
