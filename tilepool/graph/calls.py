"""Operations that tilepool keeps in one piece while it reads a network.

A pooling call is then one node, which carries all that is needed to run it at another size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax
from jax import Array
from jax.typing import ArrayLike

from tilepool.xla.expansions import jvp_through, transpose_through
from tilepool.xla.internals import (
    Primitive,
    ShapedArray,
    Zero,
    instantiate_zeros,
    lower_as,
    teach_transforms,
)

# Part of JAX's cache keys, so that a trace made for reading is never taken for another.
being_read = jax.make_user_context(False)


class Call(Protocol):
    """Equal calls compute the same. Axes count from the back, so a batch can go in front."""

    kind: ClassVar[str]  # The name of its node.

    @property
    def __call__(self) -> Callable[..., Sequence[Array]]:
        """Each kind takes its own number of arrays."""


call_p = Primitive("tilepool_call")
call_p.multiple_results = True


def in_one_piece(call: Call, *operands: ArrayLike) -> Sequence[Array]:
    """`call(*operands)`, as a single equation if a network is being read."""
    return call_p.bind(*operands, call=call) if being_read.value else call(*operands)


def apply_call(*operands: Array, call: Call) -> Sequence[Array]:
    return call(*operands)


def _types(*operands: ShapedArray, call: Call) -> list[ShapedArray]:
    return jax.make_jaxpr(functools.partial(apply_call, call=call))(*operands).out_avals


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | Zero], call: Call
) -> tuple[Sequence[Array], Sequence[Array | Zero]]:
    """A call that can be `linearised` in its first operand stays in one piece under `jax.grad`."""
    linearised = getattr(call, "linearised", None) if being_read.value else None
    if not linearised or any(type(tangent) is not Zero for tangent in tangents[1:]):
        return jvp_through(call, primals, tangents)
    results = call_p.bind(*primals, call=call)
    zeros = [Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [*call_p.bind(*primals, tangents[0], call=linearised), *zeros[1:]]


def _transpose(cotangents: Sequence[Array | Zero], *operands: Array, call: Call) -> list[Any]:
    if not (transposed := getattr(call, "transposed", None)):
        return transpose_through(call, cotangents, operands)
    (gradient,) = call_p.bind(*operands[:-1], instantiate_zeros(cotangents[0]), call=transposed)
    return [*[None] * (len(operands) - 1), gradient]


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[int | None], call: Call) -> Any:
    batched = any(dim is not None for dim in dims)
    if batched:
        operands = jax.vmap(lambda *arrays: arrays, in_axes=tuple(dims))(*operands)
    results = call_p.bind(*operands, call=call)
    return results, [0 if batched else None] * len(results)


call_p.def_impl(apply_call)
call_p.def_abstract_eval(_types)
lower_as(call_p, apply_call)
teach_transforms(
    call_p,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
)
