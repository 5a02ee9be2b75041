"""Recognises `jax.image.resize`, which multiplies by a dense table or gathers along a whole axis.

The table is never built. The code that makes it is compared with what JAX traces for each method.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax

from tilepool.geometry.link import Link
from tilepool.locality.graph import Graph, Node, Value, origin
from tilepool.locality.rules import RULES, Path
from tilepool.xla.jaxprs import fingerprint

_RADII = {"LINEAR": 1, "CUBIC": 2, "LANCZOS3": 3, "LANCZOS5": 5, "CUBIC_PYTORCH": 2, "AREA": 1}
_MOST_RECIPE_STEPS = 200


def _recipe(table: Value) -> Hashable | None:
    """The code that makes `table` from scalars and `iota` alone, or None if there is none."""
    numbers: dict[Value, int] = {}
    steps: list[Hashable] = []
    pending = [origin(table)]
    while pending and len(steps) + len(pending) < _MOST_RECIPE_STEPS:
        value = pending[-1]
        node = value.producer
        inputs = [origin(operand) for operand in node.inputs] if node else []
        if missing := [operand for operand in inputs if operand not in numbers]:
            pending.append(missing[0])
            continue
        if node:
            params = {k: v for k, v in node.params.items() if "sharding" not in k}
            steps.append((node.name, fingerprint(params), tuple(numbers[v] for v in inputs)))
        elif value.constant is None or value.shape or isinstance(value.constant, jax.Array):
            return None
        else:
            steps.append(fingerprint(value.constant))
        numbers[pending.pop()] = len(steps)
    return None if pending else tuple(steps)


@functools.lru_cache(maxsize=1024)
def _known_recipe(old: int, new: int, dtype: Any, method: Any, antialias: bool, x64: bool) -> Any:
    resize = functools.partial(jax.image.resize, shape=(new,), method=method, antialias=antialias)
    graph = Graph(jax.make_jaxpr(resize)(jax.ShapeDtypeStruct((old,), dtype)), derivatives=False)
    final = [node for node in graph.flat if node.name in ("dot_general", "gather")]
    return next((r for node in final[-1:] for r in map(_recipe, node.inputs) if r), None)


def resize_paths(node: Node, image: int, table: int) -> tuple[list[Path], dict[str, Any]] | None:
    """The paths and the settings of a resize, if `node` applies one from its `table` operand."""
    x, weights = node.inputs[image], node.inputs[table]
    if len(weights.shape) != 2 or not (recipe := _recipe(weights)):
        return None
    paths = list(RULES[node.name](node))
    numbers = node.params["dimension_numbers"]
    dims: Any
    if node.name == "gather":
        dims = (
            numbers.start_index_map
            if numbers.collapsed_slice_dims == numbers.start_index_map
            else ()
        )
        methods = [jax.image.ResizeMethod.NEAREST] if table == 1 else []
    else:
        dims = numbers[0][image] if tuple(numbers[0][table]) == (0,) and not numbers[1][0] else ()
        methods = [method for method in jax.image.ResizeMethod if method.name in _RADII]
    if len(dims) != 1:
        return None
    dim = min(dims)
    (new_axis,) = (path for path in paths if path.operand == table)
    old, new = x.shape[dim], weights.shape[new_axis.dim]
    if not (isinstance(old, int) and isinstance(new, int)):
        return None
    down, up = old // math.gcd(old, new), new // math.gcd(old, new)
    for method in methods:
        for antialias in (True, False):
            settings = x.aval.dtype, method, antialias, jax.enable_x64.value
            if recipe == _known_recipe(old, new, *settings):
                link = _link(down, up, method.name, antialias)
                paths = [path._replace(operand=0) for path in paths if path.operand == image]
                # Halfway between two pixels, rounding decides, and differently at each size.
                ties = node.name == "gather" and down % 2 == 0
                params = {"method": (method.name, antialias), "ties": ties}
                return [*paths, Path(0, dim, new_axis.out_dim, link)], params
    return None


def _link(down: int, up: int, method: str, antialias: bool) -> Link:
    if method == "NEAREST":
        return Link.blocks(down, up)
    reach = _RADII[method] * (max(down, up) if antialias or method == "AREA" else up)
    centre = (down - up) / 2
    return Link(down, up, math.floor(centre - reach) + up, math.ceil(centre + reach) - 1)
