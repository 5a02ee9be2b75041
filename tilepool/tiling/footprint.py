"""What nodes cost, from their shapes alone: arithmetic, and the memory that XLA will take.

The model of memory is one for all backends. It errs on the high side, by the margins that the
CPU and GPU compilers were seen to need.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilepool.geometry.shapes import static_size
from tilepool.graph.building import build_graph
from tilepool.graph.nodes import Graph, Node, Value, needed_for
from tilepool.graph.ordering import earliest_first
from tilepool.locality.families.elementwise import ELEMENTWISE, TAME
from tilepool.locality.needs import Source
from tilepool.xla.convolutions import forward_copies, weight_gradient_copies
from tilepool.xla.internals import ClosedJaxpr
from tilepool.xla.jaxprs import inner_jaxprs

VIEWS = {"broadcast_in_dim", "iota", "reshape", "squeeze", "slice", "rev", "stop_gradient"}
VIEWS |= {"output", "with_tangent", "last_order", "name", "copy", "stage"}
_MOVES = {"transpose", "concatenate", "pad", "stack", "unstack", "dynamic_slice", "gather"}
FUSED = VIEWS | {*ELEMENTWISE}
CHEAP = VIEWS | {*TAME} - {"tanh", "logistic", "erf", "erfc", "stored", "sin", "cos", "atan"}
# Temporary copies of its operands and of its results that an operation makes.
_COPIES = {
    "sort": (2, 1),
    "fft": (2, 2),
    "pooling": (2, 2),
    "median_pool": (5, 5),
    "moments": (2, 0),
}
_COPIES |= dict.fromkeys(["winner", "top_k", "argmax", "argmin"], (3, 0))
_COPIES |= dict.fromkeys(_MOVES, (0, 0))
_SELECTING = ("reduce_window_max", "reduce_window_min")
_USUAL_COPIES = (1, 0)
# XLA's buffers leave gaps between them: allow this much, and one as wide as the largest value.
_MARGIN = 1.08
_BYTES_PER_NODE = 256
_BYTES_PER_DRAW = {"random_bits": 32, "random_split": 32, "random_gamma": 160}


def primal_leaves(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, with each custom derivative replaced by what computes its values."""
    for node in nodes:
        if node.inner is None:
            yield node
            continue
        if "primal" not in node.memo:
            kept = needed_for(node.outputs, node.inner, _primal_inputs, lambda inner: inner.outputs)
            node.memo["primal"] = list(primal_leaves(kept))
        yield from node.memo["primal"]


def _primal_inputs(node: Node) -> list[Value]:
    return node.inputs[:1] if node.name == "with_tangent" else node.inputs


def work_of(node: Node) -> float:
    """Its arithmetic operations. A multiplication and an addition count as two."""
    if "work" not in node.memo:
        leaves = primal_leaves([node])
        node.memo["work"] = _work_of_leaf(node) if node.inner is None else sum(map(work_of, leaves))
    return node.memo["work"]


def _work_of_leaf(node: Node) -> float:
    params, size = node.params, max((v.size for v in (*node.inputs, *node.outputs)), default=0)
    if node.name in VIEWS or node.name in _MOVES or node.name == "stored":
        return 0
    if node.name == "conv_general_dilated":
        kernel = node.inputs[1]
        per_output = kernel.size / max(1, kernel.shape[params["dimension_numbers"].rhs_spec[0]])
        return 2 * node.outputs[0].size * per_output / math.prod(params["lhs_dilation"])
    if node.name == "dot_general":
        lengths = (node.inputs[0].shape[dim] for dim in params["dimension_numbers"][0][0])
        return 2 * node.outputs[0].size * static_size(lengths)
    if node.name == "banded":
        return 2 * node.outputs[0].size * len(params["call"].weights)
    if node.name == "pooling":
        return node.outputs[0].size * math.prod(w.size for w in params["call"].windows)
    if "window_dimensions" in params:
        return node.outputs[0].size * math.prod(params["window_dimensions"])
    return size * math.log2(size + 1) if node.name in ("sort", "fft") else size


def bytes_in_use(value: Value) -> int:
    """A CPU computes with half precision in float32."""
    return max(value.nbytes, 4 * value.size) if value.inexact else value.nbytes


class _Buffer(NamedTuple):
    source: int  # The number of the source whose window it has.
    nbytes: float  # If that window were the whole value.
    birth: int
    death: int
    is_read: bool = False  # A tile's copy of something stored, which a whole run would not make.


@dataclasses.dataclass(slots=True)
class _Uses:
    count: int = 0
    last: int = 0
    last_fused: int = 0
    unfused: bool = False  # Whether some operation needs it in memory.


class Footprint:
    """The buffers that some nodes take in turn. They scale with the windows of `sources`.

    Args:
        nodes: Without inner nodes.
        results: Their values that are still needed at the end.
        as_traced: Whether the jaxpr runs in their place, without the marks on joins.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        results: Collection[Value],
        gradient: bool,
        as_traced: bool = False,
    ) -> None:
        self._nodes, self._gradient, self._as_traced = nodes, gradient, as_traced
        self._makers = {value: node for node in nodes for value in node.outputs}
        reads = (value for node in nodes for value in _primal_inputs(node) if value.shape)
        given = dict.fromkeys(value for value in reads if value not in self._makers)
        self.sources: list[Source] = [*nodes, *given]
        self._numbers = {source: number for number, source in enumerate(self.sources)}
        values = list(self._values(results))
        buffers = [*values, *self._scratch()]
        self._is_value = np.arange(len(buffers)) < len(values)
        columns = np.array(buffers or np.zeros((0, len(_Buffer._fields)))).T
        self._source, self._birth, self._death = columns[[0, 2, 3]].astype(int)
        self._nbytes, self._is_read = columns[1], columns[4].astype(bool)
        self._result_bytes = np.zeros(len(self.sources))
        for value in results:
            if value in self._makers:
                self._result_bytes[self._number(value)] += bytes_in_use(value)
        works = [work_of(source) if isinstance(source, Node) else 0 for source in self.sources]
        self.work = np.array(works, float)

    def peak(self, shares: np.ndarray, read_whole: np.ndarray) -> float:
        """Bytes, if each source has that share of its value, of which some is `read_whole`."""
        sizes = self._nbytes * (shares[self._source] - self._is_read * read_whole[self._source])
        times = 2 * len(self._nodes) + 3
        taken = np.bincount(self._birth, sizes, times)
        freed = np.bincount(self._death + 1, sizes, times)
        changes = taken - freed
        gap = sizes[self._is_value].max(initial=0)
        return _MARGIN * changes.cumsum().max() + gap + _BYTES_PER_NODE * len(self._nodes)

    def at_the_ends(self, shares: np.ndarray, read_whole: np.ndarray) -> float:
        """The bytes of the windows that a tile reads and gives."""
        read = self._is_read * (shares - read_whole)[self._source]
        return float(self._nbytes @ read + self._result_bytes @ shares)

    def _number(self, value: Value) -> int:
        return self._numbers[self._makers.get(value, value)]

    def _values(self, results: Collection[Value]) -> Iterator[_Buffer]:
        """XLA fuses elementwise operations, whose operands then last until the fusion's end."""
        nodes, end = self._nodes, len(self._nodes)
        last = 2 * end + 1 if self._gradient else end
        uses = collections.defaultdict(_Uses, {value: _Uses(1, end, 0, True) for value in results})
        for time in reversed(range(end)):
            node, until = nodes[time], time
            is_view = node.name in VIEWS or (node.name == "stored" and self._as_traced)
            fuses, is_cheap = node.name in FUSED, is_view or node.name in CHEAP
            for value in node.outputs:
                use = uses[value]
                is_reused = use.count > 1 or self._gradient
                is_kept = use.unfused or not fuses or (is_reused and not is_cheap)
                if is_kept or (use.count > 1 and not is_view):
                    death = last if self._gradient else max(time, use.last)
                    yield _Buffer(time, bytes_in_use(value), time, death)
                if fuses and (is_cheap or not is_kept):  # It is computed again in each fusion.
                    until = max(until, use.last_fused)
            for value in _primal_inputs(node):
                use = uses[value]
                use.count += uses[node.outputs[0]].count if is_view else 1
                use.last = max(use.last, until)
                use.last_fused = max(use.last_fused, until * (fuses or node.name in _MOVES))
                use.unfused |= not fuses and node.name not in _MOVES
        for read in self.sources[end:]:
            assert isinstance(read, Value)
            death = last if self._gradient else uses[read].last
            yield _Buffer(self._numbers[read], bytes_in_use(read), 0, death, is_read=True)
            if self._gradient:  # Its cotangent, or a weight's gradient and their sum so far.
                yield _Buffer(self._numbers[read], 2 * bytes_in_use(read), end, last)

    def _scratch(self) -> Iterator[_Buffer]:
        end = len(self._nodes)
        for time, node in enumerate(self._nodes):
            if node.name in FUSED and not self._gradient:
                continue
            of_operands, of_results = self._copies(node)
            when = 2 * end - time if self._gradient else time
            for value in _primal_inputs(node):
                if value.shape:
                    nbytes = of_operands * bytes_in_use(value)
                    yield _Buffer(self._number(value), nbytes, when, when)
            if node.name in _BYTES_PER_DRAW:  # XLA may start all at once, as they wait for nothing.
                yield _Buffer(time, _BYTES_PER_DRAW[node.name] * node.outputs[0].size, 0, when)
            if node.name == "banded" and self._as_traced:  # `jax.image` builds the whole matrix.
                lengths = (v.shape[node.params["call"].axis] for v in (*node.inputs, *node.outputs))
                yield _Buffer(time, 4 * math.prod(lengths) * (1 + self._gradient), 0, when)
            results = of_results * sum(map(bytes_in_use, node.outputs))
            yield _Buffer(time, results + _memory_inside(node, self._gradient), when, when)

    def _copies(self, node: Node) -> tuple[float, float]:
        copies: tuple[float, float] = _COPIES.get(node.name, _USUAL_COPIES)
        if node.name == "pooling":
            copies = _COPIES.get(node.params["call"].name, copies)
        of_operands, of_results = (0, 0) if node.name in FUSED else copies
        if node.name == "select_and_scatter_add" or (self._gradient and node.name in _SELECTING):
            # A CPU finds each winner's coordinates, from an array of them for each axis.
            of_operands = of_results = 1 + len(node.outputs[0].shape)
        if node.name == "conv_general_dilated":
            kernel, params = node.inputs[1].shape, node.params
            taps = [kernel[dim] for dim in params["dimension_numbers"].rhs_spec[2:]]
            of_operands, of_results = forward_copies(taps, params)
            if self._gradient:
                more = weight_gradient_copies(taps, params["window_strides"])
                of_results = max(of_results + more[1], of_operands - 1)  # The input's gradient.
                of_operands = max(of_operands, 1 + more[0])
        if not self._gradient:
            return of_operands, of_results
        return (0, 0) if node.name in VIEWS else (of_operands + 1, of_results + 2)


def _memory_inside(node: Node, gradient: bool) -> float:
    """Of the body of a loop, or of another operation that the graph does not open."""
    if (key := f"inside, gradient={gradient}") not in node.memo:
        bodies = (j for j in inner_jaxprs(node.params) if isinstance(j, ClosedJaxpr) and j.eqns[1:])
        peaks = (untiled_memory(build_graph(body, 0, False), gradient) for body in bodies)
        turns = node.params.get("length", 1) if gradient else 1
        node.memo[key] = max(peaks, default=0) * turns
    return node.memo[key]


def untiled_memory(graph: Graph, gradient: bool) -> float:
    """Its jaxpr runs as it is, so XLA may run its branches side by side."""

    def peak(nodes: Sequence[Node]) -> float:
        footprint = Footprint(nodes, graph.outputs, gradient, as_traced=True)
        everything = np.ones(len(footprint.sources))
        return footprint.peak(everything, everything)

    nodes = list(primal_leaves(graph.nodes))
    return peak(nodes) if gradient else max(peak(nodes), peak(earliest_first(nodes)))
