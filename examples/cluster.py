"""One training step on an image that is split over every device of a cluster.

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
parser.add_argument("--tile", type=int, default=512)
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
parser.add_argument("--check", action="store_true", help="compare with the untiled network")
options = parser.parse_args()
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


mesh = jax.make_mesh((jax.device_count(),), ("rows",))
shape = (options.size, options.size, 1)
image = jax.make_array_from_callback(shape, NamedSharding(mesh, PartitionSpec("rows")), read)
tiled = tp.tile_subnet(loss, (options.tile, options.tile), mesh_axis="rows")
with jax.set_mesh(mesh):
    value, gradients = jax.device_get(jax.jit(jax.value_and_grad(tiled, 1))(image, params))
print(f"process {jax.process_index()} of {jax.process_count()}: loss {value:.6f}")

if options.check:
    expected = jax.jit(jax.value_and_grad(loss, 1))(read((slice(None),) * 2), params)
    for ours, theirs in zip(*map(jax.tree.leaves, ((value, gradients), expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    print("The loss and its gradients equal the untiled ones.")
