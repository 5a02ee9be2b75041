"""The unit of every pooling kernel: one pass over an array, and its way back.

A stencil reads the taps of its windows, reduces them, and spreads per-window values back over the
inputs. Pooling is a chain of stencils, most often one per axis.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from tilepool.arrays import SUM, Index, Monoid, along, fold, take, take_rows
from tilepool.geometry.clipping import clipped, is_sparse, trimmed
from tilepool.geometry.link import ceil_div
from tilepool.geometry.windows import Windows
from tilepool.pooling.spreading import Term, spread_evenly, tap_dtype
from tilepool.xla.fusion import unfused

_LONGEST_FOLDED = 4096


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Regular:
    """Evenly spaced windows along one axis, or small complete ones along several."""

    windows: tuple[Windows, ...]

    @property
    def size(self) -> int:
        return math.prod(w.size for w in self.windows)

    @property
    def overlaps(self) -> bool:
        return any(w.stride < w.extent and w.count > 1 for w in self.windows)

    def tap(self, x: Array, number: Any) -> tuple[Array, Any]:
        """Tap `number` of every window, and where it lies inside the input."""
        inside: Any = True
        for w in reversed(self.windows):
            number, tap = divmod(number, w.size)
            first = w.start + tap * w.dilation
            last = first + (w.count - 1) * w.stride
            if isinstance(first, int) and first >= 0 and last < w.length:
                x = lax.slice_in_dim(x, first, last + 1, w.stride, w.axis)
            else:
                # A clamped gather fuses better than slices of a padded array.
                positions = first + w.stride * jnp.arange(w.count)
                x = take_rows(x, positions, w.axis)
                inside &= along(w.axis, x.ndim, (positions >= 0) & (positions < w.length))
        return x, inside

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        def reduce_window(x: Array, combine: Any = monoid.combine) -> Array:
            rows = [(1, 1, (0, 0), 1)] * x.ndim
            for w in self.windows:
                rows[w.axis] = (w.size, w.stride, (-w.start, w.stop - w.length), w.dilation)
            sizes, strides, padding, dilation = zip(*rows, strict=True)
            identity = monoid.identity(x.dtype)
            return lax.reduce_window(x, identity, combine, sizes, strides, padding, None, dilation)

        def on_cpu(x: Array) -> Array:
            if len(self.windows) > 1:
                return fold(monoid, self.size, lambda number: self.tap(x, number)[0])
            return reduce_window(x, monoid.spelled_out)

        if self.size == 1:
            # XLA takes a window of one element for a copy, and aborts if its padding crops.
            return tap_or_identity(monoid, self, x, 0)
        if any(w.stride < w.size and w.count > 1 for w in self.windows):
            return reduce_window(x)
        return lax.platform_dependent(x, cpu=on_cpu, default=reduce_window)

    def spread(self, term: Term, per_window: Sequence[Array], per_input: Sequence[Array]) -> Array:
        """Sum `term` over the windows that hold each input."""
        return spread_evenly(self.windows, term, per_window, per_input)


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listed:
    """Windows along one axis with any starts and stops, which may be traced.

    They must rise, unless `depth` counts all the windows.
    """

    starts: Array
    stops: Array
    axis: int = _static()
    length: int = _static()
    size: int = _static()  # The most taps in a window.
    depth: int = _static()  # The most windows over one position.
    dilation: int = dataclasses.field(default=1, metadata={"static": True})
    overlaps: ClassVar[bool] = True

    def tap(self, x: Array, number: Any) -> tuple[Array, Any]:
        positions = self.starts + number * self.dilation
        inside = (positions >= 0) & (positions < jnp.minimum(self.stops, self.length))
        return take_rows(x, positions, self.axis), along(self.axis, x.ndim, inside)

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        def reduce(stencil: Listed, x: Array) -> Array:
            return fold(monoid, self.size, functools.partial(tap_or_identity, monoid, stencil, x))

        return unfused(reduce, self, x)

    def spread(self, term: Term, per_window: Sequence[Array], per_input: Sequence[Array]) -> Array:
        positions = jnp.arange(self.length)
        try_all = self.depth >= len(self.starts)
        first = jnp.zeros_like(positions)
        if not try_all:
            # Stops rise, so counting those up to a position finds the first window over it.
            # XLA would count while it compiles, which for a long axis takes it seconds.
            is_short = self.length <= _LONGEST_FOLDED
            stops = self.stops if is_short else lax.optimization_barrier(self.stops)
            first = first.at[stops].add(1, mode="drop").cumsum()

        def from_window(lag: Any) -> Array:
            window = first + lag
            tap, rest = jnp.divmod(positions - take(self.starts, window, 0), self.dilation)
            held = (window < len(self.starts)) & (tap >= 0) & (rest == 0)
            if try_all:
                held &= positions < take(self.stops, window, 0)
            taps = jnp.where(held, tap, -1).astype(tap_dtype(self.size))
            moved = [take_rows(y, window, self.axis) for y in per_window]
            return term(along(self.axis, moved[0].ndim, taps), *moved, *per_input)

        return fold(SUM, self.depth, from_window)


Stencil: TypeAlias = Regular | Listed
_MOST_JOINT_TAPS = 27
_MOST_SHIFTED_OVERLAP = 8


def tap_or_identity(monoid: Monoid, stencil: Stencil, x: Array, number: Index) -> Array:
    """Tap `number` of every window, with the monoid's identity for padding."""
    values, inside = stencil.tap(x, number)
    return jnp.where(inside, values, monoid.identity(x.dtype))


def stencils_for(windows: Sequence[Windows]) -> list[Stencil]:
    """Stencils that apply `windows`: last axis first, so that ties resolve in row-major order."""
    windows = [w for w in map(trimmed, windows) if (w.size, w.start, w.count) != (1, 0, w.length)]
    joint = Regular(tuple(windows))
    apart = all(w.complete and w.extent <= w.stride and not w.shift for w in windows)
    if windows and apart and joint.size <= _MOST_JOINT_TAPS:
        return [joint]
    return [stencil for w in reversed(windows) for stencil in _stencils_along(w)]


def _stencils_along(w: Windows) -> list[Stencil]:
    if is_sparse(w):
        held = clipped(w)
        firsts, stops = jnp.asarray(held.firsts), jnp.asarray(held.stops)
        return [Listed(firsts, stops, w.axis, w.length, held.size, w.count, held.dilation)]
    if not w.shift:
        return [Regular((w,))]
    starts = w.starts(jnp.arange(w.count))
    depth = min(w.count, ceil_div(w.extent, w.stride) + 1)
    if depth <= _MOST_SHIFTED_OVERLAP or w.length < w.dilation:
        return [Listed(starts, starts + w.extent, w.axis, w.length, w.size, depth, w.dilation)]
    # Long windows are cheapest at every position, from which the wanted ones are picked.
    count = w.stop - w.extent - w.start + 1
    dense = dataclasses.replace(w, stride=1, count=count, shift=0)
    return [Regular((dense,)), Listed(starts - w.start, starts - w.start + 1, w.axis, count, 1, 1)]


def long_windows(stencil: Stencil, most_overlap: int) -> Windows | None:
    """The stencil's windows, if more than `most_overlap` of them lie over one position."""
    if isinstance(stencil, Regular):
        w = stencil.windows[0]
        if w.size > most_overlap * w.stride:
            return w
    return None
