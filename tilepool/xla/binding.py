"""Runs traced equations again: at other shapes, or under another mesh than they were traced in."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from tilepool.xla.custom_rules import CustomRule
from tilepool.xla.equations import Kind, body_of, kind_of, types_of
from tilepool.xla.internals import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    ShapedArray,
    source_info_util,
    zeros_like_aval,
)
from tilepool.xla.jaxprs import is_jaxpr, opened

_PLACEMENTS = ("sharding_constraint", "device_put")
_CASTS = ("reshard", "pvary")


def bind(eqn: JaxprEqn, /, *operands: ArrayLike, **params: Any) -> Sequence[Array]:
    """Apply the primitive of `eqn`, with its names and source lines, under the current mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    with eqn.ctx.manager:
        traced_under = jax.sharding.get_abstract_mesh()
    if mesh != traced_under:
        if eqn.primitive.name in (_PLACEMENTS + _CASTS if mesh.empty else _PLACEMENTS):
            return list(operands)  # type: ignore[arg-type]
        if kind_of(eqn) is Kind.CALL and "transpose" not in params:  # That one must be kept.
            return evaluate(body_of(eqn), *operands)
        if kind_of(eqn) in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP):
            return _with_its_rule(eqn, operands)
        params = {name: _moved(value, mesh) for name, value in params.items()}
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
        jax.sharding.use_abstract_mesh(mesh),
    ):
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return result if eqn.primitive.multiple_results else [result]


def evaluate(
    jaxpr: Jaxpr | ClosedJaxpr, *operands: ArrayLike, consts: Sequence[ArrayLike] = ()
) -> list[Array]:
    """`jaxpr_as_fun` under the current mesh, perhaps with other constants."""
    jaxpr, own = opened(jaxpr)
    variables, given = [*jaxpr.constvars, *jaxpr.invars], [*(consts or own), *operands]
    arrays: dict[object, Any] = dict(zip(variables, given, strict=True))

    def read(atom: Any) -> Array:
        return atom.val if type(atom) is Literal else arrays[atom]

    for eqn in jaxpr.eqns:
        results = bind(eqn, *map(read, eqn.invars), **eqn.params)
        arrays.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _moved(param: Any, mesh: AbstractMesh) -> Any:
    """A parameter with its shardings and its jaxprs on `mesh`."""
    if isinstance(param, NamedSharding):
        return None if mesh.empty else _on(mesh, param)
    if type(param) is tuple:
        return tuple(_moved(entry, mesh) for entry in param)
    if not is_jaxpr(param):
        return param
    types = [_type_on(mesh, aval) for aval in types_of(opened(param)[0].invars)]
    closed = jax.make_jaxpr(lambda *operands: evaluate(param, *operands))(*types)
    return closed if isinstance(param, ClosedJaxpr) else closed.jaxpr


def _on(mesh: AbstractMesh, sharding: NamedSharding) -> NamedSharding:
    def explicit(entry: str | tuple[str, ...] | None) -> tuple[str, ...] | None:
        names = entry if isinstance(entry, tuple) else (entry,)
        return (
            tuple(name for name in names if name is not None and name in mesh.explicit_axes) or None
        )

    return NamedSharding(mesh, PartitionSpec(*map(explicit, sharding.spec)))


def _type_on(mesh: AbstractMesh, aval: ShapedArray) -> ShapedArray:
    return aval.update(sharding=_on(mesh, aval.sharding))


def _with_its_rule(eqn: JaxprEqn, operands: Sequence[ArrayLike]) -> list[Array]:
    """JAX would run a custom rule under the mesh that its function was traced in."""
    rule, count = CustomRule(eqn), len(eqn.outvars)

    def primal(*operands: Array) -> list[Array]:
        return evaluate(body_of(eqn), *operands)

    def push(operands: Sequence[Array], tangents: Sequence[Array]) -> Any:
        results = evaluate(rule.pushforward(), *operands, *(tangents[i] for i in rule.moving))
        pushed = dict(zip(rule.moved, results[count:], strict=True))
        zeros = (zeros_like_aval(jax.typeof(y).to_tangent_aval()) for y in results[:count])
        return results[:count], [pushed.get(i, zero) for i, zero in enumerate(zeros)]

    def pull(operands: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        results = evaluate(rule.pullback(), *operands, *(cotangents[i] for i in rule.moved))
        gradients = dict(zip(rule.moving, results[count:], strict=True))
        return tuple(gradients.get(i) for i in range(len(operands)))

    if kind_of(eqn) is Kind.CUSTOM_JVP:
        forward = jax.custom_jvp(primal)
        forward.defjvp(push)
        return forward(*operands)
    reverse = jax.custom_vjp(primal)
    reverse.defvjp(lambda *operands: (primal(*operands), operands), pull)
    return reverse(*operands)
