import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import noise


def with_random_values(weights):
    """Fills in shapes so that a signal neither dies nor explodes, and no bias is zero."""
    leaves, tree = jax.tree.flatten_with_path(weights)

    def draw(seed, path, leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        values, name = noise(*leaf.shape, seed=seed), jax.tree_util.keystr(path[-1:])
        if leaf.ndim > 1:
            is_depthwise = leaf.ndim == 4 and leaf.shape[-1] == 1
            fan_in = math.prod(leaf.shape[: -2 if is_depthwise else -1])
            return values * (2 / fan_in) ** 0.5
        is_factor = any(word in name for word in ("var", "scale", "gamma"))
        return np.exp(values / 10) if is_factor else values / 100

    return tree.unflatten(draw(seed, *pair) for seed, pair in enumerate(leaves))


def gradient_of(apply):
    return jax.grad(lambda x, weights: jnp.sin(apply(x, weights) + 1).mean(), (0, 1))


def compile_and_measure(fn, *args):
    """The compiled function, and XLA's figure for its working memory."""
    program = jax.jit(fn).lower(*args).compile()
    return program, program.memory_analysis().temp_size_in_bytes


def relative_error(actual, expected):
    """In the 2-norm, since rounding may flip a few ReLUs. A seam is far larger."""
    actual, expected = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def most_tiles(plan):
    return max(math.prod(stage.grid_shape) for stage in plan.stages)
