"""Random keys for each tile, and guards against state that tiling would silently lose."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, Literal

from tilepool.xla.jaxprs import inner_jaxprs, opened

_USE_THE_MODULE = (
    "Wrap the module in tilepool.linen.TileSubnet or tilepool.nnx.TileSubnet, which carry its "
    "random keys and statistics, or put it in evaluation mode."
)


def _folded(leaf: Any, number: Array, raw_too: bool) -> Any:
    dtype = getattr(leaf, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        keys = jax.vmap(lambda key: jax.random.fold_in(key, number))(jnp.ravel(leaf))
        return keys.reshape(leaf.shape)
    if raw_too and dtype == jnp.uint32 and leaf.ndim:
        return jax.random.key_data(_folded(jax.random.wrap_key_data(leaf), number, False))
    return leaf


def with_folded_keys(
    args: Sequence[Any], kwargs: Mapping[str, Any], number: Array
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments, with every random key among them made particular to one tile."""

    def fold(tree: Any, raw_too: bool) -> Any:
        return jax.tree.map(lambda leaf: _folded(leaf, number, raw_too), tree)

    return fold(args, False), {k: fold(v, k in ("key", "rngs")) for k, v in kwargs.items()}


class _Forked:
    """Keys split off a caller's `nnx.Rngs`, which `fn` may use up without anyone losing count."""

    def __init__(self, rngs: Any) -> None:
        self.rngs = rngs


jax.tree_util.register_pytree_node(_Forked, lambda f: ((f.rngs,), None), lambda _, c: _Forked(*c))


def with_forked_rngs(kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Advance the caller's `nnx.Rngs` once, as an untiled call would."""
    rngs: Any = kwargs.get("rngs")
    return {**kwargs, "rngs": _Forked(rngs.fork())} if hasattr(rngs, "fork") else kwargs


def _linen_variables(fn: Any, depth: int = 2) -> Iterator[dict[str, Any]]:
    """The mutable dicts of every bound Linen module that `fn` is, wraps or closes over."""
    root = getattr(getattr(fn, "scope", None), "root", None)
    pending = [root.variables()] if getattr(root, "mutable", False) else []  # type: ignore[union-attr]
    while pending:
        yield (variables := pending.pop())
        pending += [value for value in variables.values() if isinstance(value, dict)]
    inner: list[Any] = []
    if inspect.ismethod(fn):
        inner = [fn.__self__]
    elif isinstance(fn, functools.partial):
        inner = [fn.func, *fn.args]
    elif inspect.isfunction(fn):
        inner = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                inner.append(cell.cell_contents)
    for value in inner if depth else ():
        if callable(value):
            yield from _linen_variables(value, depth - 1)


def call_purely(
    fn: Callable[..., Any], x: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call `fn`, and refuse it if it changes a Flax module, since the change would be lost."""
    forked = {
        k: jax.tree.map(lambda a: a, v.rngs) for k, v in kwargs.items() if isinstance(v, _Forked)
    }
    saved = [(variables, dict(variables)) for variables in _linen_variables(fn)]
    others = [value for name, value in kwargs.items() if name not in forked]
    watched = list(args), others, [list(variables.values()) for variables, _ in saved]
    before = jax.tree.leaves(watched)
    try:
        result = fn(x, *args, **{**kwargs, **forked})
    except Exception as error:
        if type(error).__name__ in ("TraceContextError", "JaxTransformError"):
            error.add_note(_USE_THE_MODULE)
        raise
    known = set(map(id, before))
    after = jax.tree.leaves((watched[:2], [variables for variables, _ in saved]))
    if any(isinstance(leaf, jax.core.Tracer) and id(leaf) not in known for leaf in after):
        for variables, contents in saved:
            variables.clear()
            variables.update(contents)
        raise TypeError(f"fn changes the variables of a Flax module.\n{_USE_THE_MODULE}")
    return result


def refuse_repeated_draws(closed: Any) -> None:
    """Refuse a trace in which Flax derives a key that would be the same in every tile."""

    def visit(jaxpr: Jaxpr, varying_inputs: Sequence[bool]) -> None:
        varying = {var for var, flag in zip(jaxpr.invars, varying_inputs, strict=True) if flag}
        for eqn in jaxpr.eqns:
            flags = [type(atom) is not Literal and atom in varying for atom in eqn.invars]
            if any(flags):
                varying.update(eqn.outvars)
            elif eqn.primitive.name == "random_fold_in" and _comes_from_flax(eqn):
                raise TypeError(
                    "fn draws from a Flax random stream that would give every tile the same "
                    f"numbers.\n{_USE_THE_MODULE} With a pure function, pass the key as an "
                    "argument, as in tiled(x, rngs={'dropout': key})."
                )
            for inner in (opened(j)[0] for j in inner_jaxprs(eqn.params)):
                count = len(inner.invars)
                exact = eqn.primitive.name in ("jit", "remat2") and count == len(flags)
                visit(inner, flags if exact else [any(flags)] * count)

    visit(closed.jaxpr, [True] * len(closed.jaxpr.invars))


def _comes_from_flax(eqn: Any) -> bool:
    traceback = eqn.source_info.traceback
    files = [frame.file_name.split(os.sep) for frame in traceback.frames] if traceback else []
    return any("flax" in parts and parts[-1] in ("scope.py", "rnglib.py") for parts in files[:20])
