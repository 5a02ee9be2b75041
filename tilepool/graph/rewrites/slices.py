"""Rewrites of slices, repeats and updates at places that are known while planning."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.shapes import resized
from tilepool.graph import static
from tilepool.graph.nodes import Node, Value
from tilepool.graph.rewrites.registry import Rewrite, rewrites

_MOST_JOINED = 8
_MOST_RUNS = 4


@rewrites("split")
def _as_slices(node: Node) -> Rewrite:
    axis, edges = node.params["axis"], list(itertools.accumulate(node.params["sizes"], initial=0))

    def slices(x: Array) -> list[Array]:
        return [lax.slice_in_dim(x, *ends, axis=axis) for ends in itertools.pairwise(edges)]

    return Rewrite(slices, node.inputs)


@rewrites("tile")
def _as_broadcast(node: Node) -> Rewrite:
    def repeated(x: Array) -> Array:
        if all(n == 1 or reps == 1 for n, reps in zip(x.shape, node.params["reps"], strict=True)):
            return jnp.broadcast_to(x, node.outputs[0].shape)
        shape = [n for pair in zip(node.params["reps"], x.shape, strict=True) for n in pair]
        spread = lax.broadcast_in_dim(x, shape, range(1, len(shape), 2))
        return spread.reshape(node.outputs[0].shape)

    return Rewrite(repeated, node.inputs)


@rewrites("reshape")
def _transposed_first(node: Node) -> Rewrite | None:
    order, shape = node.params["dimensions"], node.outputs[0].shape
    return order and Rewrite(lambda x: x.transpose(order).reshape(shape), node.inputs)


@rewrites("reshape", "broadcast_in_dim")
def _edge_repeated_by_joining(node: Node) -> Rewrite | None:
    """As in `jnp.pad(mode="edge")`. A broadcast would make all tiles wait for the edge."""
    shape = node.outputs[0].shape
    spread = node.inputs[0].producer if node.name == "reshape" else node
    if not (spread and spread.name == "broadcast_in_dim"):
        return None
    edge, dims = spread.inputs[0], spread.params["broadcast_dimensions"]
    cut = edge.producer
    if not (cut and cut.name == "slice" and edge.from_image and len(edge.shape) == len(shape)):
        return None
    grown = [dim for dim, n in enumerate(shape) if n != edge.shape[dim]]
    if not grown and spread.outputs[0].size == edge.size and node is not spread:
        return Rewrite(lambda edge: edge, [edge])
    if len(grown) != 1 or edge.shape[grown[0]] != 1 or not isinstance(shape[grown[0]], int):
        return None
    (dim,), lengths = grown, spread.outputs[0].shape
    stays_in_order = all(
        math.prod(lengths[new + 1 :]) == math.prod(shape[old + 1 :]) and lengths[new] == shape[old]
        for old, new in enumerate(dims)
        if edge.shape[old] != 1
    )
    if not stays_in_order or not 0 < shape[dim] <= cut.inputs[0].shape[dim] // 2:
        return None
    return Rewrite(lambda edge: _joined_copies(edge, shape[dim], dim), [edge])


def _joined_copies(edge: Array, count: int, dim: int) -> Array:
    half = _joined_copies(edge, count // 2, dim) if count > _MOST_JOINED else None
    pieces = [edge] * count if half is None else [half, half, *[edge] * (count % 2)]
    return lax.concatenate(pieces, dim)


@rewrites("concatenate")
def _without_empty_operands(node: Node) -> Rewrite | None:
    dim = node.params["dimension"]
    filled = [value for value in node.inputs if value.shape[dim] != 0]
    if not 0 < len(filled) < len(node.inputs):
        return None
    return Rewrite(lambda *arrays: lax.concatenate(arrays, dim), filled)


def _corner(node: Node, starts: Sequence[Value], block: Sequence[int]) -> list[int] | None:
    """Where a block lies in the first operand, if that is known and concerns the image."""
    rooms = [n - size for n, size in zip(node.inputs[0].shape, block, strict=True)]
    moving = [(start, room) for start, room in zip(starts, rooms, strict=True) if room != 0]
    known = all(start.static and isinstance(room, int) for start, room in moving)
    if not (known and any(value.from_image for value in node.inputs)):
        return None
    pairs = zip(starts, rooms, strict=True)
    return [room and min(max(int(static.array_of(start)), 0), room) for start, room in pairs]


def _indexed_corner(node: Node, dims: Sequence[int], block: Sequence[int]) -> list[int] | None:
    """The same for a gather or a scatter that has a single index, along `dims`."""
    x, index = node.inputs[:2]
    if len(index.shape) != 1 or not index.static or not any(v.from_image for v in node.inputs):
        return None
    starts = dict(zip(dims, static.array_of(index).tolist(), strict=True))
    inside = all(
        isinstance(x.shape[dim], int) and 0 <= start <= x.shape[dim] - block[dim]
        for dim, start in starts.items()
    )
    return [starts.get(dim, 0) for dim in range(len(block))] if inside else None


def _cut(x: Array, corner: Sequence[int], block: Sequence[int]) -> Array:
    return lax.slice(x, corner, [start + n for start, n in zip(corner, block, strict=True)])


def _pasted(x: Array, update: Array, corner: Sequence[int]) -> Array:
    ends = [(i, n - i - m, 0) for i, n, m in zip(corner, x.shape, update.shape, strict=True)]
    is_padded = [low or high for low, high, _ in ends]
    lengths = [m if pads else 1 for m, pads in zip(update.shape, is_padded, strict=True)]
    block = jnp.ones(lengths, bool)
    padded = lax.pad(update, lax.full_like(update, 0, shape=()), ends)
    return jnp.where(lax.pad(block, False, ends), padded, x)


@rewrites("dynamic_slice")
def _as_slice(node: Node) -> Rewrite | None:
    block = node.outputs[0].shape
    corner = _corner(node, node.inputs[1:], block)
    return Rewrite(lambda x: _cut(x, corner, block), node.inputs[:1]) if corner else None


@rewrites("dynamic_update_slice")
def _as_selection(node: Node) -> Rewrite | None:
    corner = _corner(node, node.inputs[2:], node.inputs[1].shape)
    return Rewrite(lambda x, new: _pasted(x, new, corner), node.inputs[:2]) if corner else None


@rewrites("gather")
def _gather_as_slice(node: Node) -> Rewrite | None:
    block, numbers = node.params["slice_sizes"], node.params["dimension_numbers"]
    if not (corner := _indexed_corner(node, numbers.start_index_map, block)):
        return None
    dropped = numbers.collapsed_slice_dims
    return Rewrite(lambda x: _cut(x, corner, block).squeeze(dropped), node.inputs[:1])


@rewrites("gather")
def _gather_as_joined_slices(node: Node) -> Rewrite | None:
    """A roll or a periodic padding that is spelled with indices, along one axis or several."""
    (x, index), numbers = node.inputs, node.params["dimension_numbers"]
    dims = numbers.start_index_map
    if not (x.from_image and index.static and len(index.shape) == len(dims) + 1 > 1):
        return None
    others = tuple(other for other in range(len(x.shape)) if other not in dims)
    takes_rows = node.params["slice_sizes"] == resized(x.shape, dims, [1] * len(dims))
    keeps_the_order = numbers.offset_dims == others and dims == numbers.collapsed_slice_dims
    if not (takes_rows and keeps_the_order and all(isinstance(x.shape[d], int) for d in dims)):
        return None
    pairs = zip(dims, static.evaluate([index], _ranges_on_own_axes), strict=True)
    runs = {dim: _runs(least, most, x.shape[dim]) for dim, (least, most) in pairs}
    if not all(runs.values()):
        return None

    def joined(x: Array) -> Array:
        for dim, own in runs.items():
            x = lax.concatenate([lax.slice_in_dim(x, r.start, r.stop, 1, dim) for r in own], dim)
        return x

    return Rewrite(joined, [x])


def _ranges_on_own_axes(index: Array) -> list[tuple[Array, Array]]:
    """The least and the most of entry a of the index vectors, at each position along axis a."""
    entries = (jnp.moveaxis(entry, a, 0) for a, entry in enumerate(jnp.unstack(index, axis=-1)))
    rest = range(1, index.ndim - 1)
    return [(entry.min(rest), entry.max(rest)) for entry in entries]


def _runs(rows: np.ndarray, most: np.ndarray, length: int) -> list[range]:
    """The rows as ranges, or none if they vary along another axis, are many, or leave this one."""
    breaks = np.flatnonzero(np.diff(rows.astype(np.int64)) != 1) + 1
    if (rows != most).any() or len(breaks) >= _MOST_RUNS or rows.min() < 0 or rows.max() >= length:
        return []
    return [range(int(run[0]), int(run[-1]) + 1) for run in np.split(rows, breaks)]


_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


@rewrites(*_UPDATES)
def _scatter_as_selection(node: Node) -> Rewrite | None:
    (x, index, updates), numbers = node.inputs, node.params["dimension_numbers"]
    # `.at[].apply` is a scatter too, with a function of its own.
    if len(index.shape) != 1 or (node.name == "scatter" and node.params["update_jaxpr"]):
        return None
    lengths, inserted = iter(updates.shape), numbers.inserted_window_dims
    block = [1 if dim in inserted else next(lengths) for dim in range(len(x.shape))]
    if not (corner := _indexed_corner(node, numbers.scatter_dims_to_operand_dims, block)):
        return None

    def updated(x: Array, updates: Array) -> Array:
        new = _UPDATES[node.name](_cut(x, corner, block), jnp.expand_dims(updates, inserted))
        return _pasted(x, new, corner)

    return Rewrite(updated, [x, updates])
