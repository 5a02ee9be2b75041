"""What becomes of a finished block of streamed output before it is written."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tilepool.tiling.job import Job, resized
from tilepool.tiling.subnet import Subnet


class Finish:
    """`outline` is the tree and the shapes of the output, without its aux, after `finish`."""

    def __init__(self, finish: Callable[[Any], Any] | None, job: Job, subnet: Subnet) -> None:
        tree = job.tree.children()[0] if subnet.options.has_aux else job.tree
        outputs = [jax.ShapeDtypeStruct(c.shape, c.dtype) for c in job.results[: tree.num_leaves]]
        self.dims = [[dim for dim in dims if dim is not None] for dims in job.out_dims]
        self.finish = finish
        if finish is not None:
            pairs = zip(outputs, self.dims, job.results, strict=False)
            outputs = [
                _finished(finish, leaf, dims) if c.image else leaf for leaf, dims, c in pairs
            ]
        self.outline = tree, outputs


def _finished(finish: Callable[[Any], Any], leaf: Any, dims: Sequence[int]) -> Any:
    return jax.eval_shape(finish, leaf)
