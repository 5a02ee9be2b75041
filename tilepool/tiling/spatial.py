"""Tells outputs that have tiled axes from those that do not, whatever the size of the tiles."""

import dataclasses
from collections.abc import Sequence

from tilepool.execute.job import Job
from tilepool.loop.passes import Canvas, Pass
from tilepool.tiling.subnet import Subnet


def spatial_results(job: Job, subnet: Subnet, has_aux: bool) -> list[bool]:
    """Whether each result has a tiled axis. The job knows that only of the axes that it cuts."""
    cut = [any(dim is not None for dim in dims) for dims in job.out_dims]
    shapes = [canvas.shape for canvas in job.results]
    if has_aux or all(known or not shape for known, shape in zip(cut, shapes, strict=True)):
        return cut
    try:
        larger = subnet.trace([2 * n for n in subnet.lengths], per_tile=False).types
        grows = [leaf.shape != shape for leaf, shape in zip(larger, shapes, strict=True)]
    except Exception:  # A network of one size, of which only the scalars surely have none.
        grows = [bool(shape) for shape in shapes]
    return [known or grown for known, grown in zip(cut, grows, strict=True)]


def with_statistics_in_memory(job: Job, spatial: Sequence[bool]) -> Job:
    """The job of an image that fits one tile calls all results images, which `skip` would fill."""
    if all(kept or not canvas.image for kept, canvas in zip(spatial, job.results, strict=True)):
        return job

    def marked(canvases: Sequence[Canvas]) -> list[Canvas]:
        return [c._replace(image=kept) for c, kept in zip(canvases, spatial, strict=True)]

    return dataclasses.replace(
        job,
        results=marked(job.results),
        run=lambda execute: job.run(lambda one: execute(Pass(one.parts, marked(one.canvases)))),
    )
