"""Keeps convolutions fast inside a loop on the CPU.

There XLA does not change their layout, and any but NHWC, HWIO, NHWC is ten times slower. Every
backward pass has such a layout, and so has every channels-first network.
"""

from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir

from tilepool.jaxprs import inner_jaxprs, is_jaxpr, opened


def _channels_last(image: Array, kernel: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = dimension_numbers
    rank = image.ndim
    nhwc, hwio = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    result = lax.conv_general_dilated_p.bind(
        image.transpose(n, *space, c),
        kernel.transpose(*taps, i, o),
        dimension_numbers=lax.ConvDimensionNumbers(nhwc, hwio, nhwc),
        **{**params, "out_sharding": None},
    )
    return result.transpose(np.argsort([out_n, *out_space, out_c]))


_channels_last_p = Primitive("channels_last_convolution")
_channels_last_p.def_effectful_abstract_eval(lax.conv_general_dilated_p.abstract_eval)
mlir.register_lowering(_channels_last_p, mlir.lower_fun(_channels_last, multiple_results=False))


def with_channels_last(value: Any) -> Any:
    """A jaxpr, or any parameter that holds some, with every convolution in the fast layout."""
    if isinstance(value, tuple) and any(map(is_jaxpr, value)):
        return tuple(map(with_channels_last, value))
    if not is_jaxpr(value):
        return value
    jaxpr, consts = opened(value)
    jaxpr = jaxpr.replace(eqns=[_rewritten(eqn) for eqn in jaxpr.eqns])
    return ClosedJaxpr(jaxpr, consts) if isinstance(value, ClosedJaxpr) else jaxpr


def _rewritten(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is lax.conv_general_dilated_p:
        return eqn.replace(primitive=_channels_last_p)
    if any(True for _ in inner_jaxprs(eqn.params)):
        return eqn.replace(params={k: with_channels_last(v) for k, v in eqn.params.items()})
    return eqn
