"""A few training steps on an image that is split over every device of a cluster.

Launch the same command on each host. Under Slurm, Open MPI, Kubernetes or on a TPU pod, JAX finds
the other processes itself:

    srun python examples/cluster.py --size 100000

Elsewhere, name the first host and number the processes:

    python examples/cluster.py --coordinator host0:1234 --processes 2 --process 0
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import tilepool as tp

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--size", type=int, default=4096, help="a multiple of the number of devices")
parser.add_argument("--memory", default="256MiB", help="for each device")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
parser.add_argument("--check", action="store_true", help="compare with the untiled network")
options = parser.parse_args()
if options.check:  # Accelerators would round products, and tiles not quite as the whole.
    jax.config.update("jax_default_matmul_precision", "highest")
jax.distributed.initialize(
    options.coordinator,
    options.processes,
    options.process,
    coordinator_bind_address=options.coordinator,
)


def read(region):
    """Stands for a read from storage: each process asks only for the rows of its own devices."""
    rows, columns = np.ix_(*(np.arange(options.size, dtype=np.float32)[s] for s in region[:2]))
    return (np.sin(rows / 7) * np.cos(columns / 11))[..., None]


net = nn.Sequential([nn.Conv(8, (3, 3)), nn.gelu, nn.Conv(1, (3, 3))])
params = jax.device_get(net.init(jax.random.key(0), np.ones((8, 8, 1), np.float32)))


def loss(image, params):
    return ((net.apply(params, image) - image) ** 2).mean()


def train(loss, image, params):
    @jax.jit
    def step(image, params):
        value, gradients = jax.value_and_grad(loss, 1)(image, params)
        return value, jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)

    values = []
    for _ in range(options.steps):
        value, params = step(image, params)
        values.append(value)
    return jax.device_get((values, params))


mesh = jax.make_mesh((jax.device_count(),), ("rows",))
shape = (options.size, options.size, 1)
image = jax.make_array_from_callback(shape, NamedSharding(mesh, PartitionSpec("rows")), read)
with jax.set_mesh(mesh):
    tiled = tp.tile_subnet(loss, memory=options.memory, mesh_axis="rows")
    values, trained = train(tiled, image, params)
print(f"process {jax.process_index()} of {jax.process_count()}: losses {np.round(values, 6)}")

if options.check:
    expected = train(loss, read((slice(None),) * 2), params)
    for ours, theirs in zip(*map(jax.tree.leaves, ((values, trained), expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    print("The losses and the trained weights equal the untiled ones.")
