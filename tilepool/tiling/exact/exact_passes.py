"""The passes of exact tiling: one for each level of whole-image statistics, and the outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tilepool.execute.job import Execute
from tilepool.locality.graph import Node, Value, enclosing, evaluate
from tilepool.locality.refusal import WAYS_OUT, NotLocalError
from tilepool.locality.tracks import Track
from tilepool.locality.twin import Twin
from tilepool.loop import frames
from tilepool.loop.passes import Canvas, Part, Pass
from tilepool.tiling.exact.guards import halo_guards
from tilepool.tiling.exact.ownership import Row, owned_write
from tilepool.tiling.exact.statistics import Statistic
from tilepool.tiling.subnet import Subnet


class ExactPasses:
    """`lay(tracks)` gives the rows of tiles that cover those tracks, listed by grid axis."""

    def __init__(
        self,
        subnet: Subnet,
        twin: Twin,
        lay: Callable[[Sequence[Mapping[int, Track]]], list[Row]],
    ) -> None:
        self.subnet, self.twin, self.analysis = subnet, twin, twin.analysis
        analysis, outputs = self.analysis, self.analysis.graph.outputs
        self.images = [value for value in outputs if value in analysis.from_image]
        by_level: dict[int, list[Node]] = {}
        for node in analysis.statistics:
            by_level.setdefault(analysis.levels[node.outputs[0]] - 1, []).append(node)
        # Outputs wait for the last of their statistics, so that one pass writes them all.
        last = max((analysis.levels.get(value, 0) for value in self.images), default=None)
        self.passes = []
        for level in sorted({*by_level, *([] if last is None else [last])}):
            nodes, images = by_level.get(level, []), self.images if level == last else []
            operands = [analysis.tracks(node.inputs[0]) for node in nodes]
            rows = lay(operands + [analysis.placed[value] for value in images])
            self.passes.append(
                (level, rows, [Statistic(node, twin, rows) for node in nodes], images)
            )

    def run(self, execute: Execute) -> list[Any]:
        known: dict[Value, Any] = {}
        finished: dict[Value, Any] = {}
        for level, rows, statistics, images in self.passes:
            canvases = [canvas for statistic in statistics for canvas in statistic.canvases]
            canvases += [Canvas(value.shape, value.aval.dtype, True) for value in images]
            results = execute(Pass([self._part(level, rows, statistics, images, known)], canvases))
            for statistic in statistics:
                known[statistic.result] = statistic.combined(results[: len(statistic.canvases)])
                results = results[len(statistic.canvases) :]
            finished.update(zip(images, results, strict=True))
        outputs = self.analysis.graph.outputs
        others = [value for value in outputs if value not in finished]
        finished.update(zip(others, map(jnp.asarray, self._untiled(others, known)), strict=True))
        return [finished[value] for value in outputs]

    def _untiled(self, wanted: Sequence[Value], known: Mapping[Value, Any]) -> list[Any]:
        """Compute values without tiled axes as the untiled network does, divisors and all."""
        analysis = self.analysis
        mixed = {
            scope
            for node in analysis.order
            if any(map(analysis.tracks, node.inputs))
            for scope in enclosing(node)
        }
        order = analysis.graph.schedule(wanted, known, [node for node in mixed if not node.sealed])
        if any(value in analysis.graph.inputs for node in order for value in node.inputs):
            raise NotLocalError(
                "A cond, or a function with a custom derivative, returns both tiled values and "
                f"others.\nCompute them apart. {WAYS_OUT}"
            )
        return evaluate(order, wanted, known)

    def _part(
        self,
        level: int,
        rows: Sequence[Row],
        statistics: Sequence[Statistic],
        images: Sequence[Value],
        known: Mapping[Value, Any],
    ) -> Part:
        analysis, twin = self.analysis, self.twin
        borrowed = [value for value in twin.borrowed if analysis.levels.get(value, 0) <= level]
        borrowed += twin.picks
        values = {**known, **dict(zip(borrowed, self._untiled(borrowed, known), strict=True))}
        wanted = [twin.of[v] for v in (*(statistic.operand for statistic in statistics), *images)]

        def on_tile(index: Array, *tiles: Array) -> list[Array]:
            given = dict(zip(twin.graph.inputs, tiles, strict=True))
            for value, array in values.items():
                given[twin.of[value]] = self._seen_from(index, rows, value, array)
            guards = halo_guards(twin, rows, index)
            opening = [scope for node in guards for scope in enclosing(node)]
            order = twin.graph.schedule(wanted, given, opening, effects=len(self.passes) == 1)
            found = evaluate(order, wanted, given, guards)
            pairs = zip(statistics, found, strict=False)
            parts = [part for statistic, x in pairs for part in statistic.partial(index, x)]
            return parts + found[len(statistics) :]

        writes = [write for statistic in statistics for write in statistic.writes]
        writes += [owned_write(rows, analysis.placed[value], len(value.shape)) for value in images]
        reads = self.subnet.reads([row.size for row in rows], [row.starts for row in rows])
        return Part(tuple(len(row.starts) for row in rows), reads, writes, on_tile)

    def _seen_from(self, index: Array, rows: Sequence[Row], value: Value, array: Any) -> Any:
        """The part of a whole-image value that belongs to the tile at `index`."""
        if value in self.twin.picks:
            a, *tracks = self.twin.picks[value]
            old, new = map(rows[a].span, tracks)
            picks = lax.dynamic_slice_in_dim(array, frames.look_up(new.starts, index[a]), new.size)
            return picks - frames.look_up(old.starts, index[a])
        if placed := self.analysis.placed.get(value):
            return frames.cut_tile(array, owned_write(rows, placed, array.ndim).frame, index)
        return array
