"""What is known, while planning, of the index vectors of a gather or a scatter."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.graph import static
from tilepool.graph.nodes import Value


class Extent(NamedTuple):
    """The least and the most of an entry, at each position along one axis of the indices."""

    index_dim: int
    least: np.ndarray
    most: np.ndarray


class Entry(NamedTuple):
    """One entry of every index vector: all of `source`, or the `place` on its last axis."""

    source: Value
    place: int | None
    index_dims: Sequence[int]  # Where its axes go in the indices.

    @property
    def is_known(self) -> bool:
        return self.source.static and 0 not in self.source.shape

    def extents(self, period: int | None = None) -> list[Extent]:
        """With a `period`, of the entry as it is in the range from -period / 2 to period / 2."""
        ends = static.evaluate([self.source], _ends, self.place, period)
        return [
            Extent(int(dim), least.astype(np.int64), most.astype(np.int64))
            for dim, (least, most) in zip(self.index_dims, ends, strict=True)
        ]


def entries_of(indices: Value) -> Iterator[Entry]:
    node, last = indices.producer, len(indices.shape) - 1
    if node and node.name == "concatenate" and node.params["dimension"] == last:
        for piece in node.inputs:
            yield from entries_of(piece)
    elif indices.shape[last] == 1:
        yield _before_broadcasting(indices)
    else:
        yield from (Entry(indices, place, range(last)) for place in range(indices.shape[last]))


def _before_broadcasting(value: Value) -> Entry:
    dims = list(range(len(value.shape)))
    while (node := value.producer) and node.name == "broadcast_in_dim":
        value, dims = node.inputs[0], [dims[dim] for dim in node.params["broadcast_dimensions"]]
    return Entry(value, None, dims)


def around_zero(positions: Array, period: int) -> Array:
    return (positions.astype(np.int32) + period // 2) % period - period // 2


def _ends(indices: Array, place: int | None, period: int | None) -> list[tuple[Array, Array]]:
    indices = indices if place is None else indices[..., place]
    indices = around_zero(indices, period) if period else indices
    rest = [[other for other in range(indices.ndim) if other != d] for d in range(indices.ndim)]
    return [(jnp.min(indices, axes), jnp.max(indices, axes)) for axes in rest]
