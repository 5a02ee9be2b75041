"""`roi_align` and `roi_pool`, and the checks of their arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from tilepool.arrays import in_whole_bytes, index_dtype, narrowed, widened
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.pooling.entry import as_array, as_real
from tilepool.pooling.rois.align import Sampling, aligned_means
from tilepool.pooling.rois.maxima import bin_maxima
from tilepool.stores.source import as_jax_array

type Kernel = Callable[[Array, Array, Array], Array]


class _Layout(NamedTuple):
    """The pooled axes in the array's order, with the bins and the scale of each."""

    axes: tuple[int, ...]
    bins: tuple[int, ...]
    scales: tuple[float, ...]


def roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    output_shape: Ints,
    *,
    batch_index: ArrayLike | None = None,
    scale: float | Sequence[float] = 1.0,
    samples: int | None = 2,
    aligned: bool = True,
    axes: Ints | None = None,
) -> Array:
    """Cut each box into bins, and average interpolated samples in each (arXiv:1703.06870).

    The numbers are torchvision's, in any rank. Samples more than a pixel outside the image count
    as zero. Gradients reach `x`, and not the boxes.

    Args:
        x: An array of any rank. Floats keep their dtype, and integers give floats.
        boxes: An array of shape (count, 2, pooled axes), which may be traced: the low corner and
            the high one, in the order of the array's axes. In 2-d a box is `[[y0, x0], [y1, x1]]`.
        output_shape: The number of bins along each pooled axis.
        batch_index: Each box's place along the first axis of `x`, which the result then lacks.
            Negative ones count from the end. Without it, each box is cut from all of `x`.
        scale: Turns the boxes' coordinates into pixels of `x`; also one per axis.
        samples: Per bin and axis. With None, a bin takes one for each pixel that it spans.
        aligned: Whether pixel `i` has its centre at `i + 0.5`. If not, it has it at `i`, and boxes
            are at least a pixel long.
        axes: The pooled axes, as in `max_pool`.

    Returns:
        An array with an axis for the boxes, and then those of `x`. A traced box that is not
        finite, or whose `batch_index` is out of range, gives NaN.

    Examples:
        >>> x = jnp.arange(16.0).reshape(4, 4)
        >>> tp.roi_align(x, [[[0, 0], [2, 4]]], (1, 2)).tolist()
        [[[2.5, 4.5]]]
    """
    x = as_array(x)
    if samples is not None and arguments.integer("samples", samples, None) < 1:
        raise ValueError(f"samples={samples} is too few.\nFor one per pixel, pass samples=None.")
    layout = _layout(x, output_shape, axes, scale)
    corners, images = _checked_boxes(boxes, layout), _checked_images(batch_index, x, layout)
    return _roi_align(layout, samples and int(samples), bool(aligned), x, corners, images)


def roi_pool(
    x: ArrayLike,
    boxes: ArrayLike,
    output_shape: Ints,
    *,
    batch_index: ArrayLike | None = None,
    scale: float | Sequence[float] = 1.0,
    axes: Ints | None = None,
) -> Array:
    """The maximum of each bin of each box (arXiv:1504.08083), with the arguments of `roi_align`.

    The numbers are torchvision's, in any rank: corners are rounded to pixels, which the box then
    includes, and a bin outside the image gives 0. Dtypes, ties and NaN follow `max_pool`.

    Examples:
        >>> x = jnp.arange(16).reshape(4, 4)
        >>> tp.roi_pool(x, [[[0, 0], [1, 3]]], (1, 2)).tolist()
        [[[5, 7]]]
    """
    x = as_real(x, "roi_pool")
    layout = _layout(x, output_shape, axes, scale)
    return _roi_pool(
        layout, x, _checked_boxes(boxes, layout), _checked_images(batch_index, x, layout)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _roi_align(
    layout: _Layout,
    samples: int | None,
    aligned: bool,
    x: Array,
    boxes: Array,
    images: Array | None,
) -> Array:
    sampling = Sampling(tuple(x.shape[axis] for axis in layout.axes), layout.bins, samples)

    def kernel(rows: Array, images: Array, corners: Array) -> Array:
        starts, stops = jnp.unstack(corners - 0.5 * aligned, axis=1)
        sizes = stops - starts if aligned else (stops - starts).clip(1)
        return aligned_means(sampling, rows, images, starts, sizes)

    return narrowed(_in_boxes(kernel, layout, widened(x), boxes, images), x)


@functools.partial(jax.jit, static_argnums=0)
def _roi_pool(layout: _Layout, x: Array, boxes: Array, images: Array | None) -> Array:
    kernel = functools.partial(bin_maxima, tuple(x.shape[a] for a in layout.axes), layout.bins)
    # Floats are widened for the sums of their gradient.
    values = widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else in_whole_bytes(x)
    return _in_boxes(kernel, layout, values, boxes, images).astype(x.dtype)


def _in_boxes(
    kernel: Kernel, layout: _Layout, x: Array, boxes: Array, images: Array | None
) -> Array:
    """`kernel(rows, images, corners)`, with its result in the layout of `x`."""
    on_rows = functools.partial(_on_rows, kernel, layout)
    if not any(jax.typeof(array).sharding.mesh.explicit_axes for array in (x, boxes)):
        return on_rows(x, boxes, images)
    # A box may read any shard, so the compiler has to work out what travels.
    spec = [
        None if a in layout.axes else name for a, name in enumerate(jax.typeof(x).sharding.spec)
    ]
    spec, of_boxes = spec[images is not None :], jax.typeof(boxes).sharding.spec[0]
    sharding = jax.P(None if any(spec) else of_boxes, *spec)
    return jax.sharding.auto_axes(on_rows, out_sharding=sharding)(x, boxes, images)


def _on_rows(
    kernel: Kernel, layout: _Layout, x: Array, boxes: Array, images: Array | None
) -> Array:
    if images is None:
        x, axes, images = x[None], [axis + 1 for axis in layout.axes], jnp.zeros((), int)
    else:
        axes = list(layout.axes)
        _require_one_each(images, boxes)
    leading = range(1, 1 + len(axes))
    x = jnp.moveaxis(x, axes, leading)
    shape = (boxes.shape[0], *layout.bins, *x.shape[leading.stop :])
    if 0 in shape:
        return jnp.moveaxis(jnp.zeros_like(x, shape=shape), leading, axes)
    rows = x.reshape(math.prod(x.shape[: leading.stop]), math.prod(x.shape[leading.stop :]))
    corners = widened(lax.stop_gradient(boxes))
    corners = corners.astype(np.promote_types(corners.dtype, np.finfo(widened(x).dtype).dtype))
    corners = corners * np.array([[layout.scales]], corners.dtype)
    images, exists = _wrapped(images, x.shape[0], index_dtype(rows.shape[0]))
    is_valid = jnp.isfinite(corners).all((1, 2)) & jnp.broadcast_to(exists, shape[:1])
    corners = jnp.where(is_valid[:, None, None], corners, 0)
    y = kernel(*_varying_alike(rows, jnp.broadcast_to(images, shape[:1]), corners))
    invalid = np.array(np.nan if jnp.issubdtype(y.dtype, jnp.inexact) else 0, y.dtype)
    y = jnp.where(is_valid[:, None, None], y, invalid)
    return jnp.moveaxis(y.reshape(shape), leading, axes)


def _wrapped(images: Array, batch: int, dtype: DTypeLike) -> tuple[Array, Array]:
    """Places in the batch, counted from its start, and which of them exist."""
    least = -batch if jnp.issubdtype(images.dtype, jnp.signedinteger) else 0
    images = images.astype(dtype)
    return images % batch, (images >= least) & (images < batch)


def _varying_alike(*arrays: Array) -> list[Array]:
    """Inside `shard_map`, loops and hand-written transposes need that."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [lax.pcast(x, axes, to="varying") for x, axes in zip(arrays, missing, strict=True)]


def _layout(x: Array, output_shape: Ints, axes: Ints | None, scale: object) -> _Layout:
    bins, axes = arguments.lengths_and_axes("output_shape", output_shape, axes, x.shape, "pool")
    if empty := [axis for axis in axes if x.shape[axis] == 0]:
        raise ValueError(f"Axis {empty[0]} of shape {x.shape} is empty, so no box holds anything.")
    scales = arguments.per_axis("scale", arguments.positive_numbers("scale", scale), len(axes))
    return _Layout(*zip(*sorted(zip(axes, bins, scales, strict=True)), strict=True))


def _checked_boxes(boxes: ArrayLike, layout: _Layout) -> Array:
    corners, rank = as_jax_array("boxes", boxes), len(layout.axes)
    corners = corners.reshape(0, 2, rank) if corners.shape == (0,) else corners
    if corners.shape[1:] != (2, rank) or corners.dtype.kind in "bc":
        raise ValueError(
            f"boxes is {jax.typeof(corners).str_short()}, but it must hold real numbers in the "
            f"shape (count, 2, {rank}): two corners, in the order of the array's axes.\nRows of "
            "(x0, y0, x1, y1), as torchvision has them, become boxes[:, -4:].reshape(-1, 2, 2)"
            "[..., ::-1]. A fifth column before those is the batch_index."
        )
    if not isinstance(corners, jax.core.Tracer) and (bad := _not_finite(corners)):
        raise ValueError(f"boxes[{bad[0]}] is not finite.\nDrop it, or replace it with zeros.")
    return corners


def _not_finite(corners: Array) -> list[int]:
    """With NumPy, which gives an answer for constants under `jit` too."""
    return np.argwhere(~np.isfinite(np.asarray(corners)))[:, 0].tolist()


def _checked_images(batch_index: ArrayLike | None, x: Array, layout: _Layout) -> Array | None:
    if batch_index is None:
        return None
    images = as_jax_array("batch_index", batch_index)
    if 0 in layout.axes:
        raise ValueError(
            f"batch_index picks along axis 0 of shape {x.shape}, but that axis is pooled.\n"
            "Leave batch_index out, or name the pooled axes with axes."
        )
    if images.size and not jnp.issubdtype(images.dtype, jnp.integer):
        raise TypeError(
            f"batch_index must hold integers, but it is {images.dtype}.\nUse .astype(int)."
        )
    if isinstance(images, jax.core.Tracer) or not isinstance(x.shape[0], int):
        return images
    known = np.asarray(images, np.int64)
    if outside := known[(known < -len(x)) | (known >= len(x))].tolist():
        raise ValueError(
            f"batch_index holds {outside[0]}, but x has {len(x)} images.\n"
            "Give each box the place of its image along axis 0."
        )
    return images


def _require_one_each(images: Array, boxes: Array) -> None:
    if images.shape not in ((), boxes.shape[:1]):
        raise ValueError(
            f"batch_index has shape {images.shape}, but there are {boxes.shape[0]} boxes.\n"
            "Give one number for each box, or one for all."
        )
