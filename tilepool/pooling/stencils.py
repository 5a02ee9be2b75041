"""The unit of every pooling kernel: one pass over an array, and its way back.

A stencil reads the taps of its windows, reduces them, and spreads per-window values back over the
inputs. It knows whether it runs `on_cpu`, which decides how it reads but not what it gives.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MAX, SUM, Index, Monoid, along, fold
from tilepool.geometry.link import ceil_div
from tilepool.geometry.windows import Windows
from tilepool.pooling.spreading import AxisHolders, Holders, Term, spread_by_rows, spread_evenly
from tilepool.pooling.taps import beside_taps, gathered, padding_read, strided
from tilepool.xla.fusion import in_a_branch


class AllTaps(NamedTuple):
    """Every tap of every window. One in the padding repeats the nearest that is not."""

    positions: dict[int, Array]  # By axis, as windows by taps.
    numbers: Array  # Of the taps that are really read. They broadcast, with the taps last.


class Stencil(Protocol):
    @property
    def on_cpu(self) -> bool: ...

    @property
    def axes(self) -> list[int]: ...

    @property
    def size(self) -> int:
        """The most taps in a window."""

    @property
    def overlaps(self) -> bool: ...

    @property
    def is_joint(self) -> bool:
        """Whether it has several axes, and so is the only stencil of its pooling."""

    def tap(self, x: Array, number: Index) -> tuple[Array, Array | bool]:
        """Tap `number` of every window, and where it lies inside the input."""

    def all_taps(self, rank: int) -> AllTaps: ...

    def reduce(self, x: Array, monoid: Monoid) -> Array: ...

    def spread(self, term: Term, per_window: Sequence[Array], per_input: Sequence[Array]) -> Array:
        """Sum `term` over the windows that hold each input."""


def held_taps(starts: Array, stops: Array | int, dilation: int, taps: np.ndarray) -> Array:
    first, stop = (ceil_div(end - starts, dilation)[:, None] for end in (0, stops))
    return jnp.clip(taps[None], first, stop - 1)


def _extreme_of(monoid: Monoid, taps: Sequence[Array]) -> Array:
    """In two of a CPU's instructions for each tap, where `lax.max` takes five to keep a NaN."""
    beats = lax.gt if monoid == MAX else lax.lt
    extreme = functools.reduce(lambda best, tap: lax.select(beats(tap, best), tap, best), taps)
    squares = functools.reduce(lax.add, map(lax.square, taps))  # NaN only if a tap is.
    return lax.select(squares == squares, extreme, squares)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Regular:
    """Evenly spaced windows along one axis, or small ones along several."""

    windows: tuple[Windows, ...]
    on_cpu: bool

    @property
    def size(self) -> int:
        return math.prod(w.size for w in self.windows)

    @property
    def overlaps(self) -> bool:
        return any(w.stride < w.extent and w.count > 1 for w in self.windows)

    @property
    def is_joint(self) -> bool:
        return len(self.windows) > 1

    def tap(self, x: Array, number: Index) -> tuple[Array, Array | bool]:
        taps: dict[Windows, Any] = {}
        rest = number
        for w in reversed(self.windows):
            rest, taps[w] = divmod(rest, w.size)
        padded = list(taps)
        if isinstance(number, int):
            padded = [w for w, tap in taps.items() if padding_read(w, tap) != (0, 0)]
            # On a CPU, a clamped gather fuses better than slices of a padded array.
            is_mixed = self.is_joint and self.overlaps and not all(w.complete for w in self.windows)
            if not (self.on_cpu and (padded or is_mixed)):
                return strided(x, taps), not padded or strided(jnp.ones_like(x, bool), taps)
        positions = {w: w.starts(jnp.arange(w.count)) + t * w.dilation for w, t in taps.items()}
        values = gathered(x, {w.axis: own for w, own in positions.items()}, self.on_cpu)
        inside = ((w, (positions[w] >= 0) & (positions[w] < w.length)) for w in padded)
        masks = [along(w.axis, x.ndim, mask) for w, mask in inside]
        return values, not masks or functools.reduce(jnp.logical_and, masks)

    @property
    def axes(self) -> list[int]:
        return [w.axis for w in self.windows]

    def all_taps(self, rank: int) -> AllTaps:
        each = np.unravel_index(np.arange(self.size), [w.size for w in self.windows])
        positions, numbers = {}, jnp.zeros((), int)
        for w, taps in zip(self.windows, each, strict=True):
            starts = w.starts(jnp.arange(w.count))
            held = taps[None] if w.complete else held_taps(starts, w.length, w.dilation, taps)
            positions[w.axis] = starts[:, None] + held * w.dilation
            numbers = numbers * w.size + beside_taps(w.axis, rank + 1, held)
        return AllTaps(positions, numbers)

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        if self.size == 1:
            # XLA takes a window of one element for a copy, and aborts if its padding crops.
            return tap_or_identity(monoid, self, x, 0)
        touches = any(w.stride < w.size and w.count > 1 for w in self.windows)
        if not self.on_cpu or (touches and not self.is_joint):
            return self._reduce_window(x, monoid, monoid.combine)
        if not self.is_joint:
            return self._reduce_window(x, monoid, monoid.spelled_out)
        if monoid != SUM and x.dtype in (np.float32, np.float64):
            # A tap in the padding repeats one of its own window, which an extreme does not mind.
            return _extreme_of(monoid, [self.tap(x, number)[0] for number in range(self.size)])
        return folded(self, x, monoid)

    def _reduce_window(self, x: Array, monoid: Monoid, combine: Callable[..., Array]) -> Array:
        rows = [(1, 1, (0, 0), 1)] * x.ndim
        for w in self.windows:
            rows[w.axis] = (w.size, w.stride, (-w.start, w.stop - w.length), w.dilation)
        sizes, strides, padding, dilation = zip(*rows, strict=True)
        identity = monoid.identity(x.dtype)
        return lax.reduce_window(x, identity, combine, sizes, strides, padding, None, dilation)

    def spread(self, term: Term, per_window: Sequence[Array], per_input: Sequence[Array]) -> Array:
        if self.on_cpu and self.is_joint and self.overlaps:
            return spread_by_rows(list(map(_holders, self.windows)), term, per_window, per_input)
        return spread_evenly(self.windows, self.on_cpu, term, per_window, per_input)


def _holders(w: Windows) -> AxisHolders:
    """For windows with no dilation. In a kernel, this would cost more than a short row does."""
    positions = np.arange(w.length, dtype=np.int32) - w.start

    def at_lag(lag: int) -> Holders:
        window = positions // w.stride - lag
        tap = positions - window * w.stride
        exists = (window >= 0) & (window < w.count) & (tap < w.size)
        return Holders(window, np.where(exists, tap, np.int32(-1)))

    return AxisHolders(w.axis, w.size, list(map(at_lag, range(ceil_div(w.extent, w.stride)))))


def folded(stencil: Stencil, x: Array, monoid: Monoid) -> Array:
    """`stencil.reduce`, in a form that XLA can fuse with other reads of the taps."""
    return fold(monoid, stencil.size, functools.partial(tap_or_identity, monoid, stencil, x))


def guarded(stencil: Stencil, kernel: Callable[..., Array], *arrays: Array) -> Array:
    """`kernel(*arrays)`. If it reads many rows on a CPU, what makes them must not fuse into it."""
    reads_many_rows = stencil.on_cpu and stencil.is_joint and stencil.overlaps
    return in_a_branch(kernel, *arrays) if reads_many_rows else kernel(*arrays)


def tap_or_identity(monoid: Monoid, stencil: Stencil, x: Array, number: Index) -> Array:
    """Tap `number` of every window, with the monoid's identity for padding."""
    values, inside = stencil.tap(x, number)
    return values if inside is True else jnp.where(inside, values, monoid.identity(x.dtype))
