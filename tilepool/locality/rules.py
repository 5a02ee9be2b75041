"""One small rule per family of primitives: where does each axis of each operand go?

An axis that a rule does not mention is mixed or reordered, so tiling along it is refused. So is
every axis of a primitive that has no rule.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilepool.geometry.link import Link
from tilepool.locality.graph import Node

SAME = Link()


class Path(NamedTuple):
    """Axis `dim` of an operand becomes axis `out_dim` of the results."""

    operand: int
    dim: int
    out_dim: int
    link: Link = SAME
    mirrored: tuple[int, int] = (0, 0)  # How many elements at each end the padding is made from.


Rule: TypeAlias = Callable[[Node], Iterable[Path]]
RULES: dict[str, Rule] = {}
# Reductions that can be finished across tiles.
STATISTICS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or")


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _kept(node: Node, operands: Iterable[int], skipped: Sequence[int] = ()) -> Iterator[Path]:
    """Paths for the axes that keep their place and their length."""
    for i in operands:
        lengths = zip(node.inputs[i].shape, node.outputs[0].shape, strict=False)
        for dim, (old, new) in enumerate(lengths):
            if old == new and dim not in skipped:
                yield Path(i, dim, dim)


def _others(rank: int, dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(rank) if dim not in dims]


def _all(node: Node) -> range:
    return range(len(node.inputs))


ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh digamma
    div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow
    is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul ne neg nextafter not
    one_minus_square or polygamma population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
    device_put mesh_cast name pbroadcast pvary reshard sharding_constraint result either
"""


@rule(*ELEMENTWISE.split())
def _elementwise(node: Node) -> Iterable[Path]:
    return _kept(node, _all(node)) if len(node.outputs) == 1 else ()


@rule("psum", "psum_invariant", "pmax", "pmin")
def _collective(node: Node) -> Iterable[Path]:
    return () if any(isinstance(axis, int) for axis in node.params["axes"]) else _elementwise(node)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "top_k", "split", "rev")
def _along_other_axes(node: Node) -> Iterable[Path]:
    params = node.params
    return _kept(
        node, _all(node), params.get("dimensions", [params.get("axis", params.get("dimension"))])
    )


@rule("fft")
def _fft(node: Node) -> Iterable[Path]:
    rank = len(node.inputs[0].shape)
    return _kept(node, [0], range(rank - len(node.params["fft_lengths"]), rank))


@rule("tile")
def _tile(node: Node) -> Iterable[Path]:
    return _kept(node, [0])


@rule(*STATISTICS, "reduce_xor", "argmax", "argmin", "reduce", "squeeze", "unstack", "scan_row")
def _axes_removed(node: Node) -> Iterable[Path]:
    params = node.params
    removed = params.get("axes", params.get("dimensions", [params.get("axis", 0)]))
    for i, value in enumerate(node.inputs):
        for out_dim, dim in enumerate(_others(len(value.shape), removed)):
            yield Path(i, dim, out_dim)


@rule("stack")
def _stack(node: Node) -> Iterable[Path]:
    out_dims = _others(len(node.outputs[0].shape), [node.params["axis"]])
    return (Path(i, dim, out_dim) for i in _all(node) for dim, out_dim in enumerate(out_dims))


@rule("transpose")
def _transpose(node: Node) -> Iterable[Path]:
    return (Path(0, dim, out_dim) for out_dim, dim in enumerate(node.params["permutation"]))


@rule("broadcast_in_dim")
def _broadcast(node: Node) -> Iterable[Path]:
    for dim, out_dim in enumerate(node.params["broadcast_dimensions"]):
        if node.inputs[0].shape[dim] == node.outputs[0].shape[out_dim]:
            yield Path(0, dim, out_dim)


@rule("slice")
def _slice(node: Node) -> Iterable[Path]:
    starts = node.params["start_indices"]
    for dim, stride in enumerate(node.params["strides"] or [1] * len(starts)):
        yield Path(0, dim, dim, Link.window(1, stride, starts[dim]))


@rule("dynamic_slice")
def _dynamic_slice(node: Node) -> Iterable[Path]:
    for dim, start in enumerate(node.inputs[1:]):
        room = node.inputs[0].shape[dim] - node.outputs[0].shape[dim]
        if room == 0:
            yield Path(0, dim, dim)
        elif isinstance(room, int) and isinstance(start.constant, int | np.ndarray | np.generic):
            yield Path(0, dim, dim, Link.window(1, 1, min(max(int(start.constant), 0), room)))


@rule("dynamic_update_slice")
def _dynamic_update_slice(node: Node) -> Iterable[Path]:
    return (Path(i, path.dim, path.dim) for path in _kept(node, [1]) for i in (0, 1))


@rule("pad")
def _pad(node: Node) -> Iterable[Path]:
    for dim, (low, _, interior) in enumerate(node.params["padding_config"]):
        yield Path(0, dim, dim, Link.window(1, 1, -low, interior + 1))


@rule("concatenate")
def _concatenate(node: Node) -> Iterable[Path]:
    dim = node.params["dimension"]
    yield from _kept(node, _all(node), [dim])
    # Along the joined axis, everything beside the longest operand is its padding.
    lengths = [value.shape[dim] for value in node.inputs]
    if all(isinstance(length, int) for length in lengths):
        main = lengths.index(max(lengths))
        yield Path(main, dim, dim, Link.window(1, 1, -sum(lengths[:main])))


@rule("conv_general_dilated")
def _convolution(node: Node) -> Iterable[Path]:
    params = node.params
    image, kernel, out = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Path(0, image[0], out[0])
    for i, stride in enumerate(params["window_strides"]):
        extent = params["rhs_dilation"][i] * (node.inputs[1].shape[kernel[2 + i]] - 1) + 1
        link = Link.window(extent, stride, -params["padding"][i][0], params["lhs_dilation"][i])
        yield Path(0, image[2 + i], out[2 + i], link)


@rule("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
@rule("select_and_gather_add")
def _window(node: Node) -> Iterable[Path]:
    params = node.params
    for dim, size in enumerate(params["window_dimensions"]):
        extent = params["window_dilation"][dim] * (size - 1) + 1
        start, spacing = -params["padding"][dim][0], params["base_dilation"][dim]
        link = Link.window(extent, params["window_strides"][dim], start, spacing)
        yield from (Path(i, dim, dim, link) for i in _all(node) if node.inputs[i].shape)


@rule("dot_general")
def _dot(node: Node) -> Iterable[Path]:
    contracted, batch = node.params["dimension_numbers"]
    out_dim = len(batch[0])
    for i in (0, 1):
        yield from (Path(i, dim, position) for position, dim in enumerate(batch[i]))
        for dim in _others(len(node.inputs[i].shape), [*contracted[i], *batch[i]]):
            yield Path(i, dim, out_dim)
            out_dim += 1


@rule("gather")
def _gather(node: Node) -> Iterable[Path]:
    numbers, shape = node.params["dimension_numbers"], node.inputs[0].shape
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    for dim, out_dim in zip(_others(len(shape), dropped), numbers.offset_dims, strict=True):
        if node.params["slice_sizes"][dim] == shape[dim] and dim not in numbers.start_index_map:
            yield Path(0, dim, out_dim)
    # Looking up a table at each position is local.
    out_dims = _others(len(node.outputs[0].shape), numbers.offset_dims)
    yield from (Path(1, dim, out_dim) for dim, out_dim in enumerate(out_dims))
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    yield from (Path(0, dim, out_dims[index_dim]) for dim, index_dim in pairs)


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(node: Node) -> Iterable[Path]:
    numbers, (target, _, updates) = node.params["dimension_numbers"], node.inputs
    dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    dims = _others(len(target.shape), dropped)
    for dim, update_dim in zip(dims, numbers.update_window_dims, strict=True):
        whole = target.shape[dim] == updates.shape[update_dim]
        if whole and dim not in numbers.scatter_dims_to_operand_dims:
            yield from (Path(0, dim, dim), Path(2, update_dim, dim))


@rule("recognised")
def _recognised(node: Node) -> Iterable[Path]:
    return node.params["paths"]
