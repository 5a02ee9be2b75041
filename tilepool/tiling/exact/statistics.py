"""A reduction over the whole image: each tile reduces what it owns, and the parts are combined."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MAX, MIN
from tilepool.locality.graph import Node
from tilepool.locality.twin import Twin
from tilepool.loop.frames import Span
from tilepool.loop.passes import Canvas, Write
from tilepool.tiling.exact.ownership import Row, owned_write

_KINDS: dict[str, tuple[Callable[..., Array], Callable[[Any], Any]]] = {
    "reduce_sum": (lax.reduce_sum, lambda dtype: 0),
    "reduce_prod": (lax.reduce_prod, lambda dtype: 1),
    "reduce_max": (lax.reduce_max, lambda dtype: dtype != np.bool_ and MAX.identity(dtype)),
    "reduce_min": (lax.reduce_min, lambda dtype: dtype == np.bool_ or MIN.identity(dtype)),
    "reduce_or": (lax.reduce_or, lambda dtype: 0),
    "reduce_and": (lax.reduce_and, lambda dtype: ~np.zeros((), dtype)),
}


class Statistic:
    """Partial results are stacked on one leading axis for each grid axis that the result lacks."""

    def __init__(self, node: Node, twin: Twin, rows: Sequence[Row]) -> None:
        self.node, self.twin, self.rows = node, twin, rows
        (self.operand,), (self.result,) = node.inputs, node.outputs
        self.reduce, self.identity = _KINDS[node.name]
        kept = twin.analysis.placed[self.result]
        self.stacked = [a for a in range(len(rows)) if a not in kept]
        lead, dtype = len(self.stacked), self.result.aval.dtype
        # The gradient of a maximum is shared equally among its ties, so tiles count theirs.
        self.counts_ties = node.name[-3:] in ("max", "min") and jnp.issubdtype(dtype, jnp.floating)
        dtypes = [dtype, np.dtype(np.float32)][: 1 + self.counts_ties]
        shape = (*(len(rows[a].starts) for a in self.stacked), *self.result.shape)
        self.canvases = [Canvas(shape, dtype, False) for dtype in dtypes]
        moved = {a: dataclasses.replace(track, dim=track.dim + lead) for a, track in kept.items()}
        frame, mask = owned_write(rows, moved, len(shape))
        assert mask is not None
        cells = {
            a: Span(i, 1, tuple(range(len(rows[a].starts)))) for i, a in enumerate(self.stacked)
        }
        frame = tuple(cells.get(a, span) for a, span in enumerate(frame))
        is_kept = np.array([a in kept for a in range(len(rows))])
        self.writes = [Write(frame, lambda index: mask(jnp.where(is_kept, index, 0)))] * len(dtypes)

    def _owned(self, index: Array, x: Array) -> Array:
        tracks = self.twin.analysis.tracks(self.operand)
        owned = jnp.ones((1,) * x.ndim, bool)
        for a in self.stacked:
            if a in tracks:
                owned &= self.rows[a].owned(
                    tracks[a], index[a], self.twin.positions(self.operand, a)
                )
            else:
                owned &= index[a] == 0
        return owned

    def partial(self, index: Array, x: Array) -> list[Array]:
        """What the tile at `index` adds, given its part `x` of the operand."""
        axes, owned = self.node.params["axes"], self._owned(index, x)
        parts = [self.reduce(jnp.where(owned, x, np.array(self.identity(x.dtype), x.dtype)), axes)]
        if self.counts_ties:
            ties = owned & (x == jnp.expand_dims(parts[0], axes))
            parts.append(jnp.sum(ties, axes, np.int32).astype(np.float32))
        return [jnp.expand_dims(part, range(len(self.stacked))) for part in parts]

    def combined(self, parts: Sequence[Array]) -> Array:
        reduce = functools.partial(self.reduce, axes=tuple(range(len(self.stacked))))
        return _extreme(reduce, *parts) if self.counts_ties else reduce(parts[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extreme(reduce: Any, parts: Array, ties: Array) -> Array:
    return reduce(parts)


@_extreme.defjvp
def _shared_among_ties(reduce: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (parts, ties), axes = primals, reduce.keywords["axes"]
    result = _extreme(reduce, parts, ties)
    ties = jnp.where(parts == jnp.expand_dims(result, axes), ties, 0)
    shares = ties / ties.sum(axes, keepdims=True)
    return result, (tangents[0] * shares.astype(parts.dtype)).sum(axes)
