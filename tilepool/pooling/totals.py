"""The kernel of every pooling in which each element counts exactly once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from tilepool.arrays import SUM
from tilepool.geometry.shapes import Shape
from tilepool.geometry.windows import Windows
from tilepool.pooling.chains import crossed, much_overlapping
from tilepool.pooling.listed import Crossed
from tilepool.pooling.stencils import Regular, Stencil, folded, guarded
from tilepool.pooling.taps import reads_rows
from tilepool.xla.fusion import apart, in_a_branch
from tilepool.xla.linear import linear

_MOST_OVERLAP = 16
_MOST_SPREAD = 5


def accumulate(
    x: Array,
    stencils: Sequence[Stencil],
    reduce: Callable[[Stencil, Array], Array],
    join: Callable[[Array, Array], Array],
) -> Array:
    """Apply `reduce` stencil by stencil. `join` combines the results of two parts of a window.

    A long window is cut into equal parts and a rest. Differences of running sums would be
    cheaper still, but they lose precision and carry a NaN to the end of the axis.
    """
    for stencil in stencils:
        w = much_overlapping(stencil, _MOST_OVERLAP)
        if w is None:
            x = reduce(stencil, x)
            continue
        size = math.isqrt(w.size // w.stride) * w.stride
        parts, rest = divmod(w.size, size)
        y = accumulate(
            x, [Regular((v,), stencil.on_cpu) for v in w.nested(size, parts, size)], reduce, join
        )
        tail = dataclasses.replace(w, size=rest, start=w.start + parts * size * w.dilation)
        if rest and tail.start < w.length:
            y = join(y, accumulate(x, [Regular((tail,), stencil.on_cpu)], reduce, join))
        x = y
    return x


def _add_up(x: Array, stencil: Stencil) -> Array:
    return stencil.reduce(x, SUM)


def _to_every_tap(cotangent: Array, stencil: Stencil) -> Array:
    return stencil.spread(lambda tap, share: jnp.where(tap >= 0, share, 0), (cotangent,), ())


def _share(cotangent: Array, stencil: Stencil) -> Array:
    if (w := much_overlapping(stencil, _MOST_SPREAD)) and w.stride == 1:
        # Each input sums the windows over it, which is a pooling too.
        mirrored = Windows(w.axis, w.count, w.size, 1, w.dilation, 1 - w.extent - w.start, w.length)
        return _add_up(cotangent, Regular((mirrored,), stencil.on_cpu))
    return apart(stencil.on_cpu, _to_every_tap, cotangent, stencil)


def sums(
    x: Array, stencils: Sequence[Stencil], divided: Callable[[Array], Array] = lambda y: y
) -> Array:
    """The sum of each window, `divided` by constants within the last kernel where that can be.

    If all stencils are regular, they must be scalars: a gradient is divided after it is spread.
    """
    if any(isinstance(stencil, Crossed) for stencil in crossed(stencils, x.shape)):
        return _in_one_pass(x, stencils, divided)
    if _can_end_in_a_fold(stencils, x.shape):
        return _ending_in_a_fold(x, stencils, divided)
    return divided(accumulate(x, stencils, lambda s, x: linear(_add_up, _share, x, s), jnp.add))


def _in_one_pass(x: Array, stencils: Sequence[Stencil], divided: Callable[[Array], Array]) -> Array:
    def forward(x: Array, stencils: Sequence[Stencil]) -> Array:
        (whole,) = crossed(stencils, x.shape)
        return divided(whole.reduce(x, SUM))

    def backward(y: Array, stencils: Sequence[Stencil]) -> Array:
        chain = crossed(stencils, y.shape, to_spread=True)
        return functools.reduce(_share, reversed(chain), divided(y))

    return linear(functools.partial(in_a_branch, forward), backward, x, stencils)


def _ending_in_a_fold(
    x: Array, stencils: Sequence[Stencil], divided: Callable[[Array], Array]
) -> Array:
    """Each direction ends in one kernel, which also divides."""
    *others, last = stencils
    at_the_end = in_a_branch if others else functools.partial(guarded, last)
    reduce = functools.partial(folded, last) if last.on_cpu else last.reduce

    def forward(x: Array) -> Array:
        return at_the_end(lambda x: divided(reduce(x, SUM)), functools.reduce(_add_up, others, x))

    def backward(y: Array) -> Array:
        y = functools.reduce(_share, others, y)
        return at_the_end(lambda y: divided(_to_every_tap(y, last)), y)

    return linear(forward, backward, x)


def _can_end_in_a_fold(stencils: Sequence[Stencil], shape: Shape) -> bool:
    """A joint stencil can, and on a CPU a chain of short ones whose last reads long rows."""
    if len(stencils) < 2:
        return any(stencil.is_joint for stencil in stencils)
    are_short = all(isinstance(s, Regular) and s.size <= _MOST_SPREAD for s in stencils)
    return are_short and stencils[-1].on_cpu and reads_rows(shape, stencils[-1].axes)
