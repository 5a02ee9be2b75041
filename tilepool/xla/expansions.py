"""JAX's transforms for a primitive, taken from a function that computes the same."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from tilepool.xla.internals import Zero, instantiate_zeros, is_undefined_primal

Expansion = Callable[..., Sequence[Array]]


def _of_some(fn: Expansion, operands: Sequence[Any]) -> Callable[[dict[int, Array]], list[Array]]:
    return lambda some: list(fn(*(some.get(i, x) for i, x in enumerate(operands))))


def jvp_through(
    fn: Expansion, primals: Sequence[Array], tangents: Sequence[Array | Zero]
) -> tuple[list[Array], list[Array | Zero]]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not Zero}
    results, pushed = jax.jvp(_of_some(fn, primals), ({i: primals[i] for i in moving},), (moving,))
    return results, [
        Zero(jax.typeof(tangent)) if tangent.dtype == jax.float0 else tangent for tangent in pushed
    ]


def transpose_through(
    fn: Expansion, cotangents: Sequence[Array | Zero], operands: Sequence[Any]
) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(operands) if is_undefined_primal(x)}
    transposed = jax.linear_transpose(_of_some(fn, operands), linear)
    (gradients,) = transposed([instantiate_zeros(cotangent) for cotangent in cotangents])
    return [gradients.get(i) for i in range(len(operands))]
