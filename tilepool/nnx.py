"""Flax NNX modules. They add state handling to tilepool's functions, and nothing else."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from tilepool.layers import settings, stateful

__all__ = ["AvgPool", "MaxPool", "TileSubnet"]


class _Layer(nnx.Module):
    def __post_init__(self) -> None:
        self.freeze_settings()  # type: ignore[attr-defined]


@dataclasses.dataclass(eq=False, repr=False)
class MaxPool(settings.MaxPoolSettings, _Layer):
    """`tilepool.max_pool` as a layer, with the same arguments. `where=` goes to the call."""


@dataclasses.dataclass(eq=False, repr=False)
class AvgPool(settings.AvgPoolSettings, _Layer):
    """`tilepool.avg_pool` as a layer, with the same arguments. `where=` goes to the call."""


@dataclasses.dataclass(eq=False, repr=False)
class TileSubnet(settings.TileSettings, _Layer):
    """`tilepool.tile_subnet` for a module: `TileSubnet(subnet, tile_shape, stitch, frozen, ...)`.

    The weights stay in `self.subnet`. Under `Blend` and `Concat` each tile draws its own random
    numbers and has its own batch statistics; running statistics move once per call, by the mean
    over tiles. `frozen` stops gradients to the subnet's variables, but not to its input.

    Examples:
        >>> from flax import nnx
        >>> from tilepool.nnx import TileSubnet
        >>> tiled = TileSubnet(nnx.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0)), (32, 32))
        >>> tiled(jnp.ones((1, 100, 100, 3))).shape
        (1, 100, 100, 8)
    """

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An `nnx.Rngs` among the arguments has counters to advance, like the subnet's own.
        streams = {
            name: kwargs.pop(name) for name in list(kwargs) if isinstance(kwargs[name], nnx.Rngs)
        }
        nodes = {"subnet": self.subnet, "streams": streams}
        graph, state = nnx.split(nodes)

        def pure(tile: Any, state: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            own = nnx.merge(graph, state, copy=True)
            result = own["subnet"](tile, *args, **own["streams"], **kwargs)
            return result, nnx.state(own, nnx.Not(nnx.Any(nnx.Param, nnx.RngKey)))

        state = jax.lax.stop_gradient(state) if self.frozen else state
        y, new_state = stateful.call_with_state(self._tiler(pure), x, state, args, kwargs)
        nnx.update(nodes, new_state)
        return y
