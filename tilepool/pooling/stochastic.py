"""Stochastic pooling."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.pooling.entry import as_mask, as_real, described
from tilepool.pooling.kernel_tools import narrowed, unfused, widened
from tilepool.pooling.sums import window_sums
from tilepool.pooling.unfolding import first_true, pooled_shape, reduce_unfolded, tap_at


def stochastic_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    remainder: str = "drop",
    axes: Ints | None = None,
    where: ArrayLike | None = None,
    key: Array | None = None,
) -> Array:
    """Stochastic pooling (Zeiler and Fergus 2013, arXiv:1301.3557), with `max_pool`'s arguments.

    With a `key`, each window draws one element with probability proportional to its value, and
    the gradient goes there. Negative elements are never drawn, and a window with nothing positive
    gives 0. Without a key, the result is the expectation `sum(x**2) / sum(x)`, or 0 where
    `sum(x) <= 0`. Integers give floats.

    Examples:
        >>> x = jnp.array([1.0, 3.0, 0.0, 2.0])
        >>> tp.stochastic_pool(x, (2,)).tolist()
        [2.5, 2.0]
        >>> tp.stochastic_pool(x, (2,), key=jax.random.key(0)).tolist() in ([1, 2], [3, 2])
        True
    """
    x = as_real(x, "stochastic_pool")
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    mask = as_mask(where, x)
    return _expected(windows, x, mask) if key is None else _drawn(windows, x, mask, key)


@functools.partial(jax.jit, static_argnums=0)
def _expected(windows: tuple[Windows, ...], x: Array, mask: Array | None) -> Array:
    # Masking first keeps an absent NaN out of the square's gradient.
    wide = widened(x) if mask is None else jnp.where(mask, widened(x), 0)
    total, squares = window_sums(wide, windows), window_sums(wide * wide, windows)
    y = jnp.where(total <= 0, 0, squares / jnp.where(total <= 0, 1, total))
    return described(narrowed(y, x), "stochastic_pool", windows, x, mask)


@functools.partial(jax.jit, static_argnums=0)
def _drawn(windows: tuple[Windows, ...], x: Array, mask: Array | None, key: Array) -> Array:
    wide = widened(x)
    draws = jax.random.uniform(key, pooled_shape(x.shape, windows), wide.dtype)
    y = reduce_unfolded(_draw, windows, wide, mask, draws)
    return described(narrowed(y, x), "stochastic_pool", windows, x, mask, "random")


def _drawn_tap(taps: Array, draws: Array) -> Array:
    running = lax.associative_scan(lax.add, jnp.maximum(taps, 0))
    nan, drawn = (
        first_true(taps != taps),
        first_true((taps > 0) & (running >= (1 - draws) * running[-1])),
    )
    # Sums taken in another order may leave the last positive tap just short of the total.
    last = len(taps) - 1 - first_true(taps[::-1] > 0)
    return jnp.where(nan < len(taps), nan, jnp.minimum(drawn, last))


def _draw(taps: Array, present: Array | None, draws: Array) -> Array:
    return tap_at(taps, unfused(_drawn_tap, lax.stop_gradient(taps), draws))
