"""The choices of what to store at a cut. Whatever waits there and is not stored is made again."""

from collections.abc import Iterable, Iterator

import jax

from tilepool.graph.nodes import Value
from tilepool.tiling.exact.outline import Outline

type Stored = frozenset[Value]
_MOST_GIVEN_UP_SINGLY = 3


class Choices:
    """For the stage from `start` to `end`, which begins with the values `before` in store."""

    def __init__(self, outline: Outline, start: int, end: int, before: Stored) -> None:
        self._outline, self._start, self._before = outline, start, before
        self._waiting = outline.waiting(end)

    def __iter__(self) -> Iterator[Stored]:
        """From all that waits, down to nothing new. The largest values are given up first."""
        stored = self._cover(self._waiting, frozenset(), float("inf"))
        while stored is not None:
            yield stored
            loose = [value for value in stored if not self._outline.is_final(value.producer)]
            if not loose:
                return
            size = max(value.nbytes for value in loose)
            largest = sorted((value for value in loose if value.nbytes == size), key=self._rank)
            given_up = largest[-1:] if len(largest) <= _MOST_GIVEN_UP_SINGLY else largest
            producers = (value.producer for value in given_up if value.producer is not None)
            operands = (operand for node in producers for operand in node.inputs)
            stored = self._cover(operands, stored.difference(given_up), size, given_up)

    def nothing_new(self) -> Stored | None:
        return self._cover(self._waiting, frozenset(), 0)

    def _rank(self, value: Value) -> tuple[int, int]:
        """Of equally large values, the one that waits longest goes first, as a skip does."""
        assert value.producer is not None
        return self._outline.last_use[value], -self._outline.position[value.producer]

    def _cover(
        self, values: Iterable[Value], kept: Stored, below: float, without: Iterable[Value] = ()
    ) -> Stored | None:
        """`kept`, and what `values` can be made from: old stores, or new ones `below` a size."""
        outline, stored = self._outline, set(kept)
        seen, pending, banned = set(kept), list(values), set(without)
        while pending:
            value = pending.pop()
            node = value.producer
            if value in seen or value not in outline.images or node is None:
                continue
            seen.add(value)
            is_new = outline.position[node] >= self._start
            if outline.is_final(node) and not (is_new or value in self._before):
                return None
            is_small = is_new and value.nbytes < below and _can_be_stored(value)
            if value not in banned and (
                value in self._before or is_small or outline.is_final(node)
            ):
                stored.add(value)
            else:
                pending += node.inputs
        return frozenset(stored)


def _can_be_stored(value: Value) -> bool:
    is_view = value.producer is not None and value.producer.name == "broadcast_in_dim"
    return not (is_view or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended))
