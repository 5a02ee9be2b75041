"""Splits a job over a mesh axis, with `jax.shard_map`."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, PartitionSpec

from tilepool.execute.mesh.shards import Shard, Split
from tilepool.loop.passes import Pass
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Subnet

_MOST_AXES = 32


def _suits(subnet: Subnet, stitch: Stitch, devices: int) -> bool:
    thin = []

    def inspect(one: Pass) -> list[Array]:
        thin.append(Split(one, [leaf.shape for leaf in subnet.types], devices).thin)
        return [jnp.zeros(canvas.shape, canvas.dtype) for canvas in one.canvases]

    jax.eval_shape(lambda: stitch.lay(subnet, devices).run(inspect))
    return not any(thin)


def _too_thin(subnet: Subnet, stitch: Stitch, shard: Shard, devices: int) -> ValueError:
    counts = (count for count in range(devices - 1, 1, -1) if subnet.lengths[0] % count == 0)
    most = next((n for n in counts if _suits(subnet, stitch, n)), 1)
    return ValueError(
        f"Split over {devices} devices, axis {subnet.axes[0]} has shards of {shard.length}, but "
        f"tiles reach {max(shard.low, shard.high)} beyond them, past the next shard.\n"
        f"Use a mesh axis of {most} device{'s' * (most > 1)}, or smaller tiles."
    )


def devices_along(name: str) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    if name not in mesh.axis_names or name in mesh.manual_axes:
        free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
        raise ValueError(
            f"mesh_axis={name!r} is not among the current mesh's free axes, {free}.\nCall the "
            f"tiled function under jax.set_mesh(jax.make_mesh((jax.device_count(),), ({name!r},)))."
        )
    return mesh.shape[name]


def require_whole_axes(subnet: Subnet) -> None:
    for name, leaf, dims in zip(subnet.names, subnet.types, subnet.dims, strict=True):
        for dim in dims:
            if mesh_axis := leaf.sharding.spec[dim]:
                raise ValueError(
                    f"{name} is sharded over {mesh_axis!r} along axis {dim}, which is tiled.\nPass "
                    f"mesh_axis={mesh_axis!r} with that axis first in axes, or shard the batch."
                )


def _specs(
    dims: Iterable[Sequence[int | None]], arrays: Iterable[Any], name: str, devices: int
) -> list[PartitionSpec]:
    """JAX shards only lengths that the device count divides. Other arrays are replicated."""
    return [
        PartitionSpec(*[None] * dim, name)
        if dim is not None and array.shape[dim] % devices == 0
        else PartitionSpec()
        for (dim, *_), array in zip(dims, arrays, strict=True)
    ]


def _resharded(x: Array, spec: PartitionSpec, name: str) -> Array:
    """`x` split over an explicit mesh axis as `spec` says, and over the others as before."""
    old = jax.typeof(x).sharding.spec
    new = [
        own or (None if other == name else other)
        for own, other in zip((*spec, *[None] * x.ndim), old, strict=False)
    ]
    return jax.sharding.reshard(x, PartitionSpec(*new))


def run(
    subnet: Subnet, stitch: Stitch, inputs: Sequence[Array], step: int | None, name: str
) -> Any:
    devices, mesh = devices_along(name), jax.sharding.get_abstract_mesh()
    in_specs = _specs(subnet.dims, inputs, name, devices)
    if mesh.axis_types[mesh.axis_names.index(name)] == AxisType.Explicit:
        inputs = [_resharded(x, spec, name) for x, spec in zip(inputs, in_specs, strict=True)]
    outlines = []

    def on_each_device(*shards: Array) -> list[list[Array]]:
        # Traces made outside shard_map carry another mesh in their types, so plan in here.
        whole = subnet.like(shards)
        job = stitch.lay(whole, devices)

        def run_pass(one: Pass, shards: Sequence[Array]) -> list[Array]:
            split = Split(one, [leaf.shape for leaf in whole.types], devices)
            if split.thin:
                raise _too_thin(whole, stitch, split.thin, devices)
            return split.run(shards, step, name)

        specs = _specs(job.out_dims, job.results, name, devices)
        outlines.append((job.tree, specs))
        results = list(zip(job.run_on(shards, run_pass), specs, strict=True))
        return [[result for result, own in results if own == spec] for spec in out_specs]

    # shard_map wants the outputs' specs before it traces, so they come back sorted by spec.
    out_specs = [
        PartitionSpec(),
        *(PartitionSpec(*[None] * dim, name) for dim in range(_MOST_AXES)),
    ]
    mapped = jax.shard_map(
        on_each_device,
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        axis_names={name},
        check_vma=False,
    )
    groups = dict(zip(out_specs, map(iter, jax.jit(mapped)(*inputs)), strict=True))
    tree, specs = outlines[0]
    return tree.unflatten(next(groups[spec]) for spec in specs)
