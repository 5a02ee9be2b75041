"""Finds the band in the weight matrices of `jax.image`, without building them.

`resize` and `scale_and_translate` multiply each axis by a dense matrix. Its recipe is elementwise
in a vector of input positions and a vector of sample points, so it can be run on the band alone.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.graph import static
from tilepool.graph.nodes import Node, Value, ancestors
from tilepool.xla.equations import called_from

_WIDEST_KERNEL = 5  # The radius of Lanczos 5, in output pixels where those are the larger.
_NARROWEST_WIDE_BAND = 64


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


def find_band(matrix: Value, axis: int, precision: lax.PrecisionLike) -> Banded | None:
    """The band of a static matrix with a row per input, if `jax.image` made it and it is narrow."""
    recipe = ancestors([matrix])
    meeting = next((node for node in recipe if _joins_rows_and_columns(node)), None)
    old, new = matrix.shape
    if min(old, new) < 2 or not meeting:
        return None
    samples, positions = map(np.ravel, static.evaluate(meeting.inputs, _pair))
    width = min(len(positions), 2 * math.ceil(_WIDEST_KERNEL * _spacing(samples)) + 3)
    centres = np.searchsorted(positions, samples)
    rows = (centres - width // 2).clip(0, len(positions) - width) + np.arange(width)[:, None]
    weights = static.array_of(_on_rows(recipe, matrix, rows))
    # With edge padding there are more positions than inputs, and the outer ones repeat the edge.
    inputs = (rows - (len(positions) - old) // 2).clip(0, old - 1)
    used = weights != 0
    centres_inside = (centres - (len(positions) - old) // 2).clip(0, old - 1)
    first = np.where(used.any(0), np.where(used, inputs, old).min(0), centres_inside)
    last = np.where(used, inputs, first).max(0)
    band = np.zeros(((last - first).max() + 1, new), weights.dtype)
    np.add.at(band, ((inputs - first)[used], np.nonzero(used)[1]), weights[used])
    # A wide band to a few outputs is a sum over the image.
    is_wide = len(band) >= max(_NARROWEST_WIDE_BAND, new)
    return None if is_wide else Banded(axis, first, last, band, precision)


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
