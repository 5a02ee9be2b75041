"""What format 1 stored still opens. `format_1.json` is the output of its `get_config()`."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import pytest
from flax import nnx

import tilepool.linen
import tilepool.nnx
from tests.helpers import assert_close, noise

STORED = json.loads(Path(__file__).with_name("format_1.json").read_text())
every_config = pytest.mark.parametrize("stored", STORED, ids=lambda stored: stored["layer"])
X, WEIGHTS = noise(1, 20, 18, 2), {"kernel": noise(1, 1, 2, 2), "bias": noise(2)}


def assert_holds(config, stored):
    """Every stored setting, beside any that came later."""
    for name, value in stored.items():
        if isinstance(value, dict):
            assert_holds(config[name], value)
        else:
            assert config[name] == value


def rebuilt(library, stored, subnet):
    others = {"subnet": subnet} if stored["layer"] == "TileSubnet" else {}
    layer = getattr(library, stored["layer"]).from_config(stored["config"], **others)
    assert_holds(json.loads(json.dumps(layer.get_config())), stored["config"])
    return layer


@every_config
def test_linen_configs_and_checkpoints_load(stored):
    subnet, variables = nn.Conv(2, (1, 1)), {"params": WEIGHTS}
    layer = rebuilt(tilepool.linen, stored, subnet)
    if stored["layer"] == "TileSubnet":
        assert layer.memory is None
        assert_close(layer.apply(variables, X), subnet.apply(variables, X))


@every_config
def test_nnx_configs_and_checkpoints_load(stored):
    layer = rebuilt(tilepool.nnx, stored, nnx.Conv(2, 2, (1, 1), rngs=nnx.Rngs(0)))
    if stored["layer"] == "TileSubnet":
        nnx.update(layer, {"subnet": jax.device_put(WEIGHTS)})
        assert_close(layer(X), nn.Conv(2, (1, 1)).apply({"params": WEIGHTS}, X))
