"""Operations that are local as a whole, though the primitives that they are made of are not.

Each pattern gives a stand-in for reading. What runs is always the original.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilepool.geometry.link import Link
from tilepool.locality.graph import Graph, Node, Value, enclosing, origin
from tilepool.locality.resize import resize_paths
from tilepool.locality.rules import RULES, SAME, Path


def reading_order(graph: Graph) -> list[Node]:
    """The nodes that the outputs depend on, in order, with stand-ins for known patterns."""
    live, order = set(graph.outputs), []
    for node in reversed(graph.flat):
        if not live.isdisjoint(node.outputs):
            pattern = _PATTERNS.get(node.name)
            order.append((pattern and pattern(node)) or node)
            live.update(order[-1].inputs)
    return order[::-1]


def _stand_in(
    node: Node, operation: str, inputs: Sequence[Value], paths: Sequence[Path], **params: Any
) -> Node:
    params = {"operation": operation, "paths": tuple(paths), **params}
    return dataclasses.replace(node, name="recognised", params=params, inputs=list(inputs))


def _pooling(node: Node) -> Node:
    """tilepool's own calls say what they read."""
    operation, kind, links = node.params["annotation"]
    sources, shape = node.inputs[1:], node.outputs[0].shape
    changed: dict[int, Link | None] = {axis % len(shape): link for axis, link in links}
    reason = None
    if kind == "unpooled":
        # Indices mean nothing outside their tile, except to the unpooling that undoes them.
        pooled = origin(sources[1]).producer
        annotation = pooled and pooled.params.get("annotation")
        if pooled and annotation and annotation.kind == "indices":
            known = {axis % len(shape): link.transposed() for axis, link in annotation.links}
            fits = all(pooled.inputs[2].shape[dim] == shape[dim] for dim in changed)
            if fits and known.keys() == changed.keys():
                return _stand_in(
                    node, operation, [sources[0], pooled.inputs[1]], _paths(2, shape, known)
                )
        reason = "needs the indices and the input's shape straight from max_pool_with_indices"
    elif kind != "values":
        reason = _REASONS[kind]
    if reason:
        changed = dict.fromkeys(range(len(shape)) if kind == "random" else changed)
    return _stand_in(node, operation, sources, _paths(len(sources), shape, changed), reason=reason)


_REASONS = {
    "indices": "gives indices, which depend on where a tile lies and can only feed max_unpool",
    "random": "draws at random for each position",
    "stretched": "has windows that depend on the image's size",
}


def _paths(operands: int, shape: Sequence[Any], changed: Any) -> list[Path]:
    links = [(dim, changed.get(dim, Link())) for dim in range(len(shape))]
    return [Path(i, dim, dim, link) for i in range(operands) for dim, link in links if link]


def _border_padding(node: Node) -> Node | None:
    """`jnp.pad` joins an array with pieces of itself, in the modes reflect, symmetric and edge."""
    dim = node.params["dimension"]
    for position, main in enumerate(node.inputs):
        pieces = [_positions(value, main, dim) for value in node.inputs]
        if any(piece is None for piece in pieces):
            continue
        length = main.shape[dim]
        before, after = (
            [i for piece in side for i in piece or ()]
            for side in (pieces[:position], pieces[position + 1 :])
        )
        after = [length - 1 - i for i in after]
        mirrored = (max(before, default=-1) + 1, max(after, default=-1) + 1)
        paths = _paths(1, main.shape, {dim: None})
        if mirrored[0] <= len(before) + 1 and mirrored[1] <= len(after) + 1:
            paths.append(Path(0, dim, dim, Link.window(1, 1, -len(before)), mirrored))
        reason = "wraps around, so one end depends on the other"
        return _stand_in(node, "padding", [main], paths, pieces=(before, after), reason=reason)
    return None


def _positions(value: Value, main: Value, dim: int) -> Sequence[int] | None:
    """Which positions of `main` along `dim` make up `value`, if it is only a piece of it."""
    if not isinstance(value.shape[dim], int):
        return None
    if value is main or value.shape[dim] == 0:
        return range(value.shape[dim])
    node, across = value.producer, value.shape[:dim] + value.shape[dim + 1 :]
    if node is None or not node.inputs:
        return None
    source, params = node.inputs[0], node.params
    if node.name == "reshape" and source.producer and source.producer.name == "broadcast_in_dim":
        # `jnp.repeat` adds an axis after `dim`, and merges the two.
        kept = tuple(i for i in range(len(value.shape) + 1) if i != dim + 1)
        if source.producer.params["broadcast_dimensions"] != kept or params["dimensions"]:
            return None
        source = source.producer.inputs[0]
    if (
        len(source.shape) != len(value.shape)
        or source.shape[:dim] + source.shape[dim + 1 :] != across
    ):
        return None
    if node.name not in ("result", "slice", "rev", "reshape"):
        return None
    positions = _positions(source, main, dim)
    if positions is None or node.name == "result":
        return positions
    if node.name == "slice":
        stride = params["strides"] and params["strides"][dim]
        return positions[params["start_indices"][dim] : params["limit_indices"][dim] : stride]
    if node.name == "rev":
        return positions[::-1] if tuple(params["dimensions"]) == (dim,) else None
    return [positions[0]] * value.shape[dim] if len(positions) == 1 else None


def _nearest_resize(node: Node) -> Node | None:
    found = resize_paths(node, 0, 1)
    return found and _stand_in(node, "jax.image.resize", node.inputs[:1], found[0], **found[1])


def _smooth_resize(node: Node) -> Node | None:
    """One product per axis, read as a whole: `einsum` orders them by their sizes."""
    if not node.scope or node.scope.name != "jit":
        return None
    value, methods = node.inputs[0], set()
    paths = {dim: Path(0, dim, dim) for dim in range(len(value.shape))}
    while (step := value.producer) and node.scope in enclosing(step):
        if step.name == "dot_general":
            sides = ((i, resize_paths(step, i, 1 - i)) for i in (0, 1))
            image, found = next(((i, found) for i, found in sides if found), (0, None))
            if not found or any(p.link != SAME != paths[p.out_dim].link for p in found[0]):
                break
            earlier = found[0]
            methods.add(found[1]["method"])
        elif step.name in ("transpose", "result"):
            image, earlier = 0, list(RULES[step.name](step))
        else:
            break
        paths = {
            p.dim: Path(
                0,
                p.dim,
                (later := paths[p.out_dim]).out_dim,
                later.link if p.link == SAME else p.link,
            )
            for p in earlier
        }
        value = step.inputs[image]
    if not methods:
        return None
    return _stand_in(
        node, "jax.image.resize", [value], sorted(paths.values()), methods=sorted(methods)
    )


_PATTERNS = {
    "tilepool": _pooling,
    "concatenate": _border_padding,
    "gather": _nearest_resize,
    "result": _smooth_resize,
}
