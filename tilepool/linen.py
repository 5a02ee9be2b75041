"""Flax Linen modules. They add state handling to tilepool's functions, and nothing else."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.core import Scope, lift
from flax.linen.transforms import lift_direct_transform

from tilepool.layers import settings, stateful
from tilepool.tiling.keys import is_typed_key

__all__ = ["AvgPool", "MaxPool", "TileSubnet"]

# How often a scope has drawn from each stream, and the same for each of its children.
type _Counts = dict[Any, Any]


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
        if not isinstance(self.subnet, nn.Module) or self.subnet.scope is None:
            return
        if self.subnet.scope.parent is self.scope:
            nn.share_scope(self, self.subnet)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.subnet, nn.Module):
            return self._tiler(self.subnet)(x, *args, **kwargs)

        def call(subnet: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return subnet(*args, **kwargs)

        return lift_direct_transform(self._lifted, (call,), self.subnet, x, *args, **kwargs)

    @nn.nowrap
    def _lifted(
        self,
        call: Callable[..., Any],
        scopes: Sequence[Scope],
        x: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def tiled(make_scopes: Any, repack: Any, variables: Any, rngs: Any) -> tuple[Any, Any]:
            before = after = _counts(scopes)

            def pure(tile: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
                nonlocal after
                # The subnet is traced several times, and each trace must draw as the first did.
                _set_counts(scopes, before)
                inner = make_scopes(state["variables"], state["rngs"])
                result = call(inner, tile, *args, **kwargs)
                after = _counts(scopes)
                return result, {"variables": repack(inner)}

            tiler = self._tiler(pure)
            state = {"variables": variables, "rngs": jax.tree.map(_typed, rngs)}
            # Exact reads the subnet at the image's size, where it makes its variables as it goes.
            if initializing := self.is_initializing() and not tiler.invisible:
                made = stateful.call_on_one_tile(tiler, x, state, args, kwargs)["variables"]
                after_making = after
                state["variables"] = [
                    [{**old, **new} for old, new in zip(variables[0], made[0], strict=True)]
                ]
            if self.frozen:
                state["variables"] = jax.lax.stop_gradient(state["variables"])
            y, new_state = stateful.call_with_state(tiler, x, state, args, kwargs)
            # The last trace may have been at a size that the subnet refused halfway.
            _set_counts(scopes, after_making if initializing else after)
            return y, made if initializing else new_state["variables"]

        return lift.pack(tiled, (True,), (True,), (True,), name="tiled")(scopes)


def _typed(key: jax.Array) -> jax.Array:
    return key if is_typed_key(key) else jax.random.wrap_key_data(key)


def _counts(scopes: Sequence[Scope]) -> list[_Counts]:
    # Not `deepcopy`: the names of children hold a sentinel that equals only itself.
    def copied(counters: _Counts) -> _Counts:
        return {name: copied(n) if isinstance(n, dict) else n for name, n in counters.items()}

    return [copied(scope.rng_counters) for scope in scopes]


def _set_counts(scopes: Sequence[Scope], counts: Sequence[_Counts]) -> None:
    # In place, because child scopes hold on to the inner dicts.
    def overwrite(counters: _Counts, new: _Counts) -> None:
        for name, counter in counters.items():
            if isinstance(counter, dict):
                overwrite(counter, new.get(name, {}))
            else:
                counters[name] = new.get(name, 0)

    for scope, own in zip(scopes, counts, strict=True):
        overwrite(scope.rng_counters, own)
