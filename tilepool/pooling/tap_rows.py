"""Gathers every tap of some windows, with a gradient that is a gather too.

JAX's own would be a scatter, which on a GPU adds overlapping windows in another order at each run.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from tilepool.arrays import take
from tilepool.graph.calls import being_read
from tilepool.xla.linear import linear


@dataclasses.dataclass(frozen=True)
class TapRows:
    """Of its `size` taps, window i holds `held[i]` from number `skipped[i]`, at `firsts[i]` on.

    The others read the last position, which must be padding. At most `depth` windows lie over
    one position. Unless that counts them all, they are evenly spaced from 0, but for the last.
    """

    firsts: Array
    skipped: Array
    held: Array
    size: int
    dilation: int
    depth: int

    def read(self, x: Array, axis: int) -> Array:
        """`x` with two axes in place of `axis`: one for the taps, and one for the windows."""
        tables, length = (self.firsts, self.skipped, self.held), x.shape[axis]
        gather = functools.partial(_gather, axis, self.size, self.dilation)
        if being_read.value or not jnp.issubdtype(x.dtype, jnp.inexact):
            return gather(x, *tables)
        spread = functools.partial(_spread, axis, length, self.dilation, self.depth)
        return linear(gather, spread, x, *tables)


def _gather(
    axis: int, size: int, dilation: int, x: Array, firsts: Array, skipped: Array, held: Array
) -> Array:
    taps = jnp.arange(size)[:, None] - skipped[None]
    is_held = (taps >= 0) & (taps < held[None])
    return take(x, jnp.where(is_held, firsts[None] + taps * dilation, x.shape[axis] - 1), axis)


def _spread(
    axis: int,
    length: int,
    dilation: int,
    depth: int,
    cotangent: Array,
    firsts: Array,
    skipped: Array,
    held: Array,
) -> Array:
    """Each position sums over the last `depth` windows that start at or before it."""
    count, positions = len(firsts), jnp.arange(length)[None]
    stop: Array | int = count
    if depth < count:
        stop = jnp.where(
            positions < firsts[-1], (positions // firsts[1] + 1).clip(max=count - 1), count
        )
    windows = stop - 1 - jnp.arange(depth)[:, None]
    first, skip, own = (take(table, windows, 0) for table in (firsts, skipped, held))
    tap, rest = jnp.divmod(positions - first, dilation)
    is_held = (windows >= 0) & (rest == 0) & (tap >= 0) & (tap < own)
    terms = take(lax.collapse(cotangent, axis, axis + 2), (skip + tap) * count + windows, axis)
    others = [*range(axis), *range(axis + 2, terms.ndim)]
    return jnp.where(jnp.expand_dims(is_held, others), terms, 0).sum(axis)
