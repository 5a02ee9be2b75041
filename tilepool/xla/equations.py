"""What kind of equation this is, across the spellings of jax 0.11 and 0.12 and their flags."""

import enum
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from tilepool.xla.internals import ClosedJaxpr, Jaxpr, JaxprEqn, ShapedArray
from tilepool.xla.jaxprs import has_equation, inner_jaxprs, opened

# Each only calls its one jaxpr.
# fmt: off
_CALLS = (
    "jit", "call", "closed_call", "eval_jaxpr", "composite", "custom_vmap_call",
    "xla_metadata_call", "tilepool_linear",
)
# fmt: on


class Kind(enum.Enum):
    PLAIN = enum.auto()
    CALL = enum.auto()
    CHECKPOINT = enum.auto()
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()


KINDS = {
    **dict.fromkeys(_CALLS, Kind.CALL),
    **dict.fromkeys(["remat2", "checkpoint", "RematTraced"], Kind.CHECKPOINT),
    **dict.fromkeys(["custom_jvp_call", "CustomJVPTraced", "custom_linear_solve"], Kind.CUSTOM_JVP),
    "custom_vjp_call": Kind.CUSTOM_VJP,
}


def kind_of(eqn: JaxprEqn) -> Kind:
    if eqn.primitive.name == "call_hi_primitive":
        return KINDS.get(type(eqn.params["_prim"]).__name__, Kind.CUSTOM_VJP)
    # Opened, it would lose its own transpose, and JAX has none for a loop of unknown length.
    if eqn.primitive.name == "tilepool_linear" and has_equation(eqn.params["jaxpr"], _is_a_loop):
        return Kind.PLAIN
    return KINDS.get(eqn.primitive.name, Kind.PLAIN)


def _is_a_loop(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("while", "scan")


def body_of(eqn: JaxprEqn) -> Jaxpr | ClosedJaxpr:
    """What a call, a checkpoint or a function with a custom derivative computes."""
    if eqn.primitive.name == "custom_linear_solve":
        expand = functools.partial(eqn.primitive.impl, **eqn.params)
    elif eqn.primitive.name != "call_hi_primitive":
        return next(inner_jaxprs(eqn.params))
    elif kind_of(eqn) is Kind.CHECKPOINT:
        return eqn.params["_prim"].jaxpr
    else:
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)

    def results(*operands: Array) -> Sequence[Array]:
        return expand(*operands)

    return jax.make_jaxpr(results)(*(atom.aval for atom in eqn.invars))


def types_of(atoms: Iterable[Any]) -> list[ShapedArray]:
    """The types of variables and literals. JAX declares only a base class that has no shape."""
    return [atom.aval for atom in atoms]


def checkpoint_policy(eqn: JaxprEqn) -> Callable[..., bool] | None:
    return eqn.params["_prim"].policy if "_prim" in eqn.params else eqn.params["policy"]


def source_file(jaxpr: Jaxpr | ClosedJaxpr) -> str:
    return opened(jaxpr)[0].debug_info.func_filename or ""


def is_jaxs_own(jaxpr: Jaxpr | ClosedJaxpr, name: str | None = None) -> bool:
    """Whether `jaxpr` is the trace of a function of JAX's, or of the one called `name`."""
    in_jax = source_file(jaxpr).startswith(jax.__path__[0] + os.sep)
    return in_jax and name in (None, opened(jaxpr)[0].debug_info.func_name)


def has_effects(eqn: JaxprEqn) -> bool:
    """Whether it must run exactly once. Using a named axis counts as an effect only to JAX."""
    effects = [effect for effect in eqn.effects if type(effect).__name__ != "NamedAxisEffect"]
    return bool(effects) or getattr(eqn.primitive, "ref_primitive", False)


def uses_references(jaxpr: ClosedJaxpr) -> bool:
    """Whether it is given a `jax.Ref`, or makes one."""
    makes_one = any(
        type(effect).__name__ == "InternalMutableArrayEffect" for effect in jaxpr.effects
    )
    return makes_one or not all(isinstance(aval, ShapedArray) for aval in jaxpr.in_avals)


class ScanLayout(NamedTuple):
    """How many of a scan's operands are constants, and how many after those are carried."""

    constants: int
    carried: int


def _rank(aval: object) -> int:
    return getattr(aval, "ndim", 0)  # A token has none.


def scan_layout(eqn: JaxprEqn) -> ScanLayout:
    # Scanned operands and results have one more axis outside the loop than inside.
    body = opened(eqn.params["jaxpr"])[0]
    unscanned, carried = (
        sum(_rank(a.aval) == _rank(b.aval) for a, b in zip(outside, inside, strict=True))
        for outside, inside in ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
    )
    return ScanLayout(unscanned - carried, carried)


def branch_for_this_platform(eqn: JaxprEqn) -> int | None:
    """The branch that `lax.platform_dependent` takes here, if that is what made this `cond`."""
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return None
    backend = jax.default_backend()
    names = {"cuda", "rocm"} if backend == "gpu" else {backend}
    return next((i for i, own in enumerate(platforms) if own is None or names & set(own)), None)


def frames_of(eqn: JaxprEqn) -> Sequence[Any]:
    """The Python stack that made the equation, innermost first."""
    traceback = eqn.source_info.traceback
    return traceback.frames if traceback else ()


def called_from(eqn: JaxprEqn, function: str) -> bool:
    """Whether a function of JAX's with that name made the equation."""
    return any(
        frame.function_name == function and frame.file_name.startswith(jax.__path__[0] + os.sep)
        for frame in frames_of(eqn)
    )


def draws_by_position(eqn: JaxprEqn) -> bool:
    """Whether this `random_bits` is the default generator's, in the form that is known here."""
    with eqn.ctx.manager:
        partitionable = jax.threefry_partitionable.value
    return (
        str(types_of(eqn.invars)[0].dtype) == "key<fry>"
        and partitionable
        and eqn.params.get("num_streams", 1) == 1
        and eqn.params.get("order") is None
        and all(isinstance(n, int) for n in eqn.params["shape"])
    )
