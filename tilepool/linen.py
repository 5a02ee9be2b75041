"""Flax Linen modules. They add state handling to tilepool's functions, and nothing else."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.core import lift
from flax.linen.transforms import lift_direct_transform

from tilepool.layers import settings, stateful

__all__ = ["AvgPool", "MaxPool", "TileSubnet"]


class _Layer(nn.Module):
    def __post_init__(self) -> None:
        self.freeze_settings()
        super().__post_init__()


class MaxPool(settings.MaxPoolSettings, _Layer):
    """`tilepool.max_pool` as a layer, with the same arguments. `where=` goes to the call."""


class AvgPool(settings.AvgPoolSettings, _Layer):
    """`tilepool.avg_pool` as a layer, with the same arguments. `where=` goes to the call."""


class TileSubnet(settings.TileSettings, _Layer):
    """`tilepool.tile_subnet` for a module: `TileSubnet(subnet, tile_shape, stitch, frozen, ...)`.

    Its variables are the subnet's, under the same names, so a checkpoint loads with or without
    tiling. Under `Blend` and `Concat` each tile draws its own random numbers and has its own batch
    statistics; running statistics move once per call, by the mean over tiles. `frozen` stops
    gradients to the subnet's variables, but not to its input.

    Examples:
        >>> import flax.linen as nn
        >>> from tilepool.linen import TileSubnet
        >>> net, x = nn.Conv(8, (3, 3)), jnp.ones((1, 100, 100, 3))
        >>> variables = net.init(jax.random.key(0), x)
        >>> TileSubnet(net, (32, 32)).apply(variables, x).shape
        (1, 100, 100, 8)
    """

    def setup(self) -> None:
        if isinstance(self.subnet, nn.Module) and self.subnet.scope.parent is self.scope:  # type: ignore[union-attr]
            nn.share_scope(self, self.subnet)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.subnet, nn.Module):
            return self._tiler(self.subnet)(x, *args, **kwargs)

        def call(subnet: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return subnet(*args, **kwargs)

        return lift_direct_transform(self._lifted, (call,), self.subnet, x, *args, **kwargs)

    @nn.nowrap
    def _lifted(
        self, call: Callable[..., Any], scopes: Any, x: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        counters = [scope.rng_counters for scope in scopes]

        def tiled(make_scopes: Any, repack: Any, variables: Any, rngs: Any) -> tuple[Any, Any]:
            def pure(counts: Any, tile: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
                # The subnet is traced several times, and each trace must draw as the first did.
                for counter, count in zip(counters, counts, strict=True):
                    _rewind(counter, count)
                inner = make_scopes(state["variables"], state["rngs"])
                return call(inner, tile, *args, **kwargs), {"variables": repack(inner)}

            def tiler() -> Any:
                return self._tiler(functools.partial(pure, copy.deepcopy(counters)))

            state = {"variables": variables, "rngs": jax.tree.map(_typed, rngs)}
            if self.is_initializing():
                made = stateful.call_on_one_tile(tiler(), x, state, args, kwargs)["variables"]
                state["variables"] = [
                    [{**old, **new} for old, new in zip(variables[0], made[0], strict=True)]
                ]
            if self.frozen:
                state["variables"] = jax.lax.stop_gradient(state["variables"])
            y, new_state = stateful.call_with_state(tiler(), x, state, args, kwargs)
            return y, made if self.is_initializing() else new_state["variables"]

        return lift.pack(tiled, (True,), (True,), (True,), name="tiled")(scopes)


def _typed(key: jax.Array) -> jax.Array:
    return (
        key
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        else jax.random.wrap_key_data(key)
    )


def _rewind(counters: dict[Any, Any], counts: dict[Any, Any]) -> None:
    """Reset nested counters in place, because child scopes hold on to the inner dicts."""
    for name, counter in counters.items():
        if isinstance(counter, dict):
            _rewind(counter, counts.get(name, {}))
        else:
            counters[name] = counts.get(name, 0)
