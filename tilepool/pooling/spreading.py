"""The way back from windows to their inputs, without a scatter.

Seen as blocks of one stride, the input lines up with evenly spaced windows: block b lies in the
windows b - lag, for a few lags. With windows of 3 and a stride of 2, the lags are 0 and 1:

    input       | a b | c d | e f |
    lag 0       | 0 1 | 0 1 | 0 1 |   the taps that they are in window b
    lag 1       | 2 - | 2 - | 2 - |   and in window b - 1
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MOST_UNROLLED, SUM, Index, along, fold
from tilepool.geometry.link import ceil_div
from tilepool.geometry.windows import Windows
from tilepool.pooling.taps import gathered, has_long_rows
from tilepool.xla.fusion import in_a_branch

# term(tap, *arrays): what an input gets from one window, in which it is tap number `tap`.
# That number is -1 where no such window exists, and the term must then be zero.
type Term = Callable[..., Array]
_MOST_FUSED_PADS = 3  # With more padded reads in one kernel, a CPU no longer vectorises it.
_WIDEST_TABLE = 4096  # The tap numbers of a wider block would bloat the program as a constant.


def tap_dtype(size: int) -> np.dtype:
    return np.dtype(np.int8 if size < 128 else np.int32)


class _Margins(NamedTuple):
    """Zeros to add at both ends of an axis. Negative amounts crop."""

    axis: int
    low: int
    high: int

    def undone(self) -> "_Margins":
        return _Margins(self.axis, -self.low, -self.high)


def _padded(x: Array, margins: Sequence[_Margins]) -> Array:
    for axis, low, high in margins:
        # Pad first: a crop may be longer than the array.
        for amounts in ((max(low, 0), max(high, 0)), (min(low, 0), min(high, 0))):
            if any(amounts):
                config = [(*amounts, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
                x = lax.pad(x, np.zeros((), x.dtype), config)
    return x


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """One axis of the input, cut into blocks of a stride from where the first window starts."""

    windows: Windows
    inner_axis: int  # The axis that runs within a block, once every pooled axis is split in two.

    @property
    def count(self) -> int:
        return ceil_div(self.windows.length - self.windows.start, self.windows.stride)

    @property
    def width(self) -> int:
        return min(self.windows.stride, self.windows.length - self.windows.start)

    @property
    def margins(self) -> _Margins:
        """What makes whole blocks of the input."""
        w = self.windows
        return _Margins(w.axis, -w.start, self.count * self.width + w.start - w.length)

    @property
    def lag_count(self) -> int:
        """How many blocks hold a tap of one window."""
        return min(self.windows.size, ceil_div(self.windows.extent, self.windows.stride))

    @property
    def longest_lag(self) -> int:
        return (self.windows.extent - 1) // self.windows.stride

    def lag(self, number: Index) -> Index:
        w = self.windows
        return number * max(w.dilation, w.stride) // w.stride

    def delay(self, lag: int) -> _Margins:
        """What puts window b - lag at block b."""
        return _Margins(self.windows.axis, lag, self.count - self.windows.count - lag)

    @property
    def room(self) -> _Margins:
        """What lets every delay be a slice."""
        return self.delay(0)._replace(low=self.longest_lag)

    def delayed_slice(self, roomy: Array, lag: Index) -> Array:
        """`delay` for an array that was given `room`."""
        axis, first = self.windows.axis, self.longest_lag - lag
        if isinstance(lag, int):
            return _padded(roomy, [_Margins(axis, lag - self.longest_lag, -lag)])
        return lax.dynamic_slice_in_dim(
            roomy, first, self.count, axis, allow_negative_indices=False
        )


def _tap_numbers(axes: Sequence[_Blocks], lags: Sequence[Index], rank: int) -> Array | np.ndarray:
    """Which tap each place in a block is, in the window that lies `lags` back, or -1."""
    static = all(isinstance(lag, int) for lag in lags)
    xp = np if static and all(blocks.width <= _WIDEST_TABLE for blocks in axes) else jnp
    number, held = 0, True
    for blocks, lag in zip(axes, lags, strict=True):
        w = blocks.windows
        tap, rest = xp.divmod(lag * w.stride + xp.arange(blocks.width), w.dilation)
        number = number * w.size + along(blocks.inner_axis, rank, tap)
        held = held & along(blocks.inner_axis, rank, (rest == 0) & (tap < w.size))
    size = math.prod(blocks.windows.size for blocks in axes)
    return xp.where(held, number, -1).astype(tap_dtype(size))


def _split(x: Array, blocks: _Blocks) -> Array:
    axis = blocks.windows.axis
    return x.reshape(*x.shape[:axis], blocks.count, blocks.width, *x.shape[axis + 1 :])


def spread_evenly(
    windows: Sequence[Windows],
    on_cpu: bool,
    term: Term,
    per_window: Sequence[Array],
    per_input: Sequence[Array],
) -> Array:
    """Sum `term` over the windows that hold each input."""
    axes = [_Blocks(w, w.axis + 1 + i) for i, w in enumerate(windows)]
    rank = per_window[0].ndim + len(axes)
    margins = [blocks.margins for blocks in axes]
    # Axis by axis, or JAX cannot tell where a sharded batch goes.
    inputs = [functools.reduce(_split, axes[::-1], _padded(x, margins)) for x in per_input]

    terms = math.prod(blocks.lag_count for blocks in axes)
    looped = terms > MOST_UNROLLED
    scalar = windows[-1].stride == 1 and not has_long_rows(per_window[0].shape, windows[-1].axis)
    has_many_pads = len(per_window) > 1 and terms > (1 if scalar else _MOST_FUSED_PADS)
    roomy = looped or (on_cpu and has_many_pads)
    if roomy:
        room = [blocks.room for blocks in axes]
        pad = functools.partial(jax.tree.map, lambda y: _padded(y, room))
        per_window = in_a_branch(pad, list(per_window)) if on_cpu else pad(list(per_window))

    def delayed(y: Array, lags: Sequence[Index]) -> Array:
        for blocks, lag in zip(axes, lags, strict=True):
            y = blocks.delayed_slice(y, lag) if roomy else _padded(y, [blocks.delay(int(lag))])
        return jnp.expand_dims(y, [blocks.inner_axis for blocks in axes])

    def term_at(number: Index) -> Array:
        lags: list[Index] = []
        for blocks in reversed(axes):
            number, own = divmod(number, blocks.lag_count)
            lags.insert(0, blocks.lag(own))
        taps = _tap_numbers(axes, lags, rank)
        return term(taps, *(delayed(y, lags) for y in per_window), *inputs)

    total = fold(SUM, terms, term_at)
    chex.assert_rank(total, rank)
    for blocks in reversed(axes):
        total = lax.collapse(total, blocks.inner_axis - 1, blocks.inner_axis + 1)
    return _padded(total, [margin.undone() for margin in margins])


class Holders(NamedTuple):
    """One window for each position along an axis."""

    windows: Array | np.ndarray
    taps: Array | np.ndarray  # Which of its taps the position is, or -1 for none.


class AxisHolders(NamedTuple):
    axis: int
    size: int  # The taps of a window along it.
    by_lag: list[Holders]


def spread_by_rows(
    axes: Sequence[AxisHolders], term: Term, per_window: Sequence[Array], per_input: Sequence[Array]
) -> Array:
    """`spread_evenly` for a CPU and any windows. Each input gathers the rows of those over it."""
    rank, size, terms = per_window[0].ndim, math.prod(own.size for own in axes), []
    for chosen in itertools.product(*(own.by_lag for own in axes)):
        number, weight, windows = jnp.int32(0), size, {}
        for own, holders in zip(axes, chosen, strict=True):
            weight //= own.size
            taps, is_outside = (part.astype(np.int32) for part in (holders.taps, holders.taps < 0))
            number += along(own.axis, rank, taps * weight - is_outside * size)
            windows[own.axis] = jnp.asarray(holders.windows)
        rows = (gathered(y, windows, on_cpu=True) for y in per_window)
        terms.append(term(jnp.maximum(number, -1), *rows, *per_input))
    return functools.reduce(jnp.add, terms)
