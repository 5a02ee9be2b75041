"""The sweep primitive: for each step, cut stacks of tiles, run a body, add the results in.

Cutting and adding are each other's transpose, so the derivative of a sweep is a sweep, to any
order. It recomputes each step, keeps no activations and never builds a whole-image temporary.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from tilepool.geometry.link import ceil_div
from tilepool.loop import frames
from tilepool.loop.frames import Frame
from tilepool.xla.convolutions import with_channels_last
from tilepool.xla.fusion import in_a_branch
from tilepool.xla.jaxprs import fingerprint

# body(indices, count, *pieces) -> pieces. Row i of `indices` is the grid position of tile i.
# Tiles from `count` on are fillers, which repeat the last real one.
Body: TypeAlias = Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Route:
    """A grid of tiles of one shape, and where they lie in each operand and each canvas."""

    grid: tuple[int, ...]
    step: int
    reads: tuple[Frame, ...]
    writes: tuple[Frame, ...]


sweep_p = Primitive("tilepool_sweep")
sweep_p.multiple_results = True


def sweep(
    routes: Sequence[Route],
    bodies: Sequence[Body],
    operands: Sequence[Any],
    shapes: Sequence[Sequence[Any]],
    rows: Any = None,
) -> list[Array]:
    """Run each body along its route, and return the canvases of `shapes` that they add into.

    `rows`, which may be traced, limits each route to a range along its first grid axis.
    """
    if rows is None:
        rows = np.array([(0, route.grid[0]) for route in routes], np.int32)
    traced = [_trace(body, route, operands) for body, route in zip(bodies, routes, strict=True)]
    # What the bodies close over becomes operands that all tiles share, and so is differentiable.
    constants = {id(value): value for closed in traced for value in closed.consts}
    shared = ((None,) * len(routes[0].grid),) * len(constants)
    types = zip(traced[0].out_avals, routes[0].writes, shapes, strict=True)
    return sweep_p.bind(
        rows,
        *operands,
        *constants.values(),
        bodies=tuple(_taking(constants, closed) for closed in traced),
        routes=tuple(dataclasses.replace(route, reads=route.reads + shared) for route in routes),
        types=tuple(_canvas_type(*column) for column in types),
    )


def _cut_all(operands: Sequence[Array], route: Route, indices: Array) -> list[Array]:
    return [frames.cut(x, frame, indices) for x, frame in zip(operands, route.reads, strict=True)]


def _trace(body: Body, route: Route, operands: Sequence[Any]) -> ClosedJaxpr:
    indices = jax.ShapeDtypeStruct((route.step, len(route.grid)), np.int32)
    pieces = jax.make_jaxpr(lambda i, *xs: _cut_all(xs, route, i))(indices, *operands).out_avals
    return jax.make_jaxpr(lambda *args: body(*args))(indices, np.int32(0), *pieces)


def _taking(constants: dict[int, Any], closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed` with all the `constants` as its last arguments, in place of its own."""
    own = dict(zip(map(id, closed.consts), closed.jaxpr.constvars, strict=True))
    extra = [own.get(key) or Var(jax.typeof(value)) for key, value in constants.items()]
    return ClosedJaxpr(
        closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.invars, *extra]), ()
    )


def _canvas_type(piece: Any, frame: Frame, shape: Sequence[Any]) -> Any:
    if not frames.is_shared(frame):
        piece = jax.make_jaxpr(lambda stack: stack[0])(piece).out_avals[0]
    return piece.update(shape=tuple(shape), weak_type=False)


def _loop(rows: Array, *operands: Array, bodies: Any, routes: Any, types: Any) -> list[Array]:
    def step(body: Any, route: Route, end: Array, carry: Any) -> Any:
        first, canvases = carry
        numbers = jnp.minimum(first + jnp.arange(route.step, dtype=np.int32), end - 1)
        indices = jnp.stack(jnp.unravel_index(numbers, route.grid), 1).astype(np.int32)
        count = jnp.minimum(end - first, route.step)
        pieces = jaxpr_as_fun(body)(indices, count, *_cut_all(operands, route, indices))
        columns = zip(canvases, pieces, route.writes, strict=True)
        return first + route.step, [frames.add(*column, indices, count) for column in columns]

    canvases = [ad.zeros_like_aval(canvas_type) for canvas_type in types]
    for body, route, own_rows in zip(bodies, routes, rows, strict=True):
        first, end = own_rows * math.prod(route.grid[1:])
        advance = functools.partial(step, body, route, end)
        steps = ceil_div(end - first, route.step)
        _, canvases = lax.fori_loop(0, steps, lambda _, c, f=advance: f(c), (first, canvases))
    return canvases


def _loop_on_cpu(*operands: Array, bodies: Any, **params: Any) -> list[Array]:
    # Outside a branch, XLA would clear the canvases of all passes before it starts the first.
    return in_a_branch(
        functools.partial(_loop, bodies=with_channels_last(bodies), **params), *operands
    )


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal for sweeps that were traced apart, so that eager calls compile once."""

    key: Any
    params: dict[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _compiled(program: _Program) -> Callable[..., list[Array]]:
    return jax.jit(lambda *operands: sweep_p.bind(*operands, **program.params))


def _run_eagerly(*operands: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(_Program(fingerprint(params), params))(*operands)


def _types(*operands: Any, bodies: Any, routes: Any, types: Any) -> tuple[Any, Any]:
    return list(types), set().union(*(body.effects for body in bodies))


def _pick(values: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[i] for i in positions)


def _partly(body: Any, args: Sequence[Any], free: Sequence[int], kept: Sequence[int]) -> Any:
    """The body's `kept` results as a function of its `free` operands alone."""

    def apply(*values: Array) -> tuple[Array, ...]:
        given = dict(zip(free, values, strict=True))
        pieces = [given.get(i, piece) for i, piece in enumerate(args[2:])]
        return _pick(jaxpr_as_fun(body)(*args[:2], *pieces), kept)

    return apply


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (rows, *operands), tangents, types = primals, tangents[1:], params["types"]
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    inexact = [i for i, t in enumerate(types) if jnp.issubdtype(t.dtype, jnp.inexact)]

    def push(body: Any, *args: Array) -> Sequence[Array]:
        at, towards = args[: -len(moving)], args[-len(moving) :]
        return jax.jvp(_partly(body, at, moving, inexact), _pick(at[2:], moving), towards)[1]

    results: list[Any] = [ad.Zero(t.to_tangent_aval()) for t in types]
    if moving and inexact:
        routes = [
            Route(r.grid, r.step, r.reads + _pick(r.reads, moving), _pick(r.writes, inexact))
            for r in params["routes"]
        ]
        bodies = [functools.partial(push, body) for body in params["bodies"]]
        shapes = [types[i].shape for i in inexact]
        pushed = sweep(routes, bodies, [*operands, *_pick(tangents, moving)], shapes, rows)
        for i, tangent in zip(inexact, pushed, strict=True):
            results[i] = tangent
    return sweep_p.bind(*primals, **params), results


def _transpose(
    cotangents: Sequence[Any], rows: Any, *operands: Any, bodies: Any, routes: Any, types: Any
) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    known = [i for i in range(len(operands)) if i not in linear]
    moving = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]

    def pull(body: Any, indices: Array, count: Array, *pieces: Array) -> Sequence[Array]:
        given = dict(zip(known, pieces, strict=False))
        args = [indices, count, *(given.get(i) for i in range(len(operands)))]
        linear_types = _pick(body.in_avals[2:], linear)
        transposed = jax.linear_transpose(_partly(body, args, linear, moving), *linear_types)
        return transposed(pieces[len(known) :])

    gradients = {}
    if moving:
        routes = [
            Route(
                r.grid,
                r.step,
                _pick(r.reads, known) + _pick(r.writes, moving),
                _pick(r.reads, linear),
            )
            for r in routes
        ]
        bodies = [functools.partial(pull, body) for body in bodies]
        given = _pick(operands, known) + _pick(cotangents, moving)
        shapes = [operands[i].aval.shape for i in linear]
        gradients = dict(zip(linear, sweep(routes, bodies, given, shapes, rows), strict=True))
    return [None, *(gradients.get(i) for i in range(len(operands)))]


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    (rows, *operands), dims, types = args, dims[1:], params["types"]
    uses_axis = any(body.effects for body in params["bodies"])
    if all(dim is None for dim in dims) and not uses_axis:
        return sweep_p.bind(*args, **params), [None] * len(types)

    def behind_batch(frame: Frame) -> Frame:
        return tuple(span and dataclasses.replace(span, axis=span.axis + 1) for span in frame)

    def batch_axis(frame: Frame) -> int:
        return 0 if frames.is_shared(frame) else 1

    routes, bodies = [], []
    for route, body in zip(params["routes"], params["bodies"], strict=True):
        columns = list(zip(route.reads, dims, strict=True))
        reads = tuple(frame if dim is None else behind_batch(frame) for frame, dim in columns)
        routes.append(Route(route.grid, route.step, reads, tuple(map(behind_batch, route.writes))))
        in_axes = (None, None, *(None if dim is None else batch_axis(f) for f, dim in columns))
        out_axes = [batch_axis(frame) for frame in route.writes]
        bodies.append(jax.vmap(jaxpr_as_fun(body), in_axes, out_axes, axis.name, axis.size))
    operands = [
        x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)
    ]
    shapes = [(axis.size, *t.shape) for t in types]
    return sweep(routes, bodies, operands, shapes, rows), [0] * len(types)


sweep_p.def_impl(_run_eagerly)
sweep_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(sweep_p, mlir.lower_fun(_loop))
mlir.register_lowering(sweep_p, mlir.lower_fun(_loop_on_cpu), platform="cpu")
ad.primitive_jvps[sweep_p] = _jvp
ad.primitive_transposes[sweep_p] = _transpose
batching.fancy_primitive_batchers[sweep_p] = _batch
