"""What each output of a network reads, found from its trace."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np

from tilepool.geometry import arguments
from tilepool.geometry.arguments import Ints
from tilepool.graph.nodes import Graph, Value, ancestors, leaves
from tilepool.graph.tables import with_constants_hoisted
from tilepool.locality.needs import AxisNeeds
from tilepool.locality.tracks import TiledAxis
from tilepool.locality.windows import Need
from tilepool.tiling.abstract import as_shapes
from tilepool.tiling.exact import reach
from tilepool.tiling.exact.culprits import obstruction
from tilepool.tiling.exact.plans import Problem
from tilepool.tiling.exact.program import Request, problem_of
from tilepool.tiling.exact.reach import Measure
from tilepool.tiling.exact.refusals import NotLocalError
from tilepool.tiling.exact.stitch import image_axes, read
from tilepool.tiling.limits import Limits
from tilepool.tiling.subnet import Options, Subnet


@dataclasses.dataclass(frozen=True)
class ReceptiveField:
    """What one output reads. Each attribute has one entry per axis, in input pixels.

    Attributes:
        size: The most pixels that one output position depends on. It is the whole axis if the
            output depends on a whole-image statistic.
        stride: The distance between output positions: a fraction for a network that upsamples,
            and None if the output lacks the axis.
        halo: `(low, high)`, how far the network reaches beyond a position's own pixels, its
            statistics aside. Shrinkage is counted half on each side.
        align: Tiles must start on multiples of this.
    """

    size: tuple[int, ...]
    stride: tuple[int | Fraction | None, ...]
    halo: tuple[tuple[int, int], ...]
    align: tuple[int, ...]


def receptive_field(fn: Callable[[Any], Any], x: Any, *, axes: Ints | None = None) -> Any:
    """Read from the structure of `fn` which inputs each output depends on. Nothing is computed.

    Args:
        fn: A function of `x`.
        x: An array, a `jax.ShapeDtypeStruct`, or a pytree of them.
        axes: The axes to report. By default, all but the first and the last, or all of them if
            there are fewer than three.

    Returns:
        A `ReceptiveField` in place of each leaf of the output.

    Raises:
        NotLocalError: If `fn` is not local along those axes.

    Examples:
        >>> net = lambda x: tp.max_pool(tp.avg_pool(x, (3, 3), 1, 1), (2, 2))
        >>> field = tp.receptive_field(net, jnp.ones((1, 64, 64, 3)))
        >>> field.size, field.stride, field.halo, field.align
        ((4, 4), (2, 2), ((1, 1), (1, 1)), (2, 2))
    """
    x = as_shapes(x)
    shape = max((leaf.shape for leaf in jax.tree.leaves(x)), key=len, default=())
    if axes is None:
        axes = range(1, len(shape) - 1) if len(shape) > 2 else range(len(shape))
    lengths = [shape[axis] for axis in arguments.checked_axes("axes", axes, shape)]
    subnet = Subnet(fn, x, Options(lengths, axes), (), {})
    trace = read(subnet)
    jaxpr, _ = with_constants_hoisted(trace.jaxpr, len(subnet.types))
    # A custom derivative may reach further than its function. If it is not local, it is left out.
    for gradient in (True, False):
        problem = problem_of(jaxpr, Request(image_axes(subnet), False, Limits(gradient=gradient)))
        numbered = list(zip(subnet.axes, problem.axes, strict=True))
        nodes = problem.graph.nodes
        found = [obstruction(n, a) for n in nodes for a, axis in numbered if n in axis.mixed]
        if not found:
            return trace.tree.unflatten(_field(problem, subnet, y) for y in problem.graph.outputs)
    raise NotLocalError(
        f"{found[0]}, so fn has no receptive field along it.\n"
        "Leave that axis out of axes. tile_subnet can still tile fn, by storing those values."
    )


class _AlongAnAxis(NamedTuple):
    size: int
    stride: int | Fraction | None
    halo: tuple[int, int]
    align: int


def _field(problem: Problem, subnet: Subnet, output: Value) -> ReceptiveField:
    pairs = zip(problem.axes, subnet.axes, strict=True)
    rows = [_along(problem.graph, axis, number, output) for axis, number in pairs]
    return ReceptiveField(*zip(*rows, strict=True))


def _along(graph: Graph, axis: TiledAxis, number: int, output: Value) -> _AlongAnAxis:
    nodes, align = list(leaves(graph.nodes)), reach.alignment(axis)
    sees_all = not axis.reductions.keys().isdisjoint(ancestors([output]))
    if (placement := reach.plain_placement(axis, output)) is None:
        return _AlongAnAxis(axis.length * sees_all, None, (0, 0), align)
    size = axis.length if sees_all else reach.reach(axis, nodes, output, Measure.POSITION).size
    halo = reach.halo(axis, nodes, [output], Measure.TILE)
    ends = np.array([[0, placement.track.length - 1]])
    makers = {value: node for node in nodes for value in node.outputs}
    needs = AxisNeeds(nodes, makers, [(makers[output], Need(placement.track, ends, ends + 1))])
    # At its ends, an output also shows what it reads of the far side.
    furthest = (
        sum(halo)
        + 2 * align
        + size
        + int(abs(axis.length - placement.track.length * placement.step))
    )
    for image in (value for value in graph.inputs if value in axis.placements):
        for need in filter(None, needs.held.get(image, {}).values()):
            step = axis.placements[image].step * need.track.inner
            depths = (need.stop[0, 0] * step, axis.length - need.first[0, 1] * step)
            if max(depths) > furthest:
                raise NotLocalError(
                    f"fn reads one end of axis {number} for the other, as a flip or wrap padding "
                    "does, so it has no halo there.\nLeave that axis out of axes. tile_subnet "
                    "can still tile fn along it."
                )
    stride = int(placement.step) if placement.step.denominator == 1 else placement.step
    return _AlongAnAxis(size, stride, halo, align)
