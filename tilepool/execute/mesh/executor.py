"""Runs each pass under `jax.shard_map`, with its rows of tiles spread over a mesh axis."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from tilepool.execute.job import Read
from tilepool.execute.mesh.shards import Shard, Split
from tilepool.geometry.shapes import Shape
from tilepool.loop.passes import Pass
from tilepool.loop.primitive import trace_body
from tilepool.xla.binding import evaluate
from tilepool.xla.internals import ShapedArray


class Padded(NamedTuple):
    """An array of `shape`, lengthened along `axis` until the devices can share it equally."""

    array: Array
    shape: Shape
    axis: int


class ThinShard(Exception):
    """Tiles reach past the next device."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard


def devices_along(name: str) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    if name not in mesh.axis_names or name in mesh.manual_axes:
        free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
        raise ValueError(
            f"mesh_axis={name!r} is not among the current mesh's free axes, {free}.\nCall the "
            f"tiled function under jax.set_mesh(jax.make_mesh((jax.device_count(),), ({name!r},)))."
        )
    return mesh.shape[name]


def _spec(aval: ShapedArray, dim: int | None, name: str) -> PartitionSpec:
    """That of `aval` along the other mesh axes, and split over this one along `dim`."""
    entries = []
    for own, entry in enumerate(aval.sharding.spec):
        names = entry if isinstance(entry, tuple) else (entry,)
        others = tuple(other for other in names if other not in (None, name))
        entries.append((name,) * (own == dim) + others or None)
    return PartitionSpec(*entries)


def split_type(aval: ShapedArray, dim: int | None, name: str) -> ShapedArray:
    """JAX shards only lengths that the device count divides. Other arrays are replicated."""
    mesh = jax.sharding.get_abstract_mesh()
    if name not in mesh.explicit_axes:
        return aval
    dim = dim if dim is not None and aval.shape[dim] % mesh.shape[name] == 0 else None
    return aval.update(sharding=jax.NamedSharding(mesh, _spec(aval, dim, name)))


def without_mesh_axis(aval: ShapedArray, name: str | None) -> ShapedArray:
    return aval if name is None else split_type(aval, None, name)


def _first_reads(reads: Sequence[Read], shards: Sequence[Shard | None]) -> list[int]:
    """For each read, the first of the same array. They stay one, and so get one gradient."""
    pairs = zip(reads, shards, strict=True)
    keys = [(id(read.buffer), read.shape, shard and shard.axis) for read, shard in pairs]
    return list(map(keys.index, keys))


class OnMesh:
    """Unless it `may_gather` an array, tiles that reach past the next device raise `ThinShard`."""

    def __init__(self, name: str, may_gather: bool) -> None:
        self.name, self.devices, self.may_gather = name, devices_along(name), may_gather

    def as_type(self, array: Array, aval: ShapedArray) -> Array:
        is_explicit = self.name in jax.sharding.get_abstract_mesh().explicit_axes
        return jax.sharding.reshard(array, aval.sharding.spec) if is_explicit else array

    def _split(self, array: Array, dim: int | None) -> Array:
        return self.as_type(array, split_type(jax.typeof(array), dim, self.name))

    def whole(self, buffer: Array | Padded, shape: Shape) -> Array:
        if not isinstance(buffer, Padded):
            return self._split(buffer, None).reshape(shape)
        array = self._split(buffer.array, None)
        unpadded = lax.slice_in_dim(array, 0, buffer.shape[buffer.axis], axis=buffer.axis)
        return unpadded.reshape(shape)

    def output(self, buffer: Array | Padded, shape: Shape) -> Array:
        if not isinstance(buffer, Padded) and buffer.shape == shape:
            return buffer
        return self.whole(buffer, shape)

    def run(self, one: Pass, reads: Sequence[Read]) -> list[Array | Padded]:
        padded = {
            i: r.buffer.axis
            for i, r in enumerate(reads)
            if isinstance(r.buffer, Padded) and r.buffer.shape == r.shape
        }
        split = Split(one, [read.shape for read in reads], padded, self.devices)
        if split.thin and not self.may_gather:
            raise ThinShard(split.thin)
        firsts = _first_reads(reads, split.reads)
        laid = {i: self._laid_out(reads[i], split.reads[i]) for i in dict.fromkeys(firsts)}
        inputs = [laid[i] for i in firsts]
        types = split.local_types([without_mesh_axis(jax.typeof(x), self.name) for x in inputs])
        written = [*split.writes, *(split.reads[i] for i in one.handed_on)]
        on_all = functools.partial(self._on_all_devices, split, inputs, firsts, types, written)
        shapes = [canvas.shape for canvas in one.canvases]
        shapes += [reads[i].shape for i in one.handed_on]
        results = zip(split.local.with_step(types, on_all), written, shapes, strict=True)
        return [
            Padded(y, shape, shard.axis) if shard and shape[shard.axis] % self.devices else y
            for y, shard, shape in results
        ]

    def _on_all_devices(
        self,
        split: Split,
        inputs: list[Array],
        firsts: Sequence[int],
        local_types: Sequence[ShapedArray],
        written: Sequence[Shard | None],
        step: int,
    ) -> list[Array]:
        routes, bodies = split.local.steps(local_types, step)
        # A body may close over arrays on the mesh, which must enter shard_map as its arguments.
        traced = [trace_body(*pair, local_types) for pair in zip(bodies, routes, strict=True)]
        constants = [[self._split(value, None) for value in closed.consts] for closed in traced]

        def on_each_device(inputs: list[Array], constants: list[list[Array]]) -> list[Array]:
            pairs = zip(traced, constants, strict=True)
            bodies = [functools.partial(evaluate, closed, consts=own) for closed, own in pairs]
            return split.run(routes, bodies, [inputs[i] for i in firsts], self.name)

        mapped = jax.shard_map(
            on_each_device,
            in_specs=([self._manual_spec(shard) for shard in split.reads], PartitionSpec()),
            out_specs=[self._manual_spec(shard) for shard in written],
            axis_names={self.name},
            check_vma=False,
        )
        return jax.jit(mapped)(inputs, constants)

    def _manual_spec(self, shard: Shard | None) -> PartitionSpec:
        return PartitionSpec(*[None] * shard.axis, self.name) if shard else PartitionSpec()

    def _laid_out(self, read: Read, shard: Shard | None) -> Array:
        if shard and isinstance(read.buffer, Padded) and read.shape[shard.axis] % self.devices:
            return read.buffer.array
        return self._split(self.output(*read), shard.axis if shard else None)
