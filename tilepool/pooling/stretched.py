"""Pooling to a given output shape, with windows stretched to cover the input."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tilepool.arrays import MAX, SUM, Monoid, along, narrowed, widened
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape
from tilepool.geometry.windows import Windows
from tilepool.graph.calls import being_read
from tilepool.graph.pooling import reduce_bins, reduce_taps
from tilepool.pooling.chains import longest_rows_first, stencils_for
from tilepool.pooling.entry import as_array, as_real
from tilepool.pooling.listed import Listed
from tilepool.pooling.stencils import Stencil
from tilepool.pooling.totals import sums
from tilepool.pooling.winners import extremes
from tilepool.xla.fusion import on_each_backend

type Counts = tuple[tuple[int, int], ...]  # (axis, windows), in the order of the axes.


def _counts(x: Array, output_shape: Ints, axes: Ints | None) -> Counts:
    lengths, axes = arguments.lengths_and_axes("output_shape", output_shape, axes, x.shape, "pool")
    if empty := [axis for axis in axes if x.shape[axis] == 0]:
        raise ValueError(
            f"Axis {empty[0]} of shape {x.shape} is empty, so no window holds an element."
        )
    return tuple(zip(axes, lengths, strict=True))


def _bins(n: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    edges = np.arange(count + 1) * n
    return edges[:-1] // count, ceil_div(edges[1:], count)


def _adaptive_stencils(shape: Shape, counts: Counts, on_cpu: bool) -> list[Stencil]:
    even = [
        Windows(axis, shape[axis], shape[axis] // m, shape[axis] // m, 1, 0, m)
        for axis, m in counts
        if shape[axis] % m == 0
    ]
    if len(even) == len(counts):
        return stencils_for(even, shape, on_cpu)
    stencils: list[Stencil] = []
    for axis, m in reversed(counts):
        n, (starts, stops) = shape[axis], _bins(shape[axis], m)
        depth = (
            np.searchsorted(starts, starts, "right") - np.searchsorted(stops, starts, "right")
        ).max()
        size = (stops - starts).max()
        listed = Listed(
            jnp.asarray(starts), jnp.asarray(stops), axis, n, int(size), int(depth), on_cpu
        )
        stencils += (
            stencils_for([w for w in even if w.axis == axis], shape, on_cpu)
            if n % m == 0
            else [listed]
        )
    return stencils


def adaptive_avg_pool(x: ArrayLike, output_shape: Ints, *, axes: Ints | None = None) -> Array:
    """The mean of each of `m` bins along an axis of `n`, as in PyTorch.

    Bin `i` runs from `floor(i * n / m)` to `ceil((i + 1) * n / m)`, also where `m > n`.

    Args:
        x: An array of any rank. Floats keep their dtype, and integers give floats.
        output_shape: The length of each pooled axis in the result.
        axes: The pooled axes, as in `max_pool`.

    Examples:
        >>> tp.adaptive_avg_pool(jnp.arange(1, 6), (3,)).tolist()
        [1.5, 3.0, 4.5]
    """
    x = as_array(x)
    return _adaptive_mean(tuple(sorted(_counts(x, output_shape, axes))), x)


@functools.partial(jax.jit, static_argnums=0)
def _adaptive_mean(counts: Counts, x: Array) -> Array:
    y = widened(x).mean([axis for axis, m in counts if m == 1], keepdims=True)
    counts = tuple((axis, m) for axis, m in counts if m > 1)

    def bin_sizes(axis: int, count: int) -> Array | int:
        if x.shape[axis] % count == 0:
            return x.shape[axis] // count
        starts, stops = _bins(x.shape[axis], count)
        return along(axis, x.ndim, jnp.asarray(stops - starts, y.dtype))

    def divided(total: Array) -> Array:
        return total / math.prod((bin_sizes(*pair) for pair in counts), start=1.0)

    def in_stencils(on_cpu: bool) -> Array:
        return sums(y, longest_rows_first(_adaptive_stencils(y.shape, counts, on_cpu)), divided)

    if being_read.value:
        return narrowed(divided(_in_plain_bins(SUM, y, counts)), x)
    return narrowed(on_each_backend(in_stencils), x)


def _in_plain_bins(monoid: Monoid, x: Array, counts: Counts) -> Array:
    """For exact tiling, which cannot lay these windows over a part of the input."""
    for axis, m in reversed(counts):
        x = reduce_bins(monoid, x, axis, *_bins(x.shape[axis], m))
    return x


def adaptive_max_pool(x: ArrayLike, output_shape: Ints, *, axes: Ints | None = None) -> Array:
    """The maximum of each bin of `adaptive_avg_pool`, with the rules of `max_pool`.

    Examples:
        >>> tp.adaptive_max_pool(jnp.array([1, 5, 2, 4, 3]), (2,)).tolist()
        [5, 4]
    """
    x = as_real(x, "adaptive_max_pool")
    return _adaptive_max(tuple(sorted(_counts(x, output_shape, axes))), x)


@functools.partial(jax.jit, static_argnums=0)
def _adaptive_max(counts: Counts, x: Array) -> Array:
    if being_read.value:
        return _in_plain_bins(MAX, x, counts)
    stencils = functools.partial(_adaptive_stencils, x.shape, counts)
    return on_each_backend(lambda on_cpu: extremes(MAX, x, None, stencils(on_cpu)))


def fractional_max_pool(
    x: ArrayLike, window_shape: Ints, output_shape: Ints, *, key: Array, axes: Ints | None = None
) -> Array:
    """Max pooling by a fractional factor (Graham 2014, arXiv:1412.6071).

    Window `i` of `m` starts at `floor(i * (n - k) / (m - 1) + u)`, so the first and the last are
    flush with the ends. `key` draws one `u` in [0, 1) for each axis, which the batch and the
    channels share. Use `jax.vmap` over keys for a draw per example.

    Args:
        x: An array of any rank and any real dtype.
        window_shape: One length per pooled axis.
        output_shape: The length of each pooled axis in the result, at most `n - k + 1`.
        key: A random key.
        axes: The pooled axes, as in `max_pool`.

    Examples:
        >>> x = jnp.ones((8, 25, 25, 3))
        >>> tp.fractional_max_pool(x, (2, 2), (18, 18), key=jax.random.key(0)).shape
        (8, 18, 18, 3)
    """
    x = as_real(x, "fractional_max_pool")
    sizes, axes = arguments.lengths_and_axes("window_shape", window_shape, axes, x.shape, "pool")
    rows = [(*count, k) for count, k in zip(_counts(x, output_shape, axes), sizes, strict=True)]
    for axis, m, k in rows:
        if m + k - 1 > x.shape[axis]:
            raise ValueError(
                f"output_shape asks for {m} windows of {k} along axis {axis}, whose length "
                f"{x.shape[axis]} has room for {max(0, x.shape[axis] - k + 1)}.\n"
                "Use a smaller output_shape or window_shape."
            )
    return _fractional_max(tuple(sorted(rows)), x, key)


@functools.partial(jax.jit, static_argnums=0)
def _fractional_max(rows: tuple[tuple[int, int, int], ...], x: Array, key: Array) -> Array:
    gaps = np.array([max(1, m - 1) for _, m, _ in rows])
    # Only `u` times the number of gaps matters, and in whole numbers nothing is rounded.
    draws = jax.random.randint(key, gaps.shape, 0, gaps)
    stencils = []
    for (axis, m, k), gap, draw in reversed(list(zip(rows, gaps, draws, strict=True))):
        n = x.shape[axis]
        earliest, rest = np.divmod((np.arange(m) + (m == 1)) * (n - k), gap)
        starts = jnp.asarray(earliest + (rest + draw) // gap)
        if being_read.value:  # The taps that a window can have are known before the draw.
            taps = earliest[:, None] + np.arange(k + 1)
            x = reduce_taps(
                MAX, x, axis, taps, (taps >= starts[:, None]) & (taps < starts[:, None] + k)
            )
        else:
            depth = min(m, ceil_div(k, max(1, (n - k) // int(gap))))
            stencils.append(functools.partial(Listed, starts, starts + k, axis, n, k, depth))
    if not stencils:
        return x
    return on_each_backend(lambda cpu: extremes(MAX, x, None, [make(cpu) for make in stencils]))
