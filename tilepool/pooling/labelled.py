"""Finds each window's extreme together with its place, by giving every position a label.

A label is a flat index plus one, so that 0 can stand for what is absent.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import Monoid, index_dtype
from tilepool.geometry.clipping import trimmed
from tilepool.geometry.shapes import resized
from tilepool.geometry.windows import Windows
from tilepool.graph.pooling import winners_of_bins
from tilepool.pooling.chains import stencils_for
from tilepool.pooling.entry import long_windows, pooled, presence, readable
from tilepool.pooling.stencils import Regular
from tilepool.pooling.winners import labelled_extremes
from tilepool.xla.fusion import on_each_backend


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def extremes_and_indices(
    name: str, monoid: Monoid, windows: tuple[Windows, ...], x: Array, mask: Array | None
) -> tuple[Array, Array]:
    """Indices are flat over the pooled axes, and -1 in an empty window."""
    axes, plane = [w.axis for w in windows], tuple(x.shape[w.axis] for w in windows)
    labels = 1 + lax.iota(index_dtype(math.prod(plane)), math.prod(plane))
    labels = labels.reshape(resized((1,) * x.ndim, axes, plane))
    if not (long := long_windows(windows)):
        return tuple(pooled(name, _kernel, windows, (monoid,), x, labels, mask, plane=plane))
    # Exact tiling compares these across its tiles, so they go one axis at a time.
    labels = labels if mask is None else jnp.where(mask, labels, 0)
    for w in reversed(windows):
        if w in long:
            starts = w.starts(np.arange(w.count))
            x, labels = (readable(array, [w]) for array in (x, labels))
            x, labels = winners_of_bins(monoid, x, labels, w.axis, starts, starts + w.size)
        else:
            x, indices = pooled(name, _kernel, (w,), (monoid,), x, labels, labels > 0)
            labels = indices + 1
    return x, labels - 1


def _kernel(
    windows: Sequence[Windows], monoid: Monoid, x: Array, labels: Array, mask: Array | None
) -> tuple[Array, Array]:
    operands = readable(labels, windows), readable(x, windows), presence(mask, x, windows)

    def on_backend(on_cpu: bool) -> tuple[Array, Array]:
        # Windows of one element need no stencil, but then nothing would notice what is absent.
        stencils = stencils_for(windows, x.shape, on_cpu) or [
            Regular((trimmed(windows[0]),), on_cpu)
        ]
        return labelled_extremes(monoid, *operands, stencils)

    y, found = on_each_backend(on_backend)
    return y, found - 1
