"""Keeps NaN out of halos.

Near its inner edges a tile computes values that the untiled network never sees. No output uses
them, but a zero cotangent times an infinite slope is NaN, and that would spread to the weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from tilepool.locality.graph import Node, Value, enclosing
from tilepool.locality.twin import Twin
from tilepool.tiling.exact.ownership import Row

# Primitives that are not smooth everywhere: the operand that matters, and a harmless value for it.
_HARMLESS = {
    **dict.fromkeys(["log", "log2", "log1p", "sqrt", "rsqrt", "cbrt", "pow", "atan2"], (0, 1.0)),
    **dict.fromkeys(["lgamma", "digamma", "integer_pow"], (0, 1.0)),
    **dict.fromkeys(["asin", "acos", "atanh", "erf_inv"], (0, 0.0)),
    "acosh": (0, 2.0),
    "div": (1, 1.0),
}


def halo_guards(twin: Twin, rows: Sequence[Row], index: Array) -> dict[Node, Callable[..., Any]]:
    """For the twin's nodes that need it, what replaces their untrusted operands in one tile."""

    def guard(value: Value, position: int, harmless: float, operands: list[Any]) -> list[Any]:
        for a, track in twin.analysis.tracks(value).items():
            trusted = rows[a].trusted(track, index[a], twin.positions(value, a))
            operands[position] = jnp.where(trusted, operands[position], harmless)
        return operands

    guards: dict[Node, Callable[..., Any]] = {}
    for node in twin.analysis.order:
        if node.name not in _HARMLESS or node.params.get("y", -1) >= 0:
            continue
        position, harmless = _HARMLESS[node.name]
        value, running = node.inputs[position], twin.of[node.outputs[0]].producer
        has_halo = any(track.low or track.high for track in twin.analysis.tracks(value).values())
        # Taking anything but a jit apart would cost compile time, memory or a derivative.
        in_reach = all(scope.name == "jit" for scope in enclosing(node))
        if running and has_halo and in_reach and jnp.issubdtype(value.aval.dtype, jnp.inexact):
            guards[running] = functools.partial(guard, value, position, harmless)
    return guards
