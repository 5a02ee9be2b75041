"""Runs passes over arrays that are in a device's memory."""

from collections.abc import Sequence

from jax import Array

from tilepool.execute.job import Read
from tilepool.geometry.shapes import Shape
from tilepool.loop.passes import Pass


class InMemory:
    def run(self, one: Pass, reads: Sequence[Read]) -> list[Array]:
        return one.run([self.whole(*read) for read in reads])

    def whole(self, buffer: Array, shape: Shape) -> Array:
        return buffer if getattr(buffer, "shape", ()) == shape else buffer.reshape(shape)

    output = whole
