"""Lets a primitive that carries jaxprs compile once, however often it is traced and called."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jax import Array

from tilepool.xla.internals import Primitive
from tilepool.xla.jaxprs import fingerprint


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal for parameters that were traced apart."""

    primitive: Primitive
    key: Hashable
    params: Mapping[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _compiled(program: _Program) -> Callable[..., list[Array]]:
    return jax.jit(lambda *operands: program.primitive.bind(*operands, **program.params))


def compile_once(primitive: Primitive) -> None:
    def run_eagerly(*operands: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return _compiled(_Program(primitive, fingerprint(params), params))(*operands)

    primitive.def_impl(run_eagerly)
