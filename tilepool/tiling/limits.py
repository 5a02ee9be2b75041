"""What a plan must keep to."""

import dataclasses

from tilepool.execute.streaming.mask import Mask
from tilepool.execute.streaming.pipeline import Crew

# Of a stream's memory. The rest is for its buffers, and for what the allocator holds back.
_SHARE_FOR_STEPS = 0.5


@dataclasses.dataclass(frozen=True)
class Streaming:
    """How a stream runs.

    Attributes:
        computing: The steps that are computed at once in one device's memory, or in the host's.
        waiting: The steps whose tiles or results are on the host beside those.
        workers: The devices of all processes.
        skips: Whether tiles may be skipped, which saves nothing in the stages before the last.
    """

    computing: int
    waiting: int
    workers: int
    skips: bool = False
    mask: Mask | None = None

    @classmethod
    def by(
        cls, crew: Crew, processes: int = 1, skips: bool = False, mask: Mask | None = None
    ) -> "Streaming":
        computing = crew.lanes if crew.devices[0].platform == "cpu" else 2
        waiting = crew.lanes + 2 - computing
        return cls(computing, waiting, len(crew.devices) * processes, skips, mask)


@dataclasses.dataclass(frozen=True)
class Limits:
    """At least one of `memory` and `tile_shape` is given.

    Attributes:
        memory: Bytes of working memory on each device.
        tile_shape: The longest windows in which the image may be read.
        devices: Over which the first axis is split.
        gradient: Whether the plan will be differentiated.
        from_stores: Whether the image is in a store, so that only what is read takes memory.
        streaming: None unless the outputs and the stored values are in stores too.
    """

    memory: int | None = None
    tile_shape: tuple[int, ...] | None = None
    tiles_per_step: int | None = None
    devices: int = 1
    gradient: bool = False
    from_stores: bool = False
    streaming: Streaming | None = None

    @property
    def streamed(self) -> bool:
        return self.streaming is not None

    @property
    def skips(self) -> bool:
        return self.streaming is not None and self.streaming.skips

    @property
    def share_for_steps(self) -> float:
        return _SHARE_FOR_STEPS if self.streaming else 1

    @property
    def steps_at_once(self) -> int:
        return self.streaming.computing if self.streaming else 1

    @property
    def steps_waiting(self) -> int:
        return self.streaming.waiting if self.streaming else 0
