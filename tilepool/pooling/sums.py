"""Sum and mean pooling."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tilepool.arrays import SUM, Monoid, along, in_whole_bytes, index_dtype, narrowed, widened
from tilepool.geometry.arguments import Ints
from tilepool.geometry.clipping import clipped, is_sparse, trimmed
from tilepool.geometry.link import ceil_div
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.pooling.chains import with_stencils
from tilepool.pooling.entry import (
    as_array,
    as_mask,
    long_windows,
    pooled,
    pooled_by_monoid,
    presence,
    readable,
)
from tilepool.pooling.totals import sums


def sum_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    remainder: str = "drop",
    axes: Ints | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The sum of each window, with the arguments of `max_pool`.

    Sums have at least 32 bits. Floats keep their dtype, and integers follow `jnp.sum`.

    Examples:
        >>> tp.sum_pool(jnp.array([200, 200, 1, 2], jnp.uint8), (2,)).tolist()
        [400, 3]
    """
    x = as_array(x)
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    return _sum_pool(windows, x, as_mask(where, x))


def avg_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    remainder: str = "drop",
    axes: Ints | None = None,
    where: ArrayLike | None = None,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window, with the arguments of `max_pool`.

    Padding counts as zeros unless `count_include_pad` is false. The overhang of a `"partial"`
    window never counts. Floats keep their dtype, and integers give floats. A window that `where`
    leaves empty gives NaN.

    Examples:
        >>> tp.avg_pool(jnp.arange(1, 6), (2,), remainder="partial").tolist()
        [1.5, 3.5, 5.0]
    """
    x = as_array(x)
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    return _avg_pool(windows, bool(count_include_pad), x, as_mask(where, x))


def window_sums(x: Array, windows: Sequence[Windows], mask: Array | None = None) -> Array:
    x = x if mask is None else jnp.where(mask, x, 0)
    return pooled_by_monoid("sum_pool", _sums, SUM, tuple(windows), x)


def _sums(windows: Sequence[Windows], _: Monoid, x: Array) -> Array:
    return _divided_sums(windows, 1, x)


def _divided_sums(windows: Sequence[Windows], divisor: float, x: Array) -> Array:
    def divided(y: Array) -> Array:
        return y if divisor == 1 else y / divisor

    kernel = functools.partial(sums, readable(x, windows), divided=divided)
    return with_stencils(windows, x.shape, kernel)


@functools.partial(jax.jit, static_argnums=0)
def _sum_pool(windows: tuple[Windows, ...], x: Array, mask: Array | None) -> Array:
    floats = jnp.issubdtype(x.dtype, jnp.inexact)
    wide = widened(x) if floats else x.astype(jax.eval_shape(jnp.sum, in_whole_bytes(x)).dtype)
    return narrowed(window_sums(wide, windows, mask), x)


def _counts_with_padding(w: Windows, dtype: DTypeLike) -> Array:
    counts = np.full(w.count, float(w.size))
    counts[-1] = ceil_div(w.extent - w.overhang, w.dilation)
    return jnp.asarray(counts, dtype)


def _counts_without_padding(w: Windows, dtype: DTypeLike) -> Array:
    w = trimmed(w)
    if is_sparse(w):
        return jnp.asarray(clipped(w).sizes, dtype)
    numbers = jnp.arange(w.count, dtype=index_dtype(w.stop - w.start))
    return w.taps_within(numbers, 0, w.length).astype(dtype)


def _tap_counts(windows: Sequence[Windows], with_padding: bool, like: Array) -> Array | float:
    counts: Array | float = 1.0
    counts_along = _counts_with_padding if with_padding else _counts_without_padding
    for w in windows:
        if w.complete or (with_padding and not w.overhang):
            counts *= w.size
        else:
            counts *= along(w.axis, like.ndim, counts_along(w, like.dtype))
    return counts


@functools.partial(jax.jit, static_argnums=(0, 1))
def _avg_pool(
    windows: tuple[Windows, ...], with_padding: bool, x: Array, mask: Array | None
) -> Array:
    wide = widened(x)
    counts = _tap_counts(windows, with_padding, wide)
    if mask is None and isinstance(counts, float) and not long_windows(windows):
        return narrowed(pooled("avg_pool", _divided_sums, windows, (counts,), wide), x)
    total = window_sums(wide, windows, mask)
    present = presence(mask, x, windows)
    if present is None:
        mean = total / counts
    else:
        left = window_sums(present.astype(jnp.int32), windows).astype(total.dtype)
        counts = left + (counts - _tap_counts(windows, False, total))
        mean = jnp.where(left == 0, jnp.nan, total / jnp.where(left == 0, 1, counts))
    return narrowed(mean, x)
