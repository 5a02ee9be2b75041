"""What `finish` makes of an output: learned from two tiny blocks, before any real one exists."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from tilepool.execute.job import Job
from tilepool.execute.streaming.matching import in_order_of
from tilepool.geometry.shapes import resized

type Finish = Callable[[np.ndarray], ArrayLike]


class Finished(NamedTuple):
    """An output as it is stored. `dims` gives the new place of each of its tiled axes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    dims: dict[int, int]
    finish: Finish | None
    given: jax.ShapeDtypeStruct  # Before `finish`.


def finished_outputs(finish: Any, job: Job, has_aux: bool) -> tuple[PyTreeDef, list[Finished]]:
    """The tree of the output, without its aux, and its leaves after `finish`.

    A lone `finish` is for the leaves that have tiled axes, or for all of them if none has.
    """
    tree = job.tree.children()[0] if has_aux else job.tree
    if finish is None or callable(finish):
        spatial = [result.spatial for result in job.results[: tree.num_leaves]]
        functions = [finish if has_axes or not any(spatial) else None for has_axes in spatial]
    else:
        functions = _one_for_each(finish, tree)
    leaves = []
    for function, result in zip(functions, job.results, strict=False):
        dims = [dim for dim in result.dims if dim is not None]
        given = jax.ShapeDtypeStruct(result.type.shape, result.type.dtype)
        same = Finished(given.shape, given.dtype, {dim: dim for dim in dims}, None, given)
        leaves.append(_after(function, same, dims) if function else same)
    return tree, leaves


def _one_for_each(finish: object, tree: PyTreeDef) -> list[Finish | None]:
    given = jax.tree.leaves_with_path(finish, lambda leaf: leaf is None or callable(leaf))
    functions = in_order_of(tree, given)
    if functions is None or not all(f is None or callable(f) for f in functions):
        raise TypeError(
            f"finish={finish!r} does not match the output, {tree}.\n"
            "Give one function, or a function or None for each leaf, with the same keys."
        )
    return functions


def _after(finish: Finish, output: Finished, dims: Sequence[int]) -> Finished:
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
    return Finished(shape, small.dtype, places, finish, output.given)
