"""Works backwards along one grid axis: from what tiles own of some values to all they need."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from tilepool.graph.nodes import Node, Value
from tilepool.locality.flow import Demand, demand
from tilepool.locality.windows import Need

# Needs further apart than this share of their axis get windows of their own, as the far side of a
# periodic image does. A value has only so many.
_WIDEST_GAP = 1 / 8
_MOST_WINDOWS = 4

# Where a value comes from: a node that the tiles run, or the value itself if they read it.
type Source = Node | Value


class AxisNeeds:
    """`nodes` have no inner nodes, and `owned` is what each tile must give of some sources.

    Attributes:
        held: For each source, the need that is held for each need that is asked of it.
        demands: For each node and each need held of it, what that takes.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        makers: Mapping[Value, Node],
        owned: Iterable[tuple[Source, Need | None]],
    ) -> None:
        self.held: dict[Source, dict[Need | None, Need | None]] = {}
        self.demands: dict[Node, dict[Need | None, Demand]] = {}
        asked: dict[Source, dict[Need | None, None]] = {}
        for source, need in owned:
            asked.setdefault(source, {})[need] = None
        for node in reversed(nodes):
            if node not in asked:
                continue
            held = self.held[node] = _merged(asked.pop(node))
            self.demands[node] = {need: demand(node, need) for need in dict.fromkeys(held.values())}
            for operands in self.demands[node].values():
                for i, need in operands.asked.items():
                    value = node.inputs[i]
                    asked.setdefault(makers.get(value, value), {})[need] = None
            for predicate in node.reads[len(node.inputs) :]:
                asked.setdefault(makers.get(predicate, predicate), {})[None] = None
        for source, needs in asked.items():
            self.held[source] = _merged(needs)


def _merged(needs: Collection[Need | None]) -> dict[Need | None, Need | None]:
    """For each of `needs`, one of a few that cover them all."""
    held: dict[Need | None, Need | None] = dict(zip(needs, needs, strict=True))
    windowed = [need for need in held if need] if len(held) > 1 else ()
    if len(windowed) < 2:
        return held
    hulls: list[Need] = []
    numbers = {}
    for need in sorted(windowed, key=lambda need: -need.sizes[0] * need.track.inner):
        gap = _WIDEST_GAP if len(hulls) < _MOST_WINDOWS else 1
        joins = ((i, hull.joined(need, gap)) for i, hull in enumerate(hulls))
        number, hull = next(((i, hull) for i, hull in joins if hull), (len(hulls), need))
        hulls[number : number + 1], numbers[need] = [hull], number
    return held | {need: hulls[number] for need, number in numbers.items()}
