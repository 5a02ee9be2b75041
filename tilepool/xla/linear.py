"""A linear map together with its transpose, each written the fast way.

This is `jax.custom_derivatives.linear_call` with a batching rule, which that lacks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from tilepool.xla.binding import evaluate
from tilepool.xla.internals import (
    ClosedJaxpr,
    Primitive,
    Zero,
    instantiate_zeros,
    lower_as,
    teach_transforms,
)

type Map = Callable[..., Array]
linear_p = Primitive("tilepool_linear")


def linear(apply: Map, transpose: Map, x: Array, *constants: Any) -> Array:
    """Return `apply(x, *constants)`, whose transpose in `x` is `transpose(y, *constants)`."""
    leaves, tree = jax.tree.flatten(constants)

    def flat(fn: Map) -> Map:
        return lambda x, *leaves: fn(x, *jax.tree.unflatten(tree, leaves))

    return _bind(flat(apply), flat(transpose), x, *leaves)


def _bind(apply: Map, transpose: Map, *operands: Any) -> Array:
    jaxpr = jax.make_jaxpr(lambda *operands: apply(*operands))(*operands)
    return linear_p.bind(*operands, jaxpr=jaxpr, transpose=transpose)


def _apply(*operands: Any, jaxpr: ClosedJaxpr, transpose: Any = None) -> Array:
    return evaluate(jaxpr, *operands)[0]


def _as_map(jaxpr: ClosedJaxpr) -> Map:
    return lambda *operands: _apply(*operands, jaxpr=jaxpr)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    parts = []
    if type(tangents[0]) is not Zero:
        parts.append(linear_p.bind(tangents[0], *primals[1:], **params))
    if moving := [i for i, t in enumerate(tangents) if i and type(t) is not Zero]:

        def of_constants(values: dict[int, Array]) -> Array:
            return _apply(*(values.get(i, p) for i, p in enumerate(primals)), **params)

        at, towards = ({i: side[i] for i in moving} for side in (primals, tangents))
        parts.append(jax.jvp(of_constants, (at,), (towards,))[1])
    return linear_p.bind(*primals, **params), sum(parts[1:], parts[0])


def _transpose(
    cotangent: Any, x: Any, *constants: Any, jaxpr: ClosedJaxpr, transpose: Map
) -> list[Any]:
    gradient = _bind(transpose, _as_map(jaxpr), instantiate_zeros(cotangent), *constants)
    return [gradient] + [None] * len(constants)


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], jaxpr: ClosedJaxpr, transpose: Map
) -> Any:
    if all(dim is None for dim in dims):
        return linear_p.bind(*operands, jaxpr=jaxpr, transpose=transpose), None
    x = jax.vmap(lambda x, *_: x, in_axes=tuple(dims))(*operands)
    maps = (jax.vmap(fn, in_axes=(0, *dims[1:])) for fn in (_as_map(jaxpr), transpose))
    return _bind(next(maps), next(maps), x, *operands[1:]), 0


linear_p.def_impl(_apply)
linear_p.def_abstract_eval(lambda *operands, jaxpr, transpose: jaxpr.out_avals[0])
lower_as(linear_p, _apply)
teach_transforms(linear_p, jvp=_jvp, transpose=_transpose, batch=_batch)
