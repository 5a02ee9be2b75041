"""An identity primitive that records a pooling call's geometry in the jaxpr.

The locality analysis reads the record instead of the kernel, which is then free to change.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilepool.geometry.link import Link


class Annotation(NamedTuple):
    """How a result follows from its sources. Axes count from the back, so vmap leaves them be."""

    operation: str
    kind: Literal["values", "indices", "unpooled", "random", "stretched"]
    links: tuple[tuple[int, Link], ...]


annotation_p = Primitive("tilepool")


def annotate(result: jax.Array, sources: Sequence[jax.Array], annotation: Annotation) -> jax.Array:
    """Return `result`, marked as a function of `sources`, which have its rank."""
    return annotation_p.bind(result, *sources, annotation=annotation)


def _result(result: Any, *sources: Any, annotation: Annotation) -> Any:
    return result


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return annotation_p.bind(*primals, **params), tangents[0]


def _transpose(cotangent: Any, result: Any, *sources: Any, annotation: Annotation) -> list[Any]:
    return [cotangent if ad.is_undefined_primal(result) else None] + [None] * len(sources)


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return annotation_p.bind(*operands, **params), None
    to_front = jax.vmap(lambda *arrays: arrays, in_axes=tuple(dims))
    return annotation_p.bind(*to_front(*operands), **params), 0


annotation_p.def_impl(_result)
annotation_p.def_abstract_eval(_result)
mlir.register_lowering(annotation_p, lambda context, result, *sources, annotation: [result])
ad.primitive_jvps[annotation_p] = _jvp
ad.primitive_transposes[annotation_p] = _transpose
batching.fancy_primitive_batchers[annotation_p] = _batch
