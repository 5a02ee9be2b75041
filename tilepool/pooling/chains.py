"""Turns windows into a chain of stencils: one for all axes if they are small, or else one each."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from tilepool.arrays import Monoid, along
from tilepool.geometry.clipping import Clipped, clipped, is_sparse, trimmed
from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape
from tilepool.geometry.windows import Windows
from tilepool.pooling.stencils import Listed, Regular, Stencil
from tilepool.pooling.taps import gathered, has_long_rows, reads_rows
from tilepool.xla.fusion import on_each_backend

T = TypeVar("T")
_MOST_JOINT_TAPS = 27
# For windows that overlap or are padded, on a CPU, which then gathers whole rows.
_MOST_JOINT_ROWS, _SHORTEST_JOINT_ROW = 9, 32
_MOST_SHIFTED_OVERLAP = 8
_MOST_FOLDED_TOGETHER = 16


def with_stencils(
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


def fold_together(stencils: Sequence[Stencil], shape: Shape) -> bool:
    """Whether a CPU had better reduce a chain of listed stencils in one pass."""
    are_listed = all(isinstance(s, Listed) and s.on_cpu and s.depth <= 2 for s in stencils)
    axes = [axis for stencil in stencils for axis in stencil.axes]
    are_few = math.prod(stencil.size for stencil in stencils) <= _MOST_FOLDED_TOGETHER
    return are_listed and are_few and len(set(axes)) == len(axes) > 1 and reads_rows(shape, axes)


def folded_together(monoid: Monoid, x: Array, stencils: Sequence[Listed]) -> Array:
    def tap(numbers: Sequence[int]) -> Array:
        positions, masks = zip(*map(Listed.places, stencils, numbers), strict=True)
        axes = [stencil.axis for stencil in stencils]
        inside = functools.reduce(jnp.logical_and, map(along, axes, [x.ndim] * len(axes), masks))
        values = gathered(x, dict(zip(axes, positions, strict=True)), on_cpu=True)
        return jnp.where(inside, values, monoid.identity(x.dtype))

    taps = map(tap, itertools.product(*(range(stencil.size) for stencil in stencils)))
    return functools.reduce(monoid.combine, taps)
