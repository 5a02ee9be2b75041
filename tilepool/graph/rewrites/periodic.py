"""Rewrites a gather whose indices wrap around, as in a warp of a periodic image.

Near an edge it reads both ends of the axis. With the ends joined on, it reads a narrow band.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import along
from tilepool.graph.indices import Entry, around_zero, entries_of
from tilepool.graph.nodes import Node
from tilepool.graph.rewrites.registry import Rewrite, rewrites

_WIDEST_BAND = 1 / 4  # Of the axis.
_INDEX_DTYPES = (np.int32, np.int64)  # Narrower ones may not hold the longer axis.


class _Band(NamedTuple):
    """Entry `number` of the index vectors keeps just past `first`, a line along `index_dim`.

    The line runs on where the indices wrap. They then go `low` before the axis and `high` past it.
    """

    number: int
    index_dim: int
    first: np.ndarray
    low: int
    high: int


def _band(number: int, entry: Entry, length: int) -> _Band | None:
    if sum(n > 1 for n in entry.source.shape) < 2:
        return None
    extents = entry.extents()
    if any((own.most - own.least).max() <= length / 2 for own in extents):
        return None  # It is local as it is.
    if extents[0].least.min() < 0 or extents[0].most.max() >= length:
        return None
    for plain, centred in zip(extents, entry.extents(length), strict=True):
        wraps = plain.most - plain.least > length / 2
        first, last = np.where(wraps, centred[1:], plain[1:])
        widths, first = last - first, np.unwrap(first, period=length)
        first -= first[len(first) // 2] // length * length
        low, high = max(0, -int(first.min())), max(0, int((first + widths).max()) + 1 - length)
        if max(widths.max(), low, high) <= _WIDEST_BAND * length:
            return _Band(number, plain.index_dim, first.astype(np.int32), low, high)
    return None


@rewrites("gather")
def _gather_from_joined_ends(node: Node) -> Rewrite | None:
    (x, index), params = node.inputs, node.params
    dims, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    if not (x.from_image and index.static and index.dtype in _INDEX_DTYPES):
        return None
    entries, bands = list(entries_of(index)), list[_Band]()
    for number, (entry, dim) in enumerate(zip(entries, dims, strict=True)):
        length = x.shape[dim]
        if entry.is_known and sizes[dim] == 1 and isinstance(length, int) and 1 < length < 2**30:
            bands += filter(None, [_band(number, entry, length)])
    if not bands:
        return None

    def gathered(x: Array, *sources: Array) -> Sequence[Array]:
        # From their sources, so that gathers which share an entry share its analysis too.
        columns = [
            lax.broadcast_in_dim(
                source if entry.place is None else source[..., entry.place],
                (*index.shape[:-1], 1),
                entry.index_dims,
            ).astype(index.dtype)
            for entry, source in zip(entries, sources, strict=True)
        ]
        for number, index_dim, first, low, high in bands:
            dim, length = dims[number], x.shape[dims[number]]
            before = lax.slice_in_dim(x, length - low, length, 1, dim)
            x = lax.concatenate([before, x, lax.slice_in_dim(x, 0, high, 1, dim)], dim)
            line = along(index_dim, len(index.shape), jnp.asarray(first))
            moved = low + line + around_zero(columns[number].astype(np.int32) - line, length)
            columns[number] = moved.astype(index.dtype)
        joined = lax.concatenate(columns, len(index.shape) - 1)
        return node.run(x, joined, indices_are_sorted=False)

    return Rewrite(gathered, [x, *(entry.source for entry in entries)])
