"""What a plan must keep to."""

import dataclasses

from tilepool.execute.streaming.mask import Mask
from tilepool.execute.streaming.pipeline import Crew

# Shares of a stream's memory on the host. The rest is for what the allocator holds back from the
# system, which was seen to be as much again as the steps.
_SHARE_FOR_STEPS, _SHARE_FOR_BUFFERS = 1 / 3, 1 / 4


@dataclasses.dataclass(frozen=True)
class Streaming:
    """How a stream runs.

    Attributes:
        on_the_host: Whether the devices are CPUs, whose memory is the host's.
        copies: How many of the devices share one memory.
        computing: The steps that are computed at once in one memory.
        waiting: The steps whose tiles or results are on the host beside those.
        workers: The devices of all processes.
        skips: Whether tiles may be skipped, which saves nothing in the stages before the last.
    """

    on_the_host: bool
    copies: int
    computing: int
    waiting: int
    workers: int
    skips: bool = False
    mask: Mask | None = None

    @classmethod
    def by(
        cls, crew: Crew, processes: int = 1, skips: bool = False, mask: Mask | None = None
    ) -> "Streaming":
        on_the_host = crew.on_cpu
        copies, computing = (len(crew.devices), crew.lanes) if on_the_host else (1, 2)
        waiting = crew.lanes + 2 - computing
        return cls(
            on_the_host, copies, computing, waiting, len(crew.devices) * processes, skips, mask
        )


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
        return _SHARE_FOR_STEPS if self.streaming and self.streaming.on_the_host else 1

    @staticmethod
    def room_for_buffers(memory: float, steps: float) -> float:
        """Of a stream whose steps take so many bytes. It gets what they leave of their share."""
        return _SHARE_FOR_BUFFERS * memory + max(0, _SHARE_FOR_STEPS * memory - steps)

    @property
    def steps_at_once(self) -> int:
        return self.streaming.computing if self.streaming else 1

    @property
    def steps_waiting(self) -> int:
        return self.streaming.waiting if self.streaming else 0
