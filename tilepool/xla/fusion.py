"""Ways to stop XLA from fusing or reordering, which costs time or memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tilepool.xla.internals import (
    Primitive,
    ShapedArray,
    Zero,
    lower_as,
    teach_transforms,
    zeros_like_aval,
)


def on_each_backend[T](kernel: Callable[[bool], T]) -> T:
    """`kernel(on_cpu)`. Both are traced, and the one for the device is chosen when lowering."""
    cpu, default = (functools.partial(kernel, on_cpu) for on_cpu in (True, False))
    return lax.platform_dependent(cpu=cpu, default=default)


def only_if[T](condition: ArrayLike, fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, or zeros without running it."""
    jitted = jax.jit(fn, inline=True)
    traced = jitted.trace(*args)

    def never(*_: Any) -> T:
        zeros = map(zeros_like_aval, traced.jaxpr.out_avals)
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), zeros)

    return lax.cond(condition, jitted, never, *args)


def in_a_branch[T](fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` in a branch that is always taken. XLA neither fuses nor schedules across one."""
    return only_if(lax.optimization_barrier(True), fn, *args)


def barrier[T](tree: T) -> T:
    # Inside shard_map, one barrier would make all its operands vary along the same mesh axes.
    leaves, structure = jax.tree.flatten(tree)
    kinds = [jax.typeof(leaf).manual_axis_type for leaf in leaves]
    held = {}
    for kind in dict.fromkeys(kinds):
        held.update(
            lax.optimization_barrier({i: x for i, x in enumerate(leaves) if kinds[i] == kind})
        )
    return jax.tree.unflatten(structure, [held[i] for i in range(len(leaves))])


def unfused[T](fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` so that a CPU stores its arguments and results instead of recomputing them.

    Fused into a consumer that reads each element k times, a kernel runs k times. A GPU's compiler
    weighs that itself.
    """
    jitted = jax.jit(fn, inline=True)
    return lax.platform_dependent(*args, cpu=functools.partial(in_a_branch, jitted), default=jitted)


def apart[T](on_cpu: bool, fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` so that its results are stored on any backend, and on a CPU its arguments too."""
    return in_a_branch(fn, *args) if on_cpu else barrier(fn(*args))


def may_be_sharded(leaf: ShapedArray) -> bool:
    mesh = leaf.sharding.mesh
    return any(leaf.sharding.spec) or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def after(earlier: Array, x: ArrayLike) -> Array:
    """`x`, which a CPU cannot use before `earlier` exists. It would drop a barrier too soon."""
    if not isinstance(earlier, jax.core.Tracer):
        return jnp.asarray(x)
    return jnp.where(_never_p.bind(earlier), jnp.zeros_like(x), x)


def _never_on_cpu(x: Array) -> Array:
    is_number = jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
    devices_would_talk = may_be_sharded(jax.typeof(x))
    if devices_would_talk or 0 in x.shape or not is_number:
        return jnp.bool_(False)
    first = x[(0,) * x.ndim].real.astype(np.float32)
    return (first > 1) & (first < 0)


# False, in a way that XLA does not see through, and that no transform changes.
_never_p = Primitive("tilepool_never")
_never_p.def_impl(lambda x: jnp.bool_(False))
_never_p.def_abstract_eval(lambda x: ShapedArray((), np.dtype(bool)))
lower_as(_never_p, lambda x: jnp.bool_(False))
lower_as(_never_p, _never_on_cpu, "cpu")
teach_transforms(
    _never_p,
    jvp=lambda primals, _: (_never_p.bind(*primals), Zero(ShapedArray((), jax.dtypes.float0))),
    batch=lambda axis, operands, dims: (_never_p.bind(*operands), None),
)
_stored_p = Primitive("tilepool_stored")


def stored(x: Array) -> Array:
    """`x`, which XLA then computes once and keeps, and does not fuse into each of its users.

    Along a chain of residual sums, fusing keeps every term alive until the end.
    """
    return _stored_p.bind(x)


def _stored_on_cpu(x: Array) -> Array:
    # There barriers are dropped before fusion, but a division is too dear to be repeated.
    return x / lax.select(x == 0, lax.full_like(x, 2), lax.full_like(x, 1))


_stored_p.def_impl(lambda x: x)
_stored_p.def_abstract_eval(lambda x: x)
lower_as(_stored_p, lax.optimization_barrier)
lower_as(_stored_p, _stored_on_cpu, "cpu")
teach_transforms(
    _stored_p,
    jvp=lambda primals, tangents: (stored(*primals), stored(*tangents)),
    transpose=lambda cotangent, _: [cotangent if type(cotangent) is Zero else stored(cotangent)],
    batch=lambda axis, operands, dims: (stored(*operands), dims[0]),
)


def zeros_after[T](types: Sequence[ShapedArray], operands: T) -> tuple[list[Array], T]:
    """Zeros that XLA cannot make before `operands` exist, nor copy from other zeros."""
    scalars = [np.zeros((), aval.dtype) for aval in types]
    scalars, operands = barrier((scalars, operands))
    pairs = zip(types, scalars, strict=True)
    return [zeros_like_aval(aval) + scalar for aval, scalar in pairs], operands
