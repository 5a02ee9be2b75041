"""Pairs the leaves of `out` and of `finish` with the outputs that they are meant for."""

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath, PyTreeDef


def _steps(path: KeyPath) -> tuple[str, ...]:
    """A path without its kinds of container, so that a list matches a tuple."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _may_pair_by_position(first: KeyPath, second: KeyPath) -> bool:
    """A record's fields have an order of their own, but JAX sorts a dict's keys."""
    keys, fields = (
        [[key for key in path if isinstance(key, kind)] for path in (first, second)]
        for kind in (DictKey, GetAttrKey)
    )
    return keys[0] == keys[1] and (fields[0] == fields[1] or not all(fields))


def in_order_of[Leaf](outputs: PyTreeDef, given: list[tuple[KeyPath, Leaf]]) -> list[Leaf] | None:
    """The given leaves, one for each output, or None if it is unclear which goes with which."""
    example = jax.tree.unflatten(outputs, range(outputs.num_leaves))
    wanted = [path for path, _ in jax.tree.leaves_with_path(example)]
    if len(given) != len(wanted):
        return None
    by_name = {_steps(path): leaf for path, leaf in given}
    if len(by_name) == len(wanted) and set(by_name) == set(map(_steps, wanted)):
        return [by_name[_steps(path)] for path in wanted]
    paths = [path for path, _ in given]
    if len(wanted) == 1 or all(map(_may_pair_by_position, paths, wanted)):
        return [leaf for _, leaf in given]
    return None
