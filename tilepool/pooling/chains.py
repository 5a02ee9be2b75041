"""Turns windows into a chain of stencils: one for all axes if they are small, or else one each."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from tilepool.geometry.clipping import Clipped, clipped, is_sparse, trimmed
from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape
from tilepool.geometry.windows import Windows
from tilepool.pooling.listed import Crossed, Listed
from tilepool.pooling.stencils import Regular, Stencil
from tilepool.pooling.taps import has_long_rows, reads_rows
from tilepool.xla.fusion import on_each_backend

_MOST_JOINT_TAPS = 27
# For windows that overlap or are padded, on a CPU, which then gathers whole rows.
_MOST_JOINT_ROWS, _SHORTEST_JOINT_ROW = 9, 32
_MOST_SHIFTED_OVERLAP = 8
_MOST_CROSSED_TAPS = 16


def with_stencils[T](
    windows: Sequence[Windows], shape: Shape, kernel: Callable[[list[Stencil]], T]
) -> T:
    return on_each_backend(lambda on_cpu: kernel(stencils_for(windows, shape, on_cpu)))


def stencils_for(windows: Sequence[Windows], shape: Shape, on_cpu: bool) -> list[Stencil]:
    """For an input of `shape`. The last axis is first, so that ties resolve in row-major order."""
    windows = [w for w in map(trimmed, windows) if (w.size, w.start, w.count) != (1, 0, w.length)]
    if windows and _go_together(windows, shape, on_cpu):
        return [Regular(tuple(windows), on_cpu)]
    return [stencil for w in reversed(windows) for stencil in _stencils_along(w, on_cpu)]


def longest_rows_first(stencils: Sequence[Stencil]) -> list[Stencil]:
    """With no tie to resolve, the axis that is read fastest can shrink the array for the others."""
    return sorted(stencils, key=lambda stencil: stencil.axes)


def _go_together(windows: Sequence[Windows], shape: Shape, on_cpu: bool) -> bool:
    """One pass moves fewer bytes than one for each axis, but it reads more taps."""
    taps = math.prod(w.size for w in windows)
    if taps > _MOST_JOINT_TAPS or any(w.shift or is_sparse(w) for w in windows):
        return False
    if not on_cpu or all(w.complete and w.extent <= w.stride for w in windows):
        return True
    are_neighbours = windows[-1].axis - windows[0].axis == len(windows) - 1
    has_rows = has_long_rows(shape, windows[-1].axis, _SHORTEST_JOINT_ROW)
    is_dense = all(w.dilation == 1 for w in windows)
    return are_neighbours and has_rows and is_dense and taps <= _MOST_JOINT_ROWS


def _stencils_along(w: Windows, on_cpu: bool) -> list[Stencil]:
    if is_sparse(w):
        return [listed(clipped(w), on_cpu)]
    if not w.shift:
        return [Regular((w,), on_cpu)]
    if (shifted := listed(w, on_cpu)).depth <= _MOST_SHIFTED_OVERLAP or w.length < w.dilation:
        return [shifted]
    # Long windows are cheapest at every position, from which the wanted ones are picked.
    count, picks = w.stop - w.extent - w.start + 1, shifted.starts - w.start
    dense = dataclasses.replace(w, stride=1, count=count, shift=0)
    return [Regular((dense,), on_cpu), Listed(picks, picks + 1, w.axis, count, 1, 1, on_cpu)]


def listed(w: Windows | Clipped, on_cpu: bool) -> Listed:
    if isinstance(w, Clipped):
        starts, stops, depth = jnp.asarray(w.firsts), jnp.asarray(w.stops), len(w.firsts)
    else:
        starts = w.starts(jnp.arange(w.count))
        stops, depth = starts + w.extent, min(w.count, ceil_div(w.extent, w.stride) + 1)
    return Listed(starts, stops, w.axis, w.length, w.size, depth, on_cpu, w.dilation)


def much_overlapping(stencil: Stencil, most_overlap: int) -> Windows | None:
    """The windows of a stencil along one axis, if more than so many lie over one position."""
    if isinstance(stencil, Regular) and not stencil.is_joint:
        (w,) = stencil.windows
        if w.size > most_overlap * w.stride:
            return w
    return None


def crossed(
    stencils: Sequence[Stencil],
    shape: Shape,
    most_taps: int = _MOST_CROSSED_TAPS,
    *,
    to_spread: bool = False,
) -> list[Stencil]:
    """A chain of listed stencils as one, where a CPU had better take them in one pass."""
    parts = [s for s in stencils if isinstance(s, Listed) and s.on_cpu and s.depth <= 2]
    axes = [part.axis for part in parts]
    can_cross = len(set(axes)) == len(stencils) > 1 and reads_rows(shape, axes)
    if can_cross and to_spread:
        can_cross = has_long_rows(shape, max(axes), _SHORTEST_JOINT_ROW)
    if can_cross and math.prod(part.size for part in parts) <= most_taps:
        return [Crossed(tuple(sorted(parts, key=lambda part: part.axis)))]
    return list(stencils)
