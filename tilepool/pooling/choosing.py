"""The kernel of pooling that picks elements by a rule that is not separable.

A rule visits the taps of all windows at once, one tap at a time, and names the winning tap. The
value is then gathered, so nothing is unfolded and the gradient is one scatter.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import along, in_turns, take
from tilepool.geometry.windows import Windows
from tilepool.xla.fusion import unfused

T = TypeVar("T")


class Taps:
    """The taps of `windows` in some arrays, each given with the value that pads it."""

    def __init__(self, windows: Sequence[Windows], *arrays: tuple[Array, Any]) -> None:
        self.windows, self.size = windows, math.prod(w.size for w in windows)
        ends = {w.axis: (-w.start, w.stop - w.length, 0) for w in windows}

        def padded(x: Array, fill: Array) -> Array:
            return lax.pad(x, fill, [ends.get(axis, (0, 0, 0)) for axis in range(x.ndim)])

        self.arrays = [unfused(padded, x, np.array(fill, x.dtype)) for x, fill in arrays]

    def __getitem__(self, number: Any) -> list[Array]:
        arrays = self.arrays
        for w in reversed(self.windows):
            number, tap = divmod(number, w.size)
            arrays = [_tap_along(w, x, tap * w.dilation) for x in arrays]
        return arrays

    def scan(self, step: Callable[..., T], carry: T) -> T:
        """Apply `carry = step(carry, number, *taps)` for each tap, in row-major order."""
        # A whole row per turn makes its taps neighbours in memory.
        row = self.windows[-1].size
        width = row if 8 <= row <= 16 else 8
        return in_turns(self.size, lambda n, carry: step(carry, n, *self[n]), carry, width)

    def full(self, value: Any, dtype: Any) -> Array:
        """One `value` per window."""
        return jnp.full_like(self[0][0], value, dtype)


def _tap_along(w: Windows, x: Array, offset: Any) -> Array:
    if w.shift:
        return take(x, w.starts(jnp.arange(w.count)) - w.start + offset, w.axis)
    reach = (w.count - 1) * w.stride + 1
    if isinstance(offset, int):
        return lax.slice_in_dim(x, offset, offset + reach, w.stride, w.axis)
    x = lax.dynamic_slice_in_dim(x, offset, reach, w.axis, allow_negative_indices=False)
    return lax.slice_in_dim(x, 0, reach, w.stride, w.axis)


def chosen(x: Array, windows: Sequence[Windows], numbers: Array, otherwise: float) -> Array:
    """Tap `numbers` of each window, or `otherwise` where the number is negative."""
    places: Any = 0
    rest, plane = numbers, 1
    for w in reversed(windows):
        rest, tap = lax.div(rest, np.int32(w.size)), lax.rem(rest, np.int32(w.size))
        starts = along(w.axis, x.ndim, w.starts(jnp.arange(w.count)))
        places, plane = places + plane * (starts + tap * w.dilation), plane * x.shape[w.axis]
    axes = [w.axis for w in windows]
    together = range(axes[0], axes[0] + len(axes))

    def flat(array: Array) -> Array:
        return lax.collapse(jnp.moveaxis(array, axes, together), together.start, together.stop)

    places = places.clip(0, plane - 1)
    values = jnp.take_along_axis(flat(x), flat(places), together.start, "promise_in_bounds")
    values = values.reshape(jnp.moveaxis(places, axes, together).shape)
    return jnp.where(numbers < 0, otherwise, jnp.moveaxis(values, together, axes))
