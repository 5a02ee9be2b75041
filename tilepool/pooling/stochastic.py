"""Stochastic pooling."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import narrowed, widened
from tilepool.geometry.arguments import Ints
from tilepool.geometry.shapes import resized
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.pooling.choosing import Taps, chosen, narrow_numbers
from tilepool.pooling.entry import as_mask, as_real, pooled, readable
from tilepool.pooling.slopes import square
from tilepool.pooling.sums import window_sums
from tilepool.xla.fusion import barrier, unfused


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
    wide = widened(x) if mask is None else jnp.where(mask, widened(x), 0)
    total, squares = window_sums(wide, windows), window_sums(square(wide), windows)
    y = jnp.where(total <= 0, 0, squares / jnp.where(total <= 0, 1, total))
    return narrowed(y, x)


@functools.partial(jax.jit, static_argnums=0)
def _drawn(windows: tuple[Windows, ...], x: Array, mask: Array | None, key: Array) -> Array:
    wide = readable(widened(x) if mask is None else jnp.where(mask, widened(x), 0), windows)
    shape = resized(x.shape, (w.axis for w in windows), (w.count for w in windows))
    draws = jax.random.uniform(key, shape, wide.dtype)
    return narrowed(pooled("stochastic_pool", _by_draws, windows, (), wide, draws, per_window=1), x)


def _by_draws(windows: Sequence[Windows], x: Array, draws: Array) -> Array:
    numbers = unfused(functools.partial(_drawn_taps, windows), *lax.stop_gradient((x, draws)))
    return chosen(x, windows, [barrier(numbers)], 0)


def _drawn_taps(windows: Sequence[Windows], x: Array, draws: Array) -> Array:
    """The last positive tap that starts below a uniform share of the total, or the first NaN."""
    taps = Taps(windows, (x, 0))
    zeros = taps.full(0, x.dtype)
    total = taps.scan(lambda total, _, tap: total + jnp.maximum(tap, 0), zeros)
    threshold = total * (1 - draws)

    def visit(carry: tuple[Array, Array], number: Any, tap: Array) -> tuple[Array, Array]:
        drawn, before = carry
        wins = ((tap > 0) & (before < threshold)) | ((tap != tap) & (before == before))
        return jnp.where(wins, number, drawn), before + jnp.maximum(tap, 0)

    return narrow_numbers(windows, taps.scan(visit, (taps.full(-1, np.int32), zeros))[0])
