"""Lets a value stay in its operand's window, where a crop would save next to nothing.

Cropped at every layer, a deep net has no two kernels of one shape, so each is compiled and tuned
anew, and some crops are copies. Needs do not change: what a window gains is slack.
"""

from collections.abc import Mapping, Sequence

from tilepool.graph.nodes import Node, Value
from tilepool.locality.flow import Demand
from tilepool.locality.needs import AxisNeeds
from tilepool.locality.windows import Need, Window

_MOST_SLACK = 1 / 64


def keep_windows(needs: AxisNeeds, nodes: Sequence[Node], makers: Mapping[Value, Node]) -> None:
    """Widens the windows in `needs`, from the first node to the last."""
    for node in nodes:
        if len(needs.demands.get(node, ())) != 1:
            continue
        ((need, demand),) = needs.demands[node].items()
        if not (need and demand.computed and _runs_in_any_window(need, demand)):
            continue
        asked = {i: own for i, own in demand.asked.items() if own}
        held = {i: needs.held[makers.get(node.inputs[i], node.inputs[i])] for i in asked}
        window = _window_to_keep([held[i][own] for i, own in asked.items()], demand.computed, need)
        if window is None:
            continue
        operands = {i: own.within(window) for i, own in asked.items()}
        for i, own in operands.items():
            held[i][own] = held[i][asked[i]]
        wide = need.within(window)
        needs.held[node] = dict.fromkeys(needs.held[node], wide)
        needs.demands[node] = {
            wide: Demand(demand.computed.within(window), demand.asked | operands)
        }


def _window_to_keep(operands: Sequence[Need | None], computed: Need, need: Need) -> Window | None:
    """The one in which the operands are held, or else the one in which the node computes."""
    held = [operand.window for operand in operands if operand]
    return _shared_window(held, need) or _shared_window([computed.window], need)


def _runs_in_any_window(need: Need, demand: Demand) -> bool:
    """Whether the node is given the very positions that it computes, and gives them all."""
    computed, asked = demand.computed, list(filter(None, demand.asked.values()))
    return (
        computed is not None
        and need.track.dim >= 0
        and bool(asked)
        and all(own.first is computed.first and own.stop is computed.stop for own in asked)
        and all(own.track.length == need.track.length for own in [computed, *asked])
    )


def _shared_window(windows: Sequence[Window], need: Need) -> Window | None:
    """The one that lies inside all the others, if it is just a little longer than is needed."""
    if any(window.track.length != need.track.length for window in windows):
        return None
    inner = min(windows, key=lambda window: window.size)
    offsets = ((inner.starts - outer.starts, outer.size - inner.size) for outer in windows)
    is_inside = all(((offset >= 0) & (offset <= room)).all() for offset, room in offsets)
    is_near = need.window.size < inner.size <= (1 + _MOST_SLACK) * need.window.size
    return inner if is_inside and is_near else None
