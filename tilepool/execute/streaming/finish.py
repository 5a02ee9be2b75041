"""What `finish` makes of an output: learned from two tiny blocks, before any real one exists."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tilepool.execute.job import Job
from tilepool.geometry.shapes import resized


class Finished(NamedTuple):
    """An output as it is stored. `dims` gives the new place of each of its tiled axes."""

    shape: tuple[Any, ...]
    dtype: Any
    dims: dict[int, int]
    finish: Callable[[Any], Any] | None


def finished_outputs(finish: Any, job: Job, has_aux: bool) -> tuple[Any, list[Finished]]:
    """The tree of the output, without its aux, and its leaves after `finish`."""
    tree = job.tree.children()[0] if has_aux else job.tree
    functions = jax.tree.leaves(finish, lambda leaf: leaf is None or callable(leaf))
    if finish is None or callable(finish):
        functions = [finish if canvas.image else None for canvas in job.results[: tree.num_leaves]]
    if len(functions) != tree.num_leaves or not all(f is None or callable(f) for f in functions):
        raise TypeError(
            f"finish={finish!r} does not match the output, {tree}.\n"
            "Give one function for all leaves, or a function or None for each."
        )
    leaves = []
    for function, canvas, out_dims in zip(functions, job.results, job.out_dims, strict=False):
        dims = [dim for dim in out_dims if dim is not None]
        same = Finished(canvas.shape, canvas.dtype, {dim: dim for dim in dims}, None)
        leaves.append(_after(function, same, dims) if function else same)
    return tree, leaves


def _after(finish: Callable[[Any], Any], output: Finished, dims: Sequence[int]) -> Finished:
    lengths = range(2, 2 + len(dims))
    with np.errstate(all="ignore"):
        small, large = (
            np.asarray(finish(np.ones(resized(output.shape, dims, block), output.dtype)))
            for block in (lengths, [2 * n for n in lengths])
        )
    pairs = enumerate(zip(small.shape, large.shape, strict=False))
    moved = {(old, new): dim for dim, (old, new) in pairs if old != new}
    if set(moved) != {(n, 2 * n) for n in lengths}:
        raise ValueError(
            f"finish turns a block of shape {resized(output.shape, dims, lengths)} into "
            f"{small.shape}, but it must keep the lengths of the tiled axes {tuple(dims)}.\n"
            "Do anything that mixes positions inside fn."
        )
    places = {dim: moved[n, 2 * n] for dim, n in zip(dims, lengths, strict=True)}
    shape = resized(small.shape, list(places.values()), [output.shape[dim] for dim in places])
    return Finished(shape, small.dtype, places, finish)
