"""Every layer once: it is exact, and it stores no more than it must."""

import math
import re

import jax
import jax.extend.core.primitives
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest

import tilepool as tp
from tests.helpers import assert_same_both_ways, convolve, noise
from tests.tiling.layers import GLOBAL, LOCAL, SUMMING
from tilepool.graph.rewrites.registry import REWRITERS
from tilepool.locality.rules import RULES
from tilepool.xla.equations import KINDS

X, GAINS = noise(2, 37, 29, 2), np.float32([0.9, -0.6])
LARGE = jax.ShapeDtypeStruct((1, 3001, 2000, 2), np.float32)


def between_wide_layers(layer):
    """With values around it that are too large to store."""
    return lambda x, w: jnp.tanh(layer(jnp.tanh(x @ w)) @ w)


def between_gains(layer):
    """With gradients that a NaN would reach. XLA fuses a gain, and compiles a product apart."""
    return lambda x, w: jnp.tanh(layer(jnp.tanh(x * w)) * w)


@pytest.mark.parametrize("name", {**LOCAL, **SUMMING})
def test_local_layers_and_sums_are_exact_in_tiles(name):
    net, w = between_gains({**LOCAL, **SUMMING}[name]), GAINS
    options = {"tile_shape": (24, 20), "tiles_per_step": len(name) % 3 + 1}
    plan = tp.plan_tiles(net, X, **options, args=[w], gradient=True)
    assert math.prod(plan.stages[0].grid_shape) > 1 or name in SUMMING
    assert name in SUMMING or all(np.prod(s.shape) < 99 for p in plan.stages for s in p.stores)
    assert_same_both_ways(tp.tile_subnet(net, **options), net, X, w)


@pytest.mark.parametrize("name", {**LOCAL, **SUMMING})
def test_local_layers_and_sums_need_no_large_value_stored(name):
    net = between_wide_layers({**LOCAL, **SUMMING}[name])
    # Half of one activation.
    plan = tp.plan_tiles(net, LARGE, memory=2 * LARGE.size, args=[noise(2, 2)])
    assert plan.overhead < (2.2 if name in LOCAL else 3.1)


@pytest.mark.parametrize("name", GLOBAL)
def test_global_layers_are_exact_on_stored_values(name):
    net = between_gains(lambda x: convolve(GLOBAL[name][0](convolve(x))))
    assert_same_both_ways(tp.tile_subnet(net, (24, 20)), net, X, GAINS)


@pytest.mark.parametrize("name", GLOBAL)
def test_a_refusal_names_the_operation_its_line_the_bytes_and_a_budget_that_works(name):
    layer, message = GLOBAL[name]
    net, options = (
        between_wide_layers(layer),
        {"args": [noise(2, 2)], "gradient": "gradient" in name},
    )
    options["axes"] = (1, 2) if name == "attention" else 1
    with pytest.raises(tp.NotLocalError, match=message) as caught:
        tp.plan_tiles(net, LARGE, memory="4MiB", **options)
    assert re.search(r" at layers.py:\d+ .* take [\d.]+[MG]iB", str(caught.value))
    least = re.search(r'memory="(.*?)"', str(caught.value))[1]
    assert tp.plan_tiles(net, LARGE, memory=least, **options).stages


OPENED = {"cond", "scan", "optimization_barrier"}
NEVER_TILED = {
    *("after_all", "create_token", "dce_sink", "get", "swap"),  # Effects.
    *("all_gather", "all_to_all", "axis_index", "ragged_all_to_all"),  # Between devices.
    *("rng_bit_generator", "rng_uniform"),  # Their draws depend on the shape.
    *("custom_lin", "empty2", "select_and_scatter", "while"),
}


def test_every_public_primitive_of_jax_is_classified():
    modules = jax.lax, jax.lax.linalg, jax.extend.core.primitives, jax.extend.random
    members = (value for module in modules for value in vars(module).values())
    names = {value.name for value in members if isinstance(value, jax.extend.core.Primitive)}
    assert len(names) > 150
    assert names - {*RULES, *REWRITERS, *KINDS} <= OPENED | NEVER_TILED
