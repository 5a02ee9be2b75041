import jax
import numpy as np


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """The same tree, shapes and dtypes, and values within `tolerance` of each leaf's scale."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = (np.asarray(leaf).astype(np.complex128) for leaf in (a, e))
        scale = np.abs(e[np.isfinite(e)]).max(initial=1.0)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale)


def value_and_pullback(fn, *args):
    """The result of `fn`, and its gradients for a fixed cotangent that differs everywhere."""

    def both(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jax.tree.map(lambda v: noise(*v.shape, seed=7, dtype=v.dtype), y))

    return jax.jit(both)(*args)


def working_memory(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes
