"""Rewrites of sums along the image: variances, and the matrix products that resample it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import SUM
from tilepool.geometry.shapes import Shape, resized
from tilepool.graph.calls import in_one_piece
from tilepool.graph.nodes import Node, Value
from tilepool.graph.pooling import are_few_and_long, reduce_bins
from tilepool.graph.resampling import find_band
from tilepool.graph.rewrites.registry import Rewrite, rewrites
from tilepool.xla.jaxprs import opened

_MANY_COPIES = 256
_LARGE = 2**16


@dataclasses.dataclass(frozen=True)
class Moments:
    """The mean along some axes, and the sum of the squared deviations from it."""

    kind: ClassVar[str] = "moments"
    axes: tuple[int, ...]

    def __call__(self, x: Array) -> Sequence[Array]:
        mean = x.mean(self.axes, keepdims=True)
        return mean.squeeze(self.axes), jnp.square(x - mean).sum(self.axes)


@rewrites("reduce_sum")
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


@rewrites("reduce_sum")
def _sum_of_copies(node: Node) -> Rewrite | None:
    """As when a mask of ones counts the pixels. The mask is then never made."""
    (copies,), (result,) = node.inputs, node.outputs
    spread, count = copies.producer, math.prod(copies.shape[a] for a in node.params["axes"])
    is_uniform = spread and spread.name == "broadcast_in_dim" and not spread.inputs[0].shape
    if not (spread and is_uniform and isinstance(count, int) and count >= _MANY_COPIES):
        return None
    times = np.array(count).astype(result.dtype)
    if not np.isfinite(times):
        return None
    return Rewrite(lambda x: jnp.broadcast_to(x * times, result.shape), spread.inputs)


@rewrites("cumsum")
def _running_total_of_copies(node: Node) -> Rewrite | None:
    """As when a mask of ones is summed up into coordinates."""
    (copies,), axis, spread = node.inputs, node.params["axis"], node.inputs[0].producer
    is_uniform = spread and spread.name == "broadcast_in_dim" and not spread.inputs[0].shape
    if not (spread and is_uniform) or copies.dtype.itemsize < 4 or node.params["reverse"]:
        return None
    return Rewrite(
        lambda x: x * (1 + lax.broadcasted_iota(x.dtype, copies.shape, axis)), spread.inputs
    )


@rewrites("reduce_sum")
def _bins_of_a_reshape(node: Node) -> Rewrite | None:
    """A sum over the second half of an axis that was split into a few long bins."""
    split, shape, axes = node.inputs[0].producer, node.inputs[0].shape, node.params["axes"]
    if not (split and split.name == "reshape" and all(isinstance(n, int) for n in shape)):
        return None
    (x,) = split.inputs
    dims = {(math.prod(x.shape[:dim]), n): dim for dim, n in enumerate(x.shape)}
    for axis in axes:
        count, size = shape[axis - 1], shape[axis]
        dim = dims.get((math.prod(shape[: axis - 1]), count * size))
        are_bins = axis and axis - 1 not in axes and count > 1 and are_few_and_long(count, size)
        if are_bins and dim is not None and x.from_image:
            return Rewrite(functools.partial(_binned_first, dim, shape, axis, axes), [x])
    return None


def _binned_first(dim: int, shape: Shape, axis: int, axes: Sequence[int], x: Array) -> Array:
    starts = np.arange(0, x.shape[dim], shape[axis])
    sums = reduce_bins(SUM, x, dim, starts, starts + shape[axis])
    return lax.reduce_sum(sums.reshape(resized(shape, [axis], [1])), axes)


@rewrites("reduce")
def _addition_as_a_sum(node: Node) -> Rewrite | None:
    body, _ = opened(node.params["jaxpr"])
    if [eqn.primitive for eqn in body.eqns] != [lax.add_p] or len(node.inputs) != 2:
        return None
    if {*map(id, body.eqns[0].invars)} != {*map(id, body.invars)}:
        return None
    return Rewrite(
        lambda x, start: start + lax.reduce_sum(x, node.params["dimensions"]), node.inputs
    )


@rewrites("slice")
def _last_running_total(node: Node) -> Rewrite | None:
    running, shape = node.inputs[0].producer, node.inputs[0].shape
    if not (running and running.name == "cumsum") or running.params["reverse"]:
        return None
    axis = running.params["axis"]
    is_last = node.params["start_indices"][axis] == shape[axis] - 1
    if not is_last or node.outputs[0].shape != resized(shape, [axis], [1]):
        return None
    return Rewrite(lambda x: x.sum(axis, x.dtype, keepdims=True), running.inputs)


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


@rewrites("dot_general")
def _resampling_by_its_band(node: Node) -> Rewrite | None:
    contracted, batch = node.params["dimension_numbers"]
    for side in (0, 1):
        matrix, x = node.inputs[side], node.inputs[1 - side]
        is_table = matrix.static and len(matrix.shape) == 2 and len(contracted[side]) == 1
        if not is_table or batch[0] or (x.static and x.size < _LARGE):
            continue
        if {x.dtype, matrix.dtype} != {node.outputs[0].dtype}:
            continue
        axis = contracted[1 - side][0] - len(x.shape)
        if band := find_band(matrix, contracted[side][0], axis, node.params["precision"]):
            return Rewrite(lambda x: jnp.moveaxis(in_one_piece(band, x)[0], axis, -side), [x])  # noqa: B023
    return None
