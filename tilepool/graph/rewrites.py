"""Spells some operations in another way, which tiles with less stored or in fewer passes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MAX, MIN, SUM
from tilepool.graph import pooling, static
from tilepool.graph.calls import in_one_piece
from tilepool.graph.nodes import Node, Value
from tilepool.graph.resampling import find_band
from tilepool.xla.internals import zeros_like_aval

_MOST_UNROLLED_TAPS = 64
_WIDEST_EDGE = 128


class Rewrite(NamedTuple):
    """`fn(*inputs)` gives the node's results."""

    fn: Callable[..., Any]
    inputs: Sequence[Value]


Rewriter: TypeAlias = Callable[[Node], Rewrite | None]
REWRITERS: dict[str, list[Rewriter]] = {}


def rewritten(node: Node) -> Rewrite | None:
    is_empty = node.outputs and all(0 in value.shape for value in node.outputs)
    if is_empty and not node.effectful and any(value.from_image for value in node.inputs):
        return Rewrite(lambda: [zeros_like_aval(value.aval) for value in node.outputs], [])
    rewrites = (rewriter(node) for rewriter in REWRITERS.get(node.name, ()))
    return next(filter(None, rewrites), None)


def _rewrites(*names: str) -> Callable[[Rewriter], Rewriter]:
    def register(rewriter: Rewriter) -> Rewriter:
        for name in names:
            REWRITERS.setdefault(name, []).append(rewriter)
        return rewriter

    return register


@_rewrites("split")
def _as_slices(node: Node) -> Rewrite:
    ends = list(itertools.accumulate(node.params["sizes"], initial=0))

    def slices(x: Array) -> list[Array]:
        return [
            lax.slice_in_dim(x, *pair, axis=node.params["axis"])
            for pair in itertools.pairwise(ends)
        ]

    return Rewrite(slices, node.inputs)


@_rewrites("tile")
def _as_broadcast(node: Node) -> Rewrite:
    def repeated(x: Array) -> Array:
        if all(n == 1 or reps == 1 for n, reps in zip(x.shape, node.params["reps"], strict=True)):
            return jnp.broadcast_to(x, node.outputs[0].shape)
        shape = [n for pair in zip(node.params["reps"], x.shape, strict=True) for n in pair]
        return lax.broadcast_in_dim(x, shape, range(1, len(shape), 2)).reshape(
            node.outputs[0].shape
        )

    return Rewrite(repeated, node.inputs)


@_rewrites("reshape")
def _transposed_first(node: Node) -> Rewrite | None:
    order, shape = node.params["dimensions"], node.outputs[0].shape
    return order and Rewrite(lambda x: x.transpose(order).reshape(shape), node.inputs)


@_rewrites("reshape", "broadcast_in_dim")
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
    if not stays_in_order or not 0 < shape[dim] <= min(_WIDEST_EDGE, cut.inputs[0].shape[dim] // 2):
        return None
    return Rewrite(lambda edge: lax.concatenate([edge] * shape[dim], dim), [edge])


@_rewrites("concatenate")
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
    block = jnp.ones(
        [m if low or high else 1 for m, (low, high, _) in zip(update.shape, ends, strict=True)],
        bool,
    )
    padded = lax.pad(update, lax.full_like(update, 0, shape=()), ends)
    return jnp.where(lax.pad(block, False, ends), padded, x)


@_rewrites("dynamic_slice")
def _as_slice(node: Node) -> Rewrite | None:
    block = node.outputs[0].shape
    corner = _corner(node, node.inputs[1:], block)
    return Rewrite(lambda x: _cut(x, corner, block), node.inputs[:1]) if corner else None


@_rewrites("dynamic_update_slice")
def _as_selection(node: Node) -> Rewrite | None:
    corner = _corner(node, node.inputs[2:], node.inputs[1].shape)
    return Rewrite(lambda x, new: _pasted(x, new, corner), node.inputs[:2]) if corner else None


@_rewrites("gather")
def _gather_as_slice(node: Node) -> Rewrite | None:
    block, numbers = node.params["slice_sizes"], node.params["dimension_numbers"]
    if not (corner := _indexed_corner(node, numbers.start_index_map, block)):
        return None
    dropped = numbers.collapsed_slice_dims
    return Rewrite(lambda x: _cut(x, corner, block).squeeze(dropped), node.inputs[:1])


_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


@_rewrites(*_UPDATES)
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


@dataclasses.dataclass(frozen=True)
class Moments:
    """The mean along some axes, and the sum of the squared deviations from it."""

    kind: ClassVar[str] = "moments"
    axes: tuple[int, ...]

    def __call__(self, x: Array) -> Sequence[Array]:
        mean = x.mean(self.axes, keepdims=True)
        return mean.squeeze(self.axes), jnp.square(x - mean).sum(self.axes)


@_rewrites("reduce_sum")
def _variance_in_one_pass(node: Node) -> Rewrite | None:
    """sum((x - c)**2) = sum((x - mean)**2) + count * (mean - c)**2, without waiting for c."""
    axes, difference = node.params["axes"], _root(node.inputs[0])
    subtraction = difference and difference.producer
    if not (subtraction and subtraction.name == "sub" and node.inputs[0].dtype in ("f4", "f8")):
        return None
    x, centre = subtraction.inputs
    if x.shape != node.inputs[0].shape or not _is_a_mean_of(x, centre, axes):
        return None

    def around(x: Array, centre: Array) -> Array:
        mean, squares = in_one_piece(Moments(tuple(axis - x.ndim for axis in axes)), x)
        offset = mean - (centre.squeeze(axes) if centre.ndim else centre)
        return squares + jnp.square(offset) * float(math.prod(x.shape[axis] for axis in axes))

    return Rewrite(around, [x, centre])


def _root(square: Value) -> Value | None:
    node = square.producer
    is_square = node and (
        node.name == "square"
        or (node.name == "integer_pow" and node.params["y"] == 2)
        or (node.name == "mul" and node.inputs[0] is node.inputs[1])
    )
    return node.inputs[0] if node and is_square else None


def _is_a_mean_of(x: Value, centre: Value, axes: Sequence[int]) -> bool:
    if not all(isinstance(x.shape[a], int) and centre.shape[a : a + 1] in ((), (1,)) for a in axes):
        return False
    node = centre.producer
    while node and node.name in ("broadcast_in_dim", "reshape", "div", "mul", "stop_gradient"):
        node = node.inputs[0].producer
    return node is not None and node.name == "reduce_sum" and node.inputs[0] is x


@_rewrites("dot_general")
def _resampling_by_its_band(node: Node) -> Rewrite | None:
    contracted, batch = node.params["dimension_numbers"]
    for side in (0, 1):
        matrix, x = node.inputs[side], node.inputs[1 - side]
        is_table = matrix.static and len(matrix.shape) == 2 and tuple(contracted[side]) == (0,)
        if (
            not is_table
            or batch[0]
            or x.static
            or {x.dtype, matrix.dtype} != {node.outputs[0].dtype}
        ):
            continue
        axis = contracted[1 - side][0] - len(x.shape)
        if band := find_band(matrix, axis, node.params["precision"]):
            return Rewrite(lambda x: jnp.moveaxis(in_one_piece(band, x)[0], axis, -side), [x])  # noqa: B023
    return None


_MONOIDS = {"reduce_window_sum": SUM, "reduce_window_max": MAX, "reduce_window_min": MIN}


@_rewrites(*_MONOIDS)
def _long_windows_as_bins(node: Node) -> Rewrite | None:
    monoid, params, counts = _MONOIDS[node.name], node.params, node.outputs[0].shape
    sizes, strides = params["window_dimensions"], params["window_strides"]
    pooled = [dim for dim, size in enumerate(sizes) if size > 1]
    long = [dim for dim in pooled if pooling.are_few_and_long(counts[dim], sizes[dim])]
    if not long or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None

    def along_one(x: Array, dim: int) -> Array:
        if dim in long:
            starts = np.arange(counts[dim]) * strides[dim] - params["padding"][dim][0]
            return pooling.reduce_bins(monoid, x, dim, starts, starts + sizes[dim])
        neutral = {"window_dimensions": 1, "window_strides": 1, "padding": (0, 0)}
        own = {
            name: tuple(entry if i == dim else nothing for i, entry in enumerate(params[name]))
            for name, nothing in neutral.items()
        }
        return node.run(x, **own)[0]

    def axis_by_axis(x: Array) -> Array:
        # Last axis first, so that ties resolve in row-major order.
        for dim in reversed(range(x.ndim)):
            if (sizes[dim], strides[dim], *params["padding"][dim]) != (1, 1, 0, 0):
                x = along_one(x, dim)
        return x

    return Rewrite(axis_by_axis, node.inputs)


@_rewrites("select_and_scatter_add")
def _routed_tap_by_tap(node: Node) -> Rewrite | None:
    """The gradient of `lax.reduce_window`'s maximum, for a network that takes it inside."""
    sizes, strides = node.params["window_dimensions"], node.params["window_strides"]
    if math.prod(sizes) > _MOST_UNROLLED_TAPS:
        return None

    def routed(cotangent: Array, x: Array) -> Array:
        places = []
        for tap in np.ndindex(*sizes):
            lows = [i - low for i, (low, _) in zip(tap, node.params["padding"], strict=True)]
            axes = zip(lows, x.shape, cotangent.shape, strides, strict=True)
            places.append([(low, n - low - (m - 1) * s - 1, s - 1) for low, n, m, s in axes])
        best, winner = jnp.zeros_like(cotangent), jnp.full_like(cotangent, -1, np.int32)
        for number, place in enumerate(places):
            values, inside = (_unpadded(array, place) for array in (x, jnp.ones_like(x, bool)))
            wins = inside & ((winner < 0) | ~node.params["select_prim"].bind(best, values))
            best, winner = jnp.where(wins, values, best), jnp.where(wins, number, winner)
        shares = (jnp.where(winner == number, cotangent, 0) for number in range(len(places)))
        zero = np.zeros((), x.dtype)
        return sum(map(lambda share, place: lax.pad(share, zero, place), shares, places))  # type: ignore[return-value]

    return Rewrite(routed, node.inputs)


def _unpadded(x: Array, padding: Sequence[tuple[int, int, int]]) -> Array:
    x = lax.pad(x, np.zeros((), x.dtype), [(-low, -high, 0) for low, high, _ in padding])
    return lax.slice(x, [0] * x.ndim, x.shape, [interior + 1 for *_, interior in padding])


@_rewrites("unpooling")
def _unpooling_by_its_windows(node: Node) -> Rewrite | None:
    """Indices can point anywhere, unless they come straight from a pooling of the same shape."""
    call, indices = node.params["call"], node.inputs[1]
    if not indices.producer or indices.producer.name != "pooling":
        return None
    source = indices.producer.params["call"]
    axes = tuple(w.axis for w in source.windows)
    if indices is not indices.producer.outputs[-1] or (axes, source.plane) != (
        call.axes,
        call.plane,
    ):
        return None
    return Rewrite(lambda values, indices: pooling.unpooled(values, indices, source), node.inputs)
