"""What a stitch makes of a network: passes over the image, and what they give."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax import Array

from tilepool.loop.passes import Canvas, Pass
from tilepool.xla.sequencing import in_sequence

Starts: TypeAlias = tuple[tuple[int, ...], ...]  # Per grid axis, in input pixels.
# Runs a pass over the input, wherever that lives, and returns its canvases.
Execute: TypeAlias = Callable[[Pass], list[Any]]


@dataclasses.dataclass(frozen=True)
class Job:
    tile_shape: tuple[int, ...]
    halo: Callable[[], Sequence[tuple[int, int]]]  # Only plans and errors need it.
    grids: Sequence[Starts]  # One per pass.
    tree: Any
    results: Sequence[Canvas]
    out_dims: Sequence[tuple[int | None, ...]]  # Where each grid axis lies in each result.
    run: Callable[[Execute], list[Any]]
    cropped: tuple[int, ...] = ()  # The grid axes along which tiles end at the image's edge.

    def run_on(
        self, inputs: Sequence[Array], run_pass: Callable[[Pass, Sequence[Array]], list[Array]]
    ) -> list[Array]:
        """Run every pass over arrays in memory."""
        left = len(self.grids)

        def execute(one: Pass) -> list[Array]:
            nonlocal inputs, left
            results, left = run_pass(one, inputs), left - 1
            if left:
                inputs, results = in_sequence(inputs, results)
            return results

        return self.run(execute)
