"""Flax NNX modules. They add state handling to tilepool's functions, and nothing else."""

import dataclasses
import inspect
import operator
from typing import Any

import jax
from flax import nnx

from tilepool.layers import settings, stateful

__all__ = ["AvgPool", "MaxPool", "TileSubnet"]

_SUBNET = -1  # Sorts before the places of the arguments, so the subnet owns what they share.


class _Layer(nnx.Module):
    def __post_init__(self) -> None:
        assert isinstance(self, settings.Configurable)
        self.freeze_settings()


@dataclasses.dataclass(eq=False, repr=False)
class MaxPool(settings.MaxPoolSettings, _Layer):
    """`tilepool.max_pool` as a layer, with the same arguments. `where=` goes to the call."""


@dataclasses.dataclass(eq=False, repr=False)
class AvgPool(settings.AvgPoolSettings, _Layer):
    """`tilepool.avg_pool` as a layer, with the same arguments. `where=` goes to the call."""


@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands among the arguments for one that has state."""

    number: int


class _SubnetSignature:
    """Gives a layer its subnet's signature, by which `nnx.Sequential` decides what to pass it."""

    def __get__(self, layer: "TileSubnet | None", owner: type) -> inspect.Signature | None:
        if layer is None:
            return None
        try:
            signature = inspect.signature(layer.subnet)
        except (TypeError, ValueError):  # Some built-in functions have none.
            return None
        supplied = "origin" if layer.pass_origin else None
        left = [value for name, value in signature.parameters.items() if name != supplied]
        return signature.replace(parameters=left)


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

    __signature__ = _SubnetSignature()

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Streams, modules and variables among the arguments have state, like the subnet.
        leaves, tree = jax.tree.flatten((args, kwargs), _has_state)
        given = {place: leaf for place, leaf in enumerate(leaves) if _has_state(leaf)}
        args, kwargs = jax.tree.unflatten(
            tree, [_Place(place) if place in given else leaf for place, leaf in enumerate(leaves)]
        )
        nodes = {_SUBNET: self.subnet, **given}
        graph, state = nnx.split(nodes)

        def pure(
            tile: Any, state: nnx.State, /, *args: Any, **kwargs: Any
        ) -> tuple[Any, nnx.State]:
            own = nnx.merge(graph, state, copy=True)
            args, kwargs = jax.tree.map(
                lambda leaf: own[leaf.number] if isinstance(leaf, _Place) else leaf, (args, kwargs)
            )
            result = own[_SUBNET](tile, *args, **kwargs)
            return result, nnx.state(own, nnx.Not(nnx.RngKey))

        if self.frozen and _SUBNET in state:
            state[_SUBNET] = jax.lax.stop_gradient(state[_SUBNET])
        y, new_state = stateful.call_with_state(self._tiler(pure), x, state, args, kwargs)
        nnx.update(nodes, _changed(state, new_state))
        return y


def _has_state(value: object) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _changed(old: nnx.State, new: nnx.State) -> nnx.State:
    """Only these may be written: under `jax.jit`, a module from outside refuses any write."""
    before = {path: jax.tree.leaves(entry) for path, entry in nnx.to_flat_state(old)}

    def is_unchanged(path: tuple[Any, ...], entry: object) -> bool:
        leaves = jax.tree.leaves(entry)
        if path not in before or len(leaves) != len(before[path]):
            return False
        return all(map(operator.is_, leaves, before[path]))

    return nnx.from_flat_state(
        {path: entry for path, entry in nnx.to_flat_state(new) if not is_unchanged(path, entry)}
    )
