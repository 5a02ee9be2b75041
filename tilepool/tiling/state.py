"""Guards against Flax state that tiling would silently lose or repeat."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import jax

from tilepool.stores.source import is_outside_memory
from tilepool.xla import dataflow
from tilepool.xla.internals import Jaxpr, JaxprEqn

_USE_THE_MODULE = (
    "Wrap the module in tilepool.linen.TileSubnet or tilepool.nnx.TileSubnet, which carry its "
    "random keys and statistics, or put it in evaluation mode."
)

_PUT_STORES_IN_X = (
    "One of the further arguments is a store, but only the image is read tile by tile. Make it a "
    "part of that, as in (image, labels), or load it with np.asarray if all tiles share it."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Forked:
    """Keys split off a caller's `nnx.Rngs`, which `fn` may use up without anyone losing count."""

    rngs: Any


def with_forked_rngs[T](arguments: T) -> T:
    """Advance each `nnx.Rngs` among the arguments once, as an untiled call would."""
    # Nobody holds an Rngs unless NNX is loaded already.
    kinds = tuple(getattr(sys.modules.get("flax.nnx"), name, ()) for name in ("Rngs", "RngStream"))
    return _replaced(arguments, kinds, lambda rngs: _Forked(rngs.fork()))


def _replaced(value: Any, kinds: Any, replace: Callable[[Any], Any]) -> Any:
    """Replace instances of `kinds` in plain containers. A module's own streams are left to it."""
    if isinstance(value, kinds):
        return replace(value)
    if type(value) is dict:
        new: Any = {name: _replaced(entry, kinds, replace) for name, entry in value.items()}
        return value if all(map(operator.is_, new.values(), value.values())) else new
    if type(value) in (list, tuple):
        new = type(value)(_replaced(entry, kinds, replace) for entry in value)
        return value if all(map(operator.is_, new, value)) else new
    return value


def _linen_variables(fn: Any, depth: int = 2) -> Iterator[dict[str, Any]]:
    """The mutable dicts of every bound Linen module that `fn` is, wraps or closes over."""
    root = getattr(getattr(fn, "scope", None), "root", None)
    pending = [root.variables()] if root is not None and getattr(root, "mutable", False) else []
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
    saved = [(variables, dict(variables)) for variables in _linen_variables(fn)]
    watched = args, kwargs, [variables for variables, _ in saved]
    before = jax.tree.leaves(watched)
    # Each trace uses up a copy of the forked streams.
    own_args, own_kwargs = _replaced(
        (args, kwargs), _Forked, lambda forked: jax.tree.map(lambda leaf: leaf, forked.rngs)
    )
    try:
        result = fn(x, *own_args, **own_kwargs)
    except Exception as error:
        if type(error).__name__ in ("TraceContextError", "JaxTransformError"):
            error.add_note(_USE_THE_MODULE)
        elif isinstance(error, TypeError) and any(map(is_outside_memory, before)):
            error.add_note(_PUT_STORES_IN_X)
        raise
    known = set(map(id, before))
    after = jax.tree.leaves(watched)
    if any(isinstance(leaf, jax.core.Tracer) and id(leaf) not in known for leaf in after):
        for variables, contents in saved:
            variables.clear()
            variables.update(contents)
        raise TypeError(f"fn changes the variables of a Flax module.\n{_USE_THE_MODULE}")
    return result


def refuse_repeated_draws(jaxpr: Jaxpr) -> None:
    """Refuse a trace in which Flax derives a key that would be the same in every tile."""

    def check(eqn: JaxprEqn) -> None:
        if eqn.primitive.name == "random_fold_in" and _comes_from_flax(eqn):
            raise TypeError(
                "fn draws from a Flax random stream that would give every tile the same "
                f"numbers.\n{_USE_THE_MODULE} With a pure function, pass the key as an "
                "argument, as in tiled(x, rngs={'dropout': key})."
            )

    dataflow.varying(jaxpr, on_constant=check)


def _comes_from_flax(eqn: JaxprEqn) -> bool:
    traceback = eqn.source_info.traceback
    if traceback is None:
        return False
    files = [PurePath(frame.file_name) for frame in traceback.frames[:20]]
    return any("flax" in file.parts and file.name in ("scope.py", "rnglib.py") for file in files)
