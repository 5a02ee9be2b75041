"""The part of JAX's semi-public API that tilepool uses. It holds in jax 0.11 and 0.12."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray, eval_jaxpr
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun
from jax.extend.random import threefry2x32_p
from jax.interpreters import ad, batching, mlir
from jax.interpreters.ad import Zero, instantiate_zeros, is_undefined_primal, zeros_like_aval
from jax.interpreters.partial_eval import dce_jaxpr

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Layout",
    "Literal",
    "Primitive",
    "ShapedArray",
    "Var",
    "Zero",
    "dce_jaxpr",
    "eval_jaxpr",
    "instantiate_zeros",
    "is_undefined_primal",
    "jaxpr_as_fun",
    "lower_as",
    "mlir",
    "source_info_util",
    "teach_transforms",
    "threefry2x32_p",
    "with_layout_constraint",
    "zeros_like_aval",
]


def lower_as(
    primitive: Primitive, fn: Callable[..., Array | Sequence[Array]], platform: str | None = None
) -> None:
    """Compile `primitive` as the JAX function `fn`, on one platform or by default."""
    lowering = mlir.lower_fun(fn, multiple_results=primitive.multiple_results)
    mlir.register_lowering(primitive, lowering, platform=platform)


def teach_transforms(
    primitive: Primitive,
    *,
    jvp: Callable[..., Any],
    transpose: Callable[..., Any] | None = None,
    batch: Callable[..., Any],
) -> None:
    ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
