"""Shapes, whose lengths may be symbolic along the axes that are neither tiled nor pooled."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

type Shape = tuple[Any, ...]


def resized(shape: Sequence[Any], dims: Iterable[int], lengths: Iterable[int]) -> Shape:
    """`shape` with new `lengths` along `dims`."""
    new = dict(zip(dims, lengths, strict=True))
    return tuple(new.get(dim, n) for dim, n in enumerate(shape))


def static_size(shape: Iterable[object]) -> int:
    """The number of elements, if each symbolic length were 1."""
    return math.prod(n for n in shape if isinstance(n, int))
