"""What to tell a user whose limits cannot be kept, or only dearly: a setting that works."""

import bisect
import math
import sys
import warnings
from collections.abc import Callable, Sequence

from tilepool.geometry.sizes import parse_bytes, spell_bytes
from tilepool.graph.blame import is_library
from tilepool.tiling.exact import culprits
from tilepool.tiling.exact.plans import Problem

_DEAR, _CHEAP = 10, 2  # Overheads.
_PRECISION = 1.05


class NotLocalError(ValueError):
    """An operation needs so much of the image at once that `Exact` cannot keep to its memory.

    The message names the operation, its line in your code, the bytes, and a setting that works.
    """


def refusal(problem: Problem, numbers: Sequence[int]) -> ValueError:
    """For a problem with no solution."""
    limits, prefix = problem.limits, "For the gradient, " * problem.limits.gradient
    by_memory = problem.under(memory=1, tile_shape=None) if limits.tile_shape else problem
    least = _least_memory(by_memory, lambda memory: by_memory.solved(memory, quickly=True))
    needed = parse_bytes("memory", least)
    decisions = by_memory.solved(needed, quickly=True)
    assert decisions is not None
    *_, cut = problem.choices_of_axes()
    allowed = limits.memory or problem.planner(cut).budget(None).stored
    setting = f'memory="{least}"' + " in place of tile_shape" * bool(limits.tile_shape)
    if allowed < needed and (culprit := culprits.not_local(by_memory, numbers, decisions, needed)):
        given = "memory allows" if limits.memory else f"tile_shape={limits.tile_shape} allows"
        trust = "\nIf it is local, give a tile_shape and stitch=Exact(halo=..., align=...)."
        return NotLocalError(
            f"{prefix}{culprit}. Its values take {spell_bytes(culprit.nbytes)}, which with all "
            f"that is needed beside them is more than the {spell_bytes(allowed)} that {given}.\n"
            f"The least that works is {setting}.{trust * culprit.may_be_local}"
        )
    if limits.tile_shape and (larger := _least_tile_shape(problem, limits.tile_shape)):
        axis = next(
            n for n, old, new in zip(numbers, limits.tile_shape, larger, strict=True) if old != new
        )
        return ValueError(
            f"{prefix}tile_shape={limits.tile_shape} is too small along axis {axis} for what the "
            f"network reads.\nThe smallest that works is tile_shape={larger}; "
            "larger tiles waste less."
        )
    widest = culprits.widest_read(by_memory.plan(decisions))
    return ValueError(
        f'{prefix}memory="{spell_bytes(allowed)}" is too little for even the smallest tiles'
        f"{f', in which {widest}' if widest else ''}.\n"
        f"The least that works is {setting}; more wastes less."
    )


def _least_memory(problem: Problem, works: Callable[[int], object]) -> str:
    """To within a few percent, spelled so that it has been seen to work."""
    low: float = max(1, problem.limits.memory or 1)
    high = max(problem.untiled_memory, 1)

    def spelled(memory: float) -> int:
        return parse_bytes("memory", spell_bytes(memory))

    for _ in range(8):  # A stream or a mesh can need more than the untiled network does.
        if works(spelled(high)):
            break
        low, high = int(high), 4 * high
    while high > _PRECISION * low + 1:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if works(spelled(middle)) else (middle, high)
    return spell_bytes(high)


def _least_tile_shape(problem: Problem, tile_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    def at_least(length: int) -> tuple[int, ...]:
        return tuple(
            max(own, min(length, axis.length))
            for own, axis in zip(tile_shape, problem.axes, strict=True)
        )

    def works(length: int) -> bool:
        return bool(problem.under(tile_shape=at_least(length)).solved(quickly=True))

    lengths = range(min(tile_shape) + 1, max(axis.length for axis in problem.axes) + 1)
    first = bisect.bisect_left(lengths, True, key=works)
    return at_least(lengths[first]) if first < len(lengths) else None


def advice(problem: Problem, overhead: float) -> str | None:
    """A warning, if the plan is dear."""
    if overhead <= _DEAR:
        return None
    by_memory = problem.under(memory=1, tile_shape=None) if problem.limits.tile_shape else problem

    def is_cheap(memory: int) -> bool:
        decisions = by_memory.solved(memory)
        return decisions is not None and by_memory.overhead(decisions) < _CHEAP

    in_place = " in place of tile_shape" * bool(problem.limits.tile_shape)
    return (
        f"This tiling{' of the gradient' * problem.limits.gradient} does {overhead:.0f} times the "
        f'arithmetic of the untiled network.\nmemory="{_least_memory(by_memory, is_cheap)}"'
        f"{in_place} would bring that under {_CHEAP}."
    )


def warn(message: str) -> None:
    """At the user's own line, however deep in JAX's transforms this is called."""
    frame, level = sys._getframe(), 1
    while frame.f_back and is_library(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
