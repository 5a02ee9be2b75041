"""Ways to stop XLA from fusing or reordering, which costs time or memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.interpreters import ad

T = TypeVar("T")


def in_a_branch(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` in a branch that is always taken. XLA neither fuses nor schedules across one."""
    jitted = jax.jit(fn, inline=True)
    traced = jitted.trace(*args)

    def never(*_: Any) -> T:
        zeros = map(ad.zeros_like_aval, traced.jaxpr.out_avals)
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), zeros)

    return lax.cond(lax.optimization_barrier(True), jitted, never, *args)


def _barrier(tree: T) -> T:
    # Inside shard_map, one barrier would make all its operands vary along the same mesh axes.
    leaves, structure = jax.tree.flatten(tree)
    kinds = [jax.typeof(leaf).manual_axis_type for leaf in leaves]
    held = {}
    for kind in dict.fromkeys(kinds):
        held.update(
            lax.optimization_barrier({i: x for i, x in enumerate(leaves) if kinds[i] == kind})
        )
    return jax.tree.unflatten(structure, [held[i] for i in range(len(leaves))])


def unfused(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` so that XLA stores its arguments and results instead of recomputing them.

    Fused into a consumer that reads each element k times, a kernel runs k times.
    """
    jitted = jax.jit(fn, inline=True)
    # jaxlib 0.10 removes barriers before it fuses for the CPU.
    on_cpu = functools.partial(in_a_branch, jitted)
    return lax.platform_dependent(
        *args, cpu=on_cpu, default=lambda *a: _barrier(jitted(*_barrier(a)))
    )
