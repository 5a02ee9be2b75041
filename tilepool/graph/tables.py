"""Sorts what a network closes over: tables that a plan must look at, and data that it must not."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import jax
from jax.typing import ArrayLike

from tilepool.graph.building import build_graph
from tilepool.graph.nodes import Node, Value, ancestors
from tilepool.xla.equations import called_from
from tilepool.xla.internals import ClosedJaxpr
from tilepool.xla.jaxprs import fingerprint, with_constants_as_arguments


def with_constants_hoisted(jaxpr: ClosedJaxpr, images: int) -> tuple[ClosedJaxpr, list[ArrayLike]]:
    """The jaxpr with its constants as last arguments, but for those that say what is read where.

    A change in the others, such as weights, then needs no new plan.
    """
    known = tuple(not isinstance(value, jax.core.Tracer) for value in jaxpr.consts)
    everything, constants = with_constants_as_arguments(jaxpr, ())
    if not any(known):
        return everything, constants
    tables = _tables(_Traced(fingerprint(everything), everything), images, known)
    return with_constants_as_arguments(jaxpr, tables)


@dataclasses.dataclass(frozen=True)
class _Traced:
    key: Hashable
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _tables(traced: _Traced, images: int, known: Sequence[bool]) -> frozenset[int]:
    graph = build_graph(traced.jaxpr, images, differentiable=False)
    constants = graph.inputs[len(graph.inputs) - len(known) :]
    numbers = {value: i for i, value in enumerate(constants) if known[i]}
    tables: set[int] = set()
    for value in (value for node in graph.nodes for value in _addresses(node)):
        read = {value, *(v for node in ancestors([value]) for v in node.reads)}
        sources = read.intersection(graph.inputs)
        if sources <= numbers.keys():
            tables.update(numbers[source] for source in sources)
    return frozenset(tables)


def _addresses(node: Node) -> Iterator[Value]:
    """The operands that say which positions of an image the node reads or writes."""
    if not any(value.from_image for value in node.inputs):
        return
    if node.name == "gather" or node.name.startswith("scatter"):
        # With batching dims, the indices are data, as labels are.
        if not node.params["dimension_numbers"].operand_batching_dims:
            yield node.inputs[1]
    elif node.name in ("dynamic_slice", "dynamic_update_slice"):
        yield from (value for value in node.inputs[1:] if not value.shape)
    elif node.name == "dot_general" and called_from(node.origin.eqns[-1], "_scale_and_translate"):
        yield from (value for value in node.inputs if not value.from_image)
