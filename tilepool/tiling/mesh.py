"""Checks for tiling on a mesh, and the error for a mesh that is too fine."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from tilepool.execute.from_stores import FromStores
from tilepool.execute.job import Buffer, Read
from tilepool.execute.memory import InMemory
from tilepool.execute.mesh.executor import OnMesh, ThinShard
from tilepool.execute.mesh.shards import Split
from tilepool.loop.passes import Pass
from tilepool.tiling.limits import Limits
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Subnet


def require_whole_axes(subnet: Subnet) -> None:
    for name, leaf, dims in zip(subnet.names, subnet.types, subnet.dims, strict=True):
        for dim in dims:
            if dim is not None and (mesh_axis := leaf.sharding.spec[dim]):
                raise ValueError(
                    f"{name} is sharded over {mesh_axis!r} along axis {dim}, which is tiled.\nPass "
                    f"mesh_axis={mesh_axis!r} with that axis first in axes, or shard the batch."
                )


def run_independent_tiles(
    subnet: Subnet, stitch: Stitch, limits: Limits, name: str, images: Sequence[Buffer]
) -> object:
    job = stitch.lay(subnet, limits)
    try:
        return job.tree.unflatten(job.run(FromStores(OnMesh(name, may_gather=False)), images))
    except ThinShard as thin:
        shard = thin.shard
    counts = (n for n in range(limits.devices - 1, 1, -1) if subnet.lengths[0] % n == 0)
    most = next(
        (n for n in counts if _suits(subnet, stitch, dataclasses.replace(limits, devices=n))), 1
    )
    raise ValueError(
        f"Split over {limits.devices} devices, axis {subnet.axes[0]} has shards of {shard.length}, "
        f"but tiles reach {max(shard.low, shard.high)} beyond them, past the next shard.\n"
        f"Use a mesh axis of {most} device{'s' * (most > 1)}, or smaller tiles. If tiles "
        "wrap around along this axis, put another first in axes."
    )


class _Inspector(InMemory):
    def __init__(self, devices: int) -> None:
        self.devices, self.thin = devices, False

    def run(self, one: Pass, reads: Sequence[Read]) -> list[Array]:
        self.thin |= bool(Split(one, [read.shape for read in reads], {}, self.devices).thin)
        return [jnp.zeros(canvas.shape, canvas.dtype) for canvas in one.canvases]


def _suits(subnet: Subnet, stitch: Stitch, limits: Limits) -> bool:
    inspector = _Inspector(limits.devices)
    jax.eval_shape(lambda: stitch.lay(subnet, limits).run(inspector, subnet.types))
    return not inspector.thin
