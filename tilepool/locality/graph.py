"""A jaxpr as a graph: flat for reading, and nested for running.

The analysis sees through calls, loops and branches. Running keeps them whole wherever it can, so
that checkpoints and custom derivatives hold.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from tilepool.xla.jaxprs import inner_jaxprs, opened

_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint")
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_MOST_UNROLLED_EQUATIONS = 100_000
TILEPOOL = os.path.dirname(os.path.dirname(__file__))


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    aval: Any
    scope: "Node | None"  # The call, loop or branch in which it is defined.
    producer: "Node | None" = None
    constant: Any = None

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    name: str
    params: Mapping[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    eqn: JaxprEqn
    scope: "Node | None"
    run: Callable[..., Sequence[Any]]
    inner: "list[Node] | None" = None
    sealed: bool = False  # Running `inner` in its place would change a value or a derivative.


def enclosing(item: Value | Node) -> Iterator[Node]:
    scope = item.scope
    while scope:
        yield scope
        scope = scope.scope


def origin(value: Value) -> Value:
    """`value` before it was handed out of calls."""
    while value.producer and value.producer.name == "result":
        (value,) = value.producer.inputs
    return value


def _bind(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def is_defined_in(jaxpr: Any, *folders: str) -> bool:
    path = opened(jaxpr)[0].debug_info.func_filename or ""
    return path.startswith(tuple(folder + os.sep for folder in folders))


class Graph:
    """With `derivatives`, a custom derivative counts as part of what its function reads."""

    def __init__(self, jaxpr: Any, derivatives: bool) -> None:
        self.derivatives = derivatives
        self.has_custom_derivatives = False
        self.flat: list[Node] = []
        self.nodes: list[Node] = []
        self.inputs = [Value(var.aval, None) for var in opened(jaxpr)[0].invars]
        self.outputs = self._add(jaxpr, self.inputs, None)

    def _node(self, scope: Node | None, *fields: Any) -> Node:
        name, params, inputs, avals, eqn, run = fields
        outputs = [Value(aval, scope) for aval in avals]
        node = Node(name, params, list(inputs), outputs, eqn, scope, run)
        siblings = scope.inner if scope else self.nodes
        assert siblings is not None
        siblings.append(node)
        return node

    def _leaf(self, node: Node) -> list[Value]:
        for value in node.outputs:
            value.producer = node
        self.flat.append(node)
        return node.outputs

    def _add(self, closed: Any, inputs: Sequence[Value], scope: Node | None) -> list[Value]:
        jaxpr, consts = opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = Value(var.aval, scope, constant=const)

        def read(atom: Any) -> Value:
            return (
                Value(atom.aval, scope, constant=atom.val)
                if type(atom) is Literal
                else values[atom]
            )

        for eqn in jaxpr.eqns:
            name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
            run = functools.partial(_bind, eqn)
            node = self._node(scope, name, eqn.params, map(read, eqn.invars), avals, eqn, run)
            self._expand(node)
            values.update(zip(eqn.outvars, node.outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _expand(self, node: Node) -> None:
        """Give a call, loop or branch its inner nodes. Each result gets one or more sources."""
        jaxprs, node.inner = list(inner_jaxprs(node.params)), []
        sources: Sequence[Sequence[Value]]
        if node.name in _CALLS:
            sources = [[value] for value in self._add(jaxprs[0], node.inputs, node)]
        elif node.name in _CUSTOM and not is_defined_in(jaxprs[0], TILEPOOL):
            sources = self._custom(node, jaxprs[0])
        elif node.name == "optimization_barrier":
            sources = [[value] for value in node.inputs]
        elif node.name == "cond":
            node.sealed = True
            branches = [self._add(jaxpr, node.inputs[1:], node) for jaxpr in jaxprs]
            sources = [[*results, node.inputs[0]] for results in zip(*branches, strict=True)]
        elif node.name == "scan" and 0 < _unrolled_size(node) <= _MOST_UNROLLED_EQUATIONS:
            sources = [[value] for value in self._unroll(node, jaxprs[0])]
        else:
            node.inner = None
            self._leaf(node)
            return
        for output, inputs in zip(node.outputs, sources, strict=True):
            name = "result" if len(inputs) == 1 else "either"
            result = self._node(node, name, {}, inputs, [], node.eqn, lambda first, *_: [first])
            result.outputs = [output]
            self._leaf(result)

    def _custom(self, node: Node, jaxpr: Any) -> list[list[Value]]:
        sources = [[value] for value in self._add(jaxpr, node.inputs, node)]
        # JAX's own forward rules only refine the true derivative.
        node.sealed = node.name == "custom_vjp_call" or not is_defined_in(jaxpr, *jax.__path__)
        self.has_custom_derivatives |= node.sealed
        if node.sealed and self.derivatives:
            inexact = [i for i, value in enumerate(node.outputs) if _is_inexact(value)]
            tangents = self._tangents(node, inexact)
            for i, tangent in zip(inexact, tangents, strict=True):
                sources[i].append(tangent)
        return sources

    def _tangents(self, node: Node, inexact: Sequence[int]) -> list[Value]:
        """The node's derivative as a forward map, with each input standing for its own tangent."""
        closed_over = node.params["num_consts"]
        moving = [i for i, v in enumerate(node.inputs) if i >= closed_over and _is_inexact(v)]

        def push(*args: Any) -> Any:
            def apply(values: dict[int, Any]) -> list[Any]:
                results = node.run(*(values.get(i, arg) for i, arg in enumerate(args)))
                return [results[i] for i in inexact]

            at = {i: args[i] for i in moving}
            results, pullback = jax.vjp(apply, at)
            return jax.linear_transpose(pullback, results)((at,))[0]

        try:
            jaxpr = jax.make_jaxpr(push)(*(value.aval for value in node.inputs))
        except Exception:  # Transposing fails in many ways, all of which mean "not linear".
            avals = [node.outputs[i].aval for i in inexact]
            return self._leaf(self._node(node, "nonlinear", {}, node.inputs, avals, node.eqn, None))
        self.derivatives = False  # A rule may call its own function.
        tangents = self._add(jaxpr, node.inputs, node)
        self.derivatives = True
        return tangents

    def _unroll(self, node: Node, closed: Any) -> list[Value]:
        # Scanned operands and results have one more axis outside the loop than inside.
        jaxpr: Any = opened(closed)[0]
        whole = sum(
            v.aval.ndim == i.aval.ndim for v, i in zip(node.inputs, jaxpr.invars, strict=True)
        )
        carried = sum(
            v.aval.ndim == o.aval.ndim for v, o in zip(node.outputs, jaxpr.outvars, strict=True)
        )
        constants, carry = node.inputs[: whole - carried], node.inputs[whole - carried : whole]

        def row(stack: Value, var: Any, i: int) -> Value:
            fields = [stack], [var.aval], node.eqn, lambda x: [lax.index_in_dim(x, i, 0, False)]
            return self._leaf(self._node(node, "scan_row", {"row": i}, *fields))[0]

        def stacked(output: Value, rows: Sequence[Value]) -> Value:
            fields = rows, [output.aval], node.eqn, lambda *rows: [jnp.stack(rows)]
            return self._leaf(self._node(node, "stack", {"axis": 0}, *fields))[0]

        order = range(node.params["length"])
        emitted: list[list[Value]] = [[] for _ in order]
        for i in reversed(order) if node.params["reverse"] else order:
            pairs = zip(node.inputs[whole:], jaxpr.invars[whole:], strict=True)
            results = self._add(closed, [*constants, *carry, *(row(*p, i) for p in pairs)], node)
            carry, emitted[i] = results[:carried], results[carried:]
        columns = zip(node.outputs[carried:], zip(*emitted, strict=True), strict=True)
        return [*carry, *(stacked(*column) for column in columns)]

    def schedule(
        self,
        wanted: Collection[Value],
        known: Collection[Value],
        opening: Collection[Node] = (),
        effects: bool = False,
    ) -> list[Node]:
        """The nodes that give `wanted` from `known`, in order, nested wherever possible."""
        open_nodes = {*opening, *(scope for v in (*wanted, *known) for scope in enclosing(v))}
        needed, order = {value for value in wanted if value not in known}, []

        def visit(nodes: Sequence[Node]) -> None:
            for node in reversed(nodes):
                if node in open_nodes:
                    visit(node.inner or ())
                elif not needed.isdisjoint(node.outputs) or (effects and node.eqn.effects):
                    order.append(node)
                    needed.update(value for value in node.inputs if value not in known)

        visit(self.nodes)
        return order[::-1]


def evaluate(
    order: Sequence[Node],
    wanted: Sequence[Value],
    known: Mapping[Value, Any],
    adjusting: Mapping[Node, Callable[[list[Any]], list[Any]]] | None = None,
) -> list[Any]:
    """Run the nodes of a schedule. `adjusting` may change the operands of some."""
    values = dict(known)

    def read(value: Value) -> Any:
        return values[value] if value in values or value.constant is None else value.constant

    for node in order:
        operands = (adjusting or {}).get(node, list)([read(value) for value in node.inputs])
        for value, result in zip(node.outputs, node.run(*operands), strict=True):
            values.setdefault(value, result)
    return [read(value) for value in wanted]


def _is_inexact(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.inexact)


def _unrolled_size(node: Node) -> int:
    def size(params: Mapping[str, Any]) -> int:
        bodies = (opened(jaxpr)[0] for jaxpr in inner_jaxprs(params))
        inner = sum(size(eqn.params) for body in bodies for eqn in body.eqns)
        return (1 + inner) * params.get("length", 1)

    return size(node.params)
