"""Median pooling by counting, which vectorises where sorting does not."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import in_whole_bytes, narrowed, widened
from tilepool.geometry.arguments import Ints
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.pooling.choosing import Taps, chosen, narrow_numbers
from tilepool.pooling.entry import as_mask, as_real, pooled, presence, readable
from tilepool.xla.fusion import apart, on_each_backend

_ABSENT, _PRESENT, _NAN = np.arange(3, dtype=np.int8)
_MOST_COMPARED = 9  # Up to here all pairs are compared. Beyond, the median is found bit by bit.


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
    return pooled("median_pool", _median_pool, windows, (), x, as_mask(where, x))


@functools.partial(jax.jit, static_argnums=0)
def _median_pool(windows: tuple[Windows, ...], x: Array, mask: Array | None) -> Array:
    values = readable(x, windows)
    operands = lax.stop_gradient(values), presence(mask, x, windows)

    def search(on_cpu: bool) -> list[Array]:
        return apart(on_cpu, functools.partial(_middle_taps, on_cpu, windows), *operands)

    return narrowed(chosen(widened(values), windows, on_each_backend(search), jnp.nan), x)


def _sort_keys(x: Array) -> Array:
    """Unsigned integers in the same order as `x`."""
    x = in_whole_bytes(x)
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1:
        x = x.astype(jnp.bfloat16)  # Some of these fill no byte, and some have no sign bit.
    dtype = np.dtype(f"uint{8 * x.dtype.itemsize}")
    if x.dtype.kind == "u":
        return x.astype(dtype)
    sign = dtype.type(1 << (8 * dtype.itemsize - 1))
    if x.dtype.kind == "i":
        return lax.bitcast_convert_type(x, dtype) ^ sign
    bits = lax.bitcast_convert_type(x, dtype)
    return jnp.where(bits > sign, ~bits, bits | sign)


def _count(taps: Taps, test: Callable[[Array, Array], Array]) -> Array:
    return taps.scan(
        lambda count, _, *tap: count + test(*tap).astype(np.int32), taps.full(0, np.int32)
    )


def _key_of_rank(taps: Taps, rank: Any) -> Array:
    """The largest key that at most `rank` others are below."""
    dtype = taps[0][0].dtype

    def if_low_enough(best: Array, key: Array) -> Array:
        low_enough = _count(taps, lambda other, _: other < key) <= rank
        return lax.max(best, jnp.where(low_enough, key, 0))

    if taps.size <= _MOST_COMPARED:
        return taps.scan(lambda best, _, key, kind: if_low_enough(best, key), taps.full(0, dtype))
    bits = 8 * dtype.itemsize

    def settle_a_bit(i: Array, best: Array) -> Array:
        return if_low_enough(best, best | (dtype.type(1) << (bits - 1 - i).astype(dtype)))

    return lax.fori_loop(0, bits, settle_a_bit, taps.full(0, dtype))


def _first_with(taps: Taps, wanted: Array) -> Array:
    """The number of the first NaN, or else of the first tap with the `wanted` key, or else -1."""

    nothing = 2 * taps.size

    def visit(best: Array, number: Any, key: Array, kind: Array) -> Array:
        score = jnp.where((key == wanted) & (kind == _PRESENT), number + taps.size, nothing)
        return jnp.minimum(best, jnp.where(kind == _NAN, number, score).astype(best.dtype))

    best = taps.scan(visit, taps.full(nothing, np.int32))
    return jnp.where(best == nothing, -1, lax.rem(best, np.int32(taps.size)))


def _keys_and_kinds(x: Array, present: Array | bool) -> tuple[Array, Array]:
    x = jnp.where(present, x, np.zeros((), x.dtype))  # Or XLA would store where it is NaN.
    keys, kinds = _sort_keys(x), jnp.where(x != x, _NAN, _PRESENT)
    return jnp.where(present, keys, _top(keys.dtype)), jnp.where(present, kinds, _ABSENT)


def _top(dtype: np.dtype) -> np.ndarray:
    return np.array(np.iinfo(dtype).max, dtype)


def _keyed_taps(on_cpu: bool, windows: Sequence[Windows], x: Array, present: Array | None) -> Taps:
    """A CPU works out each key once. An accelerator would rather do it again than store it."""
    if on_cpu or math.prod(w.size for w in windows) > _MOST_COMPARED:
        keys, kinds = _keys_and_kinds(x, True if present is None else present)
        return Taps(windows, (keys, _top(keys.dtype)), (kinds, _ABSENT))
    present = jnp.ones_like(x, bool) if present is None else present
    return Taps(windows, (x, 0), (present, False), seen=_keys_and_kinds)


def _middle_taps(
    on_cpu: bool, windows: Sequence[Windows], x: Array, present: Array | None
) -> list[Array]:
    """The numbers of each window's middle tap, or of its middle two."""
    taps = _keyed_taps(on_cpu, windows, x, present)
    top = _top(taps[0][0].dtype)
    complete = present is None and all(w.complete for w in windows)
    count = taps.size if complete else _count(taps, lambda _, kind: kind != _ABSENT)
    lower = _key_of_rank(taps, (count - 1) // 2)
    if complete and taps.size % 2:
        return [narrow_numbers(windows, _first_with(taps, lower))]
    above = taps.scan(
        lambda least, _, key, kind: jnp.minimum(least, jnp.where(key > lower, key, top)),
        taps.full(top, top.dtype),
    )
    upper = jnp.where(_count(taps, lambda key, _: key <= lower) > count // 2, lower, above)
    return [narrow_numbers(windows, _first_with(taps, key)) for key in (lower, upper)]
