"""A user's network with its inputs and arguments, ready to be traced at any tile size."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from operator import floordiv
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from tilepool.execute.mesh.executor import without_mesh_axis
from tilepool.execute.streaming.matching import in_order_of
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.geometry.shapes import resized, static_size
from tilepool.loop.frames import Frame, Span
from tilepool.stores.source import Source
from tilepool.tiling import keys, state
from tilepool.xla import dataflow
from tilepool.xla.internals import ClosedJaxpr, ShapedArray, jaxpr_as_fun


@dataclasses.dataclass(frozen=True)
class Options:
    """What `tile_subnet` was told, apart from the stitch."""

    tile_shape: Ints | None
    axes: Ints | None = None
    out_axes: Any = None
    has_aux: bool = False
    pass_origin: bool = False
    mesh_axis: str | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Update:
    """Marks an aux array as new state. If all tiles give the same, it is kept once, not stacked."""

    value: Array


@dataclasses.dataclass(frozen=True)
class Trace:
    """`fn` at one size. Its results are flat: the output's leaves, then the aux's."""

    jaxpr: ClosedJaxpr
    tree: PyTreeDef
    names: list[str]  # Of the output's leaves alone.

    @property
    def types(self) -> list[Any]:
        return self.jaxpr.out_avals

    @functools.cached_property
    def common_updates(self) -> set[int]:
        """The places among the results of each `Update` that does not depend on the tile."""
        nodes = jax.tree.leaves(
            self.tree.unflatten(range(len(self.types))), lambda node: isinstance(node, Update)
        )
        marked = [place for place, node in enumerate(nodes) if isinstance(node, Update)]
        varies = dataflow.varying(self.jaxpr.jaxpr) if marked else []
        return {place for place in marked if not varies[place]}

    def __call__(self, *args: Any) -> list[Array]:
        return jaxpr_as_fun(self.jaxpr)(*args)


def as_arrays(x: Any, convert: Callable[[Any], Any]) -> Any:
    """The pytree `x` with its leaves converted. Lists of numbers are arrays, not containers."""

    def is_numbers(value: Any) -> bool:
        if not isinstance(value, list | tuple):
            return False
        return bool(value) and all(np.isscalar(leaf) for leaf in jax.tree.leaves(value))

    return jax.tree.map(convert, x, is_leaf=is_numbers)


def leaf_names(prefix: str, tree: Any) -> list[str]:
    return [prefix + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


class Subnet:
    """Grid axis `a` is axis `axes[a]` of the largest input, and axis `dims[i][a]` of input `i`.

    With neither `tile_shape` nor `axes`, it is `automatic`: every axis that could be cut is a grid
    axis, and an input may lack some. On a mesh, the first is the one to split.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        x: Any,
        options: Options,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.fn, self.options, self.args, self.kwargs = fn, options, args, kwargs
        leaves = jax.tree.leaves(x)
        self.tree: Any = jax.tree.structure(x)
        if not leaves:
            raise ValueError(f"x={x!r} holds no array to tile.")
        shapes = (
            jax.ShapeDtypeStruct(v.shape, v.dtype) if isinstance(v, Source) else v for v in leaves
        )
        given = jax.make_jaxpr(lambda *_: ())(*shapes).in_avals
        self.types = [without_mesh_axis(leaf, options.mesh_axis) for leaf in given]
        self.names = leaf_names("x", x)
        self.automatic = options.tile_shape is None and options.axes is None
        largest = max(
            given, key=lambda leaf: (leaf.ndim, self.automatic and static_size(leaf.shape))
        )
        self.rank = largest.ndim
        self.tile_shape, self.axes = arguments.lengths_and_axes(
            "tile_shape",
            1 if options.tile_shape is None else options.tile_shape,
            _axes_to_choose_from(largest, options.mesh_axis) if self.automatic else options.axes,
            largest.shape,
            "tile",
        )
        self.dims = [
            self._dims(name, leaf, largest)
            for name, leaf in zip(self.names, self.types, strict=True)
        ]
        self.lengths = tuple(map(self._length, range(len(self.axes))))
        self._traces: dict[tuple[tuple[int, ...], bool], Trace] = {}
        self._raw_keys: keys.RawKeys | None = None

    def _dims(self, name: str, leaf: ShapedArray, largest: ShapedArray) -> tuple[Any, ...]:
        if self.automatic:
            return tuple(axis if _shares_axis(leaf, largest, axis) else None for axis in self.axes)
        if self.options.axes is not None and leaf.ndim >= len(self.axes):
            return arguments.checked_axes("axes", self.options.axes, leaf.shape)
        if leaf.ndim <= max(self.axes):
            raise ValueError(
                f"{name} has shape {leaf.shape}, which lacks the tiled axes {self.axes}.\n"
                "Pass what all tiles share as a further argument, as in tiled(x, value)."
            )
        return self.axes

    def _length(self, a: int) -> int:
        leaves = zip(self.names, self.types, self.dims, strict=True)
        lengths = {name: leaf.shape[dims[a]] for name, leaf, dims in leaves if dims[a] is not None}
        if empty := [name for name, length in lengths.items() if length == 0]:
            raise ValueError(
                f"{empty[0]} is empty along axis {self.axes[a]}, so there is nothing to tile."
            )
        return max(lengths.values())

    @functools.cached_property
    def ratios(self) -> list[tuple[int, ...]]:
        """Per input and grid axis, how many pixels of the largest input one of its own spans."""
        ratios = []
        for name, leaf, dims in zip(self.names, self.types, self.dims, strict=True):
            for axis, dim, most in zip(self.axes, dims, self.lengths, strict=True):
                if most % leaf.shape[dim]:
                    raise ValueError(
                        f"{name} has length {leaf.shape[dim]} along axis {axis}, and the largest "
                        f"input has {most}.\nResize or pad the inputs so that their lengths are "
                        "in whole ratios."
                    )
            ratios.append(
                tuple(most // leaf.shape[dim] for dim, most in zip(dims, self.lengths, strict=True))
            )
        return ratios

    def granularity(self, a: int) -> int:
        """Tiles must start and end on multiples of this, to hold whole pixels of every input."""
        return math.lcm(*(ratios[a] for ratios in self.ratios))

    def require_whole_pixels(self, name: str, values: Sequence[int]) -> None:
        for a, value in enumerate(values):
            if value % self.granularity(a):
                raise ValueError(
                    f"{name}={tuple(values)} cuts through pixels of the smaller inputs along axis "
                    f"{self.axes[a]}.\nUse a multiple of {self.granularity(a)} there."
                )

    def reads(self, lengths: Sequence[int], starts: Sequence[Sequence[int]]) -> list[Frame]:
        return [
            tuple(
                Span(dim, length // ratio, tuple(start // ratio for start in row))
                for dim, ratio, length, row in zip(dims, ratios, lengths, starts, strict=True)
            )
            for dims, ratios in zip(self.dims, self.ratios, strict=True)
        ]

    def trace(self, lengths: Sequence[int], *, per_tile: bool) -> Trace:
        """Trace `fn` on tiles. With `per_tile`, the tile's number and origin come first."""
        key = (tuple(lengths), per_tile)
        if key not in self._traces:
            tiles = self.types if key[0] == self.lengths else self._tile_types(lengths)
            self._traces[key] = (
                self._trace_per_tile(tiles) if per_tile else self._traced(self.call, *tiles)
            )
        return self._traces[key]

    def _tile_types(self, lengths: Sequence[int]) -> list[ShapedArray]:
        return [
            leaf.update(shape=resized(leaf.shape, dims, list(map(floordiv, lengths, ratios))))
            for leaf, dims, ratios in zip(self.types, self.dims, self.ratios, strict=True)
        ]

    def _traced(self, call: Callable[..., Any], *operands: ShapedArray | np.ndarray) -> Trace:
        # A fresh closure, or JAX's cache would keep a module's old weights.
        jaxpr, result = jax.make_jaxpr(lambda *xs: call(*xs), return_shape=True)(*operands)
        names = leaf_names("output", result[0] if self.options.has_aux else result)
        return Trace(jaxpr, jax.tree.structure(result), names)

    def _trace_per_tile(self, tiles: Sequence[ShapedArray]) -> Trace:
        given = keys.Arguments(self.args, self.kwargs)
        number, origin = np.zeros((), np.int32), np.zeros(len(self.axes), np.int32)
        raw_keys = self._raw_keys
        if raw_keys is None:
            raw_keys = keys.find_raw_keys(self._call_on_tile, given, origin, *tiles)

        def call(number: Array, *others: Array) -> Any:
            return self._call_on_tile(keys.with_folded_keys(given, raw_keys, number), *others)

        trace = self._traced(call, number, origin, *tiles)
        state.refuse_repeated_draws(trace.jaxpr.jaxpr)
        self._raw_keys = raw_keys  # Only now is it known that `fn` took this size.
        return trace

    def call(self, *tiles: Any) -> Any:
        return state.call_purely(self.fn, self.tree.unflatten(tiles), self.args, self.kwargs)

    def _call_on_tile(self, given: keys.Arguments, origin: Array, *tiles: Array) -> Any:
        kwargs = {**given.kwargs, "origin": origin} if self.options.pass_origin else given.kwargs
        result = state.call_purely(self.fn, self.tree.unflatten(tiles), given.args, kwargs)
        if self.options.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"has_aux=True, but fn returned {jax.tree.structure(result)}.\n"
                "Return a pair, (output, aux)."
            )
        return result

    def out_dims(self, trace: Trace) -> list[tuple[int, ...]]:
        """Where the tiled axes lie in each output leaf, when no analysis says."""
        outputs = trace.tree.children()[0] if self.options.has_aux else trace.tree
        per_leaf = axes_of_each(self.options.out_axes, outputs, trace.names)
        return [
            self._out_dims(*column)
            for column in zip(trace.names, trace.types, per_leaf, strict=False)
        ]

    def _out_dims(self, name: str, leaf: Any, given: Any) -> tuple[int, ...]:
        if leaf.ndim < len(self.axes) or (given is None and leaf.ndim != self.rank):
            raise ValueError(
                f"{name} has shape {leaf.shape} for a tile of rank {self.rank}, so it is unclear "
                f"where the tiled axes {self.axes} went.\nName them with out_axes. If it has none, "
                "return it as aux with has_aux=True, under Blend or Concat."
            )
        dims = self.axes if given is None else arguments.checked_axes("out_axes", given, leaf.shape)
        return arguments.per_axis("out_axes", dims, len(self.axes))


def _axes_to_choose_from(leaf: ShapedArray, mesh_axis: str | None) -> list[int]:
    """Those that no other mesh axis splits, as an automatic one may split the batch unseen."""
    if not all(isinstance(n, int) for n in leaf.shape):
        raise TypeError(
            f"x has the symbolic shape {leaf.shape}, so its memory is not known.\n"
            "Give tile_shape in place of memory."
        )
    mesh, spec = leaf.sharding.mesh, leaf.sharding.spec
    has_hidden_batch = leaf.ndim > 2 and any(
        mesh.shape[a] > 1 for a in mesh.auto_axes if a != mesh_axis
    )
    free = [a for a, n in enumerate(leaf.shape) if n > 1 and spec[a] in (None, mesh_axis)]
    axes = [a for a in free if a or not has_hidden_batch] or [leaf.ndim - 1]
    if mesh_axis is not None:
        longest = max(leaf.shape[a] for a in axes)
        split = [a for a in axes if spec[a] == mesh_axis] or [
            a for a in axes if 4 * leaf.shape[a] >= longest
        ]
        axes.sort(key=lambda axis: axis != split[0])
    return axes


def _shares_axis(leaf: ShapedArray, largest: ShapedArray, axis: int) -> bool:
    """Whether another input seems to have an axis in the same place, perhaps at a coarser scale."""
    if axis >= leaf.ndim or leaf.shape[axis] == 0:
        return False
    if leaf.ndim < largest.ndim:
        return leaf.shape == largest.shape[: leaf.ndim]
    return leaf is largest or leaf.shape[axis] > 1 or largest.shape[axis] == 1


def axes_of_each(out_axes: Any, outputs: PyTreeDef, names: Sequence[str]) -> list[Any]:
    """`out_axes` for each of the outputs."""
    if out_axes is None or _is_axes(out_axes):
        return [out_axes] * len(names)
    per_leaf = in_order_of(outputs, jax.tree.leaves_with_path(out_axes, _is_axes))
    if per_leaf is None:
        raise ValueError(
            f"out_axes={out_axes!r} does not match the outputs, {names}.\n"
            "Give one tuple of axes for all of them, or one for each, with the same keys."
        )
    return per_leaf


def _is_axes(value: Any) -> bool:
    entries = value if arguments.is_sequence(value) else [value]
    return all(hasattr(entry, "__index__") and not np.ndim(entry) for entry in entries)
