"""Median pooling by counting, which vectorises where sorting does not."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.pooling.entry import as_mask, as_real, described
from tilepool.pooling.kernel_tools import MOST_UNROLLED, narrowed, unfused, widened
from tilepool.pooling.unfolding import first_true, reduce_unfolded, tap_at


def median_pool(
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
    """The median of each window as `numpy.median` has it, with the arguments of `max_pool`.

    Padding is left out. An even number of elements gives the mean of the middle two, which share
    the gradient; among equal elements it goes to the first. Integers give floats.

    Examples:
        >>> tp.median_pool(jnp.array([1, 9, 2, 3]), (3,), 1, "SAME").tolist()
        [5.0, 2.0, 3.0, 2.5]
    """
    x = as_real(x, "median_pool")
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    return _median_pool(windows, x, as_mask(where, x))


@functools.partial(jax.jit, static_argnums=0)
def _median_pool(windows: tuple[Windows, ...], x: Array, mask: Array | None) -> Array:
    return described(reduce_unfolded(_median, windows, x, mask), "median_pool", windows, x, mask)


def _sort_keys(x: Array) -> Array:
    """Unsigned integers in the same order as `x`."""
    dtype = np.dtype(f"uint{8 * x.dtype.itemsize}")
    if x.dtype.kind in "ub":
        return x.astype(dtype)
    sign = dtype.type(1 << (8 * dtype.itemsize - 1))
    if x.dtype.kind == "i":
        return lax.bitcast_convert_type(x, dtype) ^ sign
    bits = lax.bitcast_convert_type(x, dtype)
    return jnp.where(bits > sign, ~bits, bits | sign)


def _count(flags: Array) -> Array:
    return flags.sum(0, np.int32)


def _key_of_rank(keys: Array, rank: Any) -> Array:
    """The largest key that at most `rank` others are below."""
    if len(keys) <= MOST_UNROLLED:
        below = sum((key < keys).astype(np.int8) for key in keys)
        return jnp.where(below <= rank, keys, 0).max(0)
    bits = 8 * keys.dtype.itemsize

    def settle_a_bit(i: Array, key: Array) -> Array:
        higher = key | (keys.dtype.type(1) << (bits - 1 - i).astype(keys.dtype))
        return jnp.where(_count(keys < higher) <= rank, higher, key)

    return lax.fori_loop(0, bits, settle_a_bit, jnp.zeros_like(keys[0]))


def _middle_taps(taps: Array, present: Array | None) -> list[Array]:
    """The numbers of each window's middle tap, or of its middle two."""
    keys, top = _sort_keys(taps), np.array(-1).astype(f"uint{8 * taps.dtype.itemsize}")
    count, there = (len(taps), True) if present is None else (_count(present), present)
    keys = unfused(lambda keys: keys, jnp.where(there, keys, top))
    middle = [unfused(_key_of_rank, keys, (count - 1) // 2)]
    if present is not None or len(taps) % 2 == 0:
        above = jnp.where(keys > middle[0], keys, top).min(0)
        middle.append(jnp.where(_count(keys <= middle[0]) > count // 2, middle[0], above))
    nan = first_true(taps != taps)
    return [jnp.where(nan < len(taps), nan, first_true((keys == key) & there)) for key in middle]


def _median(taps: Array, present: Array | None) -> Array:
    numbers = unfused(_middle_taps, lax.stop_gradient(taps), present)
    middle = [tap_at(widened(taps), number) for number in numbers]
    median = sum(value / len(middle) for value in middle)
    return narrowed(jnp.where(numbers[0] < len(taps), median, jnp.nan), taps)
