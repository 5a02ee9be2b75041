"""Runs a plan: each stage becomes a pass, and the values between them buffers."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.execute.job import Buffer, Executor, Read
from tilepool.geometry.link import Interval
from tilepool.geometry.shapes import Shape
from tilepool.graph import running
from tilepool.graph.nodes import Node, Value, ancestors
from tilepool.locality.families.reductions import REDUCERS
from tilepool.locality.patches import Place
from tilepool.locality.tiles import INDEX, Partial, Patch, TileProgram
from tilepool.locality.windows import (
    Need,
    Needs,
    Window,
    view_of,
    whole_window,
    window_shape,
    windows_of,
)
from tilepool.loop.frames import Frame, Span, is_shared, tile_shape
from tilepool.loop.passes import Canvas, Part, Pass, Role, StepSizes, Write
from tilepool.tiling.exact.grids import slots
from tilepool.tiling.exact.plans import Plan, PlannedStage


def run_plan(plan: Plan, executor: Executor, inputs: Sequence[Buffer]) -> list[Buffer]:
    values = _Values(executor, dict(zip(plan.graph.inputs, inputs, strict=True)))
    before: frozenset[Value] = frozenset()
    latest: Sequence[Value] = ()
    for number, planned in enumerate(plan.stages):
        # XLA would start a stage that needs nothing of the last one as early as it can.
        earlier = None if {*latest} & {*planned.stage.reads} else values.any_array(latest)
        if planned.direct:
            values.run_whole(planned.stage.nodes, planned.stage.targets, earlier)
        else:
            later_stages = plan.stages[number + 1 :]
            read_later = {value for later in later_stages for value in later.stage.reads}
            handed_on = read_later if plan.limits.gradient else set()
            _TiledStage(plan, planned).run(values, handed_on, earlier)
        values.free(before - planned.stored)
        before, latest = planned.stored, planned.stage.targets
    return [values.output(value) for value in plan.graph.outputs]


class _Values:
    """All that exists whole: as the executor's buffers, and as arrays once those are needed."""

    def __init__(self, executor: Executor, inputs: dict[Value, Buffer]) -> None:
        self.executor = executor
        self.buffers = {value: buffer for value, buffer in inputs.items() if value.from_image}
        self._arrays = {value: array for value, array in inputs.items() if not value.from_image}

    def arrays(self, values: Sequence[Value]) -> list[Array]:
        """Shared values are computed when they are first asked for."""
        nodes = ancestors(values, self.buffers.keys() | self._arrays.keys())
        made = [value for node in nodes for value in node.outputs]
        self._evaluate(nodes, made)
        return [self._array(value) for value in values]

    def any_array(self, values: Sequence[Value]) -> Array | None:
        """One of these that is in a device's memory."""
        held = (self.buffers.get(value, self._arrays.get(value)) for value in values)
        return next((array for array in held if isinstance(array, Array)), None)

    def run_whole(
        self, nodes: Sequence[Node], targets: Sequence[Value], earlier: Array | None
    ) -> None:
        made = {value for node in nodes for value in node.outputs}
        self.arrays([value for node in nodes for value in node.reads if value not in made])
        self._evaluate(nodes, targets, earlier)

    def _evaluate(
        self, nodes: Sequence[Node], kept: Sequence[Value], earlier: Array | None = None
    ) -> None:
        made = {value for node in nodes for value in node.outputs}
        reads = (value for node in nodes for value in node.reads if value not in made)
        given: dict[Hashable, Array] = {value: self._array(value) for value in reads}
        results = running.run([running.whole(node) for node in nodes], given, kept, earlier)
        self._arrays.update(zip(kept, results, strict=True))

    def _array(self, value: Value) -> Array:
        if value in self.buffers:
            return self.executor.whole(self.buffers[value], value.shape)
        return running.look_up(self._arrays, value)  # type: ignore[return-value]

    def buffer(self, value: Value) -> Buffer:
        if value in self.buffers:
            return self.buffers[value]
        (array,) = self.arrays([value])
        return jnp.asarray(array)

    def keep(self, value: Value, array: Array) -> None:
        self._arrays[value] = array

    def free(self, values: Iterable[Value]) -> None:
        for value in values:
            self.buffers.pop(value, None)
            self._arrays.pop(value, None)

    def output(self, value: Value) -> Buffer:
        return self.executor.output(self.buffer(value), value.shape)


class _Framed(NamedTuple):
    """Where tiles lie in a value, seen in a `shape` that has a dim for each of their windows."""

    shape: Shape
    frame: Frame


def _framed(shape: Shape, needs: Needs) -> _Framed:
    windows = [_monotone(need) if need and need.track.dim >= 0 else None for need in needs]
    for a, window in enumerate(windows):
        below = (w for w in windows if w and window and w.track.dim == window.track.dim)
        if window and min(w.track.inner for w in below) == window.track.inner:
            windows[a] = window.refined(1)
    view = view_of(shape, [w and whole_window(w.track, 1) for w in windows])
    return _Framed(view.shape, tuple(map(_span, windows, view.dims)))


def _span(window: Window | None, dim: int | None) -> Span | None:
    if window is None:
        return None
    assert dim is not None
    return Span(dim, window.size, tuple(window.starts.tolist()))


def _monotone(need: Need) -> Window:
    """An idle tile lies where the last busy one does, so that it adds no block and no traffic."""
    busy = np.flatnonzero(~need.idle[0])
    nearest = busy[(np.searchsorted(busy, np.arange(need.idle.size), "right") - 1).clip(0)]
    return need.window._replace(starts=need.window.starts[nearest])


def _in_frame(shape: Shape, frame: Frame, patch: Patch) -> Needs:
    return tuple(
        need.regrouped_as(span.axis, shape[span.axis]) if need and span else None
        for need, span in zip(patch.needs, frame, strict=True)
    )


def _positions_in(patch: Patch) -> int:
    return math.prod(need.window.size for need in patch.needs if need)


class _Writing(NamedTuple):
    """One result of a tile, on its way into a canvas."""

    item: Patch | Partial
    canvas: Canvas
    write: Write


class _TiledStage:
    def __init__(self, plan: Plan, planned: PlannedStage) -> None:
        self._plan, self._stage, self._counts = plan, planned.stage, planned.counts
        layouts = [planned.stage.lay_all(*pair) for pair in enumerate(planned.divisions)]
        has_mask = plan.limits.streaming and plan.limits.streaming.mask
        divisions = enumerate(planned.divisions if has_mask else ())
        self._pixels = {plan.cut[a]: planned.stage.pixels_under(a, own) for a, own in divisions}
        self._owned = [
            Patch(value, tuple(layout and layout.owned[value] for layout in layouts))
            for value in planned.stage.targets
        ]
        axes = [layout and layout.needs for layout in layouts]
        self._program = TileProgram(planned.stage.nodes, planned.stage.makers, axes, self._owned)

    def run(self, values: _Values, read_later: set[Value], earlier: Array | None) -> None:
        windowed = [patch for patch in self._program.reads if any(patch.needs)]
        whole = [patch.value for patch in self._program.reads if not any(patch.needs)]
        shared = dict(zip(whole, values.arrays(whole), strict=True))
        patches = [*self._shown_to_skip(windowed), *windowed]
        framed = [_framed(patch.value.shape, patch.needs) for patch in patches]
        writings = list(self._writings())

        def on_tile(index: Array, *tiles: Array) -> list[Array]:
            given: dict[Hashable, Array] = {INDEX: index}
            given.update(shared.items())
            for patch, tile in zip(patches, tiles, strict=True):
                shape = window_shape(patch.value.shape, windows_of(patch.needs))
                given[patch.key] = tile.reshape(shape)
            results = self._program.run(given, [writing.item for writing in writings])
            pairs = zip(results, writings, strict=True)
            return [jnp.reshape(y, tile_shape(w.canvas.shape, w.write.frame)) for y, w in pairs]

        writes = [writing.write for writing in writings]
        frames = [*(own.frame for own in framed), *(write.frame for write in writes)]
        batchable = not any(map(is_shared, frames))
        part = Part(
            self._counts,
            (0,) * len(self._counts),
            [own.frame for own in framed],
            writes,
            on_tile,
            batchable,
            evenly_spread=True,
            pixels=self._pixels,
        )
        handed_on = {
            p.value: i
            for i, p in enumerate(patches)
            if p.value in read_later and p.value in values.buffers
        }
        canvases = [writing.canvas for writing in writings]
        passed, budgeted = tuple(handed_on.values()), self._plan.limits.memory is not None
        one = Pass([part], canvases, self._step_sizes(), passed, earlier, budgeted)
        buffers = [values.buffer(patch.value) for patch in patches]
        reads = [Read(buffer, own.shape) for buffer, own in zip(buffers, framed, strict=True)]
        results = values.executor.run(one, reads)
        values.buffers.update(zip(handed_on, results[len(writings) :], strict=True))
        self._collect(values, writings, results)

    def _step_sizes(self) -> StepSizes:
        limits = self._plan.limits
        if limits.tiles_per_step or limits.memory or not limits.tile_shape:
            return StepSizes.always(limits.tiles_per_step or 1)
        assert self._plan.outline is not None
        lengths = (axis.length for axis in self._plan.outline.axes)
        positions = math.prod(map(min, limits.tile_shape, lengths))
        return StepSizes.to_keep_busy(math.prod(self._counts), positions)

    def _shown_to_skip(self, windowed: Sequence[Patch]) -> list[Patch]:
        """A stream's `skip` is shown a tile of each image, as the first inputs of a pass."""
        gives_output = any(value in self._plan.graph.outputs for value in self._stage.targets)
        if not (self._plan.limits.skips and gives_output):
            return []
        shown = []
        for image in (value for value in self._plan.graph.inputs if value.from_image):
            if read := [patch for patch in windowed if patch.value is image]:
                shown.append(max(read, key=_positions_in))
            else:
                owned = (self._stage.own_part(a, n, image) for a, n in enumerate(self._counts))
                shown.append(Patch(image, tuple(owned)))
        return shown

    def _writings(self) -> Iterable[_Writing]:
        reduced: set[Node] = set()
        for patch in self._owned:
            value, node = patch.value, patch.value.producer
            assert node is not None
            shape, frame = _framed(value.shape, patch.needs)
            if not any(need and need.track.dim < 0 for need in patch.needs):
                mask = functools.partial(self._mask, shape, frame, patch, 0)
                yield _Writing(
                    patch,
                    self._canvas(value, shape),
                    Write(frame, mask, self._bounds(shape, frame, patch)),
                )
            elif node not in reduced:
                reduced.add(node)
                yield from self._parts_of(node, patch, _Framed(shape, frame))

    def _canvas(self, value: Value, shape: Shape) -> Canvas:
        outputs = self._plan.graph.outputs
        if value in outputs:
            return Canvas(shape, value.dtype, Role.OUTPUT, outputs.index(value))
        return Canvas(shape, value.dtype, Role.SCRATCH)

    def _parts_of(self, node: Node, patch: Patch, framed: _Framed) -> Iterable[_Writing]:
        """The parts of a statistic get a leading dim for each axis that it reduces."""
        kept_apart = slots(self._stage, node, self._counts)
        lead = len(kept_apart)
        frame = [span and Span(span.axis + lead, span.size, span.starts) for span in framed.frame]
        for dim, (a, count) in enumerate(kept_apart.items()):
            tiles = self._counts[a]
            frame[a] = Span(dim, 1, tuple(i * count // tiles for i in range(tiles)))
        canvas = Canvas((*kept_apart.values(), *framed.shape), None, Role.STATISTIC)
        write = Write(tuple(frame), functools.partial(self._mask, *framed, patch, lead))
        return (_Writing(Partial(node, i), canvas, write) for i in range(REDUCERS[node.name].parts))

    def _bounds(self, shape: Shape, frame: Frame, patch: Patch) -> list[Interval]:
        """What `_mask` lets through along each axis."""
        return [
            Interval(need.first[0], need.stop[0])
            if need
            else Interval(np.zeros(count, int), (np.arange(count) == 0).astype(int))
            for need, count in zip(_in_frame(shape, frame, patch), self._counts, strict=True)
        ]

    def _mask(self, shape: Shape, frame: Frame, patch: Patch, lead: int, index: Array) -> Array:
        """What a tile owns. Along an axis that the value lacks, the first tile owns all."""
        mask = Place(shape, _in_frame(shape, frame, patch), index).needed()
        mask = jnp.ones((1,) * len(shape), bool) if mask is None else mask
        for a, (need, count) in enumerate(zip(patch.needs, self._counts, strict=True)):
            if need is None and count > 1:
                mask &= index[a] == 0
        return jnp.expand_dims(mask, range(lead))

    def _collect(
        self, values: _Values, writings: Sequence[_Writing], results: Sequence[Buffer]
    ) -> None:
        parts: dict[Node, list[Array]] = {}
        for (item, _, _), buffer in zip(writings, results, strict=False):
            if isinstance(item, Patch):
                values.buffers[item.value] = buffer
                continue
            count = math.prod(slots(self._stage, item.node, self._counts).values())
            stack = values.executor.whole(buffer, (count, *item.node.outputs[0].shape))
            parts.setdefault(item.node, []).append(stack)
        for node, stacks in parts.items():
            combined = REDUCERS[node.name].combine(node, *stacks)
            for value, array in zip(node.outputs, combined, strict=True):
                values.keep(value, array)
