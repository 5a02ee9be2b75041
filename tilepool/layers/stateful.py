"""Tiles a function that also returns new state, such as running statistics."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tilepool.loop.frames import region
from tilepool.stores.source import Source
from tilepool.tiling.blend.stitch import Blend
from tilepool.tiling.subnet import Subnet, Update, as_arrays
from tilepool.tiling.tiler import Tiler, as_image


def _by_path(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _one_update(stacked: Array, old: Array) -> Array:
    """A running average moves by the mean of the tiles' moves. Counters agree anyway."""
    grid_axes = stacked.ndim - jnp.ndim(old)
    if jnp.issubdtype(stacked.dtype, jnp.inexact):
        return stacked.mean(range(grid_axes))
    return stacked[(0,) * grid_axes]


def call_with_state(
    tiler: Tiler, x: Any, state: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Tile `fn(tile, state, *args, **kwargs) -> (output, new_state)`, and update the state once.

    Random keys in `state` are folded per tile like any argument. Entries that `fn` adds, such as
    sown values, come back stacked on grid axes, or whole under `Exact`. Those that it leaves alone
    come back as the same objects.
    """
    has_aux = tiler.options.has_aux
    outline: dict[str, Any] = {}

    def returning_changes(tile: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = _by_path(state)
        result, new_state = tiler.fn(tile, state, *args, **kwargs)
        after = _by_path(new_state)
        outline.update(tree=jax.tree.structure(new_state), paths=list(after))
        changes = {
            path: Update(leaf) if path in before and not tiler.invisible else leaf
            for path, leaf in after.items()
            if before.get(path) is not leaf
        }
        output, aux = result if has_aux else (result, None)
        return output, (aux, changes)

    options = dataclasses.replace(tiler.options, has_aux=not tiler.invisible)
    inner = dataclasses.replace(tiler, fn=returning_changes, options=options)
    output, (aux, changes) = inner(x, state, *args, **kwargs)
    values = _by_path(state)
    for path, change in changes.items():
        is_update = isinstance(change, Update)
        values[path] = _one_update(change.value, values[path]) if is_update else change
    new_state = outline["tree"].unflatten(values[path] for path in outline["paths"])
    return (output, aux) if has_aux else output, new_state


def _first_tile(tiler: Tiler, subnet: Subnet) -> tuple[int, ...]:
    return tiler.stitch.lay(subnet, tiler.limits(subnet)).stages()[0].tile_shape


def call_on_one_tile(
    tiler: Tiler, x: Any, state: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The state that `fn` makes from the image's first tile, with its keys as they are."""
    x = as_arrays(x, as_image)
    stateless = dataclasses.replace(tiler, fn=lambda *a, **k: tiler.fn(*a, **k)[0])
    subnet = stateless.subnet(x, (state, *args), kwargs)
    # Blend first traces the size that was asked for, so variables tied to a size must suit that.
    is_blend = isinstance(tiler.stitch, Blend)
    tile_shape = subnet.tile_shape if is_blend else _first_tile(stateless, subnet)
    tiles = []
    for leaf, frame in zip(
        jax.tree.leaves(x), subnet.reads(tile_shape, [[0]] * len(tile_shape)), strict=True
    ):
        if isinstance(leaf, Source):
            leaf = leaf.read(region(frame, [0] * len(frame), len(leaf.shape)))
        ends = {span.axis: span.size - leaf.shape[span.axis] for span in frame if span}
        config = [(0, ends.get(axis, 0), 0) for axis in range(leaf.ndim)]
        tiles.append(jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), config))
    origin = {"origin": jnp.zeros(len(tile_shape), jnp.int32)} if tiler.options.pass_origin else {}
    return tiler.fn(subnet.tree.unflatten(tiles), state, *args, **kwargs, **origin)[1]
