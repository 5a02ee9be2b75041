"""The weights that blend overlapping tiles. At every position they sum to one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.geometry.link import ceil_div
from tilepool.geometry.shapes import Shape, resized
from tilepool.loop import frames
from tilepool.loop.frames import Span
from tilepool.loop.passes import Write

_GAUSSIAN_FLOOR = 1e-3
# Each takes the positions of pixel centres, from -1/2 to 1/2, so none is zero at the border.
PROFILES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gaussian": lambda t: np.exp(-((8 * t) ** 2) / 2),
    "constant": np.ones_like,
    "linear": lambda t: 1 - 2 * abs(t),
    "hann": lambda t: np.cos(np.pi * t) ** 2,
}
# Far below rounding, yet far enough above underflow for sums and products of weights.
_LEAST_SHARE = 1e-25
_EXPONENT_BIAS = 1100  # Makes every float64's exponent positive, so that zero has the least.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _WideFloats:
    """`mantissa * 2**exponent`, for a window whose weights no one scale brings into range."""

    mantissa: Array
    exponent: Array

    def _in_units_of(self, exponent: Array) -> Array:
        return jnp.ldexp(self.mantissa, self.exponent - exponent)

    def __add__(self, other: Self) -> Self:
        exponent = jnp.maximum(self.exponent, other.exponent)
        return type(self)(self._in_units_of(exponent) + other._in_units_of(exponent), exponent)

    def share_of(self, total: Self) -> Array:
        share = _share(self._in_units_of(total.exponent), total.mantissa)
        # It may be all there is, if a stream skips the other tiles.
        return jnp.where(self.mantissa > 0, jnp.maximum(share, _LEAST_SHARE), 0)


def _share(own: Array, total: Array) -> Array:
    return own / jnp.where(total > 0, total, 1)


def _window(window: str | np.ndarray, lengths: Shape, dtype: np.dtype) -> Array | _WideFloats:
    if isinstance(window, str):
        centres = [(np.arange(length) + 0.5) / length for length in lengths]
        profiles = jnp.ix_(*(PROFILES[window](t - 0.5).astype(dtype) for t in centres))
        return jnp.maximum(math.prod(profiles), _GAUSSIAN_FLOOR if window == "gaussian" else 0)
    weights = _resampled(window, lengths)
    positive = weights > 0
    if weights[positive].min() / weights.max() >= _LEAST_SHARE:
        return jnp.asarray(weights / weights.max(), dtype)
    mantissa, exponent = np.frexp(weights)
    biased = np.where(positive, exponent + _EXPONENT_BIAS, 0)
    return _WideFloats(jnp.asarray(mantissa, dtype), jnp.asarray(biased, np.int32))


def _resampled(window: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    pairs = zip(window.shape, lengths, strict=True)
    return window[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in pairs))]


class _Model(NamedTuple):
    """A short row of tiles that stands for a long one, whose middle tiles are all alike."""

    span: Span
    twins: np.ndarray  # For each tile of the long row, one here with the same neighbours.


def _model(span: Span, a: int) -> _Model:
    starts = np.subtract(span.starts, span.starts[0])
    gaps = np.diff(starts)
    stride = int(gaps.max()) if len(gaps) else span.size
    # The longest run of tiles that are in step. One more than a tile's neighbours clears its ends.
    breaks = np.array([-1, *np.flatnonzero(gaps != stride), len(gaps)])
    longest, margin = np.diff(breaks).argmax(), ceil_div(span.size, stride)
    typical = breaks[longest] + 1 + margin
    dropped = max(0, breaks[longest + 1] - margin - typical)
    kept = [*starts[: typical + 1], *(starts[typical + 1 + dropped :] - dropped * stride)]
    rows = np.arange(len(starts))
    twins = np.maximum(np.minimum(rows, typical), rows - dropped)
    return _Model(Span(a, span.size, tuple(map(int, kept))), twins)


def _along[Weights: (Array, _WideFloats)](span: Span, window: Weights) -> Weights:
    """The sum of `window` laid at each start of `span`."""

    def zeros(leaf: Array) -> Array:
        shape = resized(leaf.shape, [span.axis], [span.starts[-1] + span.size])
        return jnp.zeros(shape, leaf.dtype)

    def add(i: Array, totals: Weights) -> Weights:
        at = frames.look_up(span.starts, i)
        under = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, at, span.size, span.axis), totals
        )
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new, at, span.axis),
            totals,
            under + window,
        )

    return lax.fori_loop(0, len(span.starts), add, jax.tree.map(zeros, window))


@functools.partial(jax.jit, static_argnums=0)
def _totals[Weights: (Array, _WideFloats)](spans: tuple[Span, ...], window: Weights) -> Weights:
    """The sum of the windows of all tiles, which lays them out one axis after another."""
    for span in reversed(spans):
        window = _along(span, window)
    return window


class Shares:
    """What each tile at `frame` has of the total weight, for an output of `dtype`."""

    def __init__(self, window: str | np.ndarray, frame: Sequence[Span], dtype: np.dtype) -> None:
        self._frame = frame
        self._models = [_model(span, a) for a, span in enumerate(frame)]
        self._spans = tuple(model.span for model in self._models)
        is_double = dtype.itemsize >= (16 if dtype.kind == "c" else 8)
        lengths = tuple(span.size for span in frame)
        self._window = _window(window, lengths, np.dtype("f8" if is_double else "f4"))
        self._totals = _totals(self._spans, self._window)

    def write(self, rows: Sequence[range], shape: Shape) -> Write:
        """For the tiles in `rows`, whose outputs have `shape`. A short one's window is cut off."""
        dims = [span.axis for span in self._frame]
        others = [dim for dim in range(len(shape)) if dim not in dims]
        twins = [m.twins[own.start : own.stop] for m, own in zip(self._models, rows, strict=True)]

        def weights(index: Array) -> Array:
            twin = jnp.stack([frames.look_up(*pair) for pair in zip(twins, index, strict=True)])
            total = jax.tree.map(lambda x: frames.cut_tile(x, self._spans, twin), self._totals)
            own = self._window
            share = own.share_of(total) if isinstance(own, _WideFloats) else _share(own, total)
            share = lax.slice(share, [0] * len(dims), [shape[dim] for dim in dims])
            return jnp.expand_dims(share.transpose(np.argsort(dims)), others)

        frame = tuple(
            Span(span.axis, shape[span.axis], span.starts[own.start : own.stop])
            for span, own in zip(self._frame, rows, strict=True)
        )
        return Write(frame, weights)


def first_gap(window: np.ndarray, frame: Sequence[Span], shape: Sequence[int]) -> int | None:
    """A grid axis along which some position of the output gets no weight, if there is one."""
    short = tuple(_model(span, a).span for a, span in enumerate(frame))
    positive = _resampled(window, [span.size for span in frame]) > 0
    gaps = np.ones([span.starts[-1] + span.size for span in short], bool)
    for index in np.ndindex(*(len(span.starts) for span in short)):
        gaps[frames.region(short, index, gaps.ndim)] &= ~positive
    for a, span in enumerate(frame):
        overhang = span.starts[-1] + span.size - shape[span.axis]
        gaps = gaps.take(range(-span.starts[0], gaps.shape[a] - overhang), a)
    # The axis to name is the one on which the gaps are most concentrated.
    others = [tuple(b for b in range(gaps.ndim) if b != a) for a in range(gaps.ndim)]
    return int(np.argmax([gaps.mean(axes).max() for axes in others])) if gaps.any() else None
