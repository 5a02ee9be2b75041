"""The kernel of every pooling in which each element counts exactly once."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from tilepool.geometry.windows import Windows
from tilepool.kernel_tools import SUM, unfused
from tilepool.pooling.linear import linear
from tilepool.pooling.stages import Regular, Stage, long_windows

_MOST_OVERLAP = 16
_MOST_SPREAD = 5


def accumulate(
    x: Array,
    stages: Sequence[Stage],
    reduce: Callable[[Stage, Array], Array],
    join: Callable[[Array, Array], Array],
) -> Array:
    """Apply `reduce` stage by stage. `join` combines the results of two parts of a window.

    A long window is cut into equal parts and a rest. Differences of running sums would be
    cheaper still, but they lose precision and carry a NaN to the end of the axis.
    """
    for stage in stages:
        w = long_windows(stage, _MOST_OVERLAP)
        if w is None:
            x = reduce(stage, x)
            continue
        size = math.isqrt(w.size // w.stride) * w.stride
        parts, rest = divmod(w.size, size)
        y = accumulate(x, [Regular((v,)) for v in w.nested(size, parts, size)], reduce, join)
        tail = dataclasses.replace(w, size=rest, start=w.start + parts * size * w.dilation)
        if rest and tail.start < w.length:
            y = join(y, accumulate(x, [Regular((tail,))], reduce, join))
        x = y
    return x


def _add_up(x: Array, stage: Stage) -> Array:
    return stage.reduce(x, SUM)


def _share(cotangent: Array, stage: Stage) -> Array:
    def to_every_tap(cotangent: Array, stage: Stage) -> Array:
        return stage.spread(lambda tap, share: jnp.where(tap >= 0, share, 0), (cotangent,), ())

    if (w := long_windows(stage, _MOST_SPREAD)) and w.stride == 1:
        # Each input sums the windows over it, which is a pooling too.
        mirrored = Windows(w.axis, w.count, w.size, 1, w.dilation, 1 - w.extent - w.start, w.length)
        return _add_up(cotangent, Regular((mirrored,)))
    return unfused(to_every_tap, cotangent, stage)


def sums(x: Array, stages: Sequence[Stage]) -> Array:
    """The sum of each window, in the dtype of `x`."""
    return accumulate(x, stages, lambda stage, x: linear(_add_up, _share, x, stage), jnp.add)
