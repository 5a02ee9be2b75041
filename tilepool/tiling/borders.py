"""What a tile holds where it hangs over the image's edge: the values that `jnp.pad` would put.

The image is never padded. A tile is put together from the window that it lies `near`, and if its
padding comes from elsewhere, as under "wrap", from a `far` one too.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tilepool.arrays import along, widened
from tilepool.loop.frames import Frame, Span, entry_of_tile
from tilepool.xla.internals import ShapedArray

PAD_MODES = ("constant", "edge", "linear_ramp", "reflect", "symmetric", "wrap")


def _origins(positions: np.ndarray, length: int, mode: str) -> np.ndarray:
    """The positions inside the axis whose values these have."""
    if mode == "wrap":
        return positions % length
    if mode == "symmetric":
        return np.minimum(positions % (2 * length), (-1 - positions) % (2 * length))
    if mode == "reflect" and length > 1:
        return np.minimum(positions % (2 * length - 2), -positions % (2 * length - 2))
    return positions.clip(0, length - 1)


def _slices(x: Array, axis: int, positions: np.ndarray) -> Iterator[Array]:
    """`x.take(positions, axis)` in runs. The gradient of a gather would scatter into the edge."""
    while len(positions):
        steps = np.diff(positions)
        step = steps[0] if len(steps) and abs(steps[0]) <= 1 else 1
        count = 1 + np.append(steps == step, False).argmin()
        run, positions = positions[:count], positions[count:]
        piece = lax.slice_in_dim(x, int(run.min()), int(run.max()) + 1, axis=axis)
        yield (
            jnp.repeat(piece, count, axis) if step == 0 else jnp.flip(piece, [axis] * int(step < 0))
        )


class _Overhang(NamedTuple):
    """A tile that hangs over an edge, and where its values come from."""

    row: int
    positions: np.ndarray
    origins: np.ndarray
    is_far: np.ndarray


class _Border:
    """The tiles along one grid axis of one input."""

    def __init__(self, span: Span, length: int, mode: str) -> None:
        self._span, self._length, self._mode = span, length, mode
        self.near, starts = span.inside(length), np.array(span.starts)
        self._overhangs = []
        for row in np.flatnonzero((starts < 0) | (starts + span.size > length)).tolist():
            positions = starts[row] + np.arange(span.size)
            origins, first = _origins(positions, length, mode), self.near.starts[row]
            is_far = (origins < first) | (origins >= first + self.near.size)
            self._overhangs.append(_Overhang(row, positions, origins, is_far))
        far = {own.row: own.origins[own.is_far] for own in self._overhangs if own.is_far.any()}
        self.reads_far, self.overhang_count = bool(far), len(self._overhangs)
        # Other tiles read where they are, which costs a stream or a mesh nothing.
        firsts = (int(far[i].min()) if i in far else s for i, s in enumerate(self.near.starts))
        size = max((int(np.ptp(own)) + 1 for own in far.values()), default=1)
        self.far = Span(span.axis, size, tuple(firsts)).inside(length)

    def tile(self, windows: Sequence[Array], index: Array, a: int) -> Array:
        """From the near window, and perhaps the far one."""
        joined = jnp.concatenate(windows, self._span.axis)
        cases = [self._padded(joined, overhang) for overhang in self._overhangs]
        kinds = np.full(len(self._span.starts), len(cases))
        kinds[[overhang.row for overhang in self._overhangs]] = range(len(cases))
        if len(cases) < len(kinds):
            cases.append(windows[0])
        return lax.select_n(entry_of_tile(kinds, index, a), *cases)

    def _padded(self, joined: Array, overhang: _Overhang) -> Array:
        (row, positions, origins, is_far), axis = overhang, self._span.axis
        in_far = self.near.size + origins - self.far.starts[row]
        places = np.where(is_far, in_far, origins - self.near.starts[row])
        tile = jnp.concatenate(list(_slices(joined, axis, places)), axis)
        return self._ramped(tile, positions) if self._mode == "linear_ramp" else tile

    def _ramped(self, tile: Array, positions: np.ndarray) -> Array:
        span, last = self._span, self._length - 1
        low, high = max(1, -span.starts[0]), max(1, span.starts[-1] + span.size - 1 - last)
        ramp = np.interp(positions, [-low, 0, last, last + high], [0, 1, 1, 0])
        wide = widened(tile)
        faded = wide * along(span.axis, tile.ndim, ramp.astype(wide.dtype))
        faded = jnp.floor(faded) if jnp.issubdtype(tile.dtype, jnp.integer) else faded
        is_inside = along(span.axis, tile.ndim, (positions >= 0) & (positions <= last))
        return jnp.where(is_inside, tile, faded.astype(tile.dtype))


class PaddedReads:
    """Turns a frame for each input, with a mode for each grid axis, into the `frames` to read.

    Those list all the inputs several times over, and the near windows first.
    """

    def __init__(
        self, frames: Sequence[Frame], types: Sequence[ShapedArray], modes: Sequence[str]
    ) -> None:
        self._borders: dict[int, list[_Border]] = {}
        for a, mode in enumerate(modes):
            spans = [
                (s, t.shape[s.axis]) for f, t in zip(frames, types, strict=True) if (s := f[a])
            ]
            if mode != "constant" and any(span.inside(n) != span for span, n in spans):
                self._borders[a] = [_Border(span, n, mode) for span, n in spans]
        first = frames[0]
        # In the order of the array's axes, as `jnp.pad` goes.
        self._order = sorted(self._borders, key=lambda a: getattr(first[a], "axis", a))
        self._sides = [1 + any(b.reads_far for b in self._borders[a]) for a in self._order]
        self._inputs = len(frames)
        self.frames = [
            self._frame(i, frame, dict(zip(self._order, corner, strict=True)))
            for corner in itertools.product(*map(range, self._sides))
            for i, frame in enumerate(frames)
        ]

    @property
    def copies(self) -> float:
        """At most so many arrays of a tile's size are made on the way to it."""
        windows = math.prod(self._sides)
        total = windows - 1
        for a, sides in zip(self._order, self._sides, strict=True):
            windows //= sides
            total += windows * (sides + 1 + self._borders[a][0].overhang_count)
        return total

    def _frame(self, i: int, frame: Frame, is_far: dict[int, int]) -> Frame:
        spans = list(frame)
        for a, borders in self._borders.items():
            spans[a] = borders[i].far if is_far[a] else borders[i].near
        return tuple(spans)

    def tiles(self, index: Array, windows: Sequence[Array]) -> list[Array]:
        """One for each input."""
        return [self._tile(i, index, windows[i :: self._inputs]) for i in range(self._inputs)]

    def _tile(self, i: int, index: Array, windows: Sequence[Array]) -> Array:
        for a, sides in zip(self._order, self._sides, strict=True):
            rest = len(windows) // sides
            windows = [self._borders[a][i].tile(windows[j::rest], index, a) for j in range(rest)]
        return windows[0]
