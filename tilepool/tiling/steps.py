"""How many independent tiles run at once within a budget."""

import functools
import math
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tilepool.execute.job import Buffer
from tilepool.geometry.shapes import static_size
from tilepool.geometry.sizes import spell_bytes
from tilepool.graph.building import build_graph
from tilepool.loop.passes import Canvas, Part, Role, StepSizes, default_steps
from tilepool.tiling.footprint import untiled_memory
from tilepool.tiling.limits import Limits
from tilepool.tiling.subnet import Trace
from tilepool.xla.equations import has_effects

# Of a tile and of its results: cut out, padded, weighted and added in.
_COPIES = 4


class StepBudget:
    """The step allows for a gradient, as it is chosen before anyone knows if there is one."""

    def __init__(
        self, trace: Trace, parts: Sequence[Part], canvases: Sequence[Canvas], limits: Limits
    ) -> None:
        self._trace, self._parts, self._limits = trace, parts, limits
        # Outputs of fewer than 32 bits, and integers, are summed in something wider.
        wide = (
            c
            for c in canvases
            if c.role is Role.OUTPUT and (c.decode or np.dtype(c.dtype).itemsize < 4)
        )
        sizes = (static_size(c.shape) * max(4, np.dtype(c.dtype).itemsize) for c in wide)
        self._sums = 0 if limits.streamed else sum(sizes) / limits.devices

    @functools.cached_property
    def _tile(self) -> dict[bool, float]:
        """The bytes of one tile, without a gradient and with one."""
        graph = build_graph(
            self._trace.jaxpr, len(self._trace.jaxpr.in_avals), differentiable=False
        )
        ends, limits = (
            sum(4 * value.size for value in (*graph.inputs, *graph.outputs)),
            self._limits,
        )
        assembled = sum(4 * value.size for value in graph.inputs) * self._parts[0].assembly
        copies = _COPIES * ends + assembled
        running = {g: untiled_memory(graph, g) + (1 + g) * copies for g in (False, True)}
        return {
            g: limits.steps_at_once * n + limits.steps_waiting * ends for g, n in running.items()
        }

    def _memory(self, tiles: int, gradient: bool) -> int:
        return math.ceil(self._sums + tiles * self._tile[gradient])

    @functools.cached_property
    def step_sizes(self) -> StepSizes:
        limits, given = self._limits, self._limits.tiles_per_step
        sizes = StepSizes.always(given) if given else default_steps(self._parts)
        sizes = sizes.at_most(max(math.prod(part.grid) for part in self._parts))
        if any(map(has_effects, self._trace.jaxpr.eqns)):  # vmap refuses them inside a choice.
            sizes = StepSizes.always(min(sizes))
        if limits.memory is not None and not given:
            room = limits.memory * limits.share_for_steps - self._sums
            sizes = sizes.at_most(max(1, int(room // self._tile[not limits.streamed])))
        if limits.memory is not None:
            self._require_room(max(sizes), limits.gradient)
        return sizes

    def memory(self) -> int:
        """On the devices of a stream, or else on the default ones."""
        streaming = self._limits.streaming
        on_cpu = streaming.on_the_host if streaming else jax.default_backend() == "cpu"
        return self._memory(self.step_sizes.on(on_cpu), self._limits.gradient)

    def _require_room(self, tiles: int, gradient: bool) -> None:
        needed = self._memory(tiles, gradient) / self._limits.share_for_steps
        given = self._limits.memory
        if given is not None and needed > given:
            raise ValueError(
                f'{"For the gradient, " * gradient}memory="{spell_bytes(given)}" is too little for '
                f"{tiles} tile{'s' * (tiles > 1)} of this shape.\nThe least that works is "
                f'memory="{spell_bytes(needed)}"; a smaller tile_shape needs less.'
            )

    def guarded(self, results: list[Buffer]) -> list[Buffer]:
        """The results, which refuse to be differentiated if that would not fit."""
        limits = self._limits
        if limits.memory is None or limits.streamed:
            return results
        tiles = max(self.step_sizes)
        if self._memory(tiles, gradient=True) <= limits.memory:
            return results

        def refuse(*_: object) -> NoReturn:
            self._require_room(tiles, gradient=True)
            raise AssertionError

        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(refuse)
        return [identity(y) if jnp.issubdtype(y.dtype, jnp.inexact) else y for y in results]
