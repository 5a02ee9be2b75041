"""A traced network with its tiling, as a primitive that plans for whichever transform it is under.

Compiled as it is, it stores only what the values need. Differentiated, it has another plan, and
under `vmap` it has one for the whole batch.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tilepool.execute.from_stores import FromStores
from tilepool.execute.job import Buffer, Executor
from tilepool.execute.memory import InMemory
from tilepool.execute.mesh.executor import OnMesh, split_type, without_mesh_axis
from tilepool.graph.building import build_graph
from tilepool.graph.calls import being_read
from tilepool.graph.tables import with_constants_hoisted
from tilepool.locality.tracks import TiledAxis
from tilepool.stores.source import Source
from tilepool.tiling.exact import refusals
from tilepool.tiling.exact.joins import with_joins_stored, with_rounded_values_stored
from tilepool.tiling.exact.passes import run_plan
from tilepool.tiling.exact.plans import Decisions, Plan, Problem
from tilepool.tiling.limits import Limits
from tilepool.xla.binding import evaluate
from tilepool.xla.dataflow import with_tangents
from tilepool.xla.eager import compile_once
from tilepool.xla.equations import uses_references
from tilepool.xla.expansions import jvp_through, transpose_through
from tilepool.xla.internals import (
    ClosedJaxpr,
    Primitive,
    ShapedArray,
    Zero,
    lower_as,
    teach_transforms,
)
from tilepool.xla.jaxprs import fingerprint


class ImageAxis(NamedTuple):
    number: int  # As the user knows it.
    length: int
    dims: tuple[int | None, ...]  # Where it lies in each image.


@dataclasses.dataclass(frozen=True)
class Request:
    """How to tile a jaxpr whose first inputs are images. If `automatic`, it picks from `axes`.

    An image that is in one of the `stores` has a scalar in its place among the operands.
    """

    axes: tuple[ImageAxis, ...]
    automatic: bool
    limits: Limits
    mesh_axis: str | None = None
    stores: tuple[Source | None, ...] = ()

    @property
    def images(self) -> int:
        return len(self.axes[0].dims)


@dataclasses.dataclass(frozen=True)
class _Question:
    """Equal for traces of one network, which are then planned once."""

    key: Hashable
    problem: "weakref.ref[Problem]" = dataclasses.field(compare=False)
    numbers: tuple[int, ...]


class _Answer(NamedTuple):
    decisions: Decisions
    warning: str | None


@functools.lru_cache(maxsize=256)
def _answer(question: _Question) -> _Answer:
    problem = question.problem()
    assert problem is not None
    decisions = problem.solved()
    if decisions is None:
        raise refusals.refusal(problem, question.numbers)
    return _Answer(decisions, refusals.advice(problem, problem.overhead(decisions)))


def problem_of(jaxpr: ClosedJaxpr, request: Request) -> Problem:
    graph = build_graph(jaxpr, request.images, request.limits.gradient)
    graph = with_rounded_values_stored(with_joins_stored(graph))
    axes = []
    for _, length, dims in request.axes:
        pairs = zip(graph.inputs, dims, strict=False)
        axes.append(TiledAxis(graph, {v: dim for v, dim in pairs if dim is not None}, length))
    return Problem(graph, axes, request.limits, request.automatic)


class Planned(NamedTuple):
    problem: Problem
    plan: Plan


_plans: "weakref.WeakKeyDictionary[ClosedJaxpr, dict[Request, Planned]]" = (
    weakref.WeakKeyDictionary()
)


def planned(jaxpr: ClosedJaxpr, request: Request) -> Planned:
    plans, request = _plans.setdefault(jaxpr, {}), dataclasses.replace(request, stores=())
    if request not in plans:
        problem = problem_of(jaxpr, request)
        # Custom rules are no part of a jaxpr's fingerprint.
        inner_names = ([inner.name for inner in node.inner or ()] for node in problem.graph.nodes)
        key = fingerprint(jaxpr), tuple(map(fingerprint, inner_names)), request
        numbers = tuple(axis.number for axis in request.axes)
        answer = _answer(_Question(key, weakref.ref(problem), numbers))
        if answer.warning:
            refusals.warn(answer.warning)
        plans[request] = Planned(problem, problem.plan(answer.decisions))
    return plans[request]


def run(
    jaxpr: ClosedJaxpr, request: Request, executor: Executor, inputs: Sequence[Buffer]
) -> list[Buffer]:
    plan = planned(jaxpr, request).plan
    return run_plan(plan, executor, inputs) if plan.outline else evaluate(jaxpr, *inputs)


exact_p = Primitive("tilepool_exact")
exact_p.multiple_results = True


def tile_exactly(jaxpr: ClosedJaxpr, request: Request, inputs: Sequence[Array]) -> list[Array]:
    """`jaxpr` may close over anything."""
    jaxpr, constants = with_constants_hoisted(jaxpr, request.images)
    operands = [*inputs, *constants]
    if uses_references(jaxpr):
        # A mutable reference cannot pass through a primitive, so this may yet be differentiated.
        return _expanded(*operands, jaxpr=jaxpr, request=_for_a_gradient(request))
    return exact_p.bind(*operands, jaxpr=jaxpr, request=request)


def _for_a_gradient(request: Request) -> Request:
    return dataclasses.replace(request, limits=dataclasses.replace(request.limits, gradient=True))


def _expanded(*operands: ArrayLike, jaxpr: ClosedJaxpr, request: Request) -> list[Array]:
    inputs = [store or x for store, x in itertools.zip_longest(request.stores, operands)]
    if request.mesh_axis is None:
        return run(jaxpr, request, FromStores(InMemory()), inputs)
    types = _types(jaxpr=jaxpr, request=request)[0]
    mesh = OnMesh(request.mesh_axis, may_gather=True)
    return list(map(mesh.as_type, run(jaxpr, request, FromStores(mesh), inputs), types))


def _types(*_: ShapedArray, jaxpr: ClosedJaxpr, request: Request) -> tuple[list[ShapedArray], Any]:
    """Planning here, and not when compiling, brings any error to the line of the call."""
    problem, types = planned(jaxpr, request).problem, jaxpr.out_avals
    if request.mesh_axis is not None:
        placements = [problem.axes[0].placements.get(value) for value in problem.graph.outputs]
        pairs = zip(types, placements, strict=True)
        types = [split_type(t, p.track.dim, request.mesh_axis) if p else t for t, p in pairs]
    return types, jaxpr.effects


def _for_derivatives(jaxpr: ClosedJaxpr, request: Request) -> Callable[..., list[Array]]:
    return functools.partial(_expanded, jaxpr=jaxpr, request=_for_a_gradient(request))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | Zero], jaxpr: ClosedJaxpr, request: Request
) -> tuple[list[Array], list[Array | Zero]]:
    results, pushed = jvp_through(_for_derivatives(jaxpr, request), primals, tangents)
    moved = with_tangents(jaxpr, (i for i, t in enumerate(tangents) if type(t) is not Zero))
    zeros = (Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [pushed[i] if i in moved else zero for i, zero in enumerate(zeros)]


def _batch(
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    jaxpr: ClosedJaxpr,
    request: Request,
) -> Any:
    if all(dim is None for dim in dims) and not jaxpr.effects:
        return exact_p.bind(*operands, jaxpr=jaxpr, request=request), [None] * len(jaxpr.out_avals)
    operands = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)
    ]
    in_axes = tuple(None if dim is None else 0 for dim in dims)
    columns = itertools.zip_longest(request.stores, jaxpr.in_avals, operands)
    types = [aval if store else jax.typeof(x) for store, aval, x in columns]
    images = slice(request.images)
    types[images] = [without_mesh_axis(t, request.mesh_axis) for t in types[images]]
    with being_read(True):
        mapped = jax.vmap(functools.partial(evaluate, jaxpr), in_axes, 0, axis.name, axis.size)
        jaxpr = jax.make_jaxpr(mapped)(*types)
    sharded = any(t.sharding.spec[:1] != (None,) and any(t.sharding.spec) for t in types)
    batched = _behind_a_batch(request, in_axes[images], axis.size, sharded)
    return tile_exactly(jaxpr, batched, operands), [0] * len(jaxpr.out_avals)


def _behind_a_batch(
    request: Request, batch_dims: Sequence[int | None], size: int, sharded: bool
) -> Request:
    def moved(dim: int | None, batch_dim: int | None) -> int | None:
        return dim if dim is None or batch_dim is None else dim + 1

    axes = [axis._replace(dims=tuple(map(moved, axis.dims, batch_dims))) for axis in request.axes]
    may_cut = request.automatic and request.mesh_axis is None and not sharded
    if may_cut and isinstance(size, int) and 0 in batch_dims:
        axes.insert(0, ImageAxis(0, size, tuple(batch_dims)))
    return dataclasses.replace(request, axes=tuple(axes))


compile_once(exact_p)
exact_p.def_effectful_abstract_eval(_types)
exact_p.is_high = lambda *types, **params: False  # type: ignore[method-assign]  # The graph opens those.
lower_as(exact_p, _expanded)
teach_transforms(
    exact_p,
    jvp=_jvp,
    transpose=lambda cotangents, *xs, **params: transpose_through(
        _for_derivatives(**params), cotangents, xs
    ),
    batch=_batch,
)
