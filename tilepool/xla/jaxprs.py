"""Small tools for jaxprs."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tilepool.xla.internals import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, ShapedArray, eval_jaxpr

# Rules and policies, which may be made afresh by every trace and never change a value.
_FOR_DERIVATIVES = (
    "jvp_jaxpr_fun",
    "fwd_jaxpr_thunk",
    "bwd",
    "out_trees",
    "transpose",
    "policy",
)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def is_inexact(aval: object) -> bool:
    return isinstance(aval, ShapedArray) and jax.dtypes.issubdtype(aval.dtype, np.inexact)


def opened(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """The equations and the constants of an open or a closed jaxpr."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def inner_jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    """Like `jaxprs_in_params`, but closed jaxprs keep their constants."""
    for value in params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else (value,))


def has_equation(jaxpr: Jaxpr | ClosedJaxpr, matches: Callable[[JaxprEqn], bool]) -> bool:
    """At any depth."""
    return any(
        matches(eqn) or any(has_equation(inner, matches) for inner in inner_jaxprs(eqn.params))
        for eqn in opened(jaxpr)[0].eqns
    )


class _Identity:
    """Stands for an object that cannot be hashed, and keeps it alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(value: Any) -> Hashable:
    """A key that is equal for jaxprs, parameters or constants that compute the same values."""
    if is_jaxpr(value):
        return _jaxpr_fingerprint(*opened(value))
    if isinstance(value, Mapping):
        return tuple((k, fingerprint(v)) for k, v in value.items() if k not in _FOR_DERIVATIVES)
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, jax.core.Tracer):
        return _Identity(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            return value.dtype, fingerprint(jax.random.key_data(value))
    if (hasattr(value, "__array__") and not isinstance(value, type)) or isinstance(
        value, float | complex
    ):
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def _jaxpr_fingerprint(jaxpr: Jaxpr, consts: list[Any]) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    defined = inputs + [var for eqn in jaxpr.eqns for var in eqn.outvars]
    numbers = {var: number for number, var in enumerate(defined)}

    def atoms(atoms: Any) -> Hashable:
        return tuple(
            (atom.aval, fingerprint(np.asarray(atom.val)))
            if isinstance(atom, Literal)
            else numbers[atom]
            for atom in atoms
        )

    equations = tuple(
        (e.primitive, atoms(e.invars), fingerprint(e.params), e.ctx) for e in jaxpr.eqns
    )
    return tuple(var.aval for var in inputs), fingerprint(consts), equations, atoms(jaxpr.outvars)


def with_constants_as_arguments(
    closed: ClosedJaxpr, but: Container[int]
) -> tuple[ClosedJaxpr, list[Any]]:
    """A jaxpr that takes its constants last, `but` for some, and those constants."""
    hoisted = [i for i in range(len(closed.consts)) if i not in but]

    def fn(arguments: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        given = dict(zip(hoisted, constants, strict=True))
        consts = [given.get(*pair) for pair in enumerate(closed.consts)]
        return eval_jaxpr(closed.jaxpr, consts, *arguments)

    types = [closed.jaxpr.constvars[i].aval for i in hoisted]
    if not hoisted:
        return closed, []
    return jax.make_jaxpr(fn)(closed.in_avals, types), [closed.consts[i] for i in hoisted]
