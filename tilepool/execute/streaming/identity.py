"""Digests of what a stream computes, which are the same in every process and every run."""

import hashlib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.survey import Survey
from tilepool.geometry.shapes import resized
from tilepool.stores.source import Source
from tilepool.xla.jaxprs import fingerprint

_SAMPLE = 8  # Elements along each axis.


def digest(*values: object) -> str:
    total = hashlib.sha256()
    for piece in _pieces(fingerprint(values)):
        total.update(piece)
    return total.hexdigest()


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, tuple):
        yield b"("
        for item in value:
            yield from _pieces(item)
        yield b")"
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value))).encode()
    else:
        yield (
            value
            if isinstance(value, bytes)
            else re.sub(r"0x[0-9a-f]+", "", f"{value!r},").encode()
        )


def identity(
    survey: Survey, sources: Sequence[Source], outs: Sequence[Destination], settings: object
) -> dict[str, str]:
    """By the name that each has in an error, with those that explain the most first."""
    results = [(out.result.shape, out.dtype, out.chunks) for out in outs]
    grids = [(p.outputs, [i.rows for i in p.inputs], p.kept) for p in survey.passes]
    return {
        "its shapes, dtypes or chunks": digest([(s.shape, s.dtype) for s in sources], results),
        "its source": digest([_sample(source) for source in sources]),
        "its settings": digest(settings, [(out.fill, _finished_sample(out)) for out in outs]),
        "its network, weights or mask": digest(survey.trace, grids),
    }


def _sample(source: Source) -> list[np.ndarray]:
    """A few elements from three places along its diagonal."""
    corners = ([n * quarter // 4 for n in source.shape] for quarter in (1, 2, 3))
    return [source.read(tuple(slice(i, i + _SAMPLE) for i in corner)) for corner in corners]


def _finished_sample(out: Destination) -> np.ndarray | None:
    """`finish` is known by what it makes of a fixed block."""
    result = out.result
    if result.finish is None:
        return None
    shape = resized(result.given.shape, list(result.dims), [_SAMPLE] * len(result.dims))
    # Unlike those of a `Generator`, these draws are the same in every version of NumPy.
    block = np.random.RandomState(0).lognormal(-1, 2, shape).astype(result.given.dtype)
    with np.errstate(all="ignore"):
        return np.asarray(result.finish(block))
