"""The kernel of pooling that picks elements by a rule that is not separable.

A rule visits the taps of all windows at once, one tap at a time, and names the winning tap. The
value is then gathered, so nothing is unfolded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import Index, along, in_turns, index_dtype, take
from tilepool.geometry.clipping import Clipped, clipped, is_mostly_padding, trimmed
from tilepool.geometry.windows import Windows
from tilepool.pooling.chains import listed
from tilepool.pooling.listed import Listed
from tilepool.pooling.spreading import tap_dtype
from tilepool.pooling.stencils import Regular
from tilepool.xla.fusion import unfused
from tilepool.xla.linear import linear

_MOST_TAPS = 2**30 - 1  # Rules number the taps in int32, and may add two such numbers.


def _cheapest(windows: Sequence[Windows]) -> list[Windows | Clipped]:
    return [clipped(w) if is_mostly_padding(w) else w for w in map(trimmed, windows)]


def _padding(w: Windows | Clipped) -> tuple[int, int, int]:
    """Clipped windows read all their padding from one place, just past the input."""
    return (0, 1, 0) if isinstance(w, Clipped) else (-w.start, w.stop - w.length, 0)


class Taps:
    """The taps of `windows` in some arrays, each given with the value that pads it.

    `seen` turns the arrays' taps into those that a rule gets.
    """

    def __init__(
        self,
        windows: Sequence[Windows],
        *arrays: tuple[Array, Any],
        seen: Callable[..., Sequence[Array]] = lambda *taps: taps,
    ) -> None:
        self._seen = seen
        self.windows = _cheapest(windows)
        self.size = math.prod(w.size for w in self.windows)
        if self.size > _MOST_TAPS:
            raise ValueError(
                f"A window of {self.size} elements is too large to choose one from.\n"
                f"Use a window_shape of at most {_MOST_TAPS} elements."
            )
        ends = {w.axis: _padding(w) for w in self.windows}

        def padded(x: Array, fill: Array) -> Array:
            return lax.pad(x, fill, [ends.get(axis, (0, 0, 0)) for axis in range(x.ndim)])

        self._arrays = [unfused(padded, x, np.array(fill, x.dtype)) for x, fill in arrays]

    def __getitem__(self, number: Index) -> Sequence[Array]:
        arrays = self._arrays
        for w in reversed(self.windows):
            number, tap = divmod(number, w.size)
            arrays = [_tap_along(w, x, tap) for x in arrays]
        return self._seen(*arrays)

    def scan[T](self, step: Callable[..., T], carry: T) -> T:
        """Apply `carry = step(carry, number, *taps)` for each tap, in row-major order.

        A step must reach each part of its result from the same part of `carry` by one path only.
        With two, the time that XLA takes to compile doubles with every unrolled step.
        """
        # A whole row per turn makes its taps neighbours in memory.
        row = self.windows[-1].size
        width = row if 8 <= row <= 16 else 8
        return in_turns(self.size, lambda n, carry: step(carry, n, *self[n]), carry, width)

    def full(self, value: Any, dtype: Any) -> Array:
        """One `value` per window."""
        return jnp.full_like(self[0][0], value, dtype)


def _tap_along(w: Windows | Clipped, x: Array, tap: Index) -> Array:
    offset = tap * w.dilation
    if isinstance(w, Clipped):
        positions = jnp.where(jnp.asarray(w.sizes) > tap, jnp.asarray(w.firsts) + offset, w.length)
        return take(x, positions, w.axis)
    if w.shift:
        return take(x, w.starts(jnp.arange(w.count)) - w.start + offset, w.axis)
    reach = (w.count - 1) * w.stride + 1
    if isinstance(offset, int):
        return lax.slice_in_dim(x, offset, offset + reach, w.stride, w.axis)
    x = lax.dynamic_slice_in_dim(x, offset, reach, w.axis, allow_negative_indices=False)
    return lax.slice_in_dim(x, 0, reach, w.stride, w.axis)


def chosen(
    x: Array, windows: Sequence[Windows], choices: Sequence[Array], otherwise: float
) -> Array:
    """The mean of one or two chosen taps of each window, or `otherwise` where they are negative."""

    def mean(x: Array, *choices: Array) -> Array:
        shares = (_gathered(windows, x, numbers) / len(choices) for numbers in choices)
        return jnp.where(choices[0] < 0, 0, functools.reduce(jnp.add, shares))

    def transposed(cotangent: Array, *choices: Array) -> Array:
        return _spread(windows, cotangent, choices) / len(choices)

    # The gradient of a gather is a scatter, which on a GPU adds in another order at each run.
    values = lax.platform_dependent(
        x, *choices, cpu=mean, default=functools.partial(linear, mean, transposed)
    )
    return values + jnp.where(choices[0] < 0, otherwise, 0).astype(values.dtype)


def narrow_numbers(windows: Sequence[Windows], numbers: Array) -> Array:
    """The numbers of taps in the fewest bytes, for the backward pass to keep."""
    return numbers.astype(tap_dtype(math.prod(w.size for w in _cheapest(windows))))


def _spread(windows: Sequence[Windows], cotangent: Array, choices: Sequence[Array]) -> Array:
    def if_chosen(tap: Array, share: Array, *choices: Array) -> Array:
        shares = (jnp.where((tap >= 0) & (n == tap.astype(n.dtype)), share, 0) for n in choices)
        return functools.reduce(jnp.add, shares)

    def along_the_rest(rest: Sequence[Listed], outer: Array, *per_window: Array) -> Array:
        if not rest:
            return if_chosen(outer, *per_window)

        def term(tap: Array, *moved: Array) -> Array:
            number = outer * rest[0].size + tap.astype(outer.dtype)
            return along_the_rest(rest[1:], jnp.where((outer < 0) | (tap < 0), -1, number), *moved)

        return rest[0].spread(term, per_window, ())

    axes = _cheapest(windows)
    even = tuple(w for w in axes if isinstance(w, Windows) and not w.shift)
    if len(even) == len(axes):
        return Regular(even, on_cpu=False).spread(if_chosen, (cotangent, *choices), ())
    stencils = [listed(w, on_cpu=False) for w in axes]
    return along_the_rest(stencils, jnp.int32(0), cotangent, *choices)


def _gathered(windows: Sequence[Windows], x: Array, numbers: Array) -> Array:
    dtype = index_dtype(math.prod(x.shape[w.axis] for w in windows))
    places: Any = 0
    rest, plane = numbers.astype(np.int32), 1
    for w in reversed(_cheapest(windows)):
        rest, tap = lax.div(rest, np.int32(w.size)), lax.rem(rest, np.int32(w.size))
        starts = w.firsts if isinstance(w, Clipped) else w.starts(jnp.arange(w.count))
        positions = along(w.axis, x.ndim, jnp.asarray(starts)) + tap.astype(dtype) * w.dilation
        places, plane = places + plane * positions, plane * x.shape[w.axis]
    axes = [w.axis for w in windows]
    together = range(axes[0], axes[0] + len(axes))
    planes = lax.collapse(jnp.moveaxis(x, axes, together), together.start, together.stop)
    # `take_along_axis` would need the places reshaped, and a GPU would then store them.
    others = tuple(dim for dim in range(x.ndim) if dim not in axes)
    in_planes = tuple(dim for dim in range(planes.ndim) if dim != together.start)
    dimensions = lax.GatherDimensionNumbers((), (axes[0],), (axes[0],), in_planes, others)
    sizes = tuple(jax.core.min_dim(1, n) for n in planes.shape)
    places = places.clip(0, plane - 1)[..., None]
    return lax.gather(planes, places, dimensions, sizes, mode="promise_in_bounds")
