"""Rewrites of windowed reductions and of unpooling."""

import numpy as np
from jax import Array

from tilepool.arrays import MAX, MIN, SUM
from tilepool.graph import pooling
from tilepool.graph.nodes import Node
from tilepool.graph.rewrites.registry import Rewrite, rewrites

_MONOIDS = {"reduce_window_sum": SUM, "reduce_window_max": MAX, "reduce_window_min": MIN}


@rewrites(*_MONOIDS)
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


@rewrites("unpooling")
def _unpooling_by_its_windows(node: Node) -> Rewrite | None:
    """Indices can point anywhere, unless they come straight from a pooling of the same shape."""
    call, indices = node.params["call"], node.inputs[1]
    if not indices.producer or indices.producer.name != "pooling":
        return None
    source = indices.producer.params["call"]
    axes = tuple(w.axis for w in source.windows)
    has_same_plane = (axes, source.plane) == (call.axes, call.plane)
    if indices is not indices.producer.outputs[-1] or not has_same_plane:
        return None
    return Rewrite(lambda values, indices: pooling.unpooled(values, indices, source), node.inputs)
