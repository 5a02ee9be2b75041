"""Test-time augmentation by flips."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import narrowed, widened
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.shapes import resized
from tilepool.graph.calls import being_read
from tilepool.stores.source import as_jax_array
from tilepool.tiling.state import call_purely
from tilepool.tiling.subnet import as_arrays, leaf_names
from tilepool.xla.binding import evaluate
from tilepool.xla.internals import zeros_like_aval

Dims: TypeAlias = Sequence[int | None]  # Where an array has each of the flipped axes, if at all.


def mirrored(
    fn: Callable[..., Any], axes: Ints, *, out_axes: Ints | None = None
) -> Callable[..., Any]:
    """The mean of `fn` over all flips of `axes`, each flipped back, as nnU-Net predicts.

    The flips run one after another, so the memory is that of one, with gradients too. The result
    is a function like `fn`, which `tile_subnet` and `stream` take under any stitch.

    Args:
        fn: Called as `fn(x, *args, **kwargs)`. `x` and the result are arrays or pytrees of them.
            Integer results give floats, so average scores and not labels.
        axes: The axes of `x` to flip.
        out_axes: Where the result has them, or `()` if nowhere. By default, a result with the rank
            of `x` has them in the same places, and any other where its length follows theirs.

    Examples:
        >>> tp.mirrored(jnp.cumsum, axes=0)(jnp.array([1.0, 2.0, 4.0])).tolist()
        [4.0, 4.5, 5.5]
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, but it is {type(fn).__name__}.\n"
            "It comes first, as in mirrored(net, axes=(1, 2))."
        )
    arguments.integers("axes", axes, None)

    def averaged(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        images, tree = jax.tree.flatten(as_arrays(x, functools.partial(as_jax_array, "x")))

        def on_leaves(*images: Array) -> Any:
            return call_purely(fn, jax.tree.unflatten(tree, images), args, kwargs)

        return _mean_of_flips(on_leaves, images, axes, out_axes)

    return averaged


def _mean_of_flips(
    fn: Callable[..., Any], images: Sequence[Array], axes: Ints, out_axes: Ints | None
) -> Any:
    in_dims = [arguments.checked_axes("axes", axes, image.shape) for image in images]
    traced, result = jax.make_jaxpr(fn, return_shape=True)(*images)
    out_dims = _out_dims(fn, images, in_dims, result, out_axes)
    flips = np.array(list(itertools.product([False, True], repeat=len(in_dims[0]))))

    def share(flip: Array | np.ndarray) -> list[Array]:
        flipped = functools.partial(_flipped, flip)
        outputs = evaluate(traced, *map(flipped, images, in_dims))
        return [widened(y) / len(flips) for y in map(flipped, outputs, out_dims)]

    def add(totals: list[Array], flip: Array | np.ndarray) -> list[Array]:
        return list(map(jnp.add, totals, jax.checkpoint(share, prevent_cse=False)(flip)))

    if being_read.value:  # Exact tiling must know the flips, and keeps to its budget itself.
        totals = [functools.reduce(jnp.add, own) for own in zip(*map(share, flips), strict=True)]
    else:
        zeros = [widened(zeros_like_aval(aval)) for aval in traced.out_avals]
        totals, _ = lax.scan(lambda totals, flip: (add(totals, flip), None), zeros, flips)
    return jax.tree.unflatten(jax.tree.structure(result), map(narrowed, totals, traced.out_avals))


def _flipped(flip: Array | np.ndarray, x: Array, dims: Dims) -> Array:
    for a, dim in enumerate(dims):
        if dim is not None and isinstance(flip, np.ndarray):
            x = jnp.flip(x, dim) if flip[a] else x
        elif dim is not None:
            x = jnp.where(flip[a], jnp.flip(x, dim), x)
    return x


def _out_dims(
    fn: Callable[..., Any],
    images: Sequence[Array],
    in_dims: Sequence[Sequence[int]],
    result: Any,
    out_axes: Ints | None,
) -> list[Dims]:
    leaves, count = jax.tree.leaves(result), len(in_dims[0])
    if out_axes is not None:
        if arguments.integers("out_axes", out_axes, None) == ():
            return [()] * len(leaves)
        given = (arguments.checked_axes("out_axes", out_axes, leaf.shape) for leaf in leaves)
        return [arguments.per_axis("out_axes", dims, count) for dims in given]

    @functools.cache
    def when_doubled(a: int) -> list[jax.ShapeDtypeStruct]:
        types = [
            jax.ShapeDtypeStruct(resized(x.shape, [dims[a]], [2 * x.shape[dims[a]]]), x.dtype)
            for x, dims in zip(images, in_dims, strict=True)
        ]
        return jax.tree.leaves(jax.eval_shape(fn, *types))

    def followed(i: int, name: str) -> Dims:
        shape = leaves[i].shape
        unclear = ValueError(
            f"{name} has shape {shape} for an image of shape {images[0].shape}, and it is unclear "
            f"where the flipped axes {tuple(in_dims[0])} went.\nName them with out_axes, or pass "
            "out_axes=() if it has none. A flattened image must get its axes back first."
        )
        try:
            grown = [
                np.flatnonzero(np.subtract(when_doubled(a)[i].shape, shape)) for a in range(count)
            ]
        except Exception as error:  # A network of fixed size.
            raise unclear from error
        everywhere = np.concatenate(grown)
        if max(map(len, grown)) > 1 or len(set(everywhere)) < len(everywhere):
            raise unclear
        return [int(own[0]) if len(own) else None for own in grown]

    by_rank = {0: (), **{x.ndim: dims for x, dims in zip(images, in_dims, strict=True)}}
    names = leaf_names("output", result)
    return [
        by_rank[y.ndim] if y.ndim in by_rank else followed(i, names[i])
        for i, y in enumerate(leaves)
    ]
