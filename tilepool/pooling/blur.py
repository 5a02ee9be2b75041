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

from tilepool.annotation import Annotation, annotate
from tilepool.arrays import SUM, along, fold, narrowed, take, take_rows, widened
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Windows, lay_windows
from tilepool.pooling.entry import as_array
from tilepool.pooling.linear import linear
from tilepool.pooling.stencils import Regular
from tilepool.xla.fusion import unfused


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
    return _blur_pool(lay_windows(x.shape, sizes, strides, padding, 1, "drop", axes), x)


@functools.partial(jax.jit, static_argnums=0)
def _blur_pool(windows: tuple[Windows, ...], x: Array) -> Array:
    y = widened(x)
    for w in reversed(windows):
        forward, back = (
            functools.partial(unfused, functools.partial(f, w)) for f in (_filter, _share)
        )
        y = linear(forward, back, y)
    # At the far end, an even filter's reflection reaches one element further back than it does.
    links = tuple(
        (w.axis - x.ndim, dataclasses.replace(w.link, low=-(w.size // 2))) for w in windows
    )
    return annotate(narrowed(y, x), [x], Annotation("blur_pool", "values", links))


def _binomial(size: int, dtype: Any) -> np.ndarray:
    return np.array([math.comb(size - 1, i) / 2 ** (size - 1) for i in range(size)], dtype)


def _reflected(positions: Any, length: int) -> Any:
    return length - 1 - abs(positions % max(1, 2 * length - 2) - (length - 1))


def _filter(w: Windows, x: Array) -> Array:
    weights, starts = jnp.asarray(_binomial(w.size, x.dtype)), w.starts(jnp.arange(w.count))

    def term(tap: Any) -> Array:
        return weights[tap] * take_rows(x, _reflected(starts + tap, w.length), w.axis)

    return fold(SUM, w.size, term)


def _share(w: Windows, cotangent: Array) -> Array:
    """Spread as if the padding were zeros, then add what the few outer windows reflect."""
    weights, starts = _binomial(w.size, cotangent.dtype), w.starts(np.arange(w.count))

    def weighted(tap: Array | np.ndarray, share: Array) -> Array:
        weight = weights[tap] if isinstance(tap, np.ndarray) else jnp.asarray(weights)[tap]
        return jnp.where(tap >= 0, weight * share, 0)

    gradient = Regular((w,)).spread(weighted, (cotangent,), ())
    outer = np.flatnonzero((starts < 0) | (starts + w.size > w.length))
    positions = starts[outer, None] + np.arange(w.size)
    rows, taps = np.nonzero((positions < 0) | (positions >= w.length))
    shares = take(cotangent, outer[rows], w.axis) * along(w.axis, cotangent.ndim, weights[taps])
    others = tuple(dim for dim in range(gradient.ndim) if dim != w.axis)
    numbers = lax.ScatterDimensionNumbers(others, (w.axis,), (w.axis,))
    return lax.scatter_add(
        gradient, _reflected(positions[rows, taps], w.length)[:, None], shares, numbers
    )
