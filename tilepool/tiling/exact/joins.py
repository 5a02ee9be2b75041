"""Marks the values at which XLA must stop fusing, so that its memory and its rounding hold."""

import collections

import jax.numpy as jnp

from tilepool.graph.nodes import Graph, Node, Value
from tilepool.tiling.footprint import CHEAP, FUSED, primal_leaves
from tilepool.xla.fusion import stored


def with_joins_stored(graph: Graph) -> Graph:
    """A join is made cheaply of several images and has several users, as a residual sum has."""
    users = _users(graph)
    terms: dict[Value, frozenset[Value]] = {}  # What a fusion would compute each value from.
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if len(node.outputs) != 1 or not all(leaf.name in CHEAP for leaf in primal_leaves([node])):
            continue
        (value,) = node.outputs
        images = (
            operand
            for operand in node.inputs
            if operand.from_image and 2 * operand.size > value.size
        )
        terms[value] = frozenset().union(*(terms.get(image, {image}) for image in images))
        if len(terms[value]) > 1 and users[value] > 1 and jnp.issubdtype(value.dtype, jnp.floating):
            nodes.append(_storing(node))
            del terms[value]
    return graph._replace(nodes=nodes)


def with_rounded_values_stored(graph: Graph) -> Graph:
    """Computed twice, a coordinate may get the index of 8.9999994 and the weight of 9."""
    users = _users(graph)
    rounded = {node.inputs[0] for node in graph.nodes if _rounds(node)}
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        is_computed = node.name in FUSED and node.name != "stored" and len(node.outputs) == 1
        if is_computed and node.outputs[0] in rounded and users[node.outputs[0]] > 1:
            nodes.append(_storing(node))
    return graph._replace(nodes=nodes)


def _users(graph: Graph) -> collections.Counter[Value]:
    return collections.Counter(value for node in graph.nodes for value in set(node.inputs))


def _rounds(node: Node) -> bool:
    if node.name == "convert_element_type":
        return node.inputs[0].inexact and jnp.issubdtype(node.outputs[0].dtype, jnp.integer)
    return node.name in ("floor", "ceil", "round")


def _storing(node: Node) -> Node:
    """A node that takes over the result of `node`, so that its users stay as they are."""
    (result,) = node.outputs
    join = Value(result.aval, node, static=result.static, from_image=result.from_image)
    node.outputs = [join]
    if node.inner:
        node.inner[-1].outputs = [join]
    result.producer = Node("stored", {}, [join], [result], lambda x: [stored(x)], node.origin)
    return result.producer
