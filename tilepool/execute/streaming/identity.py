"""Digests of what a stream computes, which are the same in every process and every run."""

import functools
import hashlib
import inspect
import numbers
import re
import zlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from tilepool.execute.streaming.destination import Destination
from tilepool.execute.streaming.survey import Survey
from tilepool.geometry.shapes import resized
from tilepool.stores.casts import richness
from tilepool.stores.source import Source
from tilepool.xla.jaxprs import fingerprint

_SAMPLE = 8  # Elements along each axis.
_POSITIONS_TRIED = 1024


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
    elif hasattr(value, "callback_func"):
        yield from _pieces(fingerprint(described(value.callback_func)))
    elif isinstance(value, bytes):
        yield value
    else:
        yield re.sub(r"0x[0-9a-f]+", "", f"{value!r},").encode()


def described(function: object) -> object:
    """What is known of a function without calling it: its code, and the numbers in its reach."""
    if isinstance(function, functools.partial):
        return described(function.func), _numbers([*function.args, *function.keywords.values()])
    if not inspect.isfunction(function):
        return getattr(function, "__name__", type(function).__name__)
    code, (closed_over, in_module, *_) = function.__code__, inspect.getclosurevars(function)
    values = [*code.co_consts, *(function.__defaults__ or ()), *closed_over.values()]
    return code.co_code, code.co_names, _numbers([*values, *in_module.values()])


def _numbers(values: Sequence[object]) -> list[object]:
    return [v for v in values if isinstance(v, numbers.Number | np.ndarray | jax.Array)]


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


def where_known(sources: Sequence[Source]) -> dict[str, str]:
    """What tells sources apart that look alike, but that a wrapper may hide in another run."""
    known = {}
    for source in sources:
        if paths := source.backing.paths:
            known[f"the path of its {source.name}"] = digest(paths)
        elif (array := source.in_memory) is not None:
            pieces = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C")
            crc = functools.reduce(
                lambda crc, p: zlib.crc32(np.asarray(p).tobytes(), crc), pieces, 0
            )
            known[f"the values of its {source.name}"] = str(crc)
    return known


def _sample(source: Source) -> list[np.ndarray]:
    """A few elements from three places along its diagonal."""
    corners = ([n * quarter // 4 for n in source.shape] for quarter in (1, 2, 3))
    return [source.read(tuple(slice(i, i + _SAMPLE) for i in corner)) for corner in corners]


def _finished_sample(out: Destination) -> object:
    """`finish` is known by its code, and by what it makes of a fixed block."""
    result, rank = out.result, len(out.result.dims)
    if result.finish is None:
        return None
    side = round(_POSITIONS_TRIED ** (1 / max(1, rank)))
    shape = resized(result.given.shape, list(result.dims), [side] * rank)
    # Unlike those of a `Generator`, these draws are the same in every version of NumPy.
    draws = np.random.RandomState(0)
    values = draws.lognormal(-1, 2, shape) * draws.choice([-1, 1, 1], shape)
    # Integers may index a table, so they stay small.
    block = np.asarray(values if richness(result.given.dtype) else values > 0, result.given.dtype)
    with np.errstate(all="ignore"):
        made = np.asarray(result.finish(block))
    return made, result.finish.__code__.co_code if inspect.isfunction(result.finish) else None
