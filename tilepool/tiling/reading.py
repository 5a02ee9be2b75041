"""Reads a network's locality from its traces, for `Exact` and for `receptive_field`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.locality.analysis import Analysis, TiledAxis
from tilepool.locality.graph import Value
from tilepool.locality.refusal import WAYS_OUT, NotLocalError
from tilepool.locality.twin import Twin
from tilepool.tiling.subnet import Options, Subnet, Trace, as_arrays

# Part of JAX's cache keys, so that a trace made for reading is never taken for another.
being_read = jax.make_user_context(False)


class Reading:
    """The analysis of a subnet along some of its grid axes."""

    def __init__(self, subnet: Subnet, grid_axes: Sequence[int]) -> None:
        self.subnet = subnet
        self.image = self._trace_image()
        self._axes = {
            a: TiledAxis(subnet.axes[a], subnet.lengths[a], [dims[a] for dims in subnet.dims])
            for a in grid_axes
        }
        # Why the gradient cannot be exact, where the values still are.
        self.gradient_refusal: NotLocalError | None = None
        try:
            self.analysis = Analysis(self.image.jaxpr, self._axes, derivatives=True)
        except NotLocalError as error:
            self._without_derivatives(error)

    def _without_derivatives(self, error: NotLocalError) -> None:
        self.analysis = Analysis(self.image.jaxpr, self._axes, derivatives=False)
        self.gradient_refusal = error

    def trace(self, lengths: Sequence[int]) -> Trace:
        with being_read(True):
            return self.subnet.trace(lengths, per_tile=False)

    def _trace_image(self) -> Trace:
        subnet = self.subnet
        try:
            return self.trace(subnet.lengths)
        except Exception as error:
            tile = tuple(map(min, subnet.tile_shape, subnet.lengths))
            with contextlib.suppress(Exception):
                self.trace(tile)
                error = _fixed_size(tile, subnet.lengths, error)
            raise error from error.__cause__

    def twin(self, lengths: Mapping[int, int]) -> tuple[Trace, Twin]:
        """The network on tiles of `lengths`, once it is shown to be the same network."""
        shape = tuple(lengths.get(a, n) for a, n in enumerate(self.subnet.lengths))
        try:
            trace = self.trace(shape)
        except Exception as error:
            raise _fixed_size(self.subnet.lengths, shape, error) from error
        if trace.tree != self.image.tree:
            raise NotLocalError(f"fn returns another structure at another size.\n{WAYS_OUT}")
        try:
            return trace, Twin(self.analysis, trace.jaxpr, lengths)
        except NotLocalError as error:
            if self.gradient_refusal or not self.analysis.graph.has_custom_derivatives:
                raise
            self._without_derivatives(error)
            return trace, Twin(self.analysis, trace.jaxpr, lengths)

    def confirm(self) -> None:
        """Check the analysis against a slightly larger image, where there is no tile to try."""
        self.twin({a: t.length + t.align for a, t in self.analysis.trackers.items()})


def _fixed_size(works: Sequence[int], fails: Sequence[int], cause: Exception) -> NotLocalError:
    error = NotLocalError(
        f"fn takes inputs of lengths {tuple(works)} but not {tuple(fails)}, so tiles cannot "
        f"equal the untiled result.\n{WAYS_OUT}\nIt raised {type(cause).__name__}: {cause}"
    )
    error.__cause__ = cause
    return error


def abstractly(fn: Callable[..., Any], *trees: Any) -> Any:
    """Call `fn` on `trees` with every `ShapeDtypeStruct` as an array, and compute nothing."""
    leaves, tree = jax.tree.flatten(trees)
    structs = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    results = []

    def call(arrays: dict[int, Any]) -> None:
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


@dataclasses.dataclass(frozen=True)
class ReceptiveField:
    """What one output reads. Each attribute has one entry per axis, in input pixels.

    Attributes:
        size: The most pixels that one output position depends on. It is the whole axis if the
            output depends on a whole-image statistic.
        stride: The distance between output positions: a fraction for a network that upsamples,
            and None if the output lacks the axis.
        halo: `(low, high)`, how far the network reaches beyond a position's own pixels, its
            statistics aside. Shrinkage is counted half on each side.
        align: Tiles must start on multiples of this.
    """

    size: tuple[int, ...]
    stride: tuple[int | Fraction | None, ...]
    halo: tuple[tuple[int, int], ...]
    align: tuple[int, ...]


def receptive_field(fn: Callable[[Any], Any], x: Any, *, axes: Ints | None = None) -> Any:
    """Read from the structure of `fn` which inputs each output depends on. Nothing is computed.

    Args:
        fn: A function of `x`.
        x: An array, a `jax.ShapeDtypeStruct`, or a pytree of them.
        axes: The axes to report. By default, all but the first and the last, or all of them if
            there are fewer than three.

    Returns:
        A `ReceptiveField` in place of each leaf of the output.

    Raises:
        NotLocalError: If `fn` is not local along those axes.

    Examples:
        >>> net = lambda x: tp.max_pool(tp.avg_pool(x, (3, 3), 1, 1), (2, 2))
        >>> field = tp.receptive_field(net, jnp.ones((1, 64, 64, 3)))
        >>> field.size, field.stride, field.halo, field.align
        ((4, 4), (2, 2), ((1, 1), (1, 1)), (2, 2))
    """
    x = as_shapes(x)
    shape = max((leaf.shape for leaf in jax.tree.leaves(x)), key=len, default=())
    if axes is None:
        axes = range(1, len(shape) - 1) if len(shape) > 2 else range(len(shape))
    lengths = [shape[axis] for axis in arguments.checked_axes("axes", axes, shape)]
    reading = Reading(Subnet(fn, x, Options(lengths, axes), (), {}), range(len(lengths)))
    reading.confirm()
    analysis = reading.analysis
    fields = (
        ReceptiveField(*zip(*_per_axis(analysis, v), strict=True)) for v in analysis.graph.outputs
    )
    return reading.image.tree.unflatten(fields)


def _per_axis(analysis: Analysis, output: Value) -> Iterator[tuple[Any, ...]]:
    for a, tracker in analysis.trackers.items():
        track, whole = analysis.placed[output].get(a), analysis.depends_on_all(output, a)
        if track is None:
            yield tracker.length * whole, None, (0, 0), tracker.align
        else:
            size = tracker.length if whole else analysis.reach(a, track)[0]
            stride = int(track.step) if track.step.denominator == 1 else track.step
            yield size, stride, analysis.halo(a, track), tracker.align
