"""Computes values that follow from constants alone, such as a table of indices, while planning."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from tilepool.graph.nodes import Value, ancestors
from tilepool.xla.jaxprs import fingerprint


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Equal for values that are made in the same way, in any trace."""

    key: Hashable
    compute: Callable[[], Any] = dataclasses.field(compare=False)


def evaluate(values: Sequence[Value], summary: Callable[..., Any], *settings: Hashable) -> Any:
    """`summary(*arrays, *settings)` in NumPy, for the arrays of static `values`.

    XLA computes it, so that it rounds as the network does, and stores only what it returns.
    """
    nodes = ancestors(values)
    numbers = {v: i for i, v in enumerate(v for node in nodes for v in node.outputs)}

    def name(value: Value) -> Hashable:
        if value in numbers:
            return numbers[value]
        return value.aval, fingerprint(value.constant)

    def compute() -> Any:
        # XLA would otherwise fold what is made of tables itself, a thousand times more slowly.
        read = (value for node in nodes for value in node.inputs)
        tables = [value for value in read if value.shape and value not in numbers]
        held = jax.lax.optimization_barrier([value.constant for value in tables])
        arrays: dict[Value, Any] = dict(zip(tables, held, strict=True))
        for node in nodes:
            operands: list[Any] = [arrays.get(value, value.constant) for value in node.inputs]
            arrays.update(zip(node.outputs, node.run(*operands), strict=True))
        return summary(*(arrays.get(value, value.constant) for value in values), *settings)

    steps = tuple((n.name, fingerprint(n.params), tuple(map(name, n.inputs))) for n in nodes)
    key = steps, tuple(map(name, values)), summary, settings
    return _computed(_Recipe(key, compute), jax.enable_x64.value)


def array_of(value: Value) -> np.ndarray:
    """A small static value."""
    return evaluate([value], _itself) if value.producer else np.asarray(value.constant)


def _itself(array: Array) -> Array:
    return array


@functools.lru_cache(maxsize=256)
def _computed(recipe: _Recipe, x64: bool) -> Any:
    def compute() -> Any:
        with jax.enable_x64(x64), jax.disable_jit(False):
            return jax.device_get(jax.jit(recipe.compute)())

    # JAX keeps its trace and its mesh per thread, and this must see neither.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compute).result()
