import ast
import dataclasses
import inspect
import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_close, convolve
from tests.pooling.test_family import FAMILY

WINDOWED = [
    name
    for name in tp.__all__
    if "pool" in name and "padding" in inspect.signature(getattr(tp, name)).parameters
]


def written_docstring(value):
    """The docstring in the source. A class's `__doc__` may be inherited, or made by `dataclass`."""
    return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])


@pytest.mark.parametrize("name", tp.__all__)
def test_every_public_name_is_documented(name):
    assert written_docstring(getattr(tp, name))


def test_a_generated_or_inherited_docstring_does_not_count():
    @dataclasses.dataclass
    class BareRecord:
        size: int

    class BareError(ValueError):
        pass

    assert written_docstring(BareRecord) is None
    assert written_docstring(BareError) is None


@pytest.mark.parametrize("name", WINDOWED)
def test_pooling_functions_share_their_arguments(name):
    shared, own = (inspect.signature(fn).parameters for fn in (tp.max_pool, getattr(tp, name)))
    assert [parameter for parameter in own.values() if parameter.name in shared] == list(
        shared.values()
    )


def net(x):
    x = tp.max_pool(convolve(x), (2, 2))
    return x - x.mean()


CALLS = {
    **FAMILY,
    "masked": lambda x: tp.max_pool(x, (2, 2), where=x > -9.0),
    "mode": lambda x: tp.mode_pool(x, (2, 2)),
    "roi_align": lambda x: tp.roi_align(x, [[[1, 2], [9, 8]]], (2, 2), batch_index=[1]),
    "roi_pool": lambda x: tp.roi_pool(x, [[[1, 2], [9, 8]]], (2, 2), batch_index=[1]),
    "wrapped flips": tp.tile_subnet(
        tp.mirrored(jnp.sin, 1), (16, 8), tp.Blend(pad_mode="edge", wrap=2)
    ),
    **{
        name: lambda x, name=name: getattr(tp, name)(x, (3, 3), 2, 1)
        for name in ("max_pool", "min_pool", "avg_pool", "sum_pool")
    },
    **{
        type(s).__name__: tp.tile_subnet(net, (8, 8), s, tiles_per_step=2)
        for s in (tp.Exact(), tp.Blend(), tp.Concat())
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_functions_and_gradients_lower_for_accelerators_without_the_cpus_workarounds(name):
    both = jax.jit(jax.value_and_grad(lambda x: (CALLS[name](x) ** 2).sum()))
    x = jax.ShapeDtypeStruct((2, 14, 18, 3), np.float32)
    module = jax.export.export(both, platforms=["cuda", "tpu"])(x).mlir_module()
    # The predicate of a branch that is always taken.
    assert not re.search(r"optimization_barrier %\S+ : tensor<i1>", module)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.usefixtures("x64")  # Where integers have two widths.
def test_functions_need_no_implicit_promotion(name):
    x = jax.ShapeDtypeStruct((2, 14, 18, 32), np.float32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(jax.grad(lambda x: CALLS[name](x).sum()), x).dtype == x.dtype


def test_the_accelerators_code_gives_the_cpus_results(monkeypatch):
    x = np.random.default_rng(0).standard_normal((2, 14, 18, 3), np.float32)
    both = jax.value_and_grad(lambda x: sum((call(x) ** 2).sum() for call in CALLS.values()))
    expected = jax.jit(both)(x)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    try:
        assert_close(jax.jit(both)(x), expected)
    finally:
        jax.clear_caches()
