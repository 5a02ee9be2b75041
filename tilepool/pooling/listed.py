"""Stencils whose windows are not evenly spaced, and so are given by their starts and stops."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import SUM, Index, Monoid, along, fold, take
from tilepool.pooling.spreading import AxisHolders, Holders, Term, spread_by_rows, tap_dtype
from tilepool.pooling.stencils import AllTaps, folded, held_taps
from tilepool.pooling.taps import beside_taps, gathered
from tilepool.xla.fusion import apart, in_a_branch

_LONGEST_FOLDED = 4096


def _static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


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
    on_cpu: bool = _static()
    dilation: int = _static(default=1)
    overlaps: ClassVar[bool] = True
    is_joint: ClassVar[bool] = False

    def places(self, number: Index) -> tuple[Array, Array]:
        """Where a tap of every window lies, and whether that is inside it and the input."""
        positions = self.starts + number * self.dilation
        return positions, (positions >= 0) & (positions < jnp.minimum(self.stops, self.length))

    def tap(self, x: Array, number: Index) -> tuple[Array, Array | bool]:
        positions, inside = self.places(number)
        return gathered(x, {self.axis: positions}, self.on_cpu), along(self.axis, x.ndim, inside)

    @property
    def axes(self) -> list[int]:
        return [self.axis]

    def all_taps(self, rank: int) -> AllTaps:
        stops = jnp.minimum(self.stops, self.length)
        held = held_taps(self.starts, stops, self.dilation, np.arange(self.size))
        positions = self.starts[:, None] + held * self.dilation
        return AllTaps({self.axis: positions}, beside_taps(self.axis, rank + 1, held))

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        return apart(self.on_cpu, lambda stencil, x: folded(stencil, x, monoid), self, x)

    def spread(self, term: Term, per_window: Sequence[Array], per_input: Sequence[Array]) -> Array:
        over = self.windows_over()

        def from_window(lag: Index) -> Array:
            window, taps = over(lag)
            moved = [gathered(y, {self.axis: jnp.asarray(window)}, self.on_cpu) for y in per_window]
            return term(along(self.axis, moved[0].ndim, taps), *moved, *per_input)

        return fold(SUM, self.depth, from_window)

    def windows_over(self) -> Callable[[Index], Holders]:
        """For a lag below `depth`, one of the windows that may hold each position."""
        positions = jnp.arange(self.length)
        try_all = self.depth >= len(self.starts)
        first = jnp.zeros_like(positions) if try_all else self._first_over_each_position()

        def at_lag(lag: Index) -> Holders:
            window = first + lag
            tap, rest = jnp.divmod(positions - take(self.starts, window, 0), self.dilation)
            held = (window < len(self.starts)) & (tap >= 0) & (rest == 0)
            if try_all:
                held &= positions < take(self.stops, window, 0)
            return Holders(window, jnp.where(held, tap, -1).astype(tap_dtype(self.size)))

        return at_lag

    def _first_over_each_position(self) -> Array:
        """Stops rise, so it is the number of those up to the position."""
        # XLA would count while it compiles, which for a long axis takes it seconds.
        is_short = self.length <= _LONGEST_FOLDED
        stops = self.stops if is_short else lax.optimization_barrier(self.stops)
        return jnp.zeros(self.length, int).at[stops].add(1, mode="drop").cumsum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Crossed:
    """Small listed windows along neighbouring axes, which a CPU reads in one pass, as rows."""

    parts: tuple[Listed, ...]  # Taps are numbered with the last part varying fastest.
    on_cpu: ClassVar[bool] = True
    overlaps: ClassVar[bool] = True
    is_joint: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return math.prod(part.size for part in self.parts)

    @property
    def axes(self) -> list[int]:
        return [part.axis for part in self.parts]

    def tap(self, x: Array, number: Index) -> tuple[Array, Array | bool]:
        positions: dict[int, Array] = {}
        masks = []
        for part in reversed(self.parts):
            number, own = divmod(number, part.size)
            positions[part.axis], inside = part.places(own)
            masks.append(along(part.axis, x.ndim, inside))
        return gathered(x, positions, on_cpu=True), functools.reduce(jnp.logical_and, masks)

    def all_taps(self, rank: int) -> AllTaps:
        each = np.unravel_index(np.arange(self.size), [part.size for part in self.parts])
        positions, numbers = {}, jnp.zeros((), int)
        for part, taps in zip(self.parts, each, strict=True):
            own = part.all_taps(rank)
            positions[part.axis] = own.positions[part.axis][:, taps]
            numbers = numbers * part.size + own.numbers[..., taps]
        return AllTaps(positions, numbers)

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        # With the first axis varying fastest, loads from all of a window's rows start at once.
        return folded(Crossed(self.parts[::-1]), x, monoid)

    def spread(self, term: Term, per_window: Sequence[Array], per_input: Sequence[Array]) -> Array:
        def tables(part: Listed) -> list[Holders]:
            return list(map(part.windows_over(), range(part.depth)))

        axes = [AxisHolders(p.axis, p.size, in_a_branch(tables, p)) for p in self.parts]
        return spread_by_rows(axes, term, per_window, per_input)
