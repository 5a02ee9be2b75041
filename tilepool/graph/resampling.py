"""Finds the band in the weight matrices of `jax.image`, without building them.

`resize` and `scale_and_translate` multiply each axis by a dense matrix. Its recipe is elementwise
in a vector of input positions and a vector of sample points, so it can be run on the band alone.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.graph import static
from tilepool.graph.nodes import Node, Value, ancestors
from tilepool.xla.equations import called_from

_WIDEST_KERNEL = 5  # The radius of Lanczos 5, in output pixels where those are the larger.
_NARROWEST_WIDE_BAND = 64
# Where samples meet input positions: in a distance, or for "area" in both ends of an overlap.
_MEETINGS = (("sub",), ("min", "max"))


@dataclasses.dataclass(frozen=True, eq=False)
class Banded:
    """Along `axis`, output j is the sum over k of `weights[k, j]` times input `first[j] + k`."""

    kind: ClassVar[str] = "banded"
    axis: int
    first: np.ndarray
    last: np.ndarray
    weights: np.ndarray
    precision: lax.PrecisionLike

    def __call__(self, x: Array) -> Sequence[Array]:
        return [self.between(x, jnp.arange(x.shape[self.axis]), jnp.arange(len(self.first)))]

    def between(self, x: Array, inputs: Array, outputs: Array) -> Array:
        """The result at the positions `outputs`, from an `x` that holds the positions `inputs`."""
        taps = inputs[:, None] - jnp.asarray(self.first, inputs.dtype)[None, outputs]
        weights = jnp.asarray(self.weights)[:, outputs]
        in_band = (taps >= 0) & (taps < len(weights))
        matrix = jnp.where(in_band, jnp.take_along_axis(weights, taps, 0, "clip"), 0)
        product = jnp.tensordot(matrix, x, (0, self.axis), precision=self.precision)
        return jnp.moveaxis(product, 0, self.axis)


def find_band(
    matrix: Value, contracted: int, axis: int, precision: lax.PrecisionLike
) -> Banded | None:
    """The band of a static matrix, if `jax.image` made it as its weights and it is narrow.

    It has a row per input. Its columns are `contracted` in the gradient of a resize.
    """
    recipe = [node for node in ancestors([matrix]) if _is_in_jax_image(node)]
    meetings = [node for node in recipe if _joins_rows_and_columns(node)]
    is_resized = any(node.name in ("dot_general", "banded") for node in recipe)
    is_one_matrix = tuple(node.name for node in meetings) in _MEETINGS and not is_resized
    if min(matrix.shape) < 2 or not is_one_matrix or matrix.producer not in recipe:
        return None
    *places, weights = _nonzero_entries(matrix, recipe, meetings[0])
    inputs, outputs, count = (
        places[contracted],
        places[1 - contracted],
        matrix.shape[1 - contracted],
    )
    if not len(weights):
        return None
    first, last = np.full(count, matrix.shape[contracted]), np.full(count, -1)
    np.minimum.at(first, outputs, inputs)
    np.maximum.at(last, outputs, inputs)
    # An output that reads nothing is placed between its neighbours.
    reading = np.flatnonzero(last >= 0)
    first = np.interp(np.arange(count), reading, first[reading]).round().astype(int)
    last = np.maximum(last, first)
    # A wide band to a few outputs is a sum over the image.
    if (width := (last - first).max() + 1) >= max(_NARROWEST_WIDE_BAND, count):
        return None
    band = np.zeros((width, count), weights.dtype)
    np.add.at(band, (inputs - first[outputs], outputs), weights)
    return Banded(axis, first, last, band, precision)


class _Entries(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


def _nonzero_entries(matrix: Value, recipe: Sequence[Node], meeting: Node) -> _Entries:
    samples, positions = map(np.ravel, static.evaluate(meeting.inputs, _pair))
    width = min(len(positions), 2 * math.ceil(_WIDEST_KERNEL * _spacing(samples)) + 3)
    centres = np.searchsorted(positions, samples)
    rows = (centres - width // 2).clip(0, len(positions) - width) + np.arange(width)[:, None]
    weights = static.array_of(_on_rows(recipe, matrix, rows))
    # With edge padding there are more positions than inputs, and the outer ones repeat the edge.
    old, used = matrix.shape[0], weights != 0
    inputs = (rows - (len(positions) - old) // 2).clip(0, old - 1)
    return _Entries(inputs[used], np.nonzero(used)[1], weights[used])


def _is_in_jax_image(node: Node) -> bool:
    return any(called_from(eqn, "_scale_and_translate") for eqn in node.origin.eqns)


def _spacing(samples: np.ndarray) -> float:
    return max(1.0, float(np.abs(np.diff(samples)).max()))


def _pair(first: Array, second: Array) -> tuple[Array, Array]:
    return first, second


def _laid_along(value: Value) -> tuple[int, ...] | None:
    node = value.producer
    is_laid = node and node.name == "broadcast_in_dim" and len(value.shape) == 2
    return tuple(node.params["broadcast_dimensions"]) if node and is_laid else None


def _joins_rows_and_columns(node: Node) -> bool:
    is_outer = [_laid_along(value) for value in node.inputs] == [(1,), (0,)]
    return is_outer and called_from(node.origin.eqns[-1], "compute_weight_mat")


def _on_rows(recipe: Sequence[Node], matrix: Value, rows: np.ndarray) -> Value:
    """The value of the recipe's `matrix[rows[k, j], j]`."""
    twins: dict[Value, Value] = {}
    for node in recipe:
        inputs = [twins.get(value, value) for value in node.inputs]
        twin = dataclasses.replace(node, inputs=inputs, outputs=[])
        result = node.outputs[0]
        if node.name == "scatter-add":  # It folds the edge padding, which the caller does.
            twins[result] = inputs[2]
            continue
        if _laid_along(result) == (0,):
            twin.params, twin.apply = {"rows": rows}, _picked
        elif _laid_along(result) is not None and result.shape[0] > 1:
            twin.params = {**node.params, "shape": rows.shape}
        twin.outputs = [Value(value.aval, twin) for value in node.outputs]
        twins.update(zip(node.outputs, twin.outputs, strict=True))
    return twins[matrix]


def _picked(vector: ArrayLike, rows: np.ndarray) -> list[Array]:
    return [jnp.asarray(vector)[rows]]
