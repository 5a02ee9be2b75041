"""Tiling that gives the untiled result."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from tilepool.execute.job import Job
from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints, Pairs
from tilepool.graph.calls import being_read
from tilepool.graph.nodes import leaves
from tilepool.graph.tables import with_constants_hoisted
from tilepool.stores.source import Source
from tilepool.tiling.exact import program, summary
from tilepool.tiling.exact.program import ImageAxis, Request
from tilepool.tiling.exact.reach import Measure, halo
from tilepool.tiling.exact.refusals import NotLocalError
from tilepool.tiling.exact.trusted import lay_trusted
from tilepool.tiling.limits import Limits
from tilepool.tiling.subnet import Subnet, Trace
from tilepool.xla.internals import ClosedJaxpr


@dataclasses.dataclass(frozen=True)
class Exact:
    """Give the same values and gradients as the untiled network, borders included.

    The network is traced once and cut into stages, in which each operation computes only the
    window that a tile needs. What an operation needs whole, such as the keys of an attention, is
    stored. If that takes more memory than is allowed, the call raises `NotLocalError`.

    Args:
        halo: How far the network reaches, in input pixels: an int, or per axis an int or
            `(low, high)`. Whatever valid convolutions trim away is part of it. Given alone, it is
            only checked.
        align: The least common multiple of the network's cumulative strides, also per axis.
            With both given, they are trusted: the network is not read, but run on each tile.

    Examples:
        >>> smooth = lambda x: tp.sum_pool(x, (5,), 1, "SAME")
        >>> tp.tile_subnet(smooth, (6,))(jnp.ones(12, int)).tolist()
        [3, 4, 5, 5, 5, 5, 5, 5, 5, 5, 4, 3]
    """

    halo: Pairs | None = None
    align: Ints | None = None

    def __post_init__(self) -> None:
        if self.halo is not None:
            object.__setattr__(self, "halo", arguments.integers_or_pairs("halo", self.halo, 0))
        if self.align is not None:
            object.__setattr__(self, "align", arguments.integers("align", self.align))

    @property
    def trusted(self) -> bool:
        return self.halo is not None and self.align is not None

    def lay(self, subnet: Subnet, limits: Limits) -> Job:
        if self.trusted:
            halos = arguments.pairs_per_axis("halo", self.halo, len(subnet.axes))
            return lay_trusted(
                subnet, limits, halos, arguments.per_axis("align", self.align, len(halos))
            )
        trace, request = self._read(subnet, limits, None)
        jaxpr, constants = with_constants_hoisted(trace.jaxpr, request.images)
        problem, plan = program.planned(jaxpr, request)
        return Job(
            axes=subnet.axes,
            image_shape=subnet.lengths,
            tree=trace.tree,
            results=summary.results_of(problem, plan),
            stages=functools.partial(summary.stage_plans, problem, plan),
            run=lambda executor, images: program.run(
                jaxpr, request, executor, [*images, *constants]
            ),
        )

    def run(
        self,
        subnet: Subnet,
        limits: Limits,
        mesh_axis: str | None,
        images: Sequence[Array | Source],
    ) -> object:
        """The network's result, unless the halo is trusted. The plan follows JAX's transforms."""
        trace, request = self._read(subnet, limits, mesh_axis)
        stores = tuple(x if isinstance(x, Source) else None for x in images)
        arrays = [jnp.zeros((), x.dtype) if isinstance(x, Source) else x for x in images]
        request = dataclasses.replace(request, stores=stores)
        return trace.tree.unflatten(program.tile_exactly(trace.jaxpr, request, arrays))

    def _read(self, subnet: Subnet, limits: Limits, mesh_axis: str | None) -> tuple[Trace, Request]:
        trace = read(subnet)
        request = Request(image_axes(subnet), subnet.automatic, limits, mesh_axis)
        if self.align is not None:
            arguments.per_axis("align", self.align, len(subnet.axes))
        if self.halo is not None:
            _check_halo(self.halo, with_constants_hoisted(trace.jaxpr, request.images)[0], request)
        return trace, request


def image_axes(subnet: Subnet) -> tuple[ImageAxis, ...]:
    columns = zip(subnet.axes, subnet.lengths, zip(*subnet.dims, strict=True), strict=True)
    return tuple(ImageAxis(*column) for column in columns)


def read(subnet: Subnet) -> Trace:
    """The network at the image's size, with each of tilepool's own calls in one piece."""
    with being_read(True):
        try:
            return subnet.trace(subnet.lengths, per_tile=False)
        except Exception as error:
            tile: tuple[int, ...] = ()
            if subnet.options.tile_shape:
                tile = tuple(map(min, subnet.tile_shape, subnet.lengths))
            with contextlib.suppress(Exception):
                if tile and subnet.trace(tile, per_tile=False):
                    error = _fixed_size(tile, subnet.lengths, error)
            raise error from error.__cause__


def _fixed_size(works: Sequence[int], fails: Sequence[int], cause: Exception) -> NotLocalError:
    error = NotLocalError(
        f"fn takes inputs of lengths {tuple(works)} but not {tuple(fails)}, so it has no untiled "
        "result.\nIf it is local, give its reach as stitch=Exact(halo=..., align=...). Otherwise "
        f"use stitch=Blend() or Concat().\nIt raised {type(cause).__name__}: {cause}"
    )
    error.__cause__ = cause
    return error


def _check_halo(given: Pairs, jaxpr: ClosedJaxpr, request: Request) -> None:
    problem = program.problem_of(jaxpr, request)
    nodes = list(leaves(problem.graph.nodes))
    found = []
    for axis in problem.axes:
        targets = [*problem.graph.outputs, *(node.outputs[0] for node in axis.reductions)]
        found.append(halo(axis, nodes, targets, Measure.BLOCK))
    if request.automatic:  # It is not known which axes were meant, but only some have a halo.
        found = [sides for sides in found if any(sides)]
    halos = arguments.pairs_per_axis("halo", given, len(found))
    sides = (zip(own, true, strict=True) for own, true in zip(halos, found, strict=True))
    if any(own < true for pairs in sides for own, true in pairs):
        raise ValueError(
            f"halo={given} is less than the network's, which is {tuple(found)}.\n"
            "Leave it out, or give align too to have it trusted."
        )
