"""A user's network with its inputs and arguments, ready to be traced at any tile size."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from operator import floordiv
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.tree_util import PyTreeDef

from tilepool.geometry import arguments
from tilepool.geometry.shapes import resized
from tilepool.loop.frames import Frame, Span
from tilepool.tiling import keys, state
from tilepool.xla import dataflow


@dataclasses.dataclass(frozen=True)
class Options:
    """What `tile_subnet` was told, apart from the stitch."""

    tile_shape: Any
    axes: Any = None
    out_axes: Any = None
    has_aux: bool = False
    pass_origin: bool = False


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
    """Grid axis `a` is axis `axes[a]` of the largest input, and axis `dims[i][a]` of input `i`."""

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
        self.types = jax.make_jaxpr(lambda *_: ())(*leaves).in_avals
        self.names = leaf_names("x", x)
        shape = max((t.shape for t in self.types), key=len)
        self.tile_shape, self.axes = arguments.lengths_and_axes(
            "tile_shape", options.tile_shape, options.axes, shape, "tile"
        )
        self.rank = len(shape)
        self.dims = [self._dims(*pair) for pair in zip(self.names, self.types, strict=True)]
        lengths = [
            [t.shape[dim] for dim in dims] for t, dims in zip(self.types, self.dims, strict=True)
        ]
        self.lengths: tuple[int, ...] = tuple(map(max, zip(*lengths, strict=True)))
        self.ratios = [self._ratios(*pair) for pair in zip(self.names, lengths, strict=True)]
        self._traces: dict[tuple[tuple[int, ...], bool], Trace] = {}
        self._raw_keys: keys.RawKeys | None = None

    def _dims(self, name: str, leaf: Any) -> tuple[int, ...]:
        if self.options.axes is not None and leaf.ndim >= len(self.axes):
            return arguments.checked_axes("axes", self.options.axes, leaf.shape)
        if leaf.ndim <= max(self.axes):
            raise ValueError(
                f"{name} has shape {leaf.shape}, which lacks the tiled axes {self.axes}.\n"
                "Pass what all tiles share as a further argument, as in tiled(x, value)."
            )
        return self.axes

    def _ratios(self, name: str, lengths: Sequence[int]) -> tuple[int, ...]:
        for axis, own, most in zip(self.axes, lengths, self.lengths, strict=True):
            if own == 0:
                raise ValueError(f"{name} is empty along axis {axis}, so there is nothing to tile.")
            if most % own:
                raise ValueError(
                    f"{name} has length {own} along axis {axis}, and the largest input has {most}."
                    "\nResize or pad the inputs so that their lengths are in whole ratios."
                )
        return tuple(most // own for own, most in zip(lengths, self.lengths, strict=True))

    def like(self, shards: Sequence[Array]) -> "Subnet":
        """The same subnet, for inputs of the same shapes whose types are those of `shards`."""
        other = copy.copy(self)
        pairs = zip(shards, self.types, strict=True)
        other.types = [jax.typeof(shard).update(shape=whole.shape) for shard, whole in pairs]
        other._traces = {}
        return other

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
            tiles = [
                leaf.update(shape=resized(leaf.shape, dims, list(map(floordiv, lengths, ratios))))
                for leaf, dims, ratios in zip(self.types, self.dims, self.ratios, strict=True)
            ]
            self._traces[key] = (
                self._trace_per_tile(tiles) if per_tile else self._traced(self.call, *tiles)
            )
        return self._traces[key]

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
        given = self.options.out_axes
        per_leaf = [given] * len(trace.names)
        if given is not None and not _is_axes(given):
            per_leaf = jax.tree.leaves(given, _is_axes)
            if len(per_leaf) != len(trace.names):
                raise ValueError(
                    f"out_axes={given!r} does not match the outputs, {trace.names}.\n"
                    "Give one tuple of axes for all of them, or one for each."
                )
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


def _is_axes(value: Any) -> bool:
    entries = value if arguments.is_sequence(value) else [value]
    return all(hasattr(entry, "__index__") and not np.ndim(entry) for entry in entries)
