"""Pooling as the graph has it: one node for short windows, and plain operations for the rest."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import MAX, SUM, Monoid, along, take
from tilepool.geometry.windows import Windows
from tilepool.graph.calls import in_one_piece

_MOST_SEPARATE_BINS = 16
_SHORTEST_LONG_BIN = 64
_SHORTEST_LONE_BIN = 9


class Derivative(enum.Enum):
    PUSHFORWARD = enum.auto()
    PULLBACK = enum.auto()


@dataclasses.dataclass(frozen=True)
class Pooling:
    """`kernel(windows, *settings, *operands)`, with the windows laid over operands of any length.

    Operands may be None. The last `per_window` of them have one element for each window.
    A `derivative` takes a tangent of the first operand, or a cotangent of the first result, last.
    """

    kind: ClassVar[str] = "pooling"
    name: str
    kernel: Callable[..., Any]
    windows: tuple[Windows, ...]
    settings: tuple[Hashable, ...]
    given: tuple[bool, ...]  # Which operands are not None.
    per_window: int = 0
    mirrored: bool = False  # Whether its padding is a reflection.
    # The lengths of the axes over which a second result gives flat indices.
    plane: tuple[int, ...] | None = None
    derivative: Derivative | None = None

    @property
    def layout(self) -> list[bool]:
        """For each array that it takes, whether that has one element for each window."""
        own = [False] * (sum(self.given) - self.per_window) + [True] * self.per_window
        return [*own, self.derivative is Derivative.PULLBACK] if self.derivative else own

    @property
    def linearised(self) -> "Pooling | None":
        pushforward = dataclasses.replace(self, derivative=Derivative.PUSHFORWARD)
        return None if self.derivative else pushforward

    @property
    def transposed(self) -> "Pooling | None":
        others = {*Derivative} - {self.derivative}
        return self.derivative and dataclasses.replace(self, derivative=others.pop())

    def __call__(self, *operands: Array) -> Sequence[Array]:
        if not self.derivative:
            return self._pooled(*operands)
        x, *others, change = operands
        y, pull = jax.vjp(lambda x: self._pooled(x, *others)[0], x)
        if self.derivative is Derivative.PULLBACK:
            return list(pull(change))
        return list(jax.linear_transpose(pull, y)((change,)))

    def _pooled(self, *operands: Array) -> Sequence[Array]:
        shape, arrays = operands[0].shape, iter(operands)
        windows = tuple(w.over(w.axis % len(shape), shape[w.axis]) for w in self.windows)
        given = [next(arrays) if is_given else None for is_given in self.given]
        results = self.kernel(windows, *self.settings, *given)
        return list(results) if isinstance(results, tuple) else [results]


@dataclasses.dataclass(frozen=True)
class Unpooling:
    """`kernel(lengths, values, indices)`, which gives the pooled `axes` the lengths of `plane`."""

    kind: ClassVar[str] = "unpooling"
    name: ClassVar[str] = "max_unpool"
    kernel: Callable[..., Array]
    axes: tuple[int, ...]
    plane: tuple[int, ...]

    def __call__(self, values: Array, indices: Array) -> Sequence[Array]:
        axes = (axis + values.ndim for axis in self.axes)
        return [self.kernel(tuple(zip(axes, self.plane, strict=True)), values, indices)]


def are_few_and_long(count: int, size: int) -> bool:
    """Whether such windows are better summed across tiles than held by one."""
    shortest = _SHORTEST_LONE_BIN if count == 1 else _SHORTEST_LONG_BIN
    return count <= _MOST_SEPARATE_BINS and size >= shortest


def first_extreme(
    monoid: Monoid, values: Array, labels: Array, present: Array, axis: int
) -> tuple[Array, Array]:
    """The extreme of the values that are present, or a NaN, and its label. The least label wins."""
    if values.dtype == bool:
        value, label = first_extreme(monoid, values.astype(np.uint8), labels, present, axis)
        return value.astype(bool), label
    identity, nobody = monoid.identity(values.dtype), jnp.iinfo(labels.dtype).max
    is_nan = present & (values != values)
    numbers = jnp.where(present & ~is_nan, lax.stop_gradient(values), identity)
    best = (jnp.max if monoid == MAX else jnp.min)(numbers, axis, keepdims=True)
    wins = jnp.where(is_nan.any(axis, keepdims=True), is_nan, present & (numbers == best))
    label = jnp.where(wins, labels, nobody).min(axis, keepdims=True)
    chosen = jnp.where(wins & (labels == label), values, np.zeros((), values.dtype))
    value = jnp.where(label == nobody, identity, chosen.sum(axis, values.dtype, keepdims=True))
    return value, label


@dataclasses.dataclass(frozen=True)
class Winner:
    """The extreme along an axis, which keeps length 1, and its label. A label of 0 is absent.

    Of a tie, only the least label gets a gradient.
    """

    kind: ClassVar[str] = "winner"
    monoid: Monoid
    axis: int

    def __call__(self, x: Array, labels: Array) -> Sequence[Array]:
        value, label = first_extreme(self.monoid, x, labels, labels > 0, self.axis)
        return value, jnp.where(label == jnp.iinfo(label.dtype).max, 0, label)


class _Bins(NamedTuple):
    """An array once for each of a few bins, and which of its positions along `axis` are `inside`.

    XLA holds a masked copy for all bins at once, and a plan sees that only in one operation.
    """

    copies: Array
    inside: Array
    axis: int
    new_axes: tuple[int, ...]  # A lone bin needs none.

    @classmethod
    def of(cls, x: Array, axis: int, starts: np.ndarray, stops: np.ndarray) -> "_Bins":
        new_axes = (axis,) if len(starts) > 1 else ()
        if new_axes:
            shape = *x.shape[:axis], len(starts), *x.shape[axis:]
            x = jnp.broadcast_to(jnp.expand_dims(x, axis), shape)
        inner = axis + len(new_axes)
        positions = along(inner, x.ndim, jnp.arange(x.shape[inner]))
        first, end = (along(axis, x.ndim, jnp.asarray(n, positions.dtype)) for n in (starts, stops))
        return cls(x, (positions >= first) & (positions < end), inner, new_axes)

    def in_a_row(self, reduced: Array) -> Array:
        """Results that have length 1 along `axis`, with the bins in the place of that axis."""
        return reduced.squeeze(self.axis) if self.new_axes else reduced


def winners_of_bins(
    monoid: Monoid, x: Array, labels: Array, axis: int, starts: np.ndarray, stops: np.ndarray
) -> tuple[Array, Array]:
    """The `Winner` of each of a few bins."""
    bins = _Bins.of(x, axis, starts, stops)
    labels = jnp.where(bins.inside, jnp.expand_dims(labels, bins.new_axes), 0)
    values, found = in_one_piece(Winner(monoid, axis - x.ndim), bins.copies, labels)
    return bins.in_a_row(values), bins.in_a_row(found)


def reduce_bins(
    monoid: Monoid, x: Array, axis: int, starts: np.ndarray, stops: np.ndarray
) -> Array:
    """Reduce `x` from each of `starts` to its stop, along one axis."""
    size = int((stops - starts).max())
    if not are_few_and_long(len(starts), size):
        taps = starts[:, None] + np.arange(size)
        return reduce_taps(monoid, x, axis, taps, (taps >= 0) & (taps < stops[:, None]))
    if monoid == SUM:
        bins = _Bins.of(x, axis, starts, stops)
        return bins.in_a_row(_sum_of(bins.copies, bins.inside, bins.axis))
    labels = along(axis, x.ndim, 1 + jnp.arange(x.shape[axis]))
    return winners_of_bins(monoid, x, labels, axis, starts, stops)[0]


def reduce_taps(
    monoid: Monoid, x: Array, axis: int, taps: np.ndarray, present: Array | np.ndarray
) -> Array:
    """Reduce the positions in each row of `taps` that are `present`."""
    values, others = take(x, taps, axis), [*range(axis), *range(axis + 2, x.ndim + 1)]
    present = jnp.expand_dims(present & (taps < x.shape[axis]), others)
    if monoid == SUM:
        return _sum_of(values, present, axis + 1).squeeze(axis + 1)
    labels = along(axis + 1, values.ndim, jnp.arange(taps.shape[1]))
    return first_extreme(monoid, values, labels, present, axis + 1)[0].squeeze(axis + 1)


def _sum_of(x: Array, present: Array, axis: int) -> Array:
    return jnp.where(present, x, np.zeros((), x.dtype)).sum(axis, x.dtype, keepdims=True)


def unpooled(values: Array, indices: Array, pooling: Pooling) -> Array:
    """Undo a max pooling: each position looks for its index among the windows that lie over it."""
    assert pooling.plane is not None
    axes = [w.axis % values.ndim for w in pooling.windows]
    shape = [dict(zip(axes, pooling.plane, strict=True)).get(a, 1) for a in range(values.ndim)]
    labels = lax.iota(indices.dtype, math.prod(shape)).reshape(shape)
    candidates = map(_windows_over, pooling.windows, pooling.plane)
    result: Any = np.zeros((), values.dtype)
    for choice in itertools.product(*candidates):  # In order, so that the last repeat stays.
        value, index = values, indices
        for axis, windows in zip(axes, choice, strict=True):
            value, index = take(value, windows, axis), take(index, windows, axis)
        result = jnp.where(index == labels, value, result)
    return result


def _windows_over(w: Windows, length: int) -> np.ndarray:
    """Row i has the i-th window over each position, or its last."""
    starts, positions = w.starts(np.arange(w.count)), np.arange(length)
    first = np.searchsorted(starts + w.extent, positions, "right")
    last = np.searchsorted(starts, positions, "right") - 1
    depth = (last - first).max(initial=0) + 1
    return np.minimum(first + np.arange(depth)[:, None], last).clip(0, w.count - 1)
