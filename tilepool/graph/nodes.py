"""Values, the nodes that compute them, and walks over both."""

import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tilepool.geometry.shapes import Shape, static_size
from tilepool.xla.internals import JaxprEqn, ShapedArray


@dataclasses.dataclass(eq=False)
class Value:
    aval: ShapedArray
    producer: "Node | None" = None
    constant: ArrayLike | None = None
    static: bool = False  # Whether it follows from constants alone, so that a plan can look at it.
    from_image: bool = False

    @functools.cached_property
    def shape(self) -> Shape:
        return getattr(self.aval, "shape", ())  # A token has none.

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @functools.cached_property
    def inexact(self) -> bool:
        return isinstance(self.aval, ShapedArray) and jnp.issubdtype(self.dtype, jnp.inexact)

    @functools.cached_property
    def size(self) -> int:
        """The elements on one device. A symbolic length counts as 1."""
        shape = self.shape
        if shape and any(self.aval.sharding.spec):
            shape = self.aval.sharding.shard_shape(shape)
        return static_size(shape)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize if self.shape else 0


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """The inside of a `jax.checkpoint`."""

    policy: Callable[..., bool] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """The inside of a `lax.cond`'s branch, which runs only where `index` equals `number`."""

    index: Value
    number: int


type Scope = Checkpoint | Branch


class Origin(NamedTuple):
    """Where a node stood in the jaxpr, before its calls were inlined. Outermost come first."""

    eqns: tuple[JaxprEqn, ...] = ()
    scopes: tuple[Scope, ...] = ()


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One operation. `apply(*operands, **params)` gives a list of results.

    A function with a custom derivative is one node, whose `inner` nodes are its derivative rule.
    """

    name: str
    params: Mapping[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    apply: Callable[..., Sequence[Array]]
    origin: Origin
    effectful: bool = False
    inner: "list[Node] | None" = None
    memo: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def reads(self) -> list[Value]:
        """Its inputs, and whatever decides whether it runs."""
        scopes = self.origin.scopes
        if not scopes:
            return self.inputs
        return self.inputs + [scope.index for scope in scopes if isinstance(scope, Branch)]

    def run(self, *operands: ArrayLike, **changed_params: Any) -> Sequence[Array]:
        return self.apply(*operands, **{**self.params, **changed_params})


class Graph(NamedTuple):
    inputs: list[Value]
    nodes: list[Node]  # Each comes after those that it reads.
    outputs: list[Value]


def leaves(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, with each custom derivative replaced by its inner nodes."""
    for node in nodes:
        yield from [node] if node.inner is None else leaves(node.inner)


def ancestors(values: Iterable[Value], known: Container[Value] = ()) -> list[Node]:
    """The nodes that compute `values` from the `known` ones, each after those that it reads."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending: list[Value | Node] = [*reversed(list(values))]
    while pending:
        item = pending.pop()
        if isinstance(item, Node):
            order.append(item)
        elif (node := item.producer) and node not in seen and item not in known:
            seen.add(node)
            pending += [node, *node.reads[::-1]]
    return order


def needed_for[Step](
    wanted: Iterable[Hashable],
    steps: Sequence[Step],
    reads: Callable[[Step], Iterable[Hashable]],
    writes: Callable[[Step], Iterable[Hashable]],
) -> list[Step]:
    """Those `steps` that the `wanted` keys depend on, in their order."""
    needed, kept = set(wanted), []
    for step in reversed(steps):
        if not needed.isdisjoint(writes(step)):
            kept.append(step)
            needed.update(reads(step))
    return kept[::-1]


def pruned(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Those of `nodes` that have effects or that `outputs` need."""
    wanted = [*outputs, *(node for node in nodes if node.effectful)]
    return needed_for(wanted, nodes, lambda node: node.reads, lambda node: [node, *node.outputs])


class Op(NamedTuple):
    """A node, or a window of it. Keys name arrays, and a `Value` is the key of its whole array."""

    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    fn: Callable[..., Sequence[Array]]
    scopes: tuple[Scope, ...] = ()
    heavy: bool = False
