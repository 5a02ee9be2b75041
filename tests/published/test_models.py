"""Models that other libraries define give their untiled results in half of the memory."""

import jax
import pytest
import torch

import tilepool as tp
from benchmarks import published
from benchmarks.published import MODELS
from tests.helpers import noise
from tests.published.comparing import (
    compile_and_measure,
    gradient_of,
    most_tiles,
    relative_error,
    with_random_values,
)

VALUES_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 3e-3
DIFFERENTIATED = ["ResNet-50", "Stable Diffusion VAE", "MobileNetV3-Small", "DynUNet"]
# At 1 its gates blow the signal up, until one rounding of the input moves the output by 5e-5.
INPUT_SCALES = {"EfficientNetV2-B0": 0.5}


def thin_copy(name):
    model = MODELS[name]
    apply, weights = model.build(model.thin_shape, thin=True)
    x = INPUT_SCALES.get(name, 1) * noise(*model.thin_shape, seed=1000)
    return apply, x, with_random_values(weights)


@pytest.mark.parametrize("name", MODELS)
def test_values_equal_the_untiled_ones_in_half_of_the_memory(name):
    apply, x, weights = thin_copy(name)
    untiled, untiled_memory = compile_and_measure(apply, x, weights)
    memory = untiled_memory // 2
    assert most_tiles(tp.plan_tiles(apply, x, memory=memory, args=[weights])) > 1
    tiled, used = compile_and_measure(tp.tile_subnet(apply, memory=memory), x, weights)
    expected = untiled(x, weights)
    assert relative_error(tiled(x, weights), expected) < VALUES_TOLERANCE
    assert used <= memory
    # Random weights can drown the input, and then any tiling would pass.
    another = 2 * noise(*x.shape, seed=1001)
    assert relative_error(untiled(another, weights), expected) > 100 * VALUES_TOLERANCE


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients_equal_the_untiled_ones(name):
    apply, x, weights = thin_copy(name)
    untiled, untiled_memory = compile_and_measure(gradient_of(apply), x, weights)
    memory = untiled_memory // 2
    assert most_tiles(tp.plan_tiles(apply, x, memory=memory, gradient=True, args=[weights])) > 1
    gradients = jax.jit(gradient_of(tp.tile_subnet(apply, memory=memory)))(x, weights)
    for actual, expected in zip(gradients, untiled(x, weights), strict=True):
        assert relative_error(actual, expected) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("build", [published.segresnet_module, published.dynunet_module])
def test_a_tiled_module_returns_what_pytorch_does(build):
    module, x = build(thin=True).eval(), noise(1, 1, 40, 48, 56)
    with torch.no_grad():
        expected = module(torch.from_numpy(x)).numpy()
    apply, weights = published.from_pytorch(module)
    assert most_tiles(tp.plan_tiles(apply, x, memory="8MiB", args=[weights])) > 1
    actual = jax.jit(tp.tile_subnet(apply, memory="8MiB"))(x, weights)
    assert relative_error(actual, expected) < VALUES_TOLERANCE
