"""The sweep primitive: for each step, cut stacks of tiles, run a body, add the results in.

Cutting and adding are each other's transpose, so the derivative of a sweep is a sweep, to any
order. It recomputes each step, keeps no activations and never builds a whole-image temporary.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tilepool.geometry.shapes import Shape
from tilepool.loop import frames
from tilepool.loop.batching import Batch, in_turn, side_by_side
from tilepool.loop.frames import Frame
from tilepool.loop.turns import Arguments, Route, Wiring, cut_all, on_accelerator, on_cpu
from tilepool.xla.custom_rules import as_differentiated
from tilepool.xla.dataflow import with_tangents
from tilepool.xla.eager import compile_once
from tilepool.xla.fusion import may_be_sharded
from tilepool.xla.internals import (
    ClosedJaxpr,
    Primitive,
    ShapedArray,
    Var,
    Zero,
    is_undefined_primal,
    jaxpr_as_fun,
    lower_as,
    teach_transforms,
)

# body(indices, count, *pieces) -> pieces. Row i of `indices` is the grid position of tile i.
# Tiles from `count` on are fillers, which repeat the last real one.
type Body = Callable[..., Sequence[Array]]


sweep_p = Primitive("tilepool_sweep")
sweep_p.multiple_results = True


def sweep(
    routes: Sequence[Route],
    bodies: Sequence[Body],
    operands: Sequence[ArrayLike],
    shapes: Sequence[Shape],
    *,
    rows: ArrayLike,
    handed_on: Sequence[int] = (),
    seeds: Mapping[int, Array] | None = None,
    targets: Sequence[int] | None = None,
) -> list[Array]:
    """Run each body along its route, and return the canvases of `shapes` that they add into.

    Args:
        rows: The range of each route along its first grid axis, which may be traced. It is all of
            them, unless the route has `most_rows`.
        handed_on: Operands to return after the canvases, unchanged. Their gradients from later
            uses are then the seeds of the backward sweep, which adds its own in place.
        seeds: What some canvases hold at the start, in place of zeros.
        targets: The canvas of each result of the bodies, if some share one. Those are the gradients
            of an operand that is listed several times.
    """
    types = [jax.typeof(operand) for operand in operands]
    traced = [trace_body(body, route, types) for body, route in zip(bodies, routes, strict=True)]
    # What the bodies close over becomes operands that all tiles share, and so is differentiable.
    constants = {id(value): value for closed in traced for value in closed.consts}
    shared = ((None,) * len(routes[0].grid),) * len(constants)
    everything = [*operands, *constants.values()]
    distinct, sources = _distinct(everything, id)
    targets = tuple(range(len(shapes)) if targets is None else targets)
    firsts = [targets.index(j) for j in range(len(shapes))]
    canvases = zip(
        _pick(traced[0].out_avals, firsts), _pick(routes[0].writes, firsts), shapes, strict=True
    )
    return sweep_p.bind(
        rows,
        *(seeds or {}).values(),
        *distinct,
        bodies=tuple(_taking(constants, closed) for closed in traced),
        routes=tuple(dataclasses.replace(route, reads=route.reads + shared) for route in routes),
        types=tuple(_canvas_type(*column) for column in canvases),
        wiring=Wiring(sources, targets),
        handed_on=_pick(sources, handed_on),
        seeded=tuple(seeds or ()),
    )


def _distinct[T](
    values: Sequence[T], key: Callable[[T], int] = hash
) -> tuple[list[T], tuple[int, ...]]:
    """Each value once, and the place among those of each."""
    found = {key(value): value for value in values}
    places = {own: place for place, own in enumerate(found)}
    return list(found.values()), tuple(places[key(value)] for value in values)


def trace_body(body: Body, route: Route, operands: Sequence[ShapedArray]) -> ClosedJaxpr:
    indices = jax.ShapeDtypeStruct((route.step, len(route.grid)), np.int32)
    pieces = jax.make_jaxpr(lambda i, *xs: cut_all(xs, route, i))(indices, *operands).out_avals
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


def _run(
    loop: Callable[..., list[Array]],
    *flat: Array,
    handed_on: Sequence[int],
    seeded: Sequence[int],
    **params: Any,
) -> list[Array]:
    given = Arguments.of(flat, seeded)
    return [*loop(given, **params), *_pick(given.operands, handed_on)]


def _types(*flat: ShapedArray, **params: Any) -> tuple[list[ShapedArray], set[Any]]:
    handed_on = _pick(Arguments.of(flat, params["seeded"]).operands, params["handed_on"])
    return [*params["types"], *handed_on], set().union(*(body.effects for body in params["bodies"]))


def _pick(values: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[i] for i in positions)


def _partly(body: Any, args: Sequence[Any], free: Sequence[int], kept: Sequence[int]) -> Any:
    """The body's `kept` results as a function of its `free` operands alone."""

    def apply(*values: Array) -> tuple[Array, ...]:
        given = dict(zip(free, values, strict=True))
        pieces = [given.get(i, piece) for i, piece in enumerate(args[2:])]
        return _pick(jaxpr_as_fun(body)(*args[:2], *pieces), kept)

    return apply


def _jvp(primals: Sequence[Any], flat_tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    given, tangents = (Arguments.of(flat, params["seeded"]) for flat in (primals, flat_tangents))
    types, handed_on, (sources, targets) = params["types"], params["handed_on"], params["wiring"]
    moving = list(_nonzero(_pick(tangents.operands, sources)))
    arguments = [2 + i for i in moving]  # Of the bodies.
    moved = sorted({i for body in params["bodies"] for i in with_tangents(body, arguments)})

    def push(body: ClosedJaxpr, *args: Array) -> Sequence[Array]:
        at, towards = args[: -len(moving)], args[-len(moving) :]
        return jax.jvp(_partly(body, at, moving, moved), _pick(at[2:], moving), towards)[1]

    results = [tangents.seeds.get(i, Zero(t.to_tangent_aval())) for i, t in enumerate(types)]
    passed = {i: tangents.operands[i] for i in handed_on}
    if moving and moved:
        routes = [
            dataclasses.replace(
                r, reads=r.reads + _pick(r.reads, moving), writes=_pick(r.writes, moved)
            )
            for r in params["routes"]
        ]
        moving_sources = _pick(sources, moving)
        moving_on = [i for i in passed if i in moving_sources]
        canvases, own_targets = _distinct(_pick(targets, moved))
        pushed = sweep(
            routes,
            [functools.partial(push, body) for body in params["bodies"]],
            [*_pick(given.operands, sources), *_pick(tangents.operands, moving_sources)],
            [types[i].shape for i in canvases],
            rows=given.rows,
            handed_on=[len(sources) + moving_sources.index(i) for i in moving_on],
            seeds=_nonzero(_pick(results, canvases)),
            targets=own_targets,
        )
        for i, tangent in zip(canvases, pushed, strict=False):
            results[i] = tangent
        passed.update(zip(moving_on, pushed[len(canvases) :], strict=True))
    bodies = tuple(as_differentiated(body, arguments) for body in params["bodies"])
    values = sweep_p.bind(*primals, **{**params, "bodies": bodies, "handed_on": ()})
    return [*values, *_pick(given.operands, handed_on)], [*results, *(passed[i] for i in handed_on)]


def _nonzero(values: Sequence[Any]) -> dict[int, Array]:
    return {i: v for i, v in enumerate(values) if v is not None and type(v) is not Zero}


def _transpose(cotangents: Sequence[Any], *flat: Any, **params: Any) -> list[Any]:
    (rows, seeds, operands), count = Arguments.of(flat, params["seeded"]), len(params["types"])
    sources, targets = params["wiring"]
    linear = [i for i, source in enumerate(sources) if is_undefined_primal(operands[source])]
    known = [i for i in range(len(sources)) if i not in linear]
    moving = list(_nonzero(_pick(cotangents, targets)))
    unknown, own_targets = _distinct(_pick(sources, linear))

    def pull(body: ClosedJaxpr, indices: Array, count: Array, *pieces: Array) -> Sequence[Array]:
        given = dict(zip(known, pieces, strict=False))
        args = [indices, count, *(given.get(i) for i in range(len(sources)))]
        linear_types = _pick(body.in_avals[2:], linear)
        transposed = jax.linear_transpose(_partly(body, args, linear, moving), *linear_types)
        return transposed(pieces[len(known) :])

    gradients: dict[int, Array] = {}
    for place, cotangent in _nonzero(cotangents[count:]).items():
        i = params["handed_on"][place]  # Two values that are handed on may be one array.
        gradients[i] = gradients[i] + cotangent if i in gradients else cotangent
    if moving and linear:
        routes = [
            dataclasses.replace(
                r,
                reads=_pick(r.reads, known) + _pick(r.writes, moving),
                writes=_pick(r.reads, linear),
            )
            for r in params["routes"]
        ]
        pulled = sweep(
            routes,
            [functools.partial(pull, body) for body in params["bodies"]],
            _pick(operands, _pick(sources, known)) + _pick(cotangents, _pick(targets, moving)),
            [operands[i].aval.shape for i in unknown],
            rows=rows,
            seeds=_nonzero([gradients.get(i) for i in unknown]),
            targets=own_targets,
        )
        gradients = dict(zip(unknown, pulled, strict=True))
    to_seeds = (cotangents[i] if is_undefined_primal(seed) else None for i, seed in seeds.items())
    return [
        None,
        *to_seeds,
        *(gradients.get(i) if i in unknown else None for i in range(len(operands))),
    ]


def _batch(axis: Any, flat: Sequence[Any], flat_dims: Sequence[Any], **params: Any) -> Any:
    given, dims = (Arguments.of(values, params["seeded"]) for values in (flat, flat_dims))
    types, handed_on, (sources, targets) = params["types"], params["handed_on"], params["wiring"]
    uses_axis = any(body.effects for body in params["bodies"])
    if all(dim is None for dim in flat_dims) and not uses_axis:
        return sweep_p.bind(*flat, **params), [None] * (len(types) + len(handed_on))
    batch = Batch(axis.size, axis.name, [dims.operands[i] is not None for i in sources])
    # Examples that talk to each other, or that lie on different devices, must run together.
    is_joint = uses_axis or any(may_be_sharded(jax.typeof(x)) for x in flat)
    can_loop = isinstance(axis.size, int) and axis.size > 1 and not is_joint
    batched = [
        (in_turn if route.budgeted and can_loop else side_by_side)(batch, route, body)
        for route, body in zip(params["routes"], params["bodies"], strict=True)
    ]
    pairs = zip(given.operands, dims.operands, strict=True)
    results = sweep(
        [own.route for own in batched],
        [own.body for own in batched],
        _pick([x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs], sources),
        [(axis.size, *t.shape) for t in types],
        rows=given.rows,
        handed_on=[sources.index(i) for i in handed_on],
        targets=targets,
        seeds=jax.vmap(lambda seeds: seeds, (dims.seeds,), axis_size=axis.size)(given.seeds),
    )
    return results, [0] * len(types) + [None if dims.operands[i] is None else 0 for i in handed_on]


compile_once(sweep_p)
sweep_p.def_effectful_abstract_eval(_types)
lower_as(sweep_p, functools.partial(_run, on_accelerator))
lower_as(sweep_p, functools.partial(_run, on_cpu), "cpu")
teach_transforms(sweep_p, jvp=_jvp, transpose=_transpose, batch=_batch)
