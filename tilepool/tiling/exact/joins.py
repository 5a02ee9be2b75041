"""Marks the values at which XLA must stop fusing, so that its memory is as planned."""

import collections

import jax.numpy as jnp

from tilepool.graph.nodes import Graph, Node, Value
from tilepool.tiling.footprint import CHEAP, primal_leaves
from tilepool.xla.fusion import stored


def with_joins_stored(graph: Graph) -> Graph:
    """A join is made cheaply of several images and has several users, as a residual sum has."""
    users = collections.Counter(value for node in graph.nodes for value in set(node.inputs))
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


def _storing(node: Node) -> Node:
    """A node that takes over the result of `node`, so that its users stay as they are."""
    (result,) = node.outputs
    join = Value(result.aval, node, from_image=True)
    node.outputs = [join]
    if node.inner:
        node.inner[-1].outputs = [join]
    result.producer = Node("stored", {}, [join], [result], lambda x: [stored(x)], node.origin)
    return result.producer
