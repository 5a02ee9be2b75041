"""The weights that blend overlapping tiles. At every position they sum to one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.geometry.link import ceil_div
from tilepool.loop import frames
from tilepool.loop.frames import Span
from tilepool.loop.passes import Canvas, Part, Pass, Write

_GAUSSIAN_FLOOR = 1e-3
# Each takes the positions of pixel centres, from -1/2 to 1/2, so none is zero at the border.
PROFILES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gaussian": lambda t: np.exp(-((8 * t) ** 2) / 2),
    "constant": np.ones_like,
    "linear": lambda t: 1 - 2 * abs(t),
    "hann": lambda t: np.cos(np.pi * t) ** 2,
}


def _window(window: str | np.ndarray, lengths: Sequence[int], dtype: Any) -> Array:
    if not isinstance(window, str):
        return jnp.asarray(_resampled(window, lengths), dtype)
    centres = [(np.arange(length) + 0.5) / length for length in lengths]
    profiles = jnp.ix_(*(PROFILES[window](t - 0.5).astype(dtype) for t in centres))
    product = math.prod(profiles)
    return jnp.maximum(product, _GAUSSIAN_FLOOR if window == "gaussian" else 0)


def _resampled(window: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    pairs = zip(window.shape, lengths, strict=True)
    return window[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in pairs))]


def _shortened(span: Span, a: int) -> tuple[Span, np.ndarray]:
    """A short row of tiles in which each tile of `span` has a twin with the same neighbours."""
    starts = np.subtract(span.starts, span.starts[0])
    stride = int(starts[1]) if len(starts) > 1 else span.size
    neighbours = ceil_div(span.size, stride) - 1
    # The last tile is out of step with the others, so it takes one more to get clear of it.
    dropped = max(0, len(starts) - (2 * neighbours + 3))
    kept = [*starts[: neighbours + 1], *(starts[neighbours + 1 + dropped :] - dropped * stride)]
    rows = np.arange(len(starts))
    twins = np.maximum(np.minimum(rows, neighbours), rows - dropped)
    return Span(a, span.size, tuple(map(int, kept))), twins


@functools.partial(jax.jit, static_argnums=0)
def _totals(short: tuple[Span, ...], window: Array) -> Array:
    """The sum of the windows of all tiles, which lays them out one axis after another."""
    for span in reversed(short):
        shape = list(window.shape)
        shape[span.axis] = span.starts[-1] + span.size
        part = Part((len(span.starts),), [], [Write((span,))], lambda _, row=window: [row])
        (window,) = Pass([part], [Canvas(tuple(shape), window.dtype, False)]).run([], 1)
    return window


def blend_weights(
    window: str | np.ndarray, frame: Sequence[Span], rank: int, dtype: Any
) -> Callable[[Array], Array]:
    """`weights(index)` for the tiles at `frame` in an array of `rank` axes."""
    short, twins = zip(*(_shortened(span, a) for a, span in enumerate(frame)), strict=True)
    own = _window(window, [span.size for span in frame], dtype)
    totals = _totals(short, own)
    dims = [span.axis for span in frame]

    def weights(index: Array) -> Array:
        twin = jnp.stack([frames.look_up(*pair) for pair in zip(twins, index, strict=True)])
        total = frames.cut_tile(totals, short, twin)
        share = own / jnp.where(total > 0, total, 1)
        others = [dim for dim in range(rank) if dim not in dims]
        return jnp.expand_dims(share.transpose(np.argsort(dims)), others)

    return weights


def first_gap(window: np.ndarray, frame: Sequence[Span], shape: Sequence[int]) -> int | None:
    """A grid axis along which some position of the output gets no weight, if there is one."""
    short = tuple(_shortened(span, a)[0] for a, span in enumerate(frame))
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
