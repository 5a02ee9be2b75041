"""Timing and reporting. Contenders alternate in one process, and their results must agree."""

import importlib.util
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

HAS_TORCH = importlib.util.find_spec("torch") is not None
MIB = 2**20


def noise(*shape, seed=0, dtype=jnp.float32):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(abs(values) * 50 if dtype == jnp.uint8 else values).astype(dtype)


def filling(x):
    """An accelerator gets 16 times the batch, or its cache would hold it and a call outlast it."""
    return x if jax.default_backend() == "cpu" else jnp.concatenate([x] * 16)


def bound(fn, *args):
    """A call of `fn`, under jit, that waits for its result."""
    return waiting(jax.jit(fn), *args)


def waiting(fn, *args):
    return lambda: jax.block_until_ready(fn(*args))


def both_ways(fn):
    """The forward and the backward pass, in one function of the input and a cotangent."""

    def run(x, cotangent):
        y, pullback = jax.vjp(fn, x)
        return y, pullback(cotangent)[0]

    return run


def as_numpy(value):
    value = value.detach().cpu().double() if hasattr(value, "detach") else value
    return np.asarray(value).astype(np.float64)


def agree(first, second, tolerance=1e-4, batch=None):
    """In their first `batch` items, or in all."""
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert a.shape == b.shape, (a.shape, b.shape)
        a, b = (as_numpy(value[:batch] if batch else value) for value in (a, b))
        # Ties may send a few gradients elsewhere, so the bulk is what counts.
        assert np.abs(a - b).mean() <= tolerance * np.abs(b).mean(), "The contenders disagree."


def race(calls, seconds=0.25, rounds=3):
    """Median milliseconds per call, over rounds in which each contender runs in turn."""
    samples = {name: [] for name in calls}
    for call in calls.values():
        # Beyond compiling, warm calls let the allocator settle.
        call()
        end = time.perf_counter() + seconds / rounds
        for _ in range(6):
            if time.perf_counter() < end:
                call()
    for _ in range(rounds):
        for name, call in calls.items():
            spent = 0.0
            while spent < seconds / rounds:
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
                spent += samples[name][-1]
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def compiled(fn, *args):
    """Seconds to trace and compile, and XLA's working memory in MiB."""
    start = time.perf_counter()
    executable = jax.jit(lambda *args: fn(*args)).lower(*args).compile()
    return time.perf_counter() - start, executable.memory_analysis().temp_size_in_bytes / MIB


def geometric_mean(values):
    values = list(values)
    return statistics.geometric_mean(values) if values else None


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


class Table:
    """Prints Markdown as its rows arrive."""

    def __init__(self, title, *columns):
        print(f"\n### {title}\n")
        self.row(*columns)
        print("|" + "---|" * len(columns))

    def row(self, *cells):
        print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def warm_the_heap(gibibytes=3):
    """Take the page faults now. With the allocator's settings in the Makefile, the pages stay."""
    np.ones(gibibytes * 2**30, np.uint8)
