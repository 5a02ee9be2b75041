"""Makes the backward passes over one image take turns.

Each gives a gradient of the image's size. Left alone, XLA keeps them all and adds them at the end.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from tilepool.xla.fusion import unfused


@jax.custom_jvp
def in_sequence(inputs: Sequence[Array], results: Sequence[Array]) -> Any:
    """The identity. In reverse, `results` get cotangents once those of `inputs` are summed."""
    return inputs, results


def _tangents_together(primals: Any, tangents: Any) -> tuple[Any, Any]:
    leaves, tree = jax.tree.flatten(tangents)
    moving = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) is not SymbolicZero}
    if any(type(leaf) is not SymbolicZero for leaf in tangents[0]):
        moving = unfused(lambda moving: moving, moving)
    return in_sequence(*primals), jax.tree.unflatten(
        tree, [moving.get(*p) for p in enumerate(leaves)]
    )


in_sequence.defjvp(_tangents_together, symbolic_zeros=True)
