"""Anti-aliased subsampling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Windows, lay_windows
from tilepool.pooling.entry import as_array, described
from tilepool.kernel_tools import SUM, fold, narrowed, unfused, widened
from tilepool.pooling.linear import linear
from tilepool.pooling.stages import Regular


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
        ends = [((w.size - 1) // 2, w.size // 2) if i == w.axis else (0, 0) for i in range(x.ndim)]
        padded = jnp.pad(y, ends, "reflect")
        inner = Windows(w.axis, padded.shape[w.axis], w.size, w.stride, 1, 0, w.count)
        maps = (functools.partial(unfused, fn) for fn in (_filter, _share))
        y = described(linear(*maps, padded, Regular((inner,))), "blur_pool", [inner], padded, None)
    return narrowed(y, x)


def _binomial(size: int, dtype: Any) -> np.ndarray:
    return np.array([math.comb(size - 1, i) / 2 ** (size - 1) for i in range(size)], dtype)


def _filter(x: Array, stage: Regular) -> Array:
    weights = jnp.asarray(_binomial(stage.size, x.dtype))
    return fold(SUM, stage.size, lambda n: weights[n] * stage.tap(x, n)[0])


def _share(cotangent: Array, stage: Regular) -> Array:
    weights = _binomial(stage.size, cotangent.dtype)
    return stage.spread(
        lambda tap, share: jnp.where(tap >= 0, weights[tap] * share, 0), (cotangent,), ()
    )
