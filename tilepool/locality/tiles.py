"""Rewrites nodes into the program of one tile, in which each computes only its windows."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from tilepool.graph import running
from tilepool.graph.nodes import Node, Op, Value, leaves, needed_for
from tilepool.graph.ordering import is_heavy
from tilepool.locality import guards
from tilepool.locality.families.reductions import REDUCERS
from tilepool.locality.flow import Demand
from tilepool.locality.needs import AxisNeeds, Source
from tilepool.locality.patches import Place, cropped
from tilepool.locality.rules import Site, emit
from tilepool.locality.windows import Needs, windows_of
from tilepool.xla.internals import zeros_like_aval

INDEX = "index"  # The key of the tile's position in the grid.


class Patch(NamedTuple):
    """Some windows of a value."""

    value: Value
    needs: Needs

    @property
    def key(self) -> Hashable:
        return self if any(self.needs) else self.value


class Partial(NamedTuple):
    """The key of one of the parts that a tile adds to a reduction."""

    node: Node
    number: int


@dataclasses.dataclass(frozen=True)
class _Tangent:
    of: Hashable


@dataclasses.dataclass(frozen=True)
class _ByRule:
    """A result as its custom rule computes it, which may be in another way than the function."""

    of: Hashable


class TileProgram:
    """Computes the `wanted` patches. `axes` has None for a grid axis that is not cut.

    Attributes:
        reads: The patches that it must be given, of values that none of its nodes make.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        makers: Mapping[Value, Node],
        axes: Sequence[AxisNeeds | None],
        wanted: Iterable[Patch],
    ) -> None:
        self._makers, self._axes = makers, axes
        self._instances: dict[Source, dict[Needs, None]] = {}
        for patch in wanted:
            self._ask(patch)
        for node in reversed(list(leaves(nodes))):
            for needs in self._instances.get(node, ()):
                for patch in self._operands(node, needs).values():
                    self._ask(patch)
                for predicate in node.reads[len(node.inputs) :]:
                    self._ask(Patch(predicate, (None,) * len(axes)))
        self.reads = [
            Patch(source, needs)
            for source, instances in self._instances.items()
            if isinstance(source, Value)
            for needs in instances
        ]
        self._ops = self._ops_of(nodes)

    def holding(self, patch: Patch) -> Patch:
        """The patch that the program holds, out of which `patch` can be cut."""
        source = self._makers.get(patch.value, patch.value)
        pairs = zip(self._axes, patch.needs, strict=True)
        held = (None if axis is None else axis.held[source][need] for axis, need in pairs)
        return Patch(patch.value, tuple(held))

    def run(
        self, given: Mapping[Hashable, Array], wanted: Sequence[Patch | Partial]
    ) -> list[Array]:
        """`given` has the tile's `INDEX`, and each of `reads` under its key."""
        held = [self.holding(item) if isinstance(item, Patch) else None for item in wanted]
        keys = [patch.key if patch else item for patch, item in zip(held, wanted, strict=True)]
        results = running.run(self._ops, given, keys)
        return [
            _cut(array, patch, item, given[INDEX]) if patch and isinstance(item, Patch) else array
            for array, patch, item in zip(results, held, wanted, strict=True)
        ]

    def _ask(self, patch: Patch) -> None:
        source = self._makers.get(patch.value, patch.value)
        self._instances.setdefault(source, {})[self.holding(patch).needs] = None

    def _demands(self, node: Node, needs: Needs) -> list[Demand | None]:
        pairs = zip(self._axes, needs, strict=True)
        return [None if axis is None else axis.demands[node][need] for axis, need in pairs]

    def _operands(self, node: Node, needs: Needs) -> dict[int, Patch]:
        demands = self._demands(node, needs)
        return {
            i: Patch(value, tuple(demand.asked[i] if demand else None for demand in demands))
            for i, value in enumerate(node.inputs)
            if all(i in demand.asked for demand in demands if demand)
        }

    def _ops_of(self, nodes: Sequence[Node]) -> list[Op]:
        ops = []
        for node in nodes:
            instances = self._instances.get(node, ())
            if node.name in ("tangent", "with_tangent"):
                ops += [op for needs in instances for op in self._copies(node, needs)]
            elif node.inner is None:
                ops += [self._op(node, needs) for needs in instances]
            elif inner := self._ops_of(node.inner):
                ops.append(_with_custom_derivative(node, inner))
        return ops

    def _copies(self, node: Node, needs: Needs) -> Iterator[Op]:
        """Tangents enter a custom rule, and results leave it with theirs."""
        written = Patch(node.outputs[0], needs).key
        for i, asked in self._operands(node, needs).items():
            held = self.holding(asked)
            read = _Tangent(held.key) if node.name == "tangent" else held.key
            copy = functools.partial(_copy, held, asked)
            yield Op([INDEX, read], [(written, _ByRule(written), _Tangent(written))[i]], copy)

    def _op(self, node: Node, needs: Needs) -> Op:
        asked = self._operands(node, needs)
        held = {i: self.holding(patch) for i, patch in asked.items()}
        computed = tuple(d.computed if d else None for d in self._demands(node, needs))
        reduces = any(need and need.track.dim < 0 for need in needs)

        def compute(index: Array, *arrays: Array) -> Sequence[Array]:
            cut = {i: _cut(x, held[i], asked[i], index) for i, x in zip(held, arrays, strict=True)}
            places = {i: Place(patch.value.shape, patch.needs, index) for i, patch in asked.items()}
            result = Place(node.outputs[0].shape, computed, index)
            site = Site(node, _by_operand(node, cut), _by_operand(node, places), result)
            if reduces:
                return REDUCERS[node.name].partial(site)
            return _results(site, needs)

        reads: list[Hashable] = [patch.key for patch in held.values()]
        writes: list[Hashable] = [Patch(value, needs).key for value in node.outputs]
        if reduces:
            writes = [Partial(node, number) for number in range(REDUCERS[node.name].parts)]
        return Op([INDEX, *reads], writes, compute, node.origin.scopes, is_heavy(node))


def _by_operand(node: Node, entries: Mapping[int, object]) -> list[Any]:
    """An entry for each operand, with None for those that no tile needs."""
    return [entries.get(i) for i in range(len(node.inputs))]


def _cut(array: Array, held: Patch, asked: Patch, index: Array) -> Array:
    if held.needs == asked.needs:
        return array
    return cropped(array, windows_of(held.needs), Place(asked.value.shape, asked.needs, index))


def _copy(held: Patch, asked: Patch, index: Array, array: Array) -> list[Array]:
    return [_cut(array, held, asked, index)]


def _results(site: Site, needs: Needs) -> Sequence[Array]:
    tame, node = guards.is_tame(site), site.node
    results = emit(site if tame else guards.with_harmless_slack(site))
    is_clean = tame and not guards.may_let_nan_through(node)
    if is_clean and site.result.needs == needs:
        return results
    places = [Place(value.shape, needs, site.result.index) for value in node.outputs]
    computed = windows_of(site.result.needs)
    results = [cropped(y, computed, place) for y, place in zip(results, places, strict=True)]
    return results if is_clean else guards.without_slack(site, places, results)


def _with_custom_derivative(node: Node, ops: Sequence[Op]) -> Op:
    """One op for the windows of a function and of its rule, which `ops` compute together."""
    made = {key for op in ops for key in op.writes}
    read = (key for op in ops for key in running.dependencies(op) if key not in made)
    reads = list(dict.fromkeys(key.of if isinstance(key, _Tangent) else key for key in read))
    writes = [key for op in ops for key in op.writes if getattr(key, "value", key) in node.outputs]

    def evaluated(operands: Sequence[Array], tangents: Sequence[Array] | None) -> list[Array]:
        known = dict(zip(reads, operands, strict=True))
        if tangents is None:
            return running.run(_needed(ops, writes), known, writes)
        known.update(zip(map(_Tangent, reads), tangents, strict=True))
        pushed = [_Tangent(key) for key in writes if _Tangent(key) in made]
        wanted = [*map(_ByRule, writes), *pushed]
        return running.run(_needed(ops, wanted), known, wanted)

    @jax.custom_jvp
    def fn(*operands: Array) -> list[Array]:
        return evaluated(operands, None)

    @fn.defjvp
    def push(
        operands: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        found = evaluated(operands, tangents)
        results, pushed = found[: len(writes)], iter(found[len(writes) :])
        pairs = zip(writes, results, strict=True)
        return results, [next(pushed) if _Tangent(key) in made else _zero(y) for key, y in pairs]

    return Op(reads, writes, fn, node.origin.scopes)


def _zero(primal: Array) -> Array:
    return zeros_like_aval(jax.typeof(primal).to_tangent_aval())


def _needed(ops: Sequence[Op], wanted: Iterable[Hashable]) -> list[Op]:
    return needed_for(wanted, ops, running.dependencies, lambda op: op.writes)
