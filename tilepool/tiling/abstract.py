"""Stand-ins for arrays, for work that needs only shapes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tilepool.tiling.subnet import as_arrays


def abstractly[T](fn: Callable[..., T], *trees: Any) -> T:
    """Call `fn` on `trees` with every `ShapeDtypeStruct` as an array, and compute nothing."""
    leaves, tree = jax.tree.flatten(trees)
    structs = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    results = []

    def call(arrays: dict[int, jax.Array]) -> None:
        results.append(fn(*jax.tree.unflatten(tree, [arrays.get(*p) for p in enumerate(leaves)])))

    jax.eval_shape(call, structs)
    return results[0]


def as_shapes(x: Any) -> Any:
    """The shapes and dtypes of a pytree of arrays, stores or lists, without reading any data."""

    def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
        leaf = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
        dtype = leaf.dtype.newbyteorder("=") if isinstance(leaf.dtype, np.dtype) else leaf.dtype
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(dtype, True))

    return as_arrays(x, shape_of)
