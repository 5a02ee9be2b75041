"""Splits a job over a mesh axis. Each device runs its own rows, and neighbours swap margins."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, PartitionSpec

from tilepool.loop.frames import Frame, Span
from tilepool.loop.passes import Pass
from tilepool.loop.primitive import Route, sweep
from tilepool.tiling.job import Job, Stitch
from tilepool.tiling.subnet import Subnet

_MOST_AXES = 32


class Shard(NamedTuple):
    """A device's `length` positions along `axis`, and how far tiles reach beyond them."""

    axis: int
    length: int
    low: int
    high: int


class Split:
    """A pass, with each row of tiles given to the device that holds its middle."""

    def __init__(self, one: Pass, subnet: Subnet, step: int | None, devices: int) -> None:
        shapes = [leaf.shape for leaf in subnet.types]
        routes, self.bodies = one.steps(subnet.types, step)
        self.devices = devices
        self.owners = [self._owners(route.reads[0][0], shapes[0]) for route in routes]
        self.reads = [
            self._shard([route.reads[i] for route in routes], shape)
            for i, shape in enumerate(shapes)
        ]
        self.writes = [
            self._shard([route.writes[i] for route in routes], canvas.shape)
            if canvas.image
            else None
            for i, canvas in enumerate(one.canvases)
        ]
        self.routes = [self._local(*pair) for pair in zip(routes, self.owners, strict=True)]

    def _owners(self, span: Span | None, shape: Sequence[int]) -> np.ndarray:
        assert span is not None
        return (2 * np.array(span.starts) + span.size - 1) * self.devices // (2 * shape[span.axis])

    def _shard(self, frames: Sequence[Frame], shape: Sequence[int]) -> Shard | None:
        spans = [span for frame in frames if (span := frame[0])]
        if not spans or shape[spans[0].axis] % self.devices:
            return None
        length, low, high = shape[spans[0].axis] // self.devices, 0, 0
        for span, owners in zip(spans, self.owners, strict=True):
            starts = np.array(span.starts) - owners * length
            low, high = max(low, -starts.min()), max(high, starts.max() + span.size - length)
        return Shard(spans[0].axis, length, int(low), int(high))

    def _local(self, route: Route, owners: np.ndarray) -> Route:
        def local(frame: Frame, shard: Shard | None) -> Frame:
            if not shard or not frame[0]:
                return frame
            starts = np.array(frame[0].starts) - owners * shard.length + shard.low
            return (dataclasses.replace(frame[0], starts=tuple(starts.tolist())), *frame[1:])

        reads, writes = map(local, route.reads, self.reads), map(local, route.writes, self.writes)
        return dataclasses.replace(route, reads=tuple(reads), writes=tuple(writes))

    @property
    def thin(self) -> Shard | None:
        shards = filter(None, (*self.reads, *self.writes))
        return next((shard for shard in shards if max(shard.low, shard.high) > shard.length), None)

    def run(self, one: Pass, inputs: Sequence[Array], name: str) -> list[Array]:
        bounds = np.array([owners.searchsorted(range(self.devices + 1)) for owners in self.owners])
        rows = lax.dynamic_slice_in_dim(bounds.astype(np.int32), lax.axis_index(name), 2, 1)
        operands = [
            _with_margins(x, s, name) if s else x for x, s in zip(inputs, self.reads, strict=True)
        ]
        shapes = [
            (*c.shape[: s.axis], s.low + s.length + s.high, *c.shape[s.axis + 1 :])
            if s
            else c.shape
            for c, s in zip(one.canvases, self.writes, strict=True)
        ]
        totals = sweep(self.routes, self.bodies, operands, shapes, rows)
        return [
            canvas.settled(_with_spill(total, shard, name) if shard else lax.psum(total, name))
            for canvas, total, shard in zip(one.canvases, totals, self.writes, strict=True)
        ]


def _passed(x: Array, axis: int, start: int, size: int, name: str, towards: int) -> Array:
    """A slice of `x` from the neighbour on one side, or zeros where there is none."""
    piece, count = lax.slice_in_dim(x, start, start + size, axis=axis), lax.axis_size(name)
    pairs = [(i, i + towards) for i in range(count) if 0 <= i + towards < count]
    return lax.ppermute(piece, name, pairs) if size else piece


def _with_margins(x: Array, shard: Shard, name: str) -> Array:
    axis, length, low, high = shard
    before, after = (
        _passed(x, axis, length - low, low, name, 1),
        _passed(x, axis, 0, high, name, -1),
    )
    return jnp.concatenate([before, x, after], axis)


def _with_spill(canvas: Array, shard: Shard, name: str) -> Array:
    """The transpose of `_with_margins`: add to a shard what its neighbours wrote into it."""
    axis, length, low, high = shard
    total = lax.slice_in_dim(canvas, low, low + length, axis=axis)
    for start, size, towards, at in ((0, low, -1, length - low), (low + length, high, 1, 0)):
        ends = [(at, length - at - size) if i == axis else (0, 0) for i in range(canvas.ndim)]
        total += jnp.pad(_passed(canvas, axis, start, size, name, towards), ends)
    return total


def _thin_shard(subnet: Subnet, job: Job, step: int | None, devices: int) -> Shard | None:
    found = []

    def inspect(one: Pass) -> list[Array]:
        found.append(Split(one, subnet, step, devices).thin)
        return [jnp.zeros(canvas.shape, canvas.dtype) for canvas in one.canvases]

    jax.eval_shape(lambda: job.run(inspect))
    return next(filter(None, found), None)


def _too_thin(subnet: Subnet, stitch: Stitch, shard: Shard, devices: int) -> ValueError:
    counts = (count for count in range(devices - 1, 1, -1) if subnet.lengths[0] % count == 0)
    most = next((n for n in counts if not _thin_shard(subnet, stitch.lay(subnet, n), 1, n)), 1)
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

        def execute(one: Pass) -> list[Array]:
            split = Split(one, whole, step, devices)
            if split.thin:
                raise _too_thin(whole, stitch, split.thin, devices)
            return split.run(one, shards, name)

        specs = _specs(job.out_dims, job.results, name, devices)
        outlines.append((job.tree, specs))
        results = list(zip(job.run(execute), specs, strict=True))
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
