"""Mode pooling, for shrinking label images."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.arrays import (
    MAX,
    MIN,
    MOST_UNROLLED,
    SUM,
    Index,
    Monoid,
    along,
    fold,
    in_turns,
    in_whole_bytes,
    widened,
)
from tilepool.geometry.arguments import Ints
from tilepool.geometry.clipping import trimmed
from tilepool.geometry.windows import Padding, Windows, lay_windows
from tilepool.graph.calls import being_read
from tilepool.pooling.entry import as_mask, as_real
from tilepool.pooling.unfolding import reduce_unfolded

_MOST_COMPARED = 256  # Up to here all pairs are compared, which vectorises.
_MOST_COUNTED = 32  # Distinct values of a longer window, before a CPU sorts it after all.


def mode_pool(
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
    """The commonest value of each window, with the arguments of `max_pool`.

    Unlike a mean, it invents no labels. The least value wins a tie, padding is left out, and the
    dtype is kept. A NaN wins. The gradient goes to the first element that has the value. A window
    that `where` leaves empty gives NaN, or 0 for integers.

    Examples:
        >>> tp.mode_pool(jnp.array([7, 2, 7, 5, 3, 9]), (3,)).tolist()
        [7, 3]
    """
    x = as_real(x, "mode_pool")
    windows = lay_windows(x.shape, window_shape, strides, padding, dilation, remainder, axes)
    return _mode_pool(tuple(map(trimmed, windows)), x, as_mask(where, x))


@functools.partial(jax.jit, static_argnums=0)
def _mode_pool(windows: tuple[Windows, ...], x: Array, mask: Array | None) -> Array:
    return reduce_unfolded(_mode, windows, in_whole_bytes(x), mask).astype(x.dtype)


def _mode(taps: Array, present: Array | None) -> Array:
    is_filled = True if present is None else _reduced(MAX, present.astype(np.uint8)) > 0
    present = jnp.ones((len(taps), *[1] * (taps.ndim - 1)), bool) if present is None else present
    find = _by_pairs if len(taps) <= _MOST_COMPARED else _of_many
    mode = find(lax.stop_gradient(taps), present)
    if jnp.issubdtype(taps.dtype, jnp.integer):
        return jnp.where(is_filled, mode, 0)
    # The first NaN, or else the first tap with the value, so that a gradient finds it.
    numbers, count = along(0, taps.ndim, jnp.arange(len(taps))), len(taps)
    ranks = jnp.where(taps != taps, numbers - count, jnp.where(taps == mode[None], numbers, count))
    first = _reduced(MIN, jnp.where(present, ranks, count))
    value = _reduced(SUM, jnp.where(ranks == first[None], widened(taps), 0))
    return jnp.where(is_filled, value, np.nan).astype(taps.dtype)


def _reduced(monoid: Monoid, stack: Array) -> Array:
    """A few taps are combined one by one, which fuses where a reduction does not."""
    if len(stack) <= MOST_UNROLLED:
        return functools.reduce(monoid.combine, list(stack))
    return lax.reduce(stack, monoid.identity(stack.dtype), monoid.combine, (0,))


def _least_with_most(values: Array, counts: Array) -> Array:
    is_commonest = counts == _reduced(MAX, counts)[None]
    return _reduced(MIN, jnp.where(is_commonest, values, MIN.identity(values.dtype)))


def _by_pairs(taps: Array, present: Array) -> Array:
    def count(i: Index, counts: Array) -> Array:
        tap, is_present = (lax.dynamic_index_in_dim(stack, i) for stack in (taps, present))
        return counts + ((taps == tap) & is_present).astype(counts.dtype)

    return _least_with_most(taps, in_turns(len(taps), count, jnp.zeros_like(taps, np.int16)))


def _of_many(taps: Array, present: Array) -> Array:
    """A loop of unknown length would stall an accelerator, and exact tiling cannot cut one."""
    if being_read.value:
        return _by_sorting(taps, present)
    return lax.platform_dependent(taps, present, cpu=_by_counting, default=_by_sorting)


class _Count(NamedTuple):
    """For each window: the least value that is still to be counted, and the mode of those below."""

    rounds: Array
    least: Array
    taps_left: Array
    mode: Array
    most: Array

    @property
    def is_open(self) -> Array:
        return (self.taps_left > self.most).any()


def _by_counting(taps: Array, present: Array) -> Array:
    """From the least value up. A window of labels has few, and a CPU sorts slowly."""
    is_number, top = present & (taps == taps), MIN.identity(taps.dtype)

    def over_taps(monoid: Monoid, term: Callable[[Array], Array]) -> Array:
        def at(i: Index) -> Array:
            tap, counts = (lax.dynamic_index_in_dim(s, i, 0, False) for s in (taps, is_number))
            value = term(tap)
            return jnp.where(counts, value, monoid.identity(value.dtype))

        return fold(monoid, len(taps), at)

    def one_round(count: _Count) -> _Count:
        times = over_taps(SUM, lambda tap: (tap == count.least).astype(np.int32))
        following = over_taps(MIN, lambda tap: jnp.where(tap > count.least, tap, top))
        mode = jnp.where(times > count.most, count.least, count.mode)
        most = jnp.maximum(times, count.most)
        return _Count(count.rounds + 1, following, count.taps_left - times, mode, most)

    total = over_taps(SUM, lambda tap: jnp.ones_like(tap, np.int32))
    least = over_taps(MIN, lambda tap: tap)
    start = _Count(jnp.int32(0), least, total, least, jnp.zeros_like(total))
    count = lax.while_loop(lambda c: c.is_open & (c.rounds < _MOST_COUNTED), one_round, start)
    return lax.cond(count.is_open, lambda: _by_sorting(taps, present), lambda: count.mode)


def _by_sorting(taps: Array, present: Array) -> Array:
    ordered = jnp.sort(jnp.where(present, taps, MIN.identity(taps.dtype)), 0, stable=False)
    numbers = along(0, taps.ndim, jnp.arange(len(taps), dtype=np.int32))
    firsts = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1, 0), numbers, 0))
    is_counted = numbers < present.sum(0, np.int32, keepdims=True)
    return _least_with_most(ordered, jnp.where(is_counted, numbers - firsts, -1))
