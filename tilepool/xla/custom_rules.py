"""The rule of a function with a custom derivative, as jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from tilepool.xla.equations import Kind, kind_of, types_of
from tilepool.xla.internals import (
    ClosedJaxpr,
    JaxprEqn,
    ShapedArray,
    dce_jaxpr,
    jaxpr_as_fun,
)
from tilepool.xla.jaxprs import has_equation, is_inexact, opened


def _has_a_custom_rule(eqn: JaxprEqn) -> bool:
    return kind_of(eqn) in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP)


def as_differentiated(jaxpr: ClosedJaxpr, moving: Sequence[int]) -> ClosedJaxpr:
    """What `jaxpr` computes while its `moving` inputs have tangents.

    Custom rules then give the values too, and a higher derivative goes through their code.
    """
    if not (moving and has_equation(jaxpr, _has_a_custom_rule)):
        return jaxpr

    def values(*inputs: Array) -> Sequence[Array]:
        def of_moving(some: dict[int, Array]) -> Sequence[Array]:
            return jaxpr_as_fun(jaxpr)(*(some.get(i, x) for i, x in enumerate(inputs)))

        return jax.linearize(of_moving, {i: inputs[i] for i in moving})[0]

    traced, consts = opened(jax.make_jaxpr(values)(*jaxpr.in_avals))
    used, _ = dce_jaxpr(traced, [True] * len(traced.outvars), instantiate=True)
    return ClosedJaxpr(used, consts)


class CustomRule:
    """`moving` numbers the operands that have tangents, and `moved` the results that do."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn = eqn
        closed_over = eqn.params.get("num_consts", 0)
        self.moving = [
            i for i, atom in enumerate(eqn.invars) if i >= closed_over and is_inexact(atom.aval)
        ]
        self.moved = [i for i, var in enumerate(eqn.outvars) if is_inexact(var.aval)]

    def pushforward(self) -> ClosedJaxpr:
        """From the operands and their tangents, to the results and theirs."""

        def push(fn: Callable[..., Any], at: list[Array], tangents: list[Array]) -> Any:
            if kind_of(self.eqn) is Kind.CUSTOM_JVP:
                _, pushed, results = jax.jvp(fn, at, tangents, has_aux=True)
                return results, pushed
            moved, pull, results = jax.vjp(fn, *at, has_aux=True)
            return results, jax.linear_transpose(pull, moved)(tuple(tangents))

        return self._traced(push, types_of(self.eqn.invars[i] for i in self.moving))

    def pullback(self) -> ClosedJaxpr:
        """From the operands and the results' cotangents, to the results and the gradients."""

        def pull(fn: Callable[..., Any], at: list[Array], cotangents: list[Array]) -> Any:
            _, pull, results = jax.vjp(fn, *at, has_aux=True)
            return results, pull(cotangents)

        return self._traced(pull, types_of(self.eqn.outvars[i] for i in self.moved))

    def _traced(self, transform: Callable[..., Any], linear: Sequence[ShapedArray]) -> ClosedJaxpr:
        eqn = self.eqn

        def transformed(operands: list[Array], linear: list[Array]) -> Any:
            def fn(*moving: Array) -> tuple[list[Array], list[Array]]:
                given = dict(zip(self.moving, moving, strict=True))
                results = eqn.primitive.bind(
                    *(given.get(i, operand) for i, operand in enumerate(operands)),
                    **eqn.primitive.get_bind_params(eqn.params),
                )
                return [results[i] for i in self.moved], list(results)

            return transform(fn, [operands[i] for i in self.moving], linear)

        with eqn.ctx.manager:
            types = [aval.to_tangent_aval() for aval in linear]
            return jax.make_jaxpr(transformed)([atom.aval for atom in eqn.invars], types)
