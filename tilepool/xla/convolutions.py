"""Keeps convolutions fast inside a loop on the CPU.

There XLA does not change their layout, and any but NHWC, HWIO, NHWC is ten times slower. Every
backward pass has such a layout, and so has every channels-first network.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.shapes import resized
from tilepool.xla.fusion import in_a_branch
from tilepool.xla.internals import ClosedJaxpr, JaxprEqn, Primitive, lower_as
from tilepool.xla.jaxprs import has_equation, inner_jaxprs, is_jaxpr, opened

_MOST_COPIES = 13  # Of an activation, to lay its taps side by side. A 7 x 7 stem needs 49 / 4.
_MOST_PLANE_COPIES = 5


def _channels_last(
    image: Array, kernel: Array, *, dimension_numbers: Any, backward: bool, **params: Any
) -> Array:
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = dimension_numbers
    result, order = None, [out_n, *out_space, out_c]
    is_sharded = any(any(jax.typeof(operand).sharding.spec) for operand in (image, kernel))
    if backward and n > c and not is_sharded:  # A weight's gradient swaps batch and channels.
        x, cotangent = image.transpose(c, *space, n), kernel.transpose(i, *taps, o)
        result = _weight_gradient(x, cotangent, params)
    if result is None:
        if sharding := params["out_sharding"]:
            spec = [*sharding.spec, *[None] * image.ndim]
            params["out_sharding"] = sharding.update(spec=jax.P(*(spec[dim] for dim in order)))
        image, kernel = image.transpose(n, *space, c), kernel.transpose(*taps, i, o)
        is_special = is_sharded or image.size == 0
        convolve = _convolved if is_special else _fastest(kernel.shape[:-2], params)
        result = convolve(image, kernel, params)
    return result.transpose(np.argsort(order))


def _fastest(taps: Sequence[int], params: Mapping[str, Any]) -> Callable[..., Array]:
    if _fills_blocks(taps, params):
        return _block_by_block
    return _plane_by_plane if _plane_copies(taps, params) else _convolved


def forward_copies(taps: Sequence[int], params: Mapping[str, Any]) -> tuple[float, float]:
    """How often a convolution with `taps` copies its input, and its result."""
    return (1, 1) if _fills_blocks(taps, params) else (1 + _plane_copies(taps, params), 0)


def _convolved(image: Array, kernel: Array, params: Mapping[str, Any]) -> Array:
    rank = image.ndim
    nhwc, hwio = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    # jaxlib 0.11 reads outside the image if a convolution crops one end and pads the other.
    axes = list(zip(params["padding"], params["lhs_dilation"], strict=True))
    crops = [min(low, 0) * (dilation == 1) for (low, _), dilation in axes]
    rest = tuple((low - crop, high) for ((low, high), _), crop in zip(axes, crops, strict=True))
    return lax.conv_general_dilated_p.bind(
        image[:, *(slice(-crop, None) for crop in crops)],
        kernel,
        dimension_numbers=lax.ConvDimensionNumbers(nhwc, hwio, nhwc),
        **{**params, "padding": rest},
    )


def is_grouped(params: Mapping[str, Any]) -> bool:
    return params["feature_group_count"] * params["batch_group_count"] != 1


def _fills_blocks(taps: Sequence[int], params: Mapping[str, Any]) -> bool:
    """Whether it is a transposed convolution whose stride is its size, as in a U-Net."""
    return (
        tuple(taps) == tuple(params["lhs_dilation"])
        and {*params["window_strides"], *params["rhs_dilation"]} == {1} != set(taps)
        and tuple(params["padding"]) == tuple((k - 1, k - 1) for k in taps)
        and not is_grouped(params)
    )


def _block_by_block(image: Array, kernel: Array, params: Mapping[str, Any]) -> Array:
    """Each pixel makes its own block, so nothing is multiplied by the zeros between pixels."""
    (batch, *lengths, _), (*taps, _, channels) = image.shape, kernel.shape
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    rank = len(taps)
    blocks = jnp.tensordot(image, jnp.flip(kernel, range(rank)), (-1, -2), **options)
    interleaved = (1 + axis + side for axis in range(rank) for side in (0, rank))
    shape = batch, *(n * k for n, k in zip(lengths, taps, strict=True)), channels
    return blocks.transpose(0, *interleaved, -1).reshape(shape)


def _plane_copies(taps: Sequence[int], params: Mapping[str, Any]) -> float:
    """How often a convolution copies its input to run plane by plane, or 0 if it does not."""
    if len(taps) != 3 or is_grouped(params):
        return 0
    copies = taps[0] * params["lhs_dilation"][0] / params["window_strides"][0]
    return copies if copies <= _MOST_PLANE_COPIES else 0


def _plane_by_plane(image: Array, kernel: Array, params: Mapping[str, Any]) -> Array:
    """A 3-d convolution as a 2-d one, which is up to six times faster.

    The planes become a batch, and the taps across them become channels.
    """
    per_axis = "padding", "lhs_dilation", "rhs_dilation", "window_strides"
    planes = _planes_side_by_side(image, len(kernel), *(params[name][0] for name in per_axis))
    flat = {**params, **{name: params[name][1:] for name in per_axis}, "out_sharding": None}
    kernel = lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)
    result = _convolved(lax.collapse(planes, 0, 2), kernel, flat)
    return result.reshape(*planes.shape[:2], *result.shape[1:])


def _planes_side_by_side(
    image: Array, size: int, padding: tuple[int, int], spacing: int, dilation: int, stride: int
) -> Array:
    """In one gather, where slices would each be a copy before they are joined."""
    last, taps = (image.shape[1] - 1) * spacing, np.arange(size) * dilation
    read = np.arange(-padding[0], last + padding[1] + 1 - taps[-1], stride)[:, None] + taps
    exists = (read >= 0) & (read <= last) & (read % spacing == 0)
    sources = (read.clip(0, last) // spacing).astype(np.int32)[..., None]
    numbers = lax.GatherDimensionNumbers((0, 2, 3, 5), (1,), (1,))
    one_plane = resized(image.shape, [1], [1])
    planes = lax.gather(image, sources, numbers, one_plane, mode="promise_in_bounds")
    planes = jnp.where(exists[None, :, None, None, :, None], planes, np.zeros((), image.dtype))
    return lax.collapse(planes, -2)


def weight_gradient_copies(taps: Sequence[int], strides: Sequence[int]) -> tuple[float, float]:
    """How often the gradient of a kernel with `taps` copies its input, and its cotangent."""
    split = int(len(taps) > 1 and strides[0] == 1)
    copies = math.prod(taps[split:]) / math.prod(strides), taps[0] if split else 1
    return copies if max(copies) <= _MOST_COPIES else (0, 0)


def _weight_gradient(x: Array, cotangent: Array, params: Any) -> Array | None:
    """A convolution whose window is a whole cotangent, as one matrix product, if it is one.

    That is two to six times faster. To copy less, the taps along the first axis shift the
    cotangent, and the others shift the input.
    """
    steps, strides, windows = (
        params["window_strides"],
        params["rhs_dilation"],
        cotangent.shape[1:-1],
    )
    counts = params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]
    if set(counts) != {1} or not all(isinstance(n, int) and n for n in x.shape + cotangent.shape):
        return None
    lengths = [n + sum(ends) for n, ends in zip(x.shape[1:], params["padding"], strict=False)]
    reaches = [(n - 1) * stride + 1 for n, stride in zip(windows, strides, strict=True)]
    firsts = [range(0, n - r + 1, d) for n, r, d in zip(lengths, reaches, steps, strict=True)]
    split = int(len(windows) > 1 and strides[0] == 1)
    taps, shifts = list(itertools.product(*firsts[split:])), firsts[0] if split else [0]
    copies = max(len(shifts), len(taps) / math.prod(strides))
    if copies > _MOST_COPIES or not 0 < len(taps) * len(shifts) < math.prod(windows):
        return None
    whole, spare = (slice(None),) * (1 + split), (lengths[0] - windows[0]) * split
    rows = list(zip(reaches, strides, strict=True))[split:]
    regions = [[slice(i, i + r, s) for i, (r, s) in zip(tap, rows, strict=True)] for tap in taps]
    options = {name: params[name] for name in ("precision", "preferred_element_type")}

    def multiply(x: Array, cotangent: Array) -> Array:
        x = _padded(x, [(0, 0), *params["padding"]])
        left = jnp.concatenate([x[*whole, *region] for region in regions], -1)
        right = jnp.concatenate([_padded(cotangent, [(0, 0), (i, spare - i)]) for i in shifts], -1)
        return lax.dot(lax.collapse(left, 0, -1).T, lax.collapse(right, 0, -1), **options)

    # Left to itself, XLA would make every layer's copies before it needs the first.
    product = in_a_branch(multiply, x, cotangent).reshape(len(taps), x.shape[-1], len(shifts), -1)
    return product.transpose(1, 2, 0, 3).reshape(x.shape[-1], *map(len, firsts), -1)


def _padded(x: Array, ends: Sequence[tuple[int, int]]) -> Array:
    config = [(*pair, 0) for pair in ends] + [(0, 0, 0)] * (x.ndim - len(ends))
    return lax.pad(x, np.zeros((), x.dtype), config)


_channels_last_p = Primitive("channels_last_convolution")
_channels_last_p.def_effectful_abstract_eval(
    lambda *types, backward, **params: lax.conv_general_dilated_p.abstract_eval(*types, **params)
)
lower_as(_channels_last_p, _channels_last)


def with_channels_last(value: Any, backward: bool = False) -> Any:
    """A jaxpr, or any parameter that holds some, with every convolution in the fast layout."""
    if isinstance(value, tuple) and any(map(is_jaxpr, value)):
        return tuple(with_channels_last(entry, backward) for entry in value)
    # JAX lowers a jaxpr once for all its calls, but a copy of it anew.
    if not (is_jaxpr(value) and has_equation(value, _is_a_convolution)):
        return value
    jaxpr, consts = opened(value)
    jaxpr = jaxpr.replace(eqns=[_rewritten(eqn, backward) for eqn in jaxpr.eqns])
    return ClosedJaxpr(jaxpr, consts) if isinstance(value, ClosedJaxpr) else jaxpr


def _is_a_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


def _rewritten(eqn: JaxprEqn, backward: bool) -> JaxprEqn:
    backward = backward or "transpose" in str(eqn.source_info.name_stack)
    if _is_a_convolution(eqn):
        return eqn.replace(primitive=_channels_last_p, params={**eqn.params, "backward": backward})
    # Exact tiling inside a tile has yet to read its own convolutions.
    if any(True for _ in inner_jaxprs(eqn.params)) and eqn.primitive.name != "tilepool_exact":
        return eqn.replace(
            params={k: with_channels_last(v, backward) for k, v in eqn.params.items()}
        )
    return eqn
