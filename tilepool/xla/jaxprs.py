"""Small tools for jaxprs, shared by the loop and the locality analysis."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# Made afresh by every trace, and never part of the value that an equation computes.
_DERIVATIVE_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "transpose")


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def opened(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """The equations and the constants of an open or a closed jaxpr."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def inner_jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    """Like `jaxprs_in_params`, but closed jaxprs keep their constants."""
    for value in params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else (value,))


class _Identity:
    """Stands for an object that cannot be hashed, and keeps it alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(value: Any) -> Hashable:
    """A key that is equal for jaxprs, parameters or literals that compute the same values."""
    if is_jaxpr(value):
        return _jaxpr_fingerprint(*opened(value))
    if isinstance(value, Mapping):
        return tuple((k, fingerprint(v)) for k, v in value.items() if k not in _DERIVATIVE_RULES)
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, np.ndarray | np.generic | float | complex):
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

    equations = tuple((e.primitive, atoms(e.invars), fingerprint(e.params)) for e in jaxpr.eqns)
    return tuple(var.aval for var in inputs), fingerprint(consts), equations, atoms(jaxpr.outvars)
