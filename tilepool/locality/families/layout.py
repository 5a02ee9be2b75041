"""Primitives that only move elements. A reshape is followed by `flow.reshaped`."""

from collections.abc import Iterable, Sequence

import numpy as np
from jax import Array, lax

from tilepool.geometry.link import Link, Shift
from tilepool.graph.nodes import Node
from tilepool.locality.patches import cropped
from tilepool.locality.rules import MAKERS, Path, Site, emitter, kept, others, rule
from tilepool.locality.windows import Window, windows_of

MAKERS["broadcast_in_dim"] = lambda node: len(node.inputs) == 1


@rule("broadcast_in_dim")
def _broadcast(node: Node) -> Iterable[Path]:
    for dim, out_dim in enumerate(node.params["broadcast_dimensions"]):
        if node.inputs[0].shape[dim] == node.outputs[0].shape[out_dim]:
            yield Path(0, dim, int(out_dim))


@emitter("broadcast_in_dim", "empty", "empty2")
def _with_the_windows_shape(site: Site) -> Sequence[Array]:
    return site.node.run(*site.arrays, shape=site.result.window_shape)


@rule("reshape")
def _no_fixed_paths(node: Node) -> Iterable[Path]:
    return ()


@emitter("reshape")
def _reshape(site: Site) -> Sequence[Array]:
    return site.node.run(*site.arrays, new_sizes=site.result.window_shape)


@rule("transpose")
def _transpose(node: Node) -> Iterable[Path]:
    return (Path(0, int(dim), out_dim) for out_dim, dim in enumerate(node.params["permutation"]))


@rule("squeeze", "unstack")
def _axes_removed(node: Node) -> Iterable[Path]:
    removed = node.params.get("dimensions", [node.params.get("axis")])
    dims = others(len(node.inputs[0].shape), removed)
    return (Path(0, dim, out_dim) for out_dim, dim in enumerate(dims))


@rule("stack")
def _stack(node: Node) -> Iterable[Path]:
    out_dims = others(len(node.outputs[0].shape), [node.params["axis"]])
    return (Path(i, *pair) for i in range(len(node.inputs)) for pair in enumerate(out_dims))


@rule("rev")
def _flip(node: Node) -> Iterable[Path]:
    yield from kept(node, but=node.params["dimensions"])
    for dim in node.params["dimensions"]:
        yield Path(0, dim, dim, Shift(node.inputs[0].shape[dim] - 1, -1))


@rule("slice")
def _slice(node: Node) -> Iterable[Path]:
    yield from (whole := list(kept(node)))
    for dim in others(len(node.inputs[0].shape), [path.dim for path in whole]):
        stride = node.params["strides"][dim] if node.params["strides"] else 1
        yield Path(0, dim, dim, Shift(node.params["start_indices"][dim], stride))


@emitter("slice")
def _slice_of_a_window(site: Site) -> Sequence[Array]:
    (x,), params = site.arrays, site.node.params
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    for need in filter(None, site.result.needs):
        starts[need.track.dim], limits[need.track.dim] = 0, x.shape[need.track.dim]
    return [lax.slice(x, starts, limits, params["strides"])]


@rule("dynamic_slice")
def _dynamic_slice(node: Node) -> Iterable[Path]:
    return kept(node, [0])


@emitter("dynamic_slice")
def _dynamic_slice_of_a_window(site: Site) -> Sequence[Array]:
    return site.node.run(*site.arrays, slice_sizes=site.result.window_shape)


@rule("dynamic_update_slice")
def _dynamic_update_slice(node: Node) -> Iterable[Path]:
    return (path._replace(operand=i) for path in kept(node, [1]) for i in (0, 1))


@rule("pad")
def _pad(node: Node) -> Iterable[Path]:
    for dim, (low, _, interior) in enumerate(node.params["padding_config"]):
        yield Path(0, dim, dim, Link.window(1, 1, -low, interior + 1))


def _offsets(node: Node) -> list[int]:
    lengths = [value.shape[node.params["dimension"]] for value in node.inputs]
    return [sum(lengths[:i]) for i in range(len(lengths))]


@rule("concatenate")
def _concatenate(node: Node) -> Iterable[Path]:
    dim = node.params["dimension"]
    yield from kept(node, but=[dim])
    if isinstance(node.outputs[0].shape[dim], int):
        yield from (Path(i, dim, dim, Shift(-offset)) for i, offset in enumerate(_offsets(node)))


@emitter("concatenate")
def _joined_windows(site: Site) -> Sequence[Array]:
    """A tile that needs two operands has the end of one and the start of the next, so they fit."""
    dim = site.node.params["dimension"]
    present = [i for i, x in enumerate(site.arrays) if x is not None]
    joined = lax.concatenate([site.arrays[i] for i in present], dim)
    a, held = site.result.axis_on(dim), windows_of(site.result.needs)
    if a is None:
        return [joined]
    starts, before = np.zeros((), int), 0
    for i in present:
        need = site.operands[i].needs[a]
        assert need is not None
        own_starts = _offsets(site.node)[i] + need.window.starts - before
        starts = np.where(need.idle[0], starts, own_starts)
        before += need.window.size
    window = held[a]
    assert window is not None
    held[a] = Window(window.track, before, starts)
    return [cropped(joined, held, site.result)]
