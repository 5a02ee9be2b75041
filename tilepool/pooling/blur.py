"""Anti-aliased subsampling."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import MOST_UNROLLED, SUM, Index, along, fold, narrowed, take, widened
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.clipping import without_idle_steps
from tilepool.geometry.windows import Windows, lay_windows
from tilepool.pooling.entry import as_array, pooled
from tilepool.pooling.stencils import Regular
from tilepool.pooling.taps import gathered
from tilepool.xla.fusion import apart, on_each_backend
from tilepool.xla.linear import linear

_MOST_FUSED_TAPS = 5
_LONGEST_EXACT = 1024  # Longer filters would take long to work out in whole numbers.


def blur_pool(
    x: ArrayLike, window_shape: Ints, strides: Ints, *, axes: Ints | None = None
) -> Array:
    """A binomial filter with reflected edges, then subsampling (Zhang 2019, arXiv:1904.11486).

    An axis of length `n` becomes `ceil(n / stride)`. Floats keep their dtype, and integers give
    floats.

    Args:
        x: An array of any rank.
        window_shape: The filter's length along each axis: 3 is [1, 2, 1] / 4.
        strides: Steps between the samples that are kept.
        axes: The pooled axes, as in `max_pool`.

    Examples:
        >>> tp.blur_pool(jnp.array([0, 4, 8, 0, 4]), (3,), 2).tolist()
        [2.0, 5.0, 2.0]
    """
    x = as_array(x)
    sizes, axes = arguments.lengths_and_axes("window_shape", window_shape, axes, x.shape, "pool")
    padding = [((k - 1) // 2, k // 2) for k in sizes]
    windows = lay_windows(x.shape, sizes, strides, padding, 1, "drop", axes)
    return pooled("blur_pool", _blur_pool, windows, (), x, mirrored=True)


@functools.partial(jax.jit, static_argnums=0)
def _blur_pool(windows: tuple[Windows, ...], x: Array) -> Array:
    def kernel(on_cpu: bool) -> Array:
        y = widened(x)
        for w in reversed(windows):
            y = _blurred_along(w, on_cpu, y)
        return y

    return narrowed(on_each_backend(kernel), x)


def _blurred_along(w: Windows, on_cpu: bool, x: Array) -> Array:
    # Taps that lie a period of the reflection apart read the same element, so they are merged.
    period = _period(w.length)
    weights = _binomial(w.size, min(w.size, period)).astype(x.dtype)
    w = without_idle_steps(dataclasses.replace(w, size=len(weights), start=-(-w.start % period)))
    if w.size > MOST_UNROLLED or not on_cpu:
        # The way back from reflected taps is a scatter, of about the square of their number.
        x = _with_reflections(x, w)
        w = dataclasses.replace(w, start=0, length=w.stop - w.start)
    maps = [functools.partial(f, Regular((w,), on_cpu), weights) for f in (_filter, _share)]
    if on_cpu or w.size > _MOST_FUSED_TAPS:
        maps = [functools.partial(apart, on_cpu, own) for own in maps]
    return linear(maps[0], maps[1], x)


def _with_reflections(x: Array, w: Windows) -> Array:
    """All that the windows read, from slices, whose gradient needs no scatter."""
    ends = [(-w.start, max(0, w.stop - w.length)) if a == w.axis else (0, 0) for a in range(x.ndim)]
    return lax.slice_in_dim(jnp.pad(x, ends, "reflect"), 0, w.stop - w.start, axis=w.axis)


def _binomial(size: int, period: int) -> np.ndarray:
    """The filter of `size` taps, with those that lie `period` apart added up."""
    if size <= _LONGEST_EXACT:
        weights = [math.comb(size - 1, i) / 2 ** (size - 1) for i in range(size)]
        return np.bincount(np.arange(size) % period, weights)
    # The filter is [1, 1] / 2 applied size - 1 times, which in the spectrum is a power.
    frequencies = np.arange(period // 2 + 1)
    with np.errstate(divide="ignore"):
        log_gain = np.log1p(-(np.sin(np.pi * frequencies / period) ** 2)) / 2
    half_turns = frequencies * ((size - 1) % (2 * period)) % (2 * period) / period
    spectrum = np.exp(float(size - 1) * log_gain) * np.exp(-1j * np.pi * half_turns)
    return np.fft.irfft(spectrum, period).clip(0)


def _period(length: int) -> int:
    return max(1, 2 * length - 2)


def _reflected(positions: Any, length: int) -> Any:
    return length - 1 - abs(positions % _period(length) - (length - 1))


def _filter(stencil: Regular, table: np.ndarray, x: Array) -> Array:
    (w,), weights = stencil.windows, jnp.asarray(table)

    def term(tap: Index) -> Array:
        if not stencil.on_cpu:
            return weights[tap] * stencil.tap(x, tap)[0]
        positions = _reflected(w.starts(jnp.arange(w.count)) + tap, w.length)
        return weights[tap] * gathered(x, {w.axis: positions}, on_cpu=True)

    return fold(SUM, w.size, term)


def _share(stencil: Regular, weights: np.ndarray, cotangent: Array) -> Array:
    """Spread as if the padding were zeros, then add what the few outer windows reflect."""
    (w,) = stencil.windows
    starts = w.starts(np.arange(w.count))

    def weighted(tap: Array | np.ndarray, share: Array) -> Array:
        weight = weights[tap] if isinstance(tap, np.ndarray) else jnp.asarray(weights)[tap]
        return jnp.where(tap >= 0, weight * share, 0)

    gradient = stencil.spread(weighted, (cotangent,), ())
    if w.complete:
        return gradient
    outer = np.flatnonzero((starts < 0) | (starts + w.size > w.length))
    positions = starts[outer, None] + np.arange(w.size)
    rows, taps = np.nonzero((positions < 0) | (positions >= w.length))
    shares = take(cotangent, outer[rows], w.axis) * along(w.axis, cotangent.ndim, weights[taps])
    others = tuple(dim for dim in range(gradient.ndim) if dim != w.axis)
    numbers = lax.ScatterDimensionNumbers(others, (w.axis,), (w.axis,))
    return lax.scatter_add(
        gradient, _reflected(positions[rows, taps], w.length)[:, None], shares, numbers
    )
