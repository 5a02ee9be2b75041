"""Checks that a network at the tile's size is the network that was analysed at the image's."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tilepool.locality.analysis import Analysis, require_open
from tilepool.locality.graph import Graph, Node, Value
from tilepool.locality.patterns import reading_order
from tilepool.locality.refusal import WAYS_OUT, NotLocalError, refusal
from tilepool.locality.tracks import Track
from tilepool.xla.jaxprs import fingerprint

# Parameters that only restate the result's shape, which is checked by itself.
_SHAPE_PARAMS = (
    "shape",
    "reps",
    "new_sizes",
    "limit_indices",
    "slice_sizes",
    "sharding",
    "out_sharding",
)


class Twin:
    """A second trace, at `lengths` along the grid axes, paired value by value with the first."""

    def __init__(self, analysis: Analysis, jaxpr: Any, lengths: Mapping[int, int]) -> None:
        self.analysis, self.lengths = analysis, lengths
        self.graph = Graph(jaxpr, analysis.graph.derivatives)
        self.of = dict(zip(analysis.graph.inputs, self.graph.inputs, strict=True))
        # Values without tiled axes that a tile cannot compute, such as a mean or its divisor.
        self.borrowed: dict[Value, None] = {}
        # The indices of nearest-pixel resizes that a tile would round differently, with the grid
        # axis and its tracks before and after.
        self.picks: dict[Value, tuple[int, Track, Track]] = {}
        self._sized: set[Value] = set()
        statistics = set(analysis.statistics)
        for node, twin in itertools.zip_longest(analysis.order, reading_order(self.graph)):
            if not node or not twin or node.name != twin.name or not self._pair(node, twin):
                raise self._differs(node or twin)
            if node in statistics or analysis.tracks(node.outputs[0]):
                self._check_tiled(node, twin)
            elif not self._sized.isdisjoint(node.inputs) or not _same_params(node, twin, ()):
                self._sized.update(node.outputs)
        outputs = zip(analysis.graph.outputs, self.graph.outputs, strict=False)
        if len(analysis.graph.outputs) != len(self.graph.outputs) or any(
            self.of.get(value, other) is not other for value, other in outputs
        ):
            raise NotLocalError(f"fn returns other values at another size.\n{WAYS_OUT}")

    def _differs(self, node: Node) -> NotLocalError:
        lengths = tuple(tracker.length for tracker in self.analysis.trackers.values())
        pools = "window" in node.name or "pool" in node.params.get("operation", "")
        hint = "To pool a whole axis, use jnp.mean or jnp.max, which are exact.\n" * pools
        return refusal(
            node,
            f"is not the same operation on inputs of lengths {tuple(self.lengths.values())} and "
            f"{lengths}, so it depends on the image's size or on a position in it",
            hint + WAYS_OUT,
        )

    def _pair(self, node: Node, twin: Node) -> bool:
        if (len(node.inputs), len(node.outputs)) != (len(twin.inputs), len(twin.outputs)):
            return False
        for value, other in zip(node.inputs, twin.inputs, strict=True):
            if value not in self.of and other.constant is not None:
                self.of[value] = other
                if not _same_constant(value.constant, other.constant):
                    self._sized.add(value)
            if self.of.get(value) is not other:
                return False
        self.of.update(zip(node.outputs, twin.outputs, strict=True))
        return True

    def _check_tiled(self, node: Node, twin: Node) -> None:
        values = (*node.inputs, *node.outputs)
        if not _same_params(node, twin, _SHAPE_PARAMS) or not all(map(self._fits, values)):
            raise self._differs(node)
        analysis = self.analysis
        everywhere = len(analysis.tracks(node.outputs[0])) == len(analysis.trackers)
        for value in node.inputs:
            if analysis.tracks(value) or not (value in self._sized or value in analysis.levels):
                continue
            if value not in analysis.levels and everywhere:
                raise refusal(
                    node,
                    "uses a value that depends on the image's size, or that changes between calls",
                    f"Compute it outside fn and pass it as an argument.\n{WAYS_OUT}",
                )
            require_open(value, node, "uses a value computed from the whole image")
            self.borrowed[value] = None
        for grid_axis, track in analysis.tracks(node.outputs[0]).items():
            if node.params.get("ties") and track.dim == node.params["paths"][-1].out_dim:
                require_open(node, node, "picks the nearer of two equally near pixels")
                indices, twin_indices = (n.outputs[0].producer.inputs[1] for n in (node, twin))  # type: ignore[union-attr]
                self.of[indices] = twin_indices
                self.picks[indices] = grid_axis, track.sources[0][0], track

    def _fits(self, value: Value) -> bool:
        """Whether the twin's shape is what the tracks predict."""
        shape = list(value.shape)
        for grid_axis, track in self.analysis.tracks(value).items():
            length = self.length(value, grid_axis)
            shape[track.dim] = shape[track.dim] // track.length * length
        other = self.of[value].aval
        return tuple(shape) == other.shape and value.aval.dtype == other.dtype

    def positions(self, value: Value, grid_axis: int) -> jax.Array:
        """For each element of the twin of `value`, its position in the tile along a grid axis."""
        tracks = self.analysis.tracks(value)
        track, shape = tracks[grid_axis], self.of[value].shape
        # After a reshape, other tiled axes may lie inside this one's positions.
        nested = [a for a, t in tracks.items() if t.dim == track.dim and t.inner < track.inner]
        inner = track.inner * math.prod(self.length(value, a) for a in nested)
        inner //= math.prod(tracks[a].length for a in nested)
        shape = tuple(n if dim == track.dim else 1 for dim, n in enumerate(shape))
        elements = jax.lax.broadcasted_iota(np.int32, shape, track.dim)
        return elements // inner % self.length(value, grid_axis)

    def length(self, value: Value, grid_axis: int) -> int:
        tracker = self.analysis.trackers[grid_axis]
        return tracker.tracks[value].length_in(self.lengths[grid_axis], tracker.length)


def _same_params(node: Node, twin: Node, ignored: tuple[str, ...]) -> bool:
    first, second = ({k: v for k, v in n.params.items() if k not in ignored} for n in (node, twin))
    return fingerprint(first) == fingerprint(second)


def _same_constant(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if any(isinstance(value, jax.core.Tracer) for value in (first, second)):
        return False
    if jax.dtypes.issubdtype(jax.typeof(first).dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            first, second = jax.random.key_data(first), jax.random.key_data(second)
    return fingerprint(np.asarray(first)) == fingerprint(np.asarray(second))
