"""The kernel of `roi_align`: a weighted sum of rows, and its transpose."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tilepool.arrays import take
from tilepool.pooling.rois.rows import Blocks, added, digits, divided, outer
from tilepool.xla.fusion import on_each_backend
from tilepool.xla.linear import linear


class Sampling(NamedTuple):
    """What all boxes share. With no number of `samples`, each takes one for each pixel."""

    plane: tuple[int, ...]
    bins: tuple[int, ...]
    samples: int | None


class _Boxes(NamedTuple):
    """The last four have an entry for each pooled axis."""

    images: Array
    starts: Array
    bin_sizes: Array
    samples: Array  # In a bin.
    tried: Array  # Of those, as many as can lie inside the image.


class _Tap(NamedTuple):
    """A position and its weight, for each bin of each box."""

    positions: Array
    weights: Array


def aligned_means(
    sampling: Sampling, rows: Array, images: Array, starts: Array, sizes: Array
) -> Array:
    """The mean of each bin's samples, as (boxes, bins, channels)."""
    columns = zip(jnp.unstack(sizes, axis=1), sampling.bins, strict=True)
    bin_sizes = jnp.stack([divided(size, count) for size, count in columns], 1)
    if sampling.samples:
        samples = jnp.full_like(sizes, sampling.samples)
        tried = samples.astype(int)
    else:  # They are then more than half a pixel apart.
        samples = jnp.ceil(bin_sizes).clip(0)
        tried = samples.clip(max=2 * jnp.array([sampling.plane], samples.dtype) + 6).astype(int)

    def backward(cotangent: Array, boxes: _Boxes) -> Array:
        return on_each_backend(functools.partial(_spread, sampling, length, cotangent, boxes))

    def forward(rows: Array, boxes: _Boxes) -> Array:
        return on_each_backend(functools.partial(_sampled, sampling, rows, boxes))

    length = rows.shape[0]
    return linear(forward, backward, rows, _Boxes(images, starts, bin_sizes, samples, tried))


def _neighbours(sampling: Sampling, boxes: _Boxes, a: int, number: Array) -> list[_Tap]:
    """Along axis `a`, the pixels on both sides of one sample of each bin."""
    length, dtype = sampling.plane[a], boxes.starts.dtype
    start, size, count, tried = (table[:, a, None] for table in boxes[1:])
    firsts, count = start + jnp.arange(sampling.bins[a], dtype=dtype)[None] * size, count.clip(1)
    sample = number[:, None].astype(dtype)
    if not sampling.samples:  # Skip those before the image.
        sample += jnp.floor((-1 - firsts) / jnp.maximum(size / count, 0.5) - 1).clip(0)
    places = firsts + (sample + 0.5) * size / count
    counts = (places >= -1) & (places <= length) & (sample < count) & (number[:, None] < tried)
    places = jnp.where(counts, places, 0).clip(0, length - 1)
    low, share = places.astype(boxes.images.dtype), places - jnp.floor(places)
    weight = jnp.where(counts, 1 / count, 0)
    return [_Tap(low, (1 - share) * weight), _Tap((low + 1).clip(max=length - 1), share * weight)]


def _taps(sampling: Sampling, boxes: _Boxes, turn: Array) -> list[_Tap]:
    """The rows at the corners of one sample of each bin."""
    taps = [_Tap(boxes.images[:, None], jnp.ones_like(boxes.starts[:, :1]))]
    for a, number in enumerate(digits(turn, boxes.tried)):
        taps = [
            _Tap(
                outer(jnp.add, tap.positions * sampling.plane[a], side.positions),
                outer(jnp.multiply, tap.weights, side.weights),
            )
            for side in _neighbours(sampling, boxes, a, number)
            for tap in taps
        ]
    return taps


def _weighted(values: Array, tap: _Tap) -> Array:
    weights = tap.weights[..., None]
    # A product would let a NaN through where the weight is zero.
    return jnp.where(weights == 0, 0, values * weights.astype(values.dtype))


def _over_samples(
    sampling: Sampling, boxes: _Boxes, add: Callable[[Array, Sequence[_Tap]], Array], total: Array
) -> Array:
    fixed = sampling.samples and sampling.samples ** len(sampling.bins)
    turns = fixed or boxes.tried.prod(1).max()
    return lax.fori_loop(0, turns, lambda i, total: add(total, _taps(sampling, boxes, i)), total)


def _sampled(sampling: Sampling, rows: Array, boxes: _Boxes, on_cpu: bool) -> Array:
    shape = (math.prod(sampling.bins), rows.shape[1])

    def add(total: Array, taps: Sequence[_Tap]) -> Array:
        return sum((_weighted(take(rows, tap.positions, 0), tap) for tap in taps), total)

    def on_block(own: _Boxes) -> Array:
        zeros = jnp.zeros_like(rows, shape=(own.images.shape[0], *shape))
        return _over_samples(sampling, own, add, zeros)

    return Blocks.of(boxes.tried.prod(1), shape, on_cpu).map(on_block, boxes)


def _spread(
    sampling: Sampling, length: int, cotangent: Array, boxes: _Boxes, on_cpu: bool
) -> Array:
    def on_block(canvas: Array, values: Array, own: _Boxes) -> Array:
        def add(canvas: Array, taps: Sequence[_Tap]) -> Array:
            rows = jnp.stack([tap.positions[..., None] for tap in taps])
            return added(canvas, rows, jnp.stack([_weighted(values, tap) for tap in taps]), on_cpu)

        return _over_samples(sampling, own, add, canvas)

    blocks = Blocks.of(boxes.tried.prod(1), cotangent.shape[1:], on_cpu)
    zeros = jnp.zeros_like(cotangent, shape=(length, cotangent.shape[2]))
    return blocks.add(on_block, zeros, cotangent, boxes)
