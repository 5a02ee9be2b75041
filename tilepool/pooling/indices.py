"""Max pooling that reports where each maximum lies, and the unpooling that puts it back."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import MAX, index_dtype
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.shapes import resized
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.graph.calls import in_one_piece
from tilepool.graph.pooling import Unpooling
from tilepool.pooling.entry import as_array, as_mask, as_real
from tilepool.pooling.labelled import extremes_and_indices
from tilepool.pooling.stencils import Regular
from tilepool.pooling.winners import put_back
from tilepool.xla.fusion import may_be_sharded
from tilepool.xla.internals import zeros_like_aval

_MOST_TAPS_TRIED = 27


def max_pool_with_indices(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    remainder: str = "drop",
    axes: Ints | None = None,
    where: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`max_pool`, and the index of each maximum.

    Indices are flat and row-major over the pooled axes, from 0, as in PyTorch. A window that
    `where` leaves empty gets -1.

    Examples:
        >>> values, indices = tp.max_pool_with_indices(jnp.array([[1, 9], [9, 2]]), (1, 2))
        >>> values.tolist(), indices.tolist()
        ([[9], [9]], [[1], [2]])
    """
    x = as_real(x, "max_pool_with_indices")
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    return extremes_and_indices("max_pool_with_indices", MAX, windows, x, as_mask(where, x))


def max_unpool(
    values: ArrayLike, indices: ArrayLike, output_shape: Ints, *, axes: Ints | None = None
) -> Array:
    """Put each value at its index in an array of zeros: a partial inverse of max pooling.

    Where indices repeat, the last value stays and alone gets the gradient. An index out of range,
    or negative, is dropped.

    Args:
        values: Pooled values.
        indices: Their places, as `max_pool_with_indices` gives them.
        output_shape: The lengths of the pooled axes before pooling.
        axes: The pooled axes, as in `max_pool`.

    Examples:
        >>> x = jnp.array([1, 9, 2, 4])
        >>> tp.max_unpool(*tp.max_pool_with_indices(x, (2,)), x.shape).tolist()
        [0, 9, 0, 4]
    """
    values, indices = as_array(values), as_array(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"indices must be integers, but they are {indices.dtype}.\n"
            "The order of the arguments is max_unpool(values, indices, output_shape)."
        )
    if indices.shape != values.shape:
        raise ValueError(
            f"indices has shape {indices.shape}, but values has {values.shape}.\n"
            "Give each value one index."
        )
    lengths, axes = arguments.lengths_and_axes(
        "output_shape", output_shape, axes, values.shape, "unpool"
    )
    axes, plane = zip(*sorted(zip(axes, lengths, strict=True)), strict=True)
    call = Unpooling(_unpool, tuple(axis - values.ndim for axis in axes), plane)
    return in_one_piece(call, values, indices)[0]


@functools.partial(jax.jit, static_argnums=0)
def _unpool(lengths: tuple[tuple[int, int], ...], values: Array, indices: Array) -> Array:
    scattered = functools.partial(_scattered_over, lengths, values, indices)
    strides = [(axis, n, n // max(1, values.shape[axis])) for axis, n in lengths]
    windows = tuple(Windows(axis, n, s, s, 1, 0, values.shape[axis]) for axis, n, s in strides)
    is_plain = values.dtype.kind == "f" and indices.dtype.itemsize >= 4 and 0 not in values.shape
    if not (is_plain and 1 < math.prod(w.size for w in windows) <= _MOST_TAPS_TRIED):
        return scattered()
    if may_be_sharded(jax.typeof(values)):  # The devices would have to agree on a way.
        return scattered()
    # A CPU scatters one element at a time, which indices from windows that lie apart do not need.
    shape = resized((1,) * values.ndim, *zip(*lengths, strict=True))
    labels = lax.iota(index_dtype(math.prod(shape)), math.prod(shape)).reshape(shape)
    on_cpu = functools.partial(put_back, Regular(windows, True), labels, values, indices, scattered)
    return lax.platform_dependent(cpu=on_cpu, default=scattered)


def _scattered_over(lengths: Sequence[tuple[int, int]], values: Array, indices: Array) -> Array:
    axes, plane = zip(*lengths, strict=True)
    first, size = axes[0], math.prod(plane)
    together = range(first, first + len(axes))

    def flat(x: Array) -> Array:
        x = jnp.moveaxis(x, axes, together)
        return lax.collapse(x, together.start, together.stop)

    y = _placed(first, size, flat(values), flat(indices).astype(index_dtype(size)))
    return jnp.moveaxis(y.reshape(*y.shape[:first], *plane, *y.shape[first + 1 :]), together, axes)


def _scattered(axis: int, size: int, updates: Array, places: Array, scatter: Any) -> Array:
    """Scatter into zeros along one axis, dropping what is out of range."""
    others = tuple(dim for dim in range(updates.ndim) if dim != axis)
    numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), others, others)
    shape = (*updates.shape[:axis], size, *updates.shape[axis + 1 :])
    zeros = zeros_like_aval(jax.typeof(updates).update(shape=shape))
    return scatter(zeros, places[..., None], updates, numbers, mode="drop")


def _without_repeats(axis: int, size: int, places: Array) -> Array:
    """`places`, with all but the last of each repeat moved out of range."""
    numbers = lax.broadcasted_iota(places.dtype, places.shape, axis)
    last = _scattered(axis, size, numbers, places, lax.scatter_max)
    return jnp.where(jnp.take_along_axis(last, places, axis, mode="clip") == numbers, places, size)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _placed(axis: int, size: int, values: Array, places: Array) -> Array:
    # A CPU scatters in order, so the last repeat wins by itself.
    places = lax.platform_dependent(
        places, cpu=lambda p: p, default=functools.partial(_without_repeats, axis, size)
    )
    return _scattered(axis, size, values, places, lax.scatter)


@_placed.defjvp
def _placed_tangent(axis: int, size: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    places = _without_repeats(axis, size, primals[1])
    return _placed(axis, size, *primals), _scattered(
        axis, size, tangents[0], places, lax.scatter_add
    )
