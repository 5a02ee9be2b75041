"""Flattens a jaxpr into a graph. Calls are inlined, and short loops unrolled."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tilepool.graph import derivatives, static
from tilepool.graph.calls import apply_call, being_read, call_p
from tilepool.graph.nodes import Branch, Checkpoint, Graph, Node, Origin, Scope, Value, pruned
from tilepool.graph.rewrites import rewritten
from tilepool.xla import equations
from tilepool.xla.binding import bind
from tilepool.xla.custom_rules import CustomRule
from tilepool.xla.equations import Kind
from tilepool.xla.internals import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, ShapedArray
from tilepool.xla.jaxprs import inner_jaxprs, opened

_MOST_UNROLLED_EQUATIONS = 20_000
_MOST_ROWS_OF_THE_IMAGE = 16  # A scan over more is a recurrence along one of its axes.
_NEVER_STATIC = ("pure_callback", "platform_index", "dim_as_value")


def build_graph(jaxpr: ClosedJaxpr, images: int, differentiable: bool) -> Graph:
    """The graph of a jaxpr whose first inputs are `images`. Each output has a node of its own.

    Unless it must be `differentiable`, custom derivatives are dropped.
    """
    inputs = [Value(aval, from_image=i < images) for i, aval in enumerate(jaxpr.in_avals)]
    builder = _Builder(derivatives.HIGHEST_ORDER if differentiable else None)
    with being_read(True):
        results = builder.add_jaxpr(jaxpr, inputs, Origin())
    outputs = [builder.mark("output", value) for value in results]
    return Graph(inputs, pruned(builder.nodes, outputs), outputs)


class _Builder:
    """Custom derivatives are kept up to `order`, or dropped if that is None."""

    def __init__(self, order: int | None) -> None:
        self.order = order
        self.nodes: list[Node] = []

    def add_jaxpr(
        self, closed: Jaxpr | ClosedJaxpr, inputs: Sequence[Value], origin: Origin
    ) -> list[Value]:
        jaxpr, consts = opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values.update(zip(jaxpr.constvars, map(_constant, jaxpr.constvars, consts), strict=True))

        def read(atom: Any) -> Value:
            return _constant(atom, atom.val) if type(atom) is Literal else values[atom]

        for eqn in jaxpr.eqns:
            here = origin._replace(eqns=(*origin.eqns, eqn))
            results = self._add_equation(eqn, [read(atom) for atom in eqn.invars], here)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def mark(self, name: str, value: Value, identity: Callable[..., Any] = lambda x: [x]) -> Value:
        """A new value that equals `value`."""
        return self._append(Node(name, {}, [value], [Value(value.aval)], identity, Origin()))[0]

    def _add_function(
        self, fn: Callable[..., Any], inputs: Sequence[Value], origin: Origin
    ) -> list[Value]:
        jaxpr = jax.make_jaxpr(lambda *arrays: fn(*arrays))(*(value.aval for value in inputs))
        return self.add_jaxpr(jaxpr, inputs, origin)

    def _add_equation(self, eqn: JaxprEqn, inputs: list[Value], origin: Origin) -> list[Value]:
        kind, name = equations.kind_of(eqn), eqn.primitive.name
        effectful = equations.has_effects(eqn)
        if kind is Kind.CALL or (kind is Kind.CHECKPOINT and (effectful or self.order is None)):
            return self.add_jaxpr(equations.body_of(eqn), inputs, origin)
        if kind is Kind.CHECKPOINT:
            inside = _within(origin, Checkpoint(equations.checkpoint_policy(eqn)))
            return self.add_jaxpr(equations.body_of(eqn), inputs, inside)
        if kind is not Kind.PLAIN:
            return self._add_custom(eqn, inputs, origin)
        if name == "optimization_barrier":
            return inputs
        if name == "cond" and not effectful:
            return self._add_branches(eqn, inputs, origin)
        if name == "scan" and self._unrolls(eqn, inputs):
            return self._add_iterations(eqn, inputs, origin)
        node = _node(eqn, inputs, origin)
        if rewrite := rewritten(node):
            return self._add_function(rewrite.fn, rewrite.inputs, origin)
        return self._append(node)

    def _append(self, node: Node) -> list[Value]:
        reads, eqns = node.reads, node.origin.eqns
        is_static = (
            all(value.static for value in reads)
            and node.name not in _NEVER_STATIC
            and not (node.effectful or (eqns and eqns[-1].effects))
            and all(isinstance(n, int) for value in node.outputs for n in value.shape)
        )
        from_image = any(value.from_image for value in reads)
        for value in node.outputs:
            value.producer, value.static, value.from_image = node, is_static, from_image
        self.nodes.append(node)
        return node.outputs

    def _add_custom(self, eqn: JaxprEqn, inputs: list[Value], origin: Origin) -> list[Value]:
        body, rule = equations.body_of(eqn), CustomRule(eqn)
        # The rule of softmax is its true derivative. Inlined, it can be a softmax over the image.
        needs_rule = rule.moving and rule.moved and not equations.is_jaxs_own(body, "_softmax")
        if self.order is None or not needs_rule:
            return self.add_jaxpr(body, inputs, origin)
        if self.order == 0:
            results = self.add_jaxpr(body, inputs, origin)
            for i in rule.moved:
                results[i] = self.mark("last_order", results[i], derivatives.last_order)
            return results
        node = _node(eqn, inputs, origin)
        if not node.effectful:
            node.inner = self._rule_nodes(node, rule, self.order - 1)
        return self._append(node)

    def _rule_nodes(self, node: Node, rule: CustomRule, order: int) -> list[Node] | None:
        """The function, and its rule as a map of tangents. None if tiles cannot share the rule."""
        pushforward = derivatives.linear_pushforward(rule, build_graph)
        if pushforward is None:
            return None
        inside, inner = node.origin._replace(scopes=()), _Builder(None)
        plain = inner.add_jaxpr(equations.body_of(rule.eqn), node.inputs, inside)
        inner.order = order
        tangents = [inner.mark("tangent", node.inputs[i]) for i in rule.moving]
        for tangent in tangents:
            tangent.static = False
        results = inner.add_jaxpr(pushforward, [*node.inputs, *tangents], inside)
        pushed = dict(zip(rule.moved, results[len(node.outputs) :], strict=True))
        for i, output in enumerate(node.outputs):
            sources = [plain[i], results[i], pushed[i]] if i in pushed else [plain[i], results[i]]
            inner.nodes.append(Node("with_tangent", {}, sources, [output], lambda *a: a, inside))
        return pruned(inner.nodes, node.outputs)

    def _add_branches(self, eqn: JaxprEqn, inputs: list[Value], origin: Origin) -> list[Value]:
        (index, *operands), branches = inputs, eqn.params["branches"]
        taken = equations.branch_for_this_platform(eqn)
        if taken is None and index.static:
            taken = int(static.array_of(index))
        if taken is not None:
            return self.add_jaxpr(branches[taken], operands, origin)
        outcomes = [
            self.add_jaxpr(branch, operands, _within(origin, Branch(index, number)))
            for number, branch in enumerate(branches)
        ]
        choices = zip(*outcomes, strict=True)
        return [self._add_function(lax.select_n, [index, *cases], origin)[0] for cases in choices]

    def _unrolls(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> bool:
        scanned = inputs[sum(equations.scan_layout(eqn)) :]
        over_the_image = any(value.from_image for value in scanned)
        length = eqn.params["length"]
        return (
            isinstance(length, int)
            and not (over_the_image and length > _MOST_ROWS_OF_THE_IMAGE)
            and 0 < _unrolled_size(eqn.params) <= _MOST_UNROLLED_EQUATIONS
        )

    def _add_iterations(self, eqn: JaxprEqn, inputs: list[Value], origin: Origin) -> list[Value]:
        layout = equations.scan_layout(eqn)
        constants, carry = inputs[: layout.constants], inputs[layout.constants : sum(layout)]
        iterations = range(eqn.params["length"])
        emitted: list[list[Value]] = [[] for _ in iterations]
        for i in reversed(iterations) if eqn.params["reverse"] else iterations:
            rows = self._add_function(functools.partial(_rows, i), inputs[sum(layout) :], origin)
            results = self.add_jaxpr(eqn.params["jaxpr"], [*constants, *carry, *rows], origin)
            carry, emitted[i] = results[: layout.carried], results[layout.carried :]
        columns = zip(*emitted, strict=True)
        return [*carry, *(self._add_function(_stacked, rows, origin)[0] for rows in columns)]


def _rows(i: int, *stacks: Array) -> list[Array]:
    return [lax.index_in_dim(stack, i, keepdims=False) for stack in stacks]


def _stacked(*rows: Array) -> Array:
    return jnp.stack(rows)


def _constant(atom: Any, value: Any) -> Value:
    is_static = isinstance(atom.aval, ShapedArray) and not isinstance(value, jax.core.Tracer)
    return Value(atom.aval, constant=value, static=is_static)


def _node(eqn: JaxprEqn, inputs: list[Value], origin: Origin) -> Node:
    outputs = [Value(aval) for aval in equations.types_of(eqn.outvars)]
    if eqn.primitive is call_p:
        return Node(eqn.params["call"].kind, eqn.params, inputs, outputs, apply_call, origin)
    apply, effectful = functools.partial(bind, eqn), equations.has_effects(eqn)
    return Node(eqn.primitive.name, eqn.params, inputs, outputs, apply, origin, effectful)


def _within(origin: Origin, scope: Scope) -> Origin:
    return origin._replace(scopes=(*origin.scopes, scope))


def _unrolled_size(params: Mapping[str, Any]) -> int:
    bodies = (opened(jaxpr)[0] for jaxpr in inner_jaxprs(params))
    inner = sum(_unrolled_size(eqn.params) for body in bodies for eqn in body.eqns)
    return (1 + inner) * params.get("length", 1)
