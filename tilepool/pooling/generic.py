"""Pooling with any reducer."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Padding, lay_windows
from tilepool.pooling.entry import as_array, as_mask
from tilepool.pooling.unfolding import reduce_unfolded


def pool(
    reduce: Callable[..., Any],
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
    """Apply `reduce(windows, axis=-1)` to each window, with the arguments of `max_pool`.

    The last axis of `windows` holds each window's elements in row-major order. If padding or
    `where` can leave some out, `reduce` also gets `where=`, so `jnp.var`, `jnp.prod` and
    `jax.nn.logsumexp` work as they are. It sees a block of windows at a time, which bounds the
    memory, and must treat each window by itself.

    Examples:
        >>> x = jnp.array([1.0, 3.0, 5.0, 5.0, 7.0])
        >>> tp.pool(jnp.var, x, (2,), remainder="partial").tolist()
        [1.0, 0.0, 0.0]
    """
    if not callable(reduce):
        raise TypeError(
            f"reduce must be a function, but it is {type(reduce).__name__}.\n"
            "It comes first, as in pool(jnp.var, x, (2, 2))."
        )
    x = as_array(x)
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    mask = as_mask(where, x)

    def along_the_last_axis(taps: Array, present: Array | None) -> Array:
        taps, options = jnp.moveaxis(taps, 0, -1), {}
        if present is not None:
            options["where"] = jnp.broadcast_to(jnp.moveaxis(present, 0, -1), taps.shape)
        result = reduce(taps, axis=-1, **options)
        if getattr(result, "shape", None) != taps.shape[:-1]:
            raise ValueError(
                f"reduce turned windows of shape {taps.shape} into "
                f"{getattr(result, 'shape', type(result).__name__)}.\n"
                "It must return one array with one value per window, without the last axis."
            )
        return result

    return reduce_unfolded(along_the_last_axis, windows, x, mask)
