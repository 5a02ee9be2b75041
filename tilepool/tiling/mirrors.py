"""Test-time augmentation by flips."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import narrowed, widened
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.shapes import Shape, resized
from tilepool.graph.calls import being_read
from tilepool.stores.source import as_jax_array
from tilepool.tiling import state
from tilepool.tiling.subnet import as_arrays, axes_of_each, leaf_names
from tilepool.xla.binding import evaluate
from tilepool.xla.internals import ClosedJaxpr, zeros_like_aval

type Dims = Sequence[int | None]  # Where an array has each of the flipped axes, if at all.


def mirrored(fn: Callable[..., Any], axes: Ints, *, out_axes: Any = None) -> Callable[..., Any]:
    """The mean of `fn` over all flips of `axes`, each flipped back, as nnU-Net predicts.

    The flips run one after another, so the memory is that of one, with gradients too. The result
    is a plain function, which `tile_subnet` and `stream` take under any stitch.

    Args:
        fn: Called as `fn(x, *args, **kwargs)`. `x` and the result are arrays or pytrees of them,
            and only `x` is flipped. Integer results give floats, so average scores and not labels.
        axes: The axes of `x` to flip.
        out_axes: Where the result has them, `()` if nowhere, or a pytree of those. By default they
            are the axes whose lengths follow the image's.

    Examples:
        >>> tp.mirrored(jnp.cumsum, axes=0)(jnp.array([1.0, 2.0, 4.0])).tolist()
        [4.0, 4.5, 5.5]
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, but it is {type(fn).__name__}.\n"
            "It comes first, as in mirrored(net, axes=(1, 2))."
        )
    return Mirrored(fn, arguments.integers("axes", axes, None), out_axes)


@dataclasses.dataclass(frozen=True, eq=False)
class Mirrored:
    fn: Callable[..., Any]
    axes: Ints
    out_axes: Any

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = as_arrays(x, functools.partial(as_jax_array, "x"))
        (images, tree), in_dims = jax.tree.flatten(x), self._in_dims(x)
        args, kwargs = state.with_forked_rngs((args, kwargs))

        def on_leaves(*images: Array) -> Any:
            result = state.call_purely(self.fn, jax.tree.unflatten(tree, images), args, kwargs)
            return jax.tree.map(_as_numbers, result)

        traced, result = jax.make_jaxpr(on_leaves, return_shape=True)(*images)
        if self.out_axes is None:
            out_dims = _Probe(on_leaves, images, in_dims).out_dims(result)
        else:
            out_dims = _given_dims(self.out_axes, result, len(in_dims[0]))
        means = _mean_of_flips(traced, images, in_dims, out_dims)
        return jax.tree.unflatten(jax.tree.structure(result), means)

    def _in_dims(self, x: Any) -> list[tuple[int, ...]]:
        if not (shapes := [image.shape for image in jax.tree.leaves(x)]):
            raise ValueError(f"x={x!r} holds no array to flip.")
        dims = [arguments.checked_axes("axes", self.axes, shape) for shape in shapes]
        lengths = {
            tuple(shape[dim] for dim in own) for shape, own in zip(shapes, dims, strict=True)
        }
        if len(set(map(len, shapes))) > 1 and len(lengths) > 1:
            raise ValueError(
                f"axes={self.axes} does not mean the same axes in inputs of shapes {shapes}.\n"
                "Give them all one rank, as with mask[..., None]."
            )
        return dims


def _as_numbers(output: Any) -> Array:
    array = jnp.asarray(output)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError("fn returns a random key, which has no mean.\nLeave it out of the result.")
    return array


def _mean_of_flips(
    traced: ClosedJaxpr, images: Sequence[Array], in_dims: Sequence[Dims], out_dims: Sequence[Dims]
) -> list[Array]:
    flips = np.array(list(itertools.product([False, True], repeat=len(in_dims[0]))))

    def share(flip: Array | np.ndarray) -> list[Array]:
        flipped = functools.partial(_flipped, flip)
        outputs = evaluate(traced, *map(flipped, images, in_dims))
        return [widened(jnp.asarray(y)) / len(flips) for y in map(flipped, outputs, out_dims)]

    def add(totals: list[Array], flip: Array | np.ndarray) -> tuple[list[Array], None]:
        return list(map(jnp.add, totals, jax.checkpoint(share, prevent_cse=False)(flip))), None

    if being_read.value:  # Exact tiling must know the flips, and runs them in turn itself.
        totals = [functools.reduce(jnp.add, own) for own in zip(*map(share, flips), strict=True)]
    else:
        totals, _ = lax.scan(add, [widened(zeros_like_aval(t)) for t in traced.out_avals], flips)
    return list(map(narrowed, totals, traced.out_avals))


def _flipped(flip: Array | np.ndarray, x: Array, dims: Dims) -> Array:
    for a, dim in enumerate(dims):
        if dim is not None and isinstance(flip, np.ndarray):
            x = jnp.flip(x, dim) if flip[a] else x
        elif dim is not None:
            x = jnp.where(flip[a], jnp.flip(x, dim), x)
    return x


def _given_dims(out_axes: Any, result: Any, count: int) -> list[Dims]:
    def checked(axes: Any, leaf: jax.ShapeDtypeStruct) -> Dims:
        if not leaf.shape or arguments.integers("out_axes", axes, None) == ():
            return ()
        dims = arguments.checked_axes("out_axes", axes, leaf.shape)
        return arguments.per_axis("out_axes", dims, count)

    given = axes_of_each(out_axes, jax.tree.structure(result), leaf_names("output", result))
    return list(map(checked, given, jax.tree.leaves(result)))


class _Probe:
    """Finds the flipped axes in the results, by tracing `fn` with each of them doubled."""

    def __init__(
        self, fn: Callable[..., Any], images: Sequence[Array], dims: Sequence[tuple[int, ...]]
    ) -> None:
        largest = max(range(len(images)), key=lambda i: images[i].ndim)
        self._shape, self._dims = images[largest].shape, dims[largest]
        self._doubled = [_shapes_if_doubled(fn, images, own) for own in zip(*dims, strict=True)]

    def out_dims(self, result: Any) -> list[Dims]:
        leaves = zip(leaf_names("output", result), jax.tree.leaves(result), strict=True)
        return [self._dims_in(i, name, leaf.shape) for i, (name, leaf) in enumerate(leaves)]

    def _dims_in(self, i: int, name: str, shape: Shape) -> Dims:
        if not shape:
            return ()
        grown = [
            [dim for dim, n in enumerate(shape) if n != shapes[i][dim]]
            if shapes and len(shapes[i]) == len(shape)
            else None
            for shapes in self._doubled
        ]
        taken = [dim for own in grown for dim in own or ()]
        has_batch = 0 not in self._dims and shape[0] == self._shape[0]
        spare = {dim for dim in range(has_batch, len(shape)) if shape[dim] > 1} - {*taken}
        # A fixed length may be that of a resized map. Logits have too few for one.
        are_summed_away = len(spare) <= (grown.count([]) > 1)

        def options(dim: int, own: list[int] | None) -> Sequence[int | None]:
            if own is None:
                return [dim] if self._is_in_place(shape, spare) else []
            return own or ([None] if are_summed_away else [])

        found = list(map(options, self._dims, grown))
        dims = [dim for own in found for dim in own if dim is not None]
        if any(len(own) != 1 for own in found) or len(set(dims)) < len(dims):
            raise ValueError(
                f"{name} has shape {shape} for an image of shape {self._shape}, and it is unclear "
                f"where the flipped axes {self._dims} went.\nName them with out_axes, with () for "
                "an output that has none. A flattened image must get its axes back first."
            )
        return [dim for (dim,) in found]

    def _is_in_place(self, shape: Shape, spare: set[int]) -> bool:
        """For a net of fixed size: whether the flipped axes alone have the image's lengths."""
        return (
            len(shape) == len(self._shape)
            and all(shape[dim] == self._shape[dim] for dim in self._dims)
            and not any(shape[a] == shape[b] for a in self._dims for b in spare - {*self._dims})
        )


def _shapes_if_doubled(
    fn: Callable[..., Any], images: Sequence[Array], dims: Sequence[int]
) -> list[Shape] | None:
    types = [
        jax.ShapeDtypeStruct(resized(x.shape, [dim], [2 * x.shape[dim]]), x.dtype)
        for x, dim in zip(images, dims, strict=True)
    ]
    try:
        return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(fn, *types))]
    except Exception:  # A network of fixed size.
        return None
