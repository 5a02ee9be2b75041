"""Gives each tile its own random numbers, whatever the keys and the tiles per step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tilepool.xla import dataflow
from tilepool.xla.internals import Jaxpr, JaxprEqn
from tilepool.xla.jaxprs import inner_jaxprs, opened

_DRAWS = ("random_bits", "random_gamma")
# These draw from raw keys, of the implementation given here.
_RAW_DRAWS = {"threefry2x32": "threefry2x32", "rng_bit_generator": "rbg"}
# These may draw where no jaxpr shows it: on the host, in a kernel or in a backward rule.
_OPAQUE = ("pure_callback", "io_callback", "ffi_call", "pallas_call", "custom_vjp_call")
# Their other operands are positions or counters, and no part of a key.
_ONLY_FIRST_OPERAND = ("random_fold_in", "gather", "dynamic_slice")
_NAMES_OF_KEYS = ("key", "rngs")

# Names a PRNG implementation, as `jax.random.wrap_key_data` takes it. JAX exports no such type.
type Implementation = Any
# By their places among the leaves of `Arguments`.
type RawKeys = Mapping[int, Implementation]


class Arguments(NamedTuple):
    """What `fn` gets besides the tile."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def is_typed_key(value: object) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _with_leaves(arguments: Arguments, new: Mapping[int, Array]) -> Arguments:
    leaves, tree = jax.tree.flatten(arguments)
    return jax.tree.unflatten(tree, [new.get(place, leaf) for place, leaf in enumerate(leaves)])


def with_folded_keys(arguments: Arguments, raw_keys: RawKeys, number: Array) -> Arguments:
    """The arguments, with every random key among them made particular to one tile."""

    def fold(keys: Array) -> Array:
        folded = jax.vmap(lambda key: jax.random.fold_in(key, number))(jnp.ravel(keys))
        return folded.reshape(keys.shape)

    leaves = jax.tree.leaves(arguments)
    folded = {place: fold(leaf) for place, leaf in enumerate(leaves) if is_typed_key(leaf)}
    for place, implementation in raw_keys.items():
        typed = jax.random.wrap_key_data(leaves[place], impl=implementation)
        folded[place] = jax.random.key_data(fold(typed))
    return _with_leaves(arguments, folded)


class _Source(NamedTuple):
    """The leaf that a value is made from, and as what it was taken for a key, once it has been."""

    place: int
    implementation: Implementation | None = None


@dataclasses.dataclass
class _Uses:
    """Collects where uint32 arguments end up."""

    drawn: dict[int, Implementation] = dataclasses.field(default_factory=dict)
    hidden: set[int] = dataclasses.field(default_factory=set)

    def follow(self, eqn: JaxprEqn, operands: dataflow.Labels[_Source]) -> frozenset[_Source]:
        name = eqn.primitive.name
        sources = dataflow.union(operands[:1] if name in _ONLY_FIRST_OPERAND else operands)
        if name == "random_wrap":
            return _wrapped(sources, eqn.params["impl"])
        if name in _RAW_DRAWS:
            self.drawn.update(_wrapped(dataflow.union(operands[:2]), _RAW_DRAWS[name]))
        elif name in _DRAWS:
            self.drawn.update(operands[0])
        elif name in _OPAQUE:
            self.hidden.update(source.place for source in sources)
        elif name != "random_seed" and any(_can_hold_keys(var.aval) for var in eqn.outvars):
            return sources
        return frozenset()


def _wrapped(sources: frozenset[_Source], implementation: Implementation) -> frozenset[_Source]:
    return frozenset(_Source(s.place, s.implementation or implementation) for s in sources)


def _can_hold_keys(value: object) -> bool:
    return is_typed_key(value) or getattr(value, "dtype", None) == np.uint32


def find_raw_keys(call: Callable[..., object], arguments: Arguments, *operands: object) -> RawKeys:
    """The uint32 arrays from which `call(arguments, *operands)` draws. The others are data."""
    paths, arrays = {}, {}
    for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(arguments)):
        if isinstance(leaf, Array | np.ndarray) and leaf.dtype == np.uint32 and leaf.ndim:
            paths[place], arrays[place] = path, leaf
    uses = _Uses()

    def probe(places: Sequence[int]) -> bool:
        """Follow these arrays through a trace, unless Python needs the values of one of them."""
        try:
            closed = jax.make_jaxpr(lambda new, *xs: call(_with_leaves(arguments, new), *xs))(
                {place: arrays[place] for place in places}, *operands
            )
        except Exception:
            return False
        sources = [frozenset([_Source(place)]) for place in places]
        dataflow.propagate(closed.jaxpr, sources + [frozenset()] * len(operands), uses.follow)
        return True

    if arrays and not probe(list(arrays)) and len(arrays) > 1:
        for place in arrays:
            probe([place])
    for place, implementation in uses.drawn.items():
        if not _holds_whole_keys(arrays[place], implementation):
            raise TypeError(
                f"fn makes a random key from {jax.tree_util.keystr(paths[place])[1:]}, a uint32 "
                f"array of shape {arrays[place].shape} that is not a key, so it cannot be folded "
                "for each tile.\nPass the key as an argument of its own."
            )
    named = [p for p in uses.hidden if getattr(paths[p][1], "key", None) in _NAMES_OF_KEYS]
    return {place: None for place in named if _holds_whole_keys(arrays[place], None)} | uses.drawn


def _holds_whole_keys(array: Array | np.ndarray, implementation: Implementation) -> bool:
    key = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=implementation)))
    return array.shape[-key.ndim :] == key.shape


def draws_alike_under_vmap(jaxpr: Jaxpr) -> bool:
    """Threefry does. Under `vmap`, XLA's own generator draws a whole batch from its first key."""
    for eqn in jaxpr.eqns:
        types = (atom.aval for atom in eqn.invars)
        if eqn.primitive.name == "rng_bit_generator" or any(map(_is_other_key, types)):
            return False
        if not all(draws_alike_under_vmap(opened(inner)[0]) for inner in inner_jaxprs(eqn.params)):
            return False
    return True


def _is_other_key(value: Any) -> bool:
    return is_typed_key(value) and str(value.dtype) != "key<fry>"
