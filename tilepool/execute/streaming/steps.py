"""The steps of a pass as compiled functions of NumPy arrays, on any local device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.execute.streaming.blocks import Row, grid_of, rows_of
from tilepool.loop.frames import is_shared, tile_shape
from tilepool.loop.passes import Part, Pass, Role
from tilepool.xla.convolutions import with_channels_last
from tilepool.xla.internals import ClosedJaxpr, ShapedArray, eval_jaxpr


def _with_weights(one: Pass) -> Pass:
    """The pass, with a further canvas per image for the weights of the tiles that did run."""
    images = [i for i, canvas in enumerate(one.canvases) if canvas.role is Role.OUTPUT]

    def extended(part: Part) -> Part:
        def fn(index: Array, *tiles: Array) -> list[Array]:
            results = list(part.fn(index, *tiles))
            for i in images:
                dims = {span.axis for span in part.writes[i].frame if span}
                shape = [n if dim in dims else 1 for dim, n in enumerate(results[i].shape)]
                results.append(jnp.ones(shape, bool))
            return results

        return dataclasses.replace(
            part, fn=fn, writes=[*part.writes, *(part.writes[i] for i in images)]
        )

    canvases = [*one.canvases, *(one.canvases[i] for i in images)]
    return one._replace(parts=[extended(part) for part in one.parts], canvases=canvases)


def _longest_run(part: Part, grid: Sequence[int]) -> int:
    """How many of its tiles follow each other, when those of all parts run in row-major order."""
    partial = [a for a, count in enumerate(grid) if part.grid[a] < count]
    return math.prod(part.grid[max(partial, default=0) :])


class Steps:
    """For each part of a pass over inputs of `types`. If it `has_gaps`, they give weights too."""

    def __init__(
        self, one: Pass, types: Sequence[jax.ShapeDtypeStruct], has_gaps: bool, on_cpu: bool
    ) -> None:
        one = _with_weights(one) if has_gaps else one
        self._parts, self._types = one.parts, types
        self.routes, self._bodies = [], []
        for part in one.parts:
            step = min(one.step_sizes.on(on_cpu), _longest_run(part, grid_of(one.parts)))
            avals = [ShapedArray(t.shape, t.dtype) for t in types]
            (route,), (body,) = one._replace(parts=[part]).steps(avals, step)
            self.routes.append(route)
            self._bodies.append(body)
        self._traces: dict[int, ClosedJaxpr] = {}
        self._weights: dict[tuple[int, jax.Device], list[Array]] = {}
        self._executables: dict[tuple[int, jax.Device], jax.stages.Compiled] = {}

    def read_rows(self, i: int) -> list[Row]:
        return rows_of(self._types[i].shape, self._parts, [route.reads[i] for route in self.routes])

    def _argument_types(self, part: int) -> list[jax.ShapeDtypeStruct]:
        route = self.routes[part]
        stacks = [
            jax.ShapeDtypeStruct((route.step, *tile_shape(t.shape, frame)), t.dtype)
            for t, frame in zip(self._types, route.reads, strict=True)
        ]
        indices = jax.ShapeDtypeStruct((route.step, len(route.grid)), np.int32)
        return [indices, jax.ShapeDtypeStruct((), np.int32), *stacks]

    def results_for_zeros(self) -> Sequence[Array]:
        """Those of the last part. It calls all, so that a surrounding trace gets them."""
        for part, body in enumerate(self._bodies):
            results = body(*(jnp.zeros(t.shape, t.dtype) for t in self._argument_types(part)))
        return results

    def prepared(
        self, part: int, device: jax.Device, indices: np.ndarray, stacks: Sequence[np.ndarray]
    ) -> Callable[[], list[np.ndarray]]:
        """A step that any thread can run, although JAX's settings are this one's."""
        arguments = jax.device_put([indices, np.int32(len(indices)), *stacks], device)
        if (part, device) not in self._executables:
            self._compile(part, device, arguments)
        executable, weights = self._executables[part, device], self._weights[part, device]

        def run() -> list[np.ndarray]:
            results = jax.device_get(executable(weights, *arguments))
            arguments.clear()
            pairs = zip(results, self.routes[part].writes, strict=True)
            return [result[None] if is_shared(frame) else result for result, frame in pairs]

        return run

    def _compile(self, part: int, device: jax.Device, arguments: Sequence[Array]) -> None:
        """The weights that the body closes over are arguments, and not constants."""
        if part not in self._traces:
            self._traces[part] = jax.make_jaxpr(self._bodies[part])(*self._argument_types(part))
        closed = self._traces[part]
        closed = with_channels_last(closed) if device.platform == "cpu" else closed
        weights = self._weights[part, device] = jax.device_put(closed.consts, device)
        step = jax.jit(functools.partial(eval_jaxpr, closed.jaxpr))
        self._executables[part, device] = step.lower(weights, *arguments).compile()
